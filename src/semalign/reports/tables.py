"""Build the tables of a report: accuracies, gaps to the paper, paired differences, timings and selected points."""

import statistics
from collections.abc import Callable, Iterator, Sequence

from semalign.reports import paper
from semalign.reports.columns import Column, Report, qualify_budget, row_names
from semalign.reports.load import ALL_LABELS, TARGET_ACCURACY
from semalign.reports.notes import (
    accuracy_notes,
    column_heading,
    column_marks,
    leakage_notes,
    marked_row_name,
    selection_notes,
)
from semalign.reports.selection import RULES
from semalign.reports.statistics import CONFIDENCE, Summary, summarize
from semalign.utils.tables import BEST, TIED_WITH_BEST, Table

_EMPTY_CELL = "–"
_MIN_SEEDS_FOR_INTERVAL = 3
_EMPHASIS_LEGEND = (
    f"Bold: the best mean. Underlined: the {CONFIDENCE:.0%} paired t confidence interval of its difference from the "
    "best contains zero (this needs at least three seeds)."
)

# What one column of a printed table averages over: some columns of the report, and some targets (empty for all).
_Scope = tuple[Sequence[Column], Sequence[str]]


def main_tables(report: Report, baseline: str) -> Iterator[Table]:
    """Yield the main tables for each label budget: the accuracies, the gaps to the paper, and the paired differences.

    A table of gaps or differences that would be empty is left out.

    Args:
        report: The report.
        baseline: The row that paired differences are taken from.
    """
    by_budget = sorted(
        report.columns, key=lambda column: (column.num_labeled == ALL_LABELS, column.runs[0].labels_per_class)
    )
    for measure, budget in dict.fromkeys((column.measure, column.budget) for column in by_budget):
        columns = [column for column in report.columns if (column.measure, column.budget) == (measure, budget)]
        yield from _budget_tables(report, columns, baseline)


def target_table(column: Column, title_suffix: str) -> Table:
    """Return the table of each row's accuracy on each target. `title_suffix` comes from `selection_suffix`."""
    target_sets = _target_sets(column)
    names = row_names([column])
    rows = [[row, *(_accuracy_cell(summarize(row, [column], targets)) for _, targets in target_sets)] for row in names]
    ranked = [row for row in names if row not in column.references]
    emphasis = _emphasis(ranked, [([column], targets) for _, targets in target_sets])
    title = f"Each target: {_describe_column(column)}{title_suffix}"
    header = ["Method", *(heading for heading, _ in target_sets)]
    return Table(title, header, rows, leakage_notes(column), len(column.references), emphasis, _EMPHASIS_LEGEND)


def seed_table(column: Column, title_suffix: str) -> Table:
    """Return the table of every run's accuracy, by row, seed and target. `title_suffix` is as in `target_table`."""
    target_sets = _target_sets(column)
    rows = []
    for row in row_names([column]):
        seed_means = [column.seed_means(row, targets) for _, targets in target_sets]
        for seed in column.seeds:
            cells = [f"{means[seed]:.1f}" if seed in means else _EMPTY_CELL for means in seed_means]
            rows.append([row, str(seed), *cells])
    header = ["Method", "Seed", *(heading for heading, _ in target_sets)]
    return Table(f"Each run: {_describe_column(column)}{title_suffix}", header, rows, leakage_notes(column))


def time_table(column: Column, baseline: str) -> Table:
    """Return the table of each row's time per epoch and its overhead over the baseline, as in the paper's Table 3.

    The length of an epoch depends on the target, so the overhead compares only runs with the same target, seed and
    device.
    """
    baseline_runs = column.rows.get(baseline, {})
    rows = []
    for row in row_names([column]):
        runs = column.rows[row]
        ratios = [
            run.epoch_seconds / baseline_runs[key].epoch_seconds
            for key, run in runs.items()
            if key in baseline_runs and baseline_runs[key].device == run.device
        ]
        seconds = statistics.fmean(run.epoch_seconds for run in runs.values())
        overhead = f"{statistics.fmean(ratios) - 1:+.0%}" if ratios else _EMPTY_CELL
        paper_overhead = _EMPTY_CELL
        if row in paper.EPOCH_SECONDS and baseline in paper.EPOCH_SECONDS:
            paper_overhead = f"{paper.EPOCH_SECONDS[row] / paper.EPOCH_SECONDS[baseline] - 1:+.0%}"
        rows.append([row, f"{seconds:.1f}", overhead, paper_overhead])
    header = ["Method", "Seconds an epoch", f"Over {baseline}", "In the paper"]
    devices = "; ".join(sorted({run.device for run in column.runs}))
    return Table(f"Time: {_title_and_budget(column)}", header, rows, [f"Measured on: {devices}."])


def selection_table(report: Report) -> Table:
    """Return the table of the hyperparameters that model selection chose for each row, target and seed."""
    picks = {pick.result.path: pick for pick in report.picks}
    rows = []
    for column in report.columns:
        for row in row_names([column]):
            for (target, seed), run in sorted(column.rows[row].items()):
                pick = picks[run.path]
                outcome = [pick.point, str(pick.num_candidates), f"{pick.score:.1f}"]
                rows.append([_title_and_budget(column), row, target, str(seed), *outcome])
    score_heading = "On the target" if report.rule == "oracle" else "On the sources"
    header = ["Column", "Method", "Target", "Seed", "Picked", "Out of", score_heading]
    first = 0 if len(report.columns) > 1 else 1  # a report with one column need not name it
    return Table(f"The points{selection_suffix(report)}", header[first:], [row[first:] for row in rows])


def selection_suffix(report: Report) -> str:
    """Return what model selection adds to a title, such as ", selected on the sources", or "" if there was none."""
    return f", {RULES[report.rule]}" if report.rule else ""


def _budget_tables(report: Report, columns: Sequence[Column], baseline: str) -> Iterator[Table]:
    """Yield the main tables of the columns that have one measure and one label budget."""
    measure = columns[0].measure
    subtitle = qualify_budget(columns[0].budget, columns) + selection_suffix(report)
    # Each printed column covers one column of the report, except for the average over distinct datasets.
    groups: dict[str, Sequence[Column]] = {column_heading(column, columns): [column] for column in columns}
    if len({column.dataset for column in columns}) == len(columns) > 1:
        groups["Average"] = columns
    header = ["Method"]
    header += [heading + (column_marks(group[0]) if len(group) == 1 else "") for heading, group in groups.items()]
    summaries = {row: [summarize(row, group, (), baseline) for group in groups.values()] for row in row_names(columns)}
    cells = [summary for row_summaries in summaries.values() for summary in row_summaries]
    references = {row for column in columns for row in column.references}
    ranked = [row for row in summaries if row not in references]

    def format_rows(names: Sequence[str], format_cell: Callable[[Summary], str]) -> list[list[str]]:
        return [[marked_row_name(row, columns), *map(format_cell, summaries[row])] for row in names]

    rows = format_rows(list(summaries), _accuracy_cell)
    notes = accuracy_notes(columns, cells) + selection_notes(report)
    emphasis = _emphasis(ranked, [(group, ()) for group in groups.values()])
    yield Table(f"{measure} (%), {subtitle}", header, rows, notes, len(references), emphasis, _EMPHASIS_LEGEND)

    leakage = [note for column in columns for note in leakage_notes(column)]
    if rows := _without_empty_rows(format_rows(ranked, _gap_cell)):
        yield Table(f"The paper's accuracy (our gap to it), {subtitle}", header, rows, leakage)
    if rows := _without_empty_rows(format_rows(ranked, _difference_cell)):
        in_measure = "" if measure == TARGET_ACCURACY else f" in {measure.lower()}"
        title = f"Paired difference from {baseline}{in_measure}, {subtitle}"
        yield Table(title, header, rows, _difference_notes(cells) + leakage)


def _without_empty_rows(rows: list[list[str]]) -> list[list[str]]:
    return [row for row in rows if set(row[1:]) != {_EMPTY_CELL}]


def _emphasis(ranked: list[str], scopes: Sequence[_Scope]) -> dict[tuple[int, int], str]:
    """Return the cells to emphasise, by row and column index.

    In each printed column, those are the best mean, and the rows whose paired t confidence interval against the best
    contains zero.
    """
    emphasis = {}
    for index, (columns, targets) in enumerate(scopes, start=1):  # column 0 holds the names of the rows
        means = {row: mean for row in ranked if (mean := summarize(row, columns, targets).mean) is not None}
        best = max(means, key=means.__getitem__, default="")
        for row in means:
            difference = summarize(row, columns, targets, best).difference
            if means[row] == means[best]:
                emphasis[ranked.index(row), index] = BEST
            elif (
                difference
                and difference.num_seeds >= _MIN_SEEDS_FOR_INTERVAL
                and abs(difference.mean) <= (difference.margin or 0)
            ):
                emphasis[ranked.index(row), index] = TIED_WITH_BEST
    return emphasis


def _target_sets(column: Column) -> list[tuple[str, list[str]]]:
    """Return the heading and targets of each printed column: each target alone, then the mean of several."""
    single = [(target, [target]) for target in column.targets]
    return [*single, ("Mean", column.targets)] if len(single) > 1 else single


def _title_and_budget(column: Column) -> str:
    return f"{column.title}, {qualify_budget(column.budget, [column])}"


def _describe_column(column: Column) -> str:
    measure = "" if column.measure == TARGET_ACCURACY else f", {column.measure.lower()}"
    return _title_and_budget(column) + measure


def _accuracy_cell(summary: Summary) -> str:
    """Format a cell as in "82.0 ± 2.2", followed by "(3/4)" if only three of four seeds are complete."""
    text = _EMPTY_CELL if summary.mean is None else f"{summary.mean:.1f}"
    if summary.std is not None:
        text += f" ± {summary.std:.1f}"
    if summary.num_seeds < summary.num_planned_seeds:
        text += f" ({summary.num_seeds}/{summary.num_planned_seeds})"
    return text


def _gap_cell(summary: Summary) -> str:
    """Format a cell as in "81.8 (+0.2)": the paper's accuracy, and the measured mean minus it."""
    if summary.gap_to_paper is None:
        return _EMPTY_CELL
    return f"{summary.paper_accuracy:.1f} ({summary.gap_to_paper:+.1f})"


def _difference_cell(summary: Summary) -> str:
    """Format a cell as in "+9.0 [+6.5, +11.5] (+8.0 to +10.0)": the mean, its confidence interval, and the range."""
    difference = summary.difference
    if not difference:
        return _EMPTY_CELL
    text = f"{difference.mean:+.1f}"
    if difference.margin is not None and difference.num_seeds >= _MIN_SEEDS_FOR_INTERVAL:
        text += f" [{difference.mean - difference.margin:+.1f}, {difference.mean + difference.margin:+.1f}]"
    if difference.min < difference.max:
        text += f" ({difference.min:+.1f} to {difference.max:+.1f})"
    return text


def _difference_notes(cells: Sequence[Summary]) -> list[str]:
    """Return the note that explains whichever brackets the table of paired differences has."""
    differences = [cell.difference for cell in cells if cell.difference]
    sentences = []
    if any(difference.num_seeds >= _MIN_SEEDS_FOR_INTERVAL for difference in differences):
        sentences.append(f"Square brackets give the {CONFIDENCE:.0%} paired t confidence interval over seeds.")
    if any(difference.min < difference.max for difference in differences):
        sentences.append("Round brackets give the range of the differences between runs with the same target and seed.")
    return [" ".join(sentences)] if sentences else []
