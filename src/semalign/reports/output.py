"""A report as CSV, for other programs.

The file of `report --output`, which takes the place of an earlier report and of nothing else.
"""

import re
import statistics
from dataclasses import asdict
from pathlib import Path

from semalign.errors import SemAlignError
from semalign.reports.columns import Column, Report, row_names
from semalign.reports.load import HELD_OUT, TARGET, TEST_PART
from semalign.reports.notes import describe_overrides
from semalign.reports.statistics import summarize
from semalign.utils.tables import format_csv

CSV_COLUMNS = (
    *("method", "dataset", "num_labeled", "target", "seed"),
    *("mean", "deviation", "seeds", "planned_seeds", "paper", "gap", "difference", "margin"),
    *("precision", "splits", "departures", "epoch_seconds", "column", "measure", "least", "greatest", "paired_seeds"),
    *("reference", "selection", "point", "overlap_unknown"),
)

_OPENING_BYTES = 1024
_CSV_HEADER = ",".join(CSV_COLUMNS[:7])  # later releases add columns after these
_BEFORE_A_TITLE = r"\*\*|\\begin\{table\}.*\n(\\.*\n)*\\caption\{"  # in Markdown, and in LaTeX
_TITLE = rf"({TARGET}|{HELD_OUT}|{TEST_PART}) \(\\?%\), "
_OPENING = re.compile(f"{_CSV_HEADER},|({_BEFORE_A_TITLE})?{_TITLE}")


def report_as_csv(report: Report, baseline: str, *, per_target: bool, per_seed: bool) -> str:
    """One row for each cell, with plain numbers."""
    rows: list[dict[str, object]] = []
    points = {pick.result.path: pick.point for pick in report.picks}
    for column in report.columns:
        for row in row_names([column]):
            runs, facts = column.rows[row], _facts_of(row, column) | {"selection": report.rule}
            for targets in [[], *([target] for target in column.targets if per_target)]:
                summary = summarize(row, [column], targets, baseline)
                figures = asdict(summary) | {"gap": summary.gap} | (asdict(summary.gain) if summary.gain else {})
                rows.append(facts | figures | {"target": " ".join(targets or column.targets), "seed": "all"})
            for target, seed in sorted(runs) if per_seed else []:
                run = runs[target, seed]
                rows.append(
                    facts | {"target": target, "seed": seed, "mean": run.accuracy, "point": points.get(run.path)}
                )
    cells = ([row.get(name) for name in CSV_COLUMNS] for row in rows)
    return format_csv(CSV_COLUMNS, ([round(c, 3) if isinstance(c, float) else c for c in row] for row in cells))


def _facts_of(row: str, column: Column) -> dict[str, object]:
    runs = list(column.rows[row].values())
    return {
        "method": row,
        "dataset": column.dataset,
        "num_labeled": column.num_labeled,
        "precision": runs[0].settings["TRAIN.PRECISION"],
        "splits": "generated" if any(run.is_generated for run in runs) else "found",
        "departures": "; ".join(describe_overrides(runs[0], lambda _: True)),
        "epoch_seconds": round(statistics.fmean(run.epoch_seconds for run in runs), 2),
        "column": column.title,
        "measure": column.measure,
        "reference": row in column.references,
        "overlap_unknown": any(run.overlap_unknown for run in runs),
    }


def refuse_other_file(path: Path) -> None:
    """A report is known by how it opens, in any of its formats. An empty file has nothing to lose."""
    if path.exists() and not (path.is_file() and _is_replaceable(path)):
        raise SemAlignError(f"{path} is not a report, and would be lost. Choose another --output.")


def _is_replaceable(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            opening = file.read(_OPENING_BYTES).decode("utf-8-sig", errors="replace")
    except OSError as error:
        raise SemAlignError(f"Cannot read {path}: {error.strerror}. Choose another --output.") from None
    return not opening or bool(_OPENING.match(opening))
