"""The results in a folder, sorted into columns whose runs may be compared."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from semalign.config.keys import role_of, short_key
from semalign.config.option import Role
from semalign.data.benchmarks import BENCHMARKS
from semalign.errors import SemAlignError
from semalign.reports import paper
from semalign.reports.load import (
    ALL_LABELS,
    PAPERS,
    TARGET,
    Folder,
    ReportedRun,
    describe,
    differing_keys,
    read_results,
    target_name,
)
from semalign.reports.selection import Pick, select
from semalign.runs.sweep_plan import PLAN_FILE, Planned, PlannedRun, read_plan
from semalign.utils.files import json_digest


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

    name: str  # of the dataset
    title: str
    split_by: Sequence[str]  # the keys whose values the title has
    dataset: str
    num_labeled: int
    measure: str
    sources: tuple[str, ...]  # empty: all but the target
    targets: list[str]
    seeds: list[int]
    rows: dict[str, dict[tuple[str, int], ReportedRun]]  # by target and seed

    @property
    def results(self) -> list[ReportedRun]:
        return [result for row in self.rows.values() for result in row.values()]

    @property
    def references(self) -> set[str]:
        return {row for row, runs in self.rows.items() if any(run.is_reference for run in runs.values())}

    @cached_property
    def shared_keys(self) -> set[str]:
        """The settings that describe the whole column, and not a row of it."""
        common = self.results[0].settings.keys() - differing_keys(self.results)
        return {key for key in common if len(self.rows) > 1 or _is_protocol(key)}

    @property
    def is_the_papers_task(self) -> bool:
        """Its figures are means over every target, which a mean over some cannot be held to."""
        domains = BENCHMARKS[self.dataset].domains if self.dataset in BENCHMARKS else ()
        return self.measure == TARGET and not self.sources and set(self.targets) == set(domains)

    @property
    def budget(self) -> str:
        per_class, added = self.results[0].labels_per_class, self.results[0].added_labels
        if self.dataset in BENCHMARKS or (self.num_labeled != ALL_LABELS and per_class.is_integer() and not added):
            return f"{per_class:g} {'label' if per_class == 1 else 'labels'} a class"
        return f"{self.num_labeled} labels" if self.num_labeled != ALL_LABELS else "all labels"

    def seed_means(self, row: str, targets: Sequence[str] = ()) -> dict[int, float]:
        """Each seed's mean across the targets. A seed that lacks one is left out, as it would tilt the mean."""
        runs, targets = self.rows.get(row, {}), targets or self.targets
        return {
            seed: statistics.fmean(runs[target, seed].accuracy for target in targets)
            for seed in self.seeds
            if all((target, seed) in runs for target in targets)
        }


@dataclass(frozen=True)
class Report:
    columns: list[Column]
    rule: str = ""  # that selected their runs
    picks: Sequence[Pick] = ()
    unfinished: Sequence[str] = ()  # runs that the selection had to do without


def _is_protocol(key: str) -> bool:
    """Whether all methods of a column must share the key's value. Any other key only marks a method's row."""
    return role_of(key) not in (Role.METHOD, Role.ROW)


def row_names(columns: Iterable[Column]) -> list[str]:
    """As the paper has them, and the references last."""
    is_reference = {row: row in column.references for column in columns for row in column.rows}
    return sorted(is_reference, key=lambda row: (is_reference[row], paper.place_of(row)))


def read_report(
    folders: Sequence[Path],
    by: Sequence[str] = (),
    targets: Sequence[str] = (),
    seeds: Sequence[int] = (),
    rule: str = "",
) -> Report:
    """Every result below the folders, or those of the given targets and seeds; with a `rule`, those that it selects."""

    def is_wanted(run: ReportedRun | Planned | PlannedRun) -> bool:
        return (not targets or target_name(run.targets) in targets) and (not seeds or run.seed in seeds)

    everything = list(read_results(folders))
    if not (results := list(filter(is_wanted, everything))):
        raise SemAlignError(f"There is no such finished run in {', '.join(map(str, folders))}. Name a sweep's folder.")
    _refuse_shared_labels(results)
    results = _with_differing_inputs(results)
    by = list(dict.fromkeys([*by, *(key for key in differing_keys(results) if role_of(key) is Role.AXIS)]))
    plans = {file.parent.resolve(): read_plan(file.parent) for folder in folders for file in folder.rglob(PLAN_FILE)}
    places = {sweep: set(filter(is_wanted, plan.places)) for sweep, plan in plans.items()}
    if not rule:
        return Report(_columns(results, everything, by, places))
    runs = {sweep / name: run for sweep, plan in plans.items() for name, run in plan.runs.items() if is_wanted(run)}
    finished = {result.run_folder for result in results}
    unfinished = [
        name
        for sweep, plan in plans.items()
        for name in plan.runs
        if sweep / name in runs and sweep / name not in finished
    ]
    picks = select(results, rule, by, runs, is_finished=not unfinished)
    for pick in picks:
        run = pick.result
        unfinished += [f"{run.label} with {point} ({run.target}, seed {run.seed})" for point in pick.lacking]
    return Report(_columns([pick.result for pick in picks], everything, by, places), rule, picks, unfinished)


def _refuse_shared_labels(results: Sequence[ReportedRun]) -> None:
    firsts: dict[str, ReportedRun] = {}
    for result in results:
        if (first := firsts.setdefault(result.label, result)).trainer != result.trainer:
            raise SemAlignError(
                f"The row {result.label} would mix {first.trainer} in {first.path.parent} with {result.trainer} in "
                f"{result.path.parent}.\nRun the command of one again with another LABEL, or report them apart."
            )


def _with_differing_inputs(results: Sequence[ReportedRun]) -> list[ReportedRun]:
    """Runs on one dataset with other groups or another teacher get columns of their own, whose titles say so.

    A result that does not tell its own stays with the others, as long as those agree.
    """
    known: dict[tuple[str, str, str], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for result in results:
        for name, value in result.inputs.items():
            known[result.dataset, result.folder.identity, result.origin][name].add(value)

    def origin_of(result: ReportedRun) -> str:
        inputs = known[result.dataset, result.folder.identity, result.origin]
        parts = [f"{name} {result.inputs.get(name, 'unknown')}" for name in sorted(inputs) if len(inputs[name]) > 1]
        return ", ".join(filter(None, [result.origin, *parts]))

    return [replace(result, origin=origin_of(result)) for result in results]


def _columns(
    results: list[ReportedRun], everything: list[ReportedRun], by: Sequence[str], plans: dict[Path, set[Planned]]
) -> list[Column]:
    domains: dict[tuple[str, str], set[str]] = {}
    for result in everything:
        domains.setdefault((result.dataset, result.folder.identity), set()).update(result.sources, result.targets)
    grouped: dict[_Task, list[ReportedRun]] = {}
    for result in results:
        data = result.dataset, result.folder.identity
        available = BENCHMARKS[result.dataset].domains if result.dataset in BENCHMARKS else domains[data]
        sources = result.sources if len(result.sources + result.targets) < len(available) else ()
        variant = ", ".join(filter(None, [result.origin, describe(result, by)]))
        task = _Task(*data, result.num_labeled, result.measure, sources, variant)
        grouped.setdefault(task, []).append(result)
    names = _folder_names({result.folder for result in results})
    order = {name: place for place, name in enumerate(BENCHMARKS)}
    tasks = sorted(grouped, key=lambda task: (order.get(task.dataset, len(order)), names[task.folder], task))
    return [_column(task, names[task.folder], grouped[task], plans, by) for task in tasks]


def _folder_names(folders: set[Folder]) -> dict[str, str]:
    """By identity. Two folders of one name also show what tells them apart."""
    names = dict(sorted(folders))
    uses = Counter(names.values())
    return {
        identity: f"{name} ({identity if name in identity else identity[:6]})" if uses[name] > 1 else name
        for identity, name in names.items()
    }


def _column(
    task: _Task, folder_name: str, results: list[ReportedRun], plans: dict[Path, set[Planned]], by: Sequence[str]
) -> Column:
    for key in differing_keys(results):
        if _is_protocol(key):
            cure = f"Report them apart, or add --by {key}."
            _refuse_mixture(results, lambda result, key=key: result.settings.get(key, PAPERS), key, cure)  # type: ignore[misc]
    places = {(result.target, result.seed) for result in results}
    for place in places:
        peers = [result for result in results if (result.target, result.seed) == place]
        _refuse_mixture(peers, lambda result: result.split, "split", "Run all methods from the same split files.")
        _refuse_other_images(peers, lambda result: result.scored_on)
    for target in {result.target for result in results}:
        peers = [result for result in results if result.target == target]
        _refuse_mixture(
            peers, _classes_of, "the list of classes", "Give all the same DATASET.CLASSES, or report them apart."
        )
        _refuse_other_images(peers, lambda result: result.scored_count and f"{result.scored_count:,} images")
        _refuse_other_images(peers, lambda result: result.scored_images)
    for sweep, planned in plans.items():
        if any(result.path.resolve().is_relative_to(sweep) for result in results):  # no other sweep meant to fill it
            places |= {
                (target_name(plan.targets), plan.seed)
                for plan in planned
                if plan[:2] == (task.dataset, task.num_labeled) and not set(plan.targets) & set(task.sources)
            }
    name = BENCHMARKS[task.dataset].title if task.dataset in BENCHMARKS else folder_name or task.dataset
    title = name + (f" from {'+'.join(task.sources)}" if task.sources else "")
    return Column(
        name=name,
        title=f"{title}, {task.variant}" if task.variant else title,
        split_by=by,
        dataset=task.dataset,
        num_labeled=task.num_labeled,
        measure=task.measure,
        sources=task.sources,
        targets=sorted({target for target, _ in places}),
        seeds=sorted({seed for _, seed in places}),
        rows=_rows(results),
    )


def _rows(results: list[ReportedRun]) -> dict[str, dict[tuple[str, int], ReportedRun]]:
    """A row for each label, and one more for each way in which its runs differ."""
    rows: dict[str, dict[tuple[str, int], ReportedRun]] = {}
    for label in {result.label for result in results}:
        namesakes = [result for result in results if result.label == label]
        keys = differing_keys(namesakes)
        files = Counter(key for key, _ in {file for result in namesakes for file in result.files.items()})
        for result in namesakes:
            parts = [label, describe(result, [key for key in keys if key in result.settings])]
            parts += [f"{short_key(key)} {digest[-6:]}" for key, digest in result.files.items() if files[key] > 1]
            name = ", ".join(filter(None, parts))
            first = rows.setdefault(name, {}).setdefault((result.target, result.seed), result)
            if first is not result:
                raise SemAlignError(f"{first.path} and {result.path} are the same run of {name}. Report one of them.")
    return rows


def _classes_of(result: ReportedRun) -> str:
    return f"{len(result.classes):,} long ({json_digest(sorted(result.classes))[:6]})"


def _refuse_other_images(results: Sequence[ReportedRun], value_of: Callable[[ReportedRun], object]) -> None:
    """Among the results that say what they were scored on."""
    if known := [result for result in results if value_of(result)]:
        cure = "Run their commands again on one copy of the images, which scores them again, or report them apart."
        _refuse_mixture(known, lambda result: str(value_of(result)), "what was scored", cure)


def _refuse_mixture(
    results: Sequence[ReportedRun], value_of: Callable[[ReportedRun], str], what: str, cure: str
) -> None:
    first = results[0]
    if other := next((result for result in results if value_of(result) != value_of(first)), None):
        raise SemAlignError(
            f"These runs cannot share a column: {what} is {value_of(first)} in {first.path.parent}, "
            f"but {value_of(other)} in {other.path.parent}.\n{cure}"
        )
