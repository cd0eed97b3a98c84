"""The paper's tables, from columns of results."""

import statistics
from collections.abc import Callable, Iterator, Sequence

from semalign.reports import paper
from semalign.reports.columns import Column, Report, row_names
from semalign.reports.load import ALL_LABELS, TARGET
from semalign.reports.notes import heading_of, marked_row, marks_of, notes_on, notes_on_overlap, notes_on_selection
from semalign.reports.selection import RULES
from semalign.reports.statistics import CONFIDENCE, Summary, summarize
from semalign.utils.tables import BEST, TIED_WITH_BEST, Table

_NOTHING = "–"
_SEEDS_FOR_AN_INTERVAL = 3
_LEGEND = (
    f"Bold: the best. Underlined: its gap to the best lies inside their paired {CONFIDENCE:.0%} interval, "
    "which takes three seeds."
)


def main_tables(report: Report, baseline: str) -> Iterator[Table]:
    """For each label budget: the accuracies, the gap to the paper, and the gain over the baseline."""
    columns = report.columns
    by_budget = sorted(
        columns, key=lambda column: (column.num_labeled == ALL_LABELS, column.results[0].labels_per_class)
    )
    for measure, budget in dict.fromkeys((column.measure, column.budget) for column in by_budget):
        group = [column for column in columns if (column.measure, column.budget) == (measure, budget)]
        spans = {heading_of(column, group): [column] for column in group}
        if len({column.dataset for column in group}) == len(group) > 1:
            spans["Average"] = group
        summaries = {row: [summarize(row, span, (), baseline) for span in spans.values()] for row in row_names(group)}
        header = ["Method", *(name + (marks_of(span[0]) if len(span) == 1 else "") for name, span in spans.items())]
        subject, of_what = budget + selection_suffix(report), "" if measure == TARGET else f" in {measure.lower()}"
        references = {row for column in group for row in column.references}
        cells = [each for row in summaries.values() for each in row]
        rows = [[marked_row(row, group), *map(_accuracy, each)] for row, each in summaries.items()]
        notes = notes_on(group, cells) + notes_on_selection(report)
        emphasis = _emphasis(
            [row for row in summaries if row not in references], [(span, ()) for span in spans.values()]
        )
        yield Table(f"{measure} (%), {subject}", header, rows, notes, len(references), emphasis, _LEGEND)
        overlap = [note for column in group for note in notes_on_overlap(column)]
        comparisons: list[tuple[str, Callable[[Summary], str], list[str]]] = [
            ("The paper's accuracy (our gap to it)", _gap, []),
            (f"Paired difference from {baseline}{of_what}", _difference, _notes_on_gains(cells)),
        ]
        for title, show, notes in comparisons:
            rows = [[marked_row(row, group), *map(show, summaries[row])] for row in summaries if row not in references]
            if rows := [row for row in rows if set(row[1:]) != {_NOTHING}]:
                yield Table(f"{title}, {subject}", header, rows, notes + overlap)


def selection_suffix(report: Report) -> str:
    """For a title."""
    return f", {RULES[report.rule]}" if report.rule else ""


def picks_table(report: Report) -> Table:
    """What was chosen for each run of the tables."""
    picks = {pick.result.path: pick for pick in report.picks}
    rows = [
        [f"{column.title}, {column.budget}", row, target, str(seed), pick.point, str(pick.rivals), f"{pick.score:.1f}"]
        for column in report.columns
        for row in row_names([column])
        for (target, seed), run in sorted(column.rows[row].items())
        if (pick := picks[run.path])
    ]
    score = "On the target" if report.rule == "oracle" else "On the sources"
    header = ["Column", "Method", "Target", "Seed", "Picked", "Out of", score]
    first = 0 if len(report.columns) > 1 else 1
    return Table(f"The points{selection_suffix(report)}", header[first:], [row[first:] for row in rows])


def _emphasis(ranked: list[str], spans: Sequence[tuple[Sequence[Column], Sequence[str]]]) -> dict[tuple[int, int], str]:
    """In each column the best row, and those whose paired interval from it holds zero."""
    emphasis = {}
    for place, (columns, targets) in enumerate(spans, start=1):
        means = {row: mean for row in ranked if (mean := summarize(row, columns, targets).mean) is not None}
        best = max(means, key=means.__getitem__, default="")
        for row in means:
            gain = summarize(row, columns, targets, best).gain
            if means[row] == means[best]:
                emphasis[ranked.index(row), place] = BEST
            elif gain and gain.paired_seeds >= _SEEDS_FOR_AN_INTERVAL and abs(gain.difference) <= (gain.margin or 0):
                emphasis[ranked.index(row), place] = TIED_WITH_BEST
    return emphasis


def target_table(column: Column, selection: str) -> Table:
    spans = _spans_of_targets(column)
    rows = [[row, *(_accuracy(summarize(row, [column], span)) for _, span in spans)] for row in row_names([column])]
    ranked = [row for row in row_names([column]) if row not in column.references]
    emphasis = _emphasis(ranked, [([column], span) for _, span in spans])
    title, header = f"Each target: {_subject(column)}{selection}", ["Method", *(name for name, _ in spans)]
    return Table(title, header, rows, notes_on_overlap(column), len(column.references), emphasis, _LEGEND)


def seed_table(column: Column, selection: str) -> Table:
    spans, rows = _spans_of_targets(column), []
    for row in row_names([column]):
        means = [column.seed_means(row, span) for _, span in spans]
        for seed in column.seeds:
            rows.append([row, str(seed), *(f"{each[seed]:.1f}" if seed in each else _NOTHING for each in means)])
    header = ["Method", "Seed", *(name for name, _ in spans)]
    return Table(f"Each run: {_subject(column)}{selection}", header, rows, notes_on_overlap(column))


def _spans_of_targets(column: Column) -> list[tuple[str, list[str]]]:
    each = [(target, [target]) for target in column.targets]
    return [*each, ("Mean", column.targets)] if len(each) > 1 else each


def time_table(column: Column, baseline: str) -> Table:
    """Table 3. An epoch's length depends on the target, so an overhead compares like runs only."""
    peers, printed, rows = column.rows.get(baseline, {}), paper.EPOCH_SECONDS, []
    for row in row_names([column]):
        runs = column.rows[row]
        ratios = [
            run.epoch_seconds / peers[place].epoch_seconds
            for place, run in runs.items()
            if place in peers and peers[place].device == run.device
        ]
        seconds = statistics.fmean(run.epoch_seconds for run in runs.values())
        overhead = f"{statistics.fmean(ratios) - 1:+.0%}" if ratios else _NOTHING
        papers = f"{printed[row] / printed[baseline] - 1:+.0%}" if {row, baseline} <= printed.keys() else _NOTHING
        rows.append([row, f"{seconds:.1f}", overhead, papers])
    header = ["Method", "Seconds an epoch", f"Over {baseline}", "In the paper"]
    devices = "; ".join(sorted({result.device for result in column.results}))
    return Table(f"Time: {column.title}, {column.budget}", header, rows, [f"Measured on: {devices}."])


def _subject(column: Column) -> str:
    return f"{column.title}, {column.budget}" + ("" if column.measure == TARGET else f", {column.measure.lower()}")


def _accuracy(summary: Summary) -> str:
    text = _NOTHING if summary.mean is None else f"{summary.mean:.1f}"
    text += "" if summary.deviation is None else f" ± {summary.deviation:.1f}"
    if summary.seeds < summary.planned_seeds:
        text += f" ({summary.seeds}/{summary.planned_seeds})"
    return text


def _gap(summary: Summary) -> str:
    return _NOTHING if summary.gap is None else f"{summary.paper:.1f} ({summary.gap:+.1f})"


def _difference(summary: Summary) -> str:
    if not (gain := summary.gain):
        return _NOTHING
    text = f"{gain.difference:+.1f}"
    if gain.margin is not None and gain.paired_seeds >= _SEEDS_FOR_AN_INTERVAL:
        text += f" [{gain.difference - gain.margin:+.1f}, {gain.difference + gain.margin:+.1f}]"
    return text + (f" ({gain.least:+.1f} to {gain.greatest:+.1f})" if gain.least < gain.greatest else "")


def _notes_on_gains(cells: Sequence[Summary]) -> list[str]:
    gains, notes = [cell.gain for cell in cells if cell.gain], []
    if any(gain.paired_seeds >= _SEEDS_FOR_AN_INTERVAL for gain in gains):
        notes.append(f"In square brackets, the {CONFIDENCE:.0%} interval over seeds.")
    if any(gain.least < gain.greatest for gain in gains):
        notes.append("In round brackets, the range over pairs of runs with the same target and seed.")
    return [" ".join(notes)] if notes else []
