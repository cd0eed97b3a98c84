"""The results in a folder, sorted into columns whose runs may be compared."""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from semalign.data.benchmarks import BENCHMARKS
from semalign.errors import SemAlignError
from semalign.study.plan import PLAN_FILE, Planned, read_plan
from semalign.study.result_files import ALL_LABELS, TARGET, Folder, Result, read_results, target_name

# Settings that all methods of a column must share. The others are a method's own, and only mark its row.
_PROTOCOL_KEYS = ("INPUT.SIZE", "OPTIM.MAX_EPOCH", "DATALOADER.TRAIN_X.BATCH_SIZE")
_PROTOCOL_SECTIONS = ("TRAIN.", "TEST.", "MODEL.", "DATASET.", "DATALOADER.TRAIN_U.")
_OF_THE_OPTIMIZER = ("MODEL.BACKBONE.TRAINED_BLOCKS", "MODEL.BACKBONE.LAYER_DECAY")
_PAPERS = "as in the paper"


class _Task(NamedTuple):
    """What the runs of a column have in common."""

    dataset: str
    folder: str
    num_labeled: int
    measure: str
    sources: tuple[str, ...]  # empty: all but the target
    variant: str  # its origin, and its values of the keys that the report is split by


@dataclass(frozen=True)
class Column:
    """One dataset, label budget and choice of sources, under one protocol."""

    title: str
    dataset: str
    num_labeled: int
    measure: str
    sources: tuple[str, ...]  # empty: all but the target
    targets: list[str]
    seeds: list[int]
    rows: dict[str, dict[tuple[str, int], Result]]  # by target and seed

    @property
    def results(self) -> list[Result]:
        return [result for row in self.rows.values() for result in row.values()]

    @cached_property
    def shared_keys(self) -> set[str]:
        """The settings that describe the whole column, and not a row of it."""
        common = self.results[0].settings.keys() - _differing_keys(self.results)
        return {key for key in common if len(self.rows) > 1 or _is_protocol(key)}

    @property
    def is_the_papers_task(self) -> bool:
        return self.measure == TARGET and not self.sources

    @property
    def budget(self) -> str:
        if self.dataset in BENCHMARKS:
            return f"{self.results[0].labels_per_class:g} labels a class"
        return f"{self.num_labeled} labels" if self.num_labeled != ALL_LABELS else "all labels"

    def seed_means(self, row: str, targets: Sequence[str] = ()) -> dict[int, float]:
        """Each seed's mean across the targets. A seed that lacks one is left out, as it would tilt the mean."""
        runs, targets = self.rows.get(row, {}), targets or self.targets
        return {
            seed: statistics.fmean(runs[target, seed].accuracy for target in targets)
            for seed in self.seeds
            if all((target, seed) in runs for target in targets)
        }


def _is_protocol(key: str) -> bool:
    return key in _PROTOCOL_KEYS or (key.startswith(_PROTOCOL_SECTIONS) and key not in _OF_THE_OPTIMIZER)


def read_columns(
    folders: Sequence[Path], by: Sequence[str] = (), targets: Sequence[str] = (), seeds: Sequence[int] = ()
) -> list[Column]:
    """Every result below the folders, or those of the given targets and seeds."""

    def is_wanted(target: str, seed: int) -> bool:
        return (not targets or target in targets) and (not seeds or seed in seeds)

    everything = list(read_results(folders))
    results = [result for result in everything if is_wanted(result.target, result.seed)]
    if not results:
        raise SemAlignError(f"There is no such finished run in {', '.join(map(str, folders))}. Name a sweep's folder.")
    plans = {
        file.parent.resolve(): {
            plan for plan in read_plan(file.parent) if is_wanted(target_name(plan.targets), plan.seed)
        }
        for folder in folders
        for file in folder.rglob(PLAN_FILE)
    }
    domains: dict[tuple[str, str], set[str]] = {}
    for result in everything:
        domains.setdefault((result.dataset, result.folder.identity), set()).update(result.sources, result.targets)
    grouped: dict[_Task, list[Result]] = {}
    for result in results:
        data = result.dataset, result.folder.identity
        available = BENCHMARKS[result.dataset].domains if result.dataset in BENCHMARKS else domains[data]
        sources = result.sources if len(result.sources + result.targets) < len(available) else ()
        variant = ", ".join(filter(None, [result.origin, _describe(result, by)]))
        task = _Task(*data, result.num_labeled, result.measure, sources, variant)
        grouped.setdefault(task, []).append(result)
    names = _folder_names({result.folder for result in results})
    order = {name: place for place, name in enumerate(BENCHMARKS)}
    tasks = sorted(grouped, key=lambda task: (order.get(task.dataset, len(order)), names[task.folder], task))
    return [_column(task, names[task.folder], grouped[task], plans) for task in tasks]


def _folder_names(folders: set[Folder]) -> dict[str, str]:
    """By identity. Two folders of one name also show what tells them apart."""
    names = dict(sorted(folders))
    uses = Counter(names.values())
    return {
        identity: f"{name} ({identity if name in identity else identity[:6]})" if uses[name] > 1 else name
        for identity, name in names.items()
    }


def _column(task: _Task, folder_name: str, results: list[Result], plans: dict[Path, set[Planned]]) -> Column:
    for key in _differing_keys(results):
        if _is_protocol(key):
            cure = f"Report them apart, or add --by {key}."
            _refuse_mixture(results, lambda result, key=key: result.settings.get(key, _PAPERS), key, cure)  # type: ignore[misc]
    places = {(result.target, result.seed) for result in results}
    for place in places:
        peers = [result for result in results if (result.target, result.seed) == place]
        _refuse_mixture(peers, lambda result: result.split, "split", "Run all methods from the same split files.")
    for sweep, planned in plans.items():
        if any(result.path.resolve().is_relative_to(sweep) for result in results):  # no other sweep meant to fill it
            places |= {
                (target_name(plan.targets), plan.seed)
                for plan in planned
                if plan[:2] == (task.dataset, task.num_labeled) and not set(plan.targets) & set(task.sources)
            }
    name = BENCHMARKS[task.dataset].title if task.dataset in BENCHMARKS else folder_name or task.dataset
    name += f" from {'+'.join(task.sources)}" if task.sources else ""
    targets, seeds = sorted({target for target, _ in places}), sorted({seed for _, seed in places})
    title = f"{name}, {task.variant}" if task.variant else name
    return Column(title, task.dataset, task.num_labeled, task.measure, task.sources, targets, seeds, _rows(results))


def _rows(results: list[Result]) -> dict[str, dict[tuple[str, int], Result]]:
    """A row for each label, and one more for each way in which its runs differ."""
    rows: dict[str, dict[tuple[str, int], Result]] = {}
    for label in {result.label for result in results}:
        namesakes = [result for result in results if result.label == label]
        keys = _differing_keys(namesakes)
        files = Counter(key for key, _ in {file for result in namesakes for file in result.files.items()})
        for result in namesakes:
            parts = [label, _describe(result, [key for key in keys if key in result.settings])]
            parts += [f"{short_key(key)} {digest[-6:]}" for key, digest in result.files.items() if files[key] > 1]
            name = ", ".join(filter(None, parts))
            first = rows.setdefault(name, {}).setdefault((result.target, result.seed), result)
            if first is not result:
                raise SemAlignError(f"{first.path} and {result.path} are the same run of {name}. Report one of them.")
    return rows


def _refuse_mixture(results: Sequence[Result], value_of: Callable[[Result], str], what: str, cure: str) -> None:
    first = results[0]
    if other := next((result for result in results if value_of(result) != value_of(first)), None):
        raise SemAlignError(
            f"These runs cannot share a column: {what} is {value_of(first)} in {first.path.parent}, "
            f"but {value_of(other)} in {other.path.parent}.\n{cure}"
        )


def _differing_keys(results: Sequence[Result]) -> list[str]:
    keys = sorted({key for result in results for key in result.settings})
    return [key for key in keys if len({result.settings.get(key) for result in results}) > 1]


def _describe(result: Result, keys: Sequence[str]) -> str:
    return ", ".join(f"{short_key(key)} {result.settings.get(key, _PAPERS)}" for key in keys)


def short_key(key: str) -> str:
    """Without the trainer's node, which a row's name already tells."""
    return key.split(".", 2)[2] if key.startswith("TRAINER.") and key.count(".") > 1 else key
