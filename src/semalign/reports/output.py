"""Format a report as CSV, and check that `report --output` overwrites nothing but an earlier report."""

import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from semalign.errors import SemAlignError
from semalign.reports.columns import Column, Report, row_names
from semalign.reports.load import HELD_OUT_ACCURACY, TARGET_ACCURACY, TEST_ACCURACY
from semalign.reports.notes import describe_overrides
from semalign.reports.statistics import Summary, summarize
from semalign.utils.tables import format_csv

# Other programs read these names, so they stay as they are. The functions below show what each column holds.
CSV_COLUMNS = (
    *("method", "dataset", "num_labeled", "target", "seed"),
    *("mean", "deviation", "seeds", "planned_seeds", "paper", "gap", "difference", "margin"),
    *("precision", "splits", "departures", "epoch_seconds", "column", "measure", "least", "greatest", "paired_seeds"),
    *("reference", "selection", "point", "overlap_unknown"),
)

# An earlier report is recognised by how it starts: with the CSV header, or with the title of its first table.
_START_BYTES = 1024
_CSV_HEADER = ",".join(CSV_COLUMNS[:7])  # releases differ in the columns after these
_TITLE_MARKUP = r"\*\*|\\begin\{table\}.*\n(\\.*\n)*\\caption\{"  # what precedes a title in Markdown, or in LaTeX
_TITLE = rf"({TARGET_ACCURACY}|{HELD_OUT_ACCURACY}|{TEST_ACCURACY}) \(\\?%\), "
_REPORT_START = re.compile(f"{_CSV_HEADER},|({_TITLE_MARKUP})?{_TITLE}")


def report_as_csv(report: Report, baseline: str, *, per_target: bool, per_seed: bool) -> str:
    """Format a report as CSV, with one line for each cell of its tables and numbers rounded to three decimals.

    Args:
        report: The report.
        baseline: The row that paired differences are taken from.
        per_target: Also write a line for each target, summarised over the seeds.
        per_seed: Also write a line for each run.

    Returns:
        The CSV text, with `CSV_COLUMNS` as its header. A value that does not apply is left empty.
    """
    records: list[dict[str, object]] = []
    points = {pick.result.path: pick.point for pick in report.picks}
    for column in report.columns:
        target_sets: list[Sequence[str]] = [()]  # the empty one stands for all targets
        if per_target:
            target_sets += [[target] for target in column.targets]
        for row in row_names([column]):
            common = _row_fields(row, column) | {"selection": report.rule}
            for targets in target_sets:
                fields = _summary_fields(summarize(row, [column], targets, baseline))
                records.append(common | fields | {"target": " ".join(targets or column.targets), "seed": "all"})
            if per_seed:
                records += [
                    common | {"target": target, "seed": seed, "mean": run.accuracy, "point": points.get(run.path)}
                    for (target, seed), run in sorted(column.rows[row].items())
                ]
    return format_csv(CSV_COLUMNS, ([_rounded(record.get(name)) for name in CSV_COLUMNS] for record in records))


def check_can_overwrite(path: Path) -> None:
    """Raise a `SemAlignError` unless `path` is new, an empty file, or an earlier report in any format."""
    if path.exists() and not (path.is_file() and _is_empty_or_report(path)):
        raise SemAlignError(f"{path} exists and is not a report, so it will not be replaced. Choose another --output.")


def _row_fields(row: str, column: Column) -> dict[str, object]:
    """Return the CSV fields that are the same on all lines of one row of a column."""
    runs = list(column.rows[row].values())
    return {
        "method": row,
        "dataset": column.dataset,
        "num_labeled": column.num_labeled,
        "precision": runs[0].settings["TRAIN.PRECISION"],
        "splits": "generated" if any(run.has_generated_split for run in runs) else "found",
        "departures": "; ".join(describe_overrides(runs[0], runs[0].settings)),
        "epoch_seconds": round(statistics.fmean(run.epoch_seconds for run in runs), 2),
        "column": column.title,
        "measure": column.measure,
        "reference": row in column.references,
        "overlap_unknown": any(run.overlap_unknown for run in runs),
    }


def _summary_fields(summary: Summary) -> dict[str, object]:
    """Return a cell's statistics under their CSV names."""
    fields: dict[str, object] = {
        "mean": summary.mean,
        "deviation": summary.std,
        "seeds": summary.num_seeds,
        "planned_seeds": summary.num_planned_seeds,
        "paper": summary.paper_accuracy,
        "gap": summary.gap_to_paper,
    }
    if difference := summary.difference:
        fields |= {
            "difference": difference.mean,
            "margin": difference.margin,
            "least": difference.min,
            "greatest": difference.max,
            "paired_seeds": difference.num_seeds,
        }
    return fields


def _rounded(value: object) -> object:
    return round(value, 3) if isinstance(value, float) else value


def _is_empty_or_report(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(_START_BYTES).decode("utf-8-sig", errors="replace")
    except OSError as error:
        raise SemAlignError(f"Cannot read {path}: {error.strerror}. Choose another --output.") from None
    return not start or bool(_REPORT_START.match(start))
