"""The footnotes of a report's tables, and the marks that refer to them.

The notes state the seeds, the missing runs and the overrides of the paper's settings. "†" marks a row or column with
such overrides, and "‡" a column whose splits were generated.
"""

from collections.abc import Callable, Collection, Iterable, Sequence

from semalign.config.keys import short_key
from semalign.data.benchmarks import BENCHMARKS
from semalign.reports.columns import Column, Report, row_names
from semalign.reports.load import TARGET_ACCURACY, ReportedRun
from semalign.reports.statistics import Summary


def accuracy_notes(columns: Sequence[Column], cells: Sequence[Summary]) -> list[str]:
    """Return the notes under a main table of accuracies, given its columns and all its cells."""

    def by_column(describe: Callable[[Column], str]) -> str:
        """Return the text once if it is the same for all columns, or else each column's under its heading."""
        texts = {column_heading(column, columns): describe(column) for column in columns}
        if len(set(texts.values())) == 1:
            return describe(columns[0])
        return "; ".join(f"{heading}: {text}" for heading, text in texts.items() if text)

    seeds = by_column(lambda column: ", ".join(map(str, column.seeds)))
    precision = by_column(lambda column: column.runs[0].settings["TRAIN.PRECISION"])
    notes = [
        "Each cell is the mean ± standard deviation over seeds, after averaging each seed across the targets. "
        f"Seeds: {seeds}. Precision: {precision}."
    ]
    if targets := by_column(_list_targets):
        notes.append(f"Targets: {targets}.")
    if shortfall := by_column(_describe_label_shortfall):
        notes.append(f"Some runs had fewer labels than were asked for: {shortfall}.")
    if any(cell.num_seeds < cell.num_planned_seeds for cell in cells):
        notes.append("(m/n): only m of n seeds have finished on every target; the others are not counted.")
    if uncounted := by_column(_list_uncounted_runs):
        notes.append(
            f"These runs are not counted, because their seed lacks another target (--per-seed shows them): {uncounted}."
        )
    if collapsed := by_column(_list_collapsed_runs):
        notes.append(f"These runs are counted, but predict only one class: {collapsed}.")
    notes += [note for column in columns for note in leakage_notes(column)]
    if overrides := by_column(lambda column: ", ".join(_column_overrides(column))):
        notes.append(f"† Differs from the paper's settings: {overrides}.")
    for row in row_names(columns):
        if row_overrides := _row_overrides(row, columns):
            notes.append(f"† {row}: {', '.join(row_overrides)}.")
    if any(map(_has_generated_splits, columns)):
        notes.append("‡ The splits were generated. If the benchmark has published splits, they may differ from these.")
    return notes


def leakage_notes(column: Column) -> list[str]:
    """Return the warning of possible data leakage that every table of this column's accuracies carries, if any."""
    if runs := _list_runs(column, lambda _, run: run.overlap_unknown):
        return [f"The initial weights of these runs may have been trained on the evaluation images: {runs}."]
    return []


def selection_notes(report: Report) -> list[str]:
    """Return the notes on how the report's runs were selected. There are none without model selection."""
    notes = []
    if report.rule == "oracle":
        notes.append(
            "Oracle model selection: each run is its method's best on the whole target, so these accuracies are "
            "optimistic."
        )
    elif report.rule:
        counts = [pick.result.num_val_labels or 0 for pick in report.picks]
        labels = _describe_range(counts) if min(counts) else "their"  # an older result does not record the number
        notes.append(
            "Model selection by training-domain validation: each run has its method's best mean accuracy on the "
            f"sources at the last step, measured on {labels} held-out labels."
        )
    if report.unfinished:
        notes.append(unfinished_runs_note(report))
    return notes


def unfinished_runs_note(report: Report) -> str:
    """Return the note that names the runs that model selection could not consider."""
    return f"These runs failed or are missing, so they could not be selected: {'; '.join(report.unfinished)}."


def column_heading(column: Column, table_columns: Sequence[Column]) -> str:
    """Return a column's title, with its number of labels if another column of the table has the same title.

    That happens when label budgets round to the same number per class, or when runs have fewer source domains.
    """
    is_unique = sum(other.title == column.title for other in table_columns) == 1
    return column.title if is_unique else f"{column.title}, {column.num_labeled} labels"


def column_marks(column: Column) -> str:
    """Return the footnote marks of a column's heading: "†" for overrides, and "‡" for generated splits."""
    return ("†" if _column_overrides(column) else "") + ("‡" if _has_generated_splits(column) else "")


def marked_row_name(row: str, columns: Iterable[Column]) -> str:
    """Return a row's name, followed by "†" if it has overrides of its own in any of the columns."""
    return f"{row}†" if _row_overrides(row, columns) else row


def describe_overrides(run: ReportedRun, keys: Collection[str]) -> list[str]:
    """Return a "KEY value" text for each of the given keys in which a run overrides the paper's settings."""
    # The precision is among every run's settings, and has its own note.
    return [
        f"{short_key(key)} {value}" for key, value in run.settings.items() if key in keys and key != "TRAIN.PRECISION"
    ]


def _describe_label_shortfall(column: Column) -> str:
    """Return how many labels the runs had, such as "18 of 300", or an empty string if they met the budget."""
    if not column.is_short_of_labels:
        return ""
    return f"{_describe_range([run.num_labels_used for run in column.runs])} of {column.num_labeled:,}"


def _describe_range(counts: Sequence[int]) -> str:
    """Return "18" if all the counts are 18, and otherwise their range, such as "18 to 24"."""
    low, high = min(counts), max(counts)
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def _row_overrides(row: str, columns: Iterable[Column]) -> list[str]:
    """Return the overrides of a row that are not those of its whole column."""
    overrides: set[str] = set()
    for column in columns:
        for run in column.rows.get(row, {}).values():
            overrides.update(describe_overrides(run, run.settings.keys() - column.shared_keys))
    return sorted(overrides)


def _column_overrides(column: Column) -> list[str]:
    """Return how a whole column differs from the paper's protocol: its settings, targets and sources."""
    overrides = describe_overrides(column.runs[0], column.shared_keys)
    benchmark = BENCHMARKS.get(column.dataset)
    if benchmark and set(column.targets) != set(benchmark.domains):
        overrides.append(f"only {', '.join(column.targets)} as target")
    if benchmark and column.sources:
        overrides.append(f"only {', '.join(column.sources)} as source")
    return overrides


def _has_generated_splits(column: Column) -> bool:
    return any(run.has_generated_split for run in column.runs)


def _list_targets(column: Column) -> str:
    """List the targets of a user's dataset, whose mean may be over any of its domains. A benchmark's are known."""
    return ", ".join(column.targets) if column.measure == TARGET_ACCURACY and column.dataset not in BENCHMARKS else ""


def _list_uncounted_runs(column: Column) -> str:
    return _list_runs(column, lambda row, run: run.seed not in column.seed_means(row))


def _list_collapsed_runs(column: Column) -> str:
    return _list_runs(column, lambda _, run: run.predicts_only is not None)


def _list_runs(column: Column, matches: Callable[[str, ReportedRun], bool]) -> str:
    """List the runs for which `matches(row, run)` is true, as in "ERM, seed 1 (photo, sketch); ERM, seed 2 (photo)"."""
    entries = []
    for row in row_names([column]):
        for seed in column.seeds:
            targets = sorted(run.target for run in column.rows[row].values() if run.seed == seed and matches(row, run))
            if targets:
                entries.append(f"{row}, seed {seed} ({', '.join(targets)})")
    return "; ".join(entries)
