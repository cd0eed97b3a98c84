"""The results in a folder, sorted into columns whose runs may be compared."""

import json
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from semalign.data.benchmarks import BENCHMARKS
from semalign.engine.run_folder import read_result
from semalign.errors import SemAlignError
from semalign.log import logger
from semalign.study.plan import PLAN_FILE, Planned, read_plan

# Settings that all methods of a column must share. The others are a method's own, and only mark its row.
_PROTOCOL_KEYS = ("INPUT.SIZE", "OPTIM.MAX_EPOCH", "DATALOADER.TRAIN_X.BATCH_SIZE")
_PROTOCOL_SECTIONS = ("TRAIN.", "TEST.", "MODEL.", "DATASET.", "DATALOADER.TRAIN_U.")
_PAPERS = "as in the paper"


@dataclass(frozen=True)
class Result:
    path: Path
    label: str
    dataset: str
    num_labeled: int
    labels_per_class: float
    target: str
    seed: int
    accuracy: float
    split: str  # the labeled images, and how many are unlabeled
    is_generated: bool
    settings: dict[str, str]  # the precision, and all that departs from the paper
    epoch_seconds: float
    device: str

    @classmethod
    def from_json(cls, path: Path, stored: dict[str, Any]) -> "Result":
        split = stored["split"]
        settings = stored["departures"] | {"TRAIN.PRECISION": stored["precision"]}
        return cls(
            path=path,
            label=str(stored["label"]),
            dataset=str(stored["dataset"]),
            num_labeled=int(stored["num_labeled"]),
            labels_per_class=stored["num_labeled"] / len(stored["sources"]) / len(stored["classes"]),
            target=_target_name(stored["targets"]),
            seed=int(stored["seed"]),
            accuracy=float(stored["accuracy"]),
            split=f"{split['sha256'][:12]} with {split['unlabeled']:,} unlabeled images",
            is_generated=split["origin"] == "generated",
            settings={key: value if isinstance(value, str) else json.dumps(value) for key, value in settings.items()},
            epoch_seconds=statistics.median(epoch["seconds"] for epoch in stored["history"]),
            device=str(stored["device"]),
        )


@dataclass(frozen=True)
class Column:
    """One dataset and label budget, under one protocol."""

    dataset: str
    num_labeled: int
    variant: str  # its values of the keys that the report is split by
    targets: list[str]
    seeds: list[int]
    rows: dict[str, dict[tuple[str, int], Result]]  # by target and seed

    @property
    def results(self) -> list[Result]:
        return [result for row in self.rows.values() for result in row.values()]

    @property
    def title(self) -> str:
        benchmark = BENCHMARKS.get(self.dataset)
        return ", ".join(filter(None, [benchmark.title if benchmark else self.dataset, self.variant]))

    @property
    def budget(self) -> str:
        if self.dataset in BENCHMARKS:
            return f"{self.results[0].labels_per_class:g} labels a class"
        return f"{self.num_labeled} labels" if self.num_labeled >= 0 else "all labels"

    def seed_means(self, row: str, targets: Sequence[str] = ()) -> dict[int, float]:
        """Each seed's mean across the targets. A seed that lacks one is left out, as it would tilt the mean."""
        runs, targets = self.rows.get(row, {}), targets or self.targets
        return {
            seed: statistics.fmean(runs[target, seed].accuracy for target in targets)
            for seed in self.seeds
            if all((target, seed) in runs for target in targets)
        }


def is_protocol(key: str) -> bool:
    return key in _PROTOCOL_KEYS or key.startswith(_PROTOCOL_SECTIONS)


def read_columns(
    folders: Sequence[Path], by: Sequence[str] = (), targets: Sequence[str] = (), seeds: Sequence[int] = ()
) -> list[Column]:
    """Every result below the folders, or those of the given targets and seeds."""

    def is_wanted(target: str, seed: int) -> bool:
        return (not targets or target in targets) and (not seeds or seed in seeds)

    results = [result for result in _read_results(folders) if is_wanted(result.target, result.seed)]
    if not results:
        raise SemAlignError(f"There is no such finished run in {', '.join(map(str, folders))}. Name a sweep's folder.")
    plans = {plan for folder in folders for file in folder.rglob(PLAN_FILE) for plan in read_plan(file.parent)}
    plans = {plan for plan in plans if is_wanted(_target_name(plan.targets), plan.seed)}
    grouped: dict[tuple[str, int, str], list[Result]] = {}
    for result in results:
        grouped.setdefault((result.dataset, result.num_labeled, _describe(result, by)), []).append(result)
    order = {name: place for place, name in enumerate(BENCHMARKS)}
    keys = sorted(grouped, key=lambda key: (order.get(key[0], len(order)), key))
    return [_column(*key, grouped[key], plans) for key in keys]


def _read_results(folders: Sequence[Path]) -> Iterable[Result]:
    for folder in folders:
        if not folder.is_dir():
            raise SemAlignError(f"{folder} is not a folder. Name a sweep's --output-dir.")
    for path in sorted({path.resolve(): path for folder in folders for path in folder.rglob("result.json")}.values()):
        stored = read_result(path)
        try:
            if stored["accuracy"] is None:
                logger.warning(f"{path} was evaluated on nothing, and is left out.")
            else:
                yield Result.from_json(path, stored)
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise SemAlignError(f"{path} is damaged ({error!r}). Delete it, and run its command again.") from None


def _column(dataset: str, num_labeled: int, variant: str, results: list[Result], plans: set[Planned]) -> Column:
    for key in _differing_keys(results):
        if is_protocol(key):
            cure = f"Report them apart, or add --by {key}."
            _refuse_mixture(results, lambda result, key=key: result.settings.get(key, _PAPERS), key, cure)  # type: ignore[misc]
    places = {(result.target, result.seed) for result in results}
    for place in places:
        peers = [result for result in results if (result.target, result.seed) == place]
        _refuse_mixture(peers, lambda result: result.split, "split", "Run all methods from the same split files.")
    rows: dict[str, dict[tuple[str, int], Result]] = {}
    for label in {result.label for result in results}:
        namesakes = [result for result in results if result.label == label]
        differing = _differing_keys(namesakes)
        for result in namesakes:
            name = ", ".join(filter(None, [label, _describe(result, [k for k in differing if k in result.settings])]))
            first = rows.setdefault(name, {}).setdefault((result.target, result.seed), result)
            if first is not result:
                raise SemAlignError(f"{first.path} and {result.path} are the same run of {name}. Report one of them.")
    places |= {(_target_name(plan.targets), plan.seed) for plan in plans if plan[:2] == (dataset, num_labeled)}
    return Column(dataset, num_labeled, variant, sorted({t for t, _ in places}), sorted({s for _, s in places}), rows)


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


def _target_name(targets: Sequence[str]) -> str:
    return "+".join(targets) or "no target"
