"""The paper's tables, from columns of results."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field

from semalign import escaping
from semalign.data.benchmarks import BENCHMARKS
from semalign.study import paper
from semalign.study.result_files import ALL_LABELS, TARGET, Result
from semalign.study.results import Column, short_key
from semalign.study.summary import CONFIDENCE, Summary, summarize

_NOTHING = "–"
_SEEDS_FOR_AN_INTERVAL = 3
_CSV_COLUMNS = (
    *("method", "dataset", "num_labeled", "target", "seed"),
    *("mean", "deviation", "seeds", "planned_seeds", "paper", "gap", "difference", "margin"),
    *("precision", "splits", "departures", "epoch_seconds", "column", "measure", "least", "greatest", "paired_seeds"),
)


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)

    def render(self, style: str) -> str:
        body = escaping.table(self.header, self.rows, style)
        if style == "latex":
            footer = "".join(f"\n\\par {escaping.for_latex(note)}" for note in self.notes)
            return (
                f"\\begin{{table}}[!htp]\n\\centering\\small\n\\caption{{{escaping.for_latex(self.title)}}}\n{body}\n"
                f"\\par\\medskip\\raggedright\\footnotesize{footer}\n\\end{{table}}"
            )
        if style == "markdown":
            title, *notes = map(escaping.for_markdown, [self.title, *self.notes])
            return "\n\n".join([f"**{title}**", body, *notes])
        title, *notes = map(escaping.for_terminal, [self.title, *self.notes])
        return "\n".join([title, body, *notes])


def main_tables(columns: Sequence[Column], baseline: str) -> Iterator[Table]:
    """For each label budget: the accuracies, the gap to the paper, and the gain over the baseline."""
    by_budget = sorted(
        columns, key=lambda column: (column.num_labeled == ALL_LABELS, column.results[0].labels_per_class)
    )
    for measure, budget in dict.fromkeys((column.measure, column.budget) for column in by_budget):
        group = [column for column in columns if (column.measure, column.budget) == (measure, budget)]
        spans = {_heading(column, group): [column] for column in group}
        if len({column.dataset for column in group}) == len(group) > 1:
            spans["Average"] = group
        summaries = {row: [summarize(row, span, (), baseline) for span in spans.values()] for row in _rows_of(group)}
        header = ["Method", *(name + (_marks(span[0]) if len(span) == 1 else "") for name, span in spans.items())]
        of_what = "" if measure == TARGET else f" in {measure.lower()}"
        cells = [each for row in summaries.values() for each in row]
        contents: list[tuple[str, Callable[[Summary], str], list[str]]] = [
            (f"{measure} (%)", _accuracy, _notes(group, cells)),
            ("The paper's accuracy (our gap to it)", _gap, []),
            (f"Paired difference from {baseline}{of_what}", _difference, _notes_on_gains(cells)),
        ]
        for title, show, notes in contents:
            rows = [[_marked_row(row, group), *map(show, each)] for row, each in summaries.items()]
            if rows := [row for row in rows if set(row[1:]) != {_NOTHING}]:
                yield Table(f"{title}, {budget}", header, rows, notes)


def target_table(column: Column) -> Table:
    spans = _spans_of_targets(column)
    rows = [[row, *(_accuracy(summarize(row, [column], span)) for _, span in spans)] for row in _rows_of([column])]
    return Table(f"Each target: {_subject(column)}", ["Method", *(name for name, _ in spans)], rows)


def seed_table(column: Column) -> Table:
    spans, rows = _spans_of_targets(column), []
    for row in _rows_of([column]):
        means = [column.seed_means(row, span) for _, span in spans]
        for seed in column.seeds:
            rows.append([row, str(seed), *(f"{each[seed]:.1f}" if seed in each else _NOTHING for each in means)])
    return Table(f"Each run: {_subject(column)}", ["Method", "Seed", *(name for name, _ in spans)], rows)


def _spans_of_targets(column: Column) -> list[tuple[str, list[str]]]:
    each = [(target, [target]) for target in column.targets]
    return [*each, ("Mean", column.targets)] if len(each) > 1 else each


def time_table(column: Column, baseline: str) -> Table:
    """Table 3. An epoch's length depends on the target, so an overhead compares like runs only."""
    peers, printed, rows = column.rows.get(baseline, {}), paper.EPOCH_SECONDS, []
    for row in _rows_of([column]):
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


def as_csv(columns: Sequence[Column], baseline: str, *, per_target: bool, per_seed: bool) -> str:
    """One row for each cell, with plain numbers."""
    rows: list[dict[str, object]] = []
    for column in columns:
        for row in _rows_of([column]):
            runs, facts = column.rows[row], _facts_of(row, column)
            for targets in [[], *([target] for target in column.targets if per_target)]:
                summary = summarize(row, [column], targets, baseline)
                figures = asdict(summary) | {"gap": summary.gap} | (asdict(summary.gain) if summary.gain else {})
                rows.append(facts | figures | {"target": " ".join(targets or column.targets), "seed": "all"})
            for target, seed in sorted(runs) if per_seed else []:
                rows.append(facts | {"target": target, "seed": seed, "mean": runs[target, seed].accuracy})
    cells = ([row.get(name) for name in _CSV_COLUMNS] for row in rows)
    return escaping.as_csv(_CSV_COLUMNS, ([round(c, 3) if isinstance(c, float) else c for c in row] for row in cells))


def _facts_of(row: str, column: Column) -> dict[str, object]:
    runs = list(column.rows[row].values())
    return {
        "method": row,
        "dataset": column.dataset,
        "num_labeled": column.num_labeled,
        "precision": runs[0].settings["TRAIN.PRECISION"],
        "splits": "generated" if any(run.is_generated for run in runs) else "found",
        "departures": "; ".join(_departures(runs[0], lambda _: True)),
        "epoch_seconds": round(statistics.fmean(run.epoch_seconds for run in runs), 2),
        "column": column.title,
        "measure": column.measure,
    }


def _heading(column: Column, group: Sequence[Column]) -> str:
    """Budgets that round alike, or runs with fewer sources, can give two columns of one title."""
    is_unique = sum(each.title == column.title for each in group) == 1
    return column.title if is_unique else f"{column.title}, {column.num_labeled} labels"


def _subject(column: Column) -> str:
    return f"{column.title}, {column.budget}" + ("" if column.measure == TARGET else f", {column.measure.lower()}")


def _rows_of(columns: Iterable[Column]) -> list[str]:
    return sorted({row for column in columns for row in column.rows}, key=paper.place_of)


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


def _departures(result: Result, is_wanted: Callable[[str], bool]) -> list[str]:
    settings = result.settings.items()
    return [f"{short_key(key)} {value}" for key, value in settings if is_wanted(key) and key != "TRAIN.PRECISION"]


def _own_settings(row: str, columns: Iterable[Column]) -> list[str]:
    found: set[str] = set()
    for column in columns:
        own_keys = {key for run in column.results for key in run.settings} - column.shared_keys
        for run in column.rows.get(row, {}).values():
            found.update(_departures(run, own_keys.__contains__))
    return sorted(found)


def _protocol_departures(column: Column) -> list[str]:
    found = _departures(column.results[0], column.shared_keys.__contains__)
    benchmark = BENCHMARKS.get(column.dataset)
    if benchmark and set(column.targets) != set(benchmark.domains):
        found.append(f"only {', '.join(column.targets)} as target")
    if benchmark and column.sources:
        found.append(f"only {', '.join(column.sources)} as source")
    return found


def _runs_where(column: Column, holds: Callable[[str, Result], bool]) -> str:
    """By row and seed, with the targets."""
    return "; ".join(
        f"{row}, seed {seed} ({', '.join(targets)})"
        for row in _rows_of([column])
        for seed in column.seeds
        if (targets := sorted(t for (t, s), run in column.rows[row].items() if s == seed and holds(row, run)))
    )


def _marks(column: Column) -> str:
    departs = "†" if _protocol_departures(column) else ""
    generated = "‡" if any(result.is_generated for result in column.results) else ""
    return departs + generated


def _marked_row(row: str, columns: Iterable[Column]) -> str:
    return f"{row}†" if _own_settings(row, columns) else row


def _notes(columns: Sequence[Column], cells: Sequence[Summary]) -> list[str]:
    def by_column(text_of: Callable[[Column], str]) -> str:
        texts = {_heading(column, columns): text_of(column) for column in columns}
        if len(set(texts.values())) == 1:
            return text_of(columns[0])
        return "; ".join(f"{title}: {text}" for title, text in texts.items() if text)

    notes = [
        "Mean ± standard deviation, over seeds, of each seed's mean across targets. "
        f"Seeds: {by_column(lambda column: ', '.join(map(str, column.seeds)))}. "
        f"Precision: {by_column(lambda column: column.results[0].settings['TRAIN.PRECISION'])}."
    ]
    if any(cell.seeds < cell.planned_seeds for cell in cells):
        notes.append("(m/n): only m of n seeds have finished on every target; the others are not counted.")
    if uncounted := by_column(
        lambda column: _runs_where(column, lambda row, run: run.seed not in column.seed_means(row))
    ):
        notes.append(f"Left out, as their seed lacks another target (--per-seed shows them): {uncounted}.")
    if collapsed := by_column(lambda column: _runs_where(column, lambda _, run: run.predicts_only is not None)):
        notes.append(f"Counted, but predicting one class only: {collapsed}.")
    if protocol := by_column(lambda column: ", ".join(_protocol_departures(column))):
        notes.append(f"† Not at the paper's settings: {protocol}.")
    notes += [f"† {row}: {', '.join(own)}." for row in _rows_of(columns) if (own := _own_settings(row, columns))]
    if any("‡" in _marks(column) for column in columns):
        notes.append("‡ On generated splits, which may differ from the published ones.")
    return notes
