"""What a table must say beside its figures: seeds, missing runs, and departures from the paper."""

from collections.abc import Callable, Iterable, Sequence

from semalign.config.keys import short_key
from semalign.data.benchmarks import BENCHMARKS
from semalign.reports.columns import Column, Report, row_names
from semalign.reports.load import TARGET, ReportedRun
from semalign.reports.statistics import Summary


def heading_of(column: Column, group: Sequence[Column]) -> str:
    """Budgets that round alike, or runs with fewer sources, can give two columns of one title."""
    is_unique = sum(each.title == column.title for each in group) == 1
    return column.title if is_unique else f"{column.title}, {column.num_labeled} labels"


def describe_overrides(result: ReportedRun, is_wanted: Callable[[str], bool]) -> list[str]:
    settings = result.settings.items()
    return [f"{short_key(key)} {value}" for key, value in settings if is_wanted(key) and key != "TRAIN.PRECISION"]


def _own_settings(row: str, columns: Iterable[Column]) -> list[str]:
    found: set[str] = set()
    for column in columns:
        own_keys = {key for run in column.results for key in run.settings} - column.shared_keys
        for run in column.rows.get(row, {}).values():
            found.update(describe_overrides(run, own_keys.__contains__))
    return sorted(found)


def _protocol_departures(column: Column) -> list[str]:
    found = describe_overrides(column.results[0], column.shared_keys.__contains__)
    benchmark = BENCHMARKS.get(column.dataset)
    if benchmark and set(column.targets) != set(benchmark.domains):
        found.append(f"only {', '.join(column.targets)} as target")
    if benchmark and column.sources:
        found.append(f"only {', '.join(column.sources)} as source")
    return found


def _folders_targets(column: Column) -> str:
    """A benchmark's are known, but a folder's mean may be over any of its domains."""
    return ", ".join(column.targets) if column.measure == TARGET and column.dataset not in BENCHMARKS else ""


def _runs_where(column: Column, holds: Callable[[str, ReportedRun], bool]) -> str:
    """By row and seed, with the targets."""
    return "; ".join(
        f"{row}, seed {seed} ({', '.join(targets)})"
        for row in row_names([column])
        for seed in column.seeds
        if (targets := sorted(t for (t, s), run in column.rows[row].items() if s == seed and holds(row, run)))
    )


def notes_on_overlap(column: Column) -> list[str]:
    """Every table of accuracies carries this."""
    if runs := _runs_where(column, lambda _, run: run.overlap_unknown):
        return [f"The overlap of the scored images with what the first weights learnt from is unknown: {runs}."]
    return []


def marks_of(column: Column) -> str:
    departs = "†" if _protocol_departures(column) else ""
    generated = "‡" if any(result.is_generated for result in column.results) else ""
    return departs + generated


def marked_row(row: str, columns: Iterable[Column]) -> str:
    return f"{row}†" if _own_settings(row, columns) else row


def notes_on(columns: Sequence[Column], cells: Sequence[Summary]) -> list[str]:
    def by_column(text_of: Callable[[Column], str]) -> str:
        texts = {heading_of(column, columns): text_of(column) for column in columns}
        if len(set(texts.values())) == 1:
            return text_of(columns[0])
        return "; ".join(f"{title}: {text}" for title, text in texts.items() if text)

    notes = [
        "Mean ± standard deviation, over seeds, of each seed's mean across targets. "
        f"Seeds: {by_column(lambda column: ', '.join(map(str, column.seeds)))}. "
        f"Precision: {by_column(lambda column: column.results[0].settings['TRAIN.PRECISION'])}."
    ]
    if targets := by_column(_folders_targets):
        notes.append(f"Targets: {targets}.")
    if any(cell.seeds < cell.planned_seeds for cell in cells):
        notes.append("(m/n): only m of n seeds have finished on every target; the others are not counted.")
    if uncounted := by_column(
        lambda column: _runs_where(column, lambda row, run: run.seed not in column.seed_means(row))
    ):
        notes.append(f"Left out, as their seed lacks another target (--per-seed shows them): {uncounted}.")
    if collapsed := by_column(lambda column: _runs_where(column, lambda _, run: run.predicts_only is not None)):
        notes.append(f"Counted, but predicting one class only: {collapsed}.")
    notes += [note for column in columns for note in notes_on_overlap(column)]
    if protocol := by_column(lambda column: ", ".join(_protocol_departures(column))):
        notes.append(f"† Not at the paper's settings: {protocol}.")
    notes += [f"† {row}: {', '.join(own)}." for row in row_names(columns) if (own := _own_settings(row, columns))]
    if any("‡" in marks_of(column) for column in columns):
        notes.append("‡ On generated splits. Where a benchmark has published ones, they may differ.")
    return notes


def notes_on_selection(report: Report) -> list[str]:
    notes = []
    if report.rule == "oracle":
        notes.append("Each run is its method's best on the whole target, so these figures are optimistic.")
    elif report.rule:
        counts = sorted({pick.result.held_out_labels or 0 for pick in report.picks})
        labels = " to ".join(dict.fromkeys(f"{count:,}" for count in (counts[0], counts[-1]))) if counts[0] else "its"
        notes.append(
            f"Each run has the best mean accuracy on the sources, by {labels} held-out labels, at its last step."
        )
    if report.unfinished:
        notes.append(f"Failed or missing, and so in no selection: {'; '.join(report.unfinished)}.")
    return notes
