"""Group finished runs into the columns and rows of a report, and refuse runs that cannot be compared."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from semalign.config.keys import role_of, short_key
from semalign.config.option import Role
from semalign.data.benchmarks import BENCHMARKS
from semalign.errors import SemAlignError
from semalign.reports import paper
from semalign.reports.load import (
    ALL_LABELS,
    PAPER_VALUE,
    TARGET_ACCURACY,
    ImageFolder,
    ReportedRun,
    describe_settings,
    differing_keys,
    read_runs,
    target_name,
)
from semalign.reports.selection import Pick, select_models
from semalign.runs.sweep_plan import PLAN_FILE, PlannedRun, PlannedTask, read_plan
from semalign.utils.files import json_digest

Row = dict[tuple[str, int], ReportedRun]  # one method's runs, by target and seed


@dataclass(frozen=True)
class Column:
    """Runs that can be compared: one dataset, label budget and choice of source domains, under one protocol.

    Attributes:
        name: The display name of the dataset, such as "PACS" or the name of a user's folder.
        title: `name`, followed by whatever sets this column apart, such as its source domains.
        split_by: The config keys that have a column for each value. `title` shows this column's values.
        dataset: The runs' DATASET.NAME.
        num_labeled: The label budget, or `ALL_LABELS`.
        measure: What the accuracies were measured on. See `ReportedRun.measure`.
        sources: The source domains, or () if they are all domains but the target.
        targets: The names of the targets, sorted, including those that a sweep has planned but not finished.
        seeds: The seeds, sorted, likewise including planned ones.
        rows: The runs of each row, by the row's name and then by target and seed.
    """

    name: str
    title: str
    split_by: Sequence[str]
    dataset: str
    num_labeled: int
    measure: str
    sources: tuple[str, ...]
    targets: list[str]
    seeds: list[int]
    rows: dict[str, Row]

    @property
    def runs(self) -> list[ReportedRun]:
        """The runs of all rows."""
        return [run for row in self.rows.values() for run in row.values()]

    @property
    def references(self) -> set[str]:
        """The names of the reference rows, which are listed last and never ranked."""
        return {row for row, runs in self.rows.items() if any(run.is_reference for run in runs.values())}

    @cached_property
    def shared_keys(self) -> set[str]:
        """The keys of the settings that describe the whole column, as opposed to one of its rows."""
        common = self.runs[0].settings.keys() - differing_keys(self.runs)
        return {key for key in common if len(self.rows) > 1 or _is_protocol_key(key)}

    @property
    def matches_paper_task(self) -> bool:
        """Whether the column is leave-one-domain-out over every domain of a benchmark, as the paper's means are."""
        domains = BENCHMARKS[self.dataset].domains if self.dataset in BENCHMARKS else ()
        return self.measure == TARGET_ACCURACY and not self.sources and set(self.targets) == set(domains)

    @property
    def is_short_of_labels(self) -> bool:
        """Whether a run had fewer labels than the budget. A benchmark goes by its protocol's budget regardless."""
        return self.dataset not in BENCHMARKS and any(run.num_labels_used < self.num_labeled for run in self.runs)

    @property
    def budget(self) -> str:
        """The label budget in words: "10 labels a class", "200 labels" or "all labels"."""
        run = self.runs[0]
        is_balanced = self.num_labeled != ALL_LABELS and run.labels_per_class.is_integer() and not run.added_labels
        if self.dataset in BENCHMARKS or is_balanced:
            return f"{run.labels_per_class:g} {'label' if run.labels_per_class == 1 else 'labels'} a class"
        return "all labels" if self.num_labeled == ALL_LABELS else f"{self.num_labeled} labels"

    def seed_means(self, row: str, targets: Sequence[str] = ()) -> dict[int, float]:
        """Return a row's mean accuracy across targets, for each seed.

        A seed that lacks one of the targets is left out, because targets differ in difficulty and its mean would be
        biased.

        Args:
            row: The row's name. A row that this column does not have gives an empty result.
            targets: The targets to average over. Empty means all of the column's.
        """
        runs = self.rows.get(row, {})
        targets = targets or self.targets
        return {
            seed: statistics.fmean(runs[target, seed].accuracy for target in targets)
            for seed in self.seeds
            if all((target, seed) in runs for target in targets)
        }


@dataclass(frozen=True)
class Report:
    """The runs to report, grouped into columns, with the outcome of any model selection.

    Attributes:
        columns: The columns, with the benchmarks first. After model selection, they hold only the selected runs.
        rule: The model selection rule, "val" or "oracle", or "" if there was no selection.
        picks: What model selection chose for each method, target and seed.
        unfinished: The names of the failed or missing runs that model selection could not consider.
    """

    columns: list[Column]
    rule: str = ""
    picks: Sequence[Pick] = ()
    unfinished: Sequence[str] = ()


def read_report(
    folders: Sequence[Path],
    by: Sequence[str] = (),
    targets: Sequence[str] = (),
    seeds: Sequence[int] = (),
    rule: str = "",
) -> Report:
    """Read the finished runs below some folders, and group them into a report.

    Args:
        folders: Folders to search for result.json files, and for the sweep.json files that tell which runs are missing.
        by: Config keys that get a column for each of their values.
        targets: Keep only the runs with these targets. Empty keeps all.
        seeds: Keep only the runs with these seeds. Empty keeps all.
        rule: The model selection rule, "val" or "oracle", or "" to report every run. See `select_models`.

    Returns:
        A report with at least one column.

    Raises:
        SemAlignError: If there is no run to report, or if runs that would share a column cannot be compared.
    """

    def is_wanted(run: ReportedRun | PlannedTask | PlannedRun) -> bool:
        return (not targets or target_name(run.targets) in targets) and (not seeds or run.seed in seeds)

    all_runs = list(read_runs(folders))
    runs = list(filter(is_wanted, all_runs))
    if not runs:
        where = ", ".join(map(str, folders))
        if all_runs:
            raise SemAlignError(f"No finished run in {where} matches --targets and --seeds. Check those flags.")
        raise SemAlignError(f"There is no finished run to report in {where}. Name a sweep's --output-dir.")
    _refuse_shared_labels(runs)
    runs = _add_differing_inputs_to_variants(runs)
    by = list(dict.fromkeys([*by, *(key for key in differing_keys(runs) if role_of(key) is Role.AXIS)]))
    plans = {file.parent.resolve(): read_plan(file.parent) for folder in folders for file in folder.rglob(PLAN_FILE)}
    planned_tasks = {sweep: set(filter(is_wanted, plan.tasks)) for sweep, plan in plans.items()}
    if not rule:
        return Report(_group_into_columns(runs, all_runs, by, planned_tasks))

    finished = {run.run_folder for run in runs}
    planned_runs: dict[Path, PlannedRun] = {}
    unfinished = []
    for sweep, plan in plans.items():
        for name, planned in plan.runs.items():
            if is_wanted(planned):
                planned_runs[sweep / name] = planned
                if sweep / name not in finished:
                    unfinished.append(name)
    picks = select_models(runs, rule, by, planned_runs, is_finished=not unfinished)
    for pick in picks:
        run = pick.result
        unfinished += [f"{run.label} with {point} ({run.target}, seed {run.seed})" for point in pick.missing_points]
    columns = _group_into_columns([pick.result for pick in picks], all_runs, by, planned_tasks)
    return Report(columns, rule, picks, unfinished)


def qualify_budget(budget: str, columns: Iterable[Column]) -> str:
    """Return a label budget for a title, with "up to" before it if any of these columns is short of labels."""
    return f"up to {budget}" if any(column.is_short_of_labels for column in columns) else budget


def row_names(columns: Iterable[Column]) -> list[str]:
    """Return the names of the rows of some columns, in the paper's order, with the reference rows last."""
    is_reference = {row: row in column.references for column in columns for row in column.rows}
    return sorted(is_reference, key=lambda row: (is_reference[row], paper.row_sort_key(row)))


class _ColumnKey(NamedTuple):
    """What the runs of one column have in common."""

    dataset: str
    folder_identity: str
    num_labeled: int
    measure: str
    sources: tuple[str, ...]  # empty for all domains but the target
    variant: str  # `ReportedRun.variant`, and the values of the keys that the report is split by


def _is_protocol_key(key: str) -> bool:
    """Return whether all methods in a column must agree on a key. Any other key only distinguishes rows."""
    return role_of(key) not in (Role.METHOD, Role.ROW)


def _add_differing_inputs_to_variants(runs: Sequence[ReportedRun]) -> list[ReportedRun]:
    """Give runs on one dataset separate columns if their groups or teachers differ, by naming those in `variant`.

    A run whose result does not record them stays with the others, as long as the others agree.
    """
    values_seen: dict[tuple[str, str, str], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for run in runs:
        for name, value in run.inputs.items():
            values_seen[run.dataset, run.image_folder.identity, run.variant][name].add(value)

    def full_variant(run: ReportedRun) -> str:
        inputs = values_seen[run.dataset, run.image_folder.identity, run.variant]
        differing = [f"{name} {run.inputs.get(name, 'unknown')}" for name in sorted(inputs) if len(inputs[name]) > 1]
        return ", ".join(filter(None, [run.variant, *differing]))

    return [replace(run, variant=full_variant(run)) for run in runs]


def _group_into_columns(
    runs: list[ReportedRun], all_runs: list[ReportedRun], by: Sequence[str], planned_tasks: dict[Path, set[PlannedTask]]
) -> list[Column]:
    """Group `runs` into columns. `all_runs` includes those that were filtered out, and tells a folder's domains."""
    domains_seen: dict[tuple[str, str], set[str]] = defaultdict(set)
    for run in all_runs:
        domains_seen[run.dataset, run.image_folder.identity].update(run.sources, run.targets)
    grouped: dict[_ColumnKey, list[ReportedRun]] = defaultdict(list)
    for run in runs:
        identity = run.image_folder.identity
        domains = BENCHMARKS[run.dataset].domains if run.dataset in BENCHMARKS else domains_seen[run.dataset, identity]
        sources = run.sources if len(run.sources + run.targets) < len(domains) else ()
        variant = ", ".join(filter(None, [run.variant, describe_settings(run, by)]))
        grouped[_ColumnKey(run.dataset, identity, run.num_labeled, run.measure, sources, variant)].append(run)
    names = _folder_names({run.image_folder for run in runs})
    order = {name: index for index, name in enumerate(BENCHMARKS)}
    keys = sorted(grouped, key=lambda key: (order.get(key.dataset, len(order)), names[key.folder_identity], key))
    return [_build_column(key, names[key.folder_identity], grouped[key], planned_tasks, by) for key in keys]


def _folder_names(folders: set[ImageFolder]) -> dict[str, str]:
    """Return each folder's display name, by identity. Folders with the same name also show their path or digest."""
    names = dict(sorted(folders))
    counts = Counter(names.values())
    return {
        identity: f"{name} ({identity if name in identity else identity[:6]})" if counts[name] > 1 else name
        for identity, name in names.items()
    }


def _build_column(
    key: _ColumnKey,
    folder_name: str,
    runs: list[ReportedRun],
    planned_tasks: dict[Path, set[PlannedTask]],
    by: Sequence[str],
) -> Column:
    _refuse_incomparable(runs)
    targets_and_seeds = {(run.target, run.seed) for run in runs}
    for sweep, tasks in planned_tasks.items():
        # Only a sweep that has a run in this column can have planned more runs for it.
        if any(run.path.resolve().is_relative_to(sweep) for run in runs):
            targets_and_seeds |= {
                (target_name(task.targets), task.seed)
                for task in tasks
                if (task.dataset, task.num_labeled) == (key.dataset, key.num_labeled)
                and set(task.targets).isdisjoint(key.sources)
            }
    name = BENCHMARKS[key.dataset].title if key.dataset in BENCHMARKS else folder_name or key.dataset
    title = name + (f" from {'+'.join(key.sources)}" if key.sources else "")
    return Column(
        name=name,
        title=f"{title}, {key.variant}" if key.variant else title,
        split_by=by,
        dataset=key.dataset,
        num_labeled=key.num_labeled,
        measure=key.measure,
        sources=key.sources,
        targets=sorted({target for target, _ in targets_and_seeds}),
        seeds=sorted({seed for _, seed in targets_and_seeds}),
        rows=_group_into_rows(runs),
    )


def _group_into_rows(runs: list[ReportedRun]) -> dict[str, Row]:
    """Give each label a row, or several if its runs differ in settings or code. A row's name says how it differs."""
    rows: dict[str, Row] = {}
    for label in {run.label for run in runs}:
        same_label = [run for run in runs if run.label == label]
        keys = differing_keys(same_label)
        num_versions = Counter(file for file, _ in {item for run in same_label for item in run.file_digests.items()})
        for run in same_label:
            settings = describe_settings(run, [key for key in keys if key in run.settings])
            versions = [
                f"{short_key(file)} {digest[-6:]}"
                for file, digest in run.file_digests.items()
                if num_versions[file] > 1
            ]
            name = ", ".join(filter(None, [label, settings, *versions]))
            first = rows.setdefault(name, {}).setdefault((run.target, run.seed), run)
            if first is not run:
                raise SemAlignError(f"{first.path} and {run.path} are the same run of {name}. Report only one of them.")
    return rows


def _refuse_shared_labels(runs: Sequence[ReportedRun]) -> None:
    """Refuse runs of different trainers that have the same label."""
    first_by_label: dict[str, ReportedRun] = {}
    for run in runs:
        first = first_by_label.setdefault(run.label, run)
        if first.trainer != run.trainer:
            raise SemAlignError(
                f"The row {run.label} would mix {first.trainer} in {first.path.parent} with {run.trainer} in "
                f"{run.path.parent}.\nRun one of their commands again with another LABEL, or report them separately."
            )


def _refuse_incomparable(runs: Sequence[ReportedRun]) -> None:
    """Refuse the runs of a column if they differ in protocol, split, classes or evaluation images."""
    for key in filter(_is_protocol_key, differing_keys(runs)):
        _refuse_mixture(runs, partial(_setting_value, key), key, f"Report them separately, or add --by {key}.")
    for target, seed in {(run.target, run.seed) for run in runs}:
        peers = [run for run in runs if (run.target, run.seed) == (target, seed)]
        _refuse_mixture(peers, lambda run: run.split, "the split", "Run all methods from the same split files.")
        _refuse_different_eval_images(peers, lambda run: run.eval_and_val_digest)
    for target in {run.target for run in runs}:
        peers = [run for run in runs if run.target == target]
        cure = "Give them all the same DATASET.CLASSES, or report them separately."
        _refuse_mixture(peers, _describe_classes, "the list of classes", cure)
        _refuse_different_eval_images(peers, lambda run: run.num_eval_images and f"{run.num_eval_images:,} images")
        _refuse_different_eval_images(peers, lambda run: run.eval_images_digest)


def _refuse_different_eval_images(runs: Sequence[ReportedRun], value_of: Callable[[ReportedRun], object]) -> None:
    """Refuse runs that were evaluated on different images. A run whose result does not record them is ignored."""
    if known := [run for run in runs if value_of(run)]:
        cure = "Run their commands again on the same images, which evaluates them again, or report them separately."
        _refuse_mixture(known, lambda run: str(value_of(run)), "the evaluation set", cure)


def _refuse_mixture(runs: Sequence[ReportedRun], value_of: Callable[[ReportedRun], str], what: str, cure: str) -> None:
    """Refuse the runs unless `value_of` is the same for all. `what` names that value in the message."""
    first = runs[0]
    for other in runs:
        if value_of(other) != value_of(first):
            raise SemAlignError(
                f"These runs cannot share a column: {what} is {value_of(first)} in {first.path.parent}, "
                f"but {value_of(other)} in {other.path.parent}.\n{cure}"
            )


def _setting_value(key: str, run: ReportedRun) -> str:
    return run.settings.get(key, PAPER_VALUE)


def _describe_classes(run: ReportedRun) -> str:
    return f"{len(run.classes):,} names (digest {json_digest(sorted(run.classes))[:6]})"
