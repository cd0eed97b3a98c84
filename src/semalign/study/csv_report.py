"""A report as CSV, for other programs."""

import statistics
from dataclasses import asdict

from semalign import escaping
from semalign.study.notes import departures_of
from semalign.study.results import Column, Report, rows_of
from semalign.study.summary import summarize

CSV_COLUMNS = (
    *("method", "dataset", "num_labeled", "target", "seed"),
    *("mean", "deviation", "seeds", "planned_seeds", "paper", "gap", "difference", "margin"),
    *("precision", "splits", "departures", "epoch_seconds", "column", "measure", "least", "greatest", "paired_seeds"),
    *("reference", "selection", "point", "overlap_unknown"),
)


def as_csv(report: Report, baseline: str, *, per_target: bool, per_seed: bool) -> str:
    """One row for each cell, with plain numbers."""
    rows: list[dict[str, object]] = []
    points = {pick.result.path: pick.point for pick in report.picks}
    for column in report.columns:
        for row in rows_of([column]):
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
    return escaping.as_csv(CSV_COLUMNS, ([round(c, 3) if isinstance(c, float) else c for c in row] for row in cells))


def _facts_of(row: str, column: Column) -> dict[str, object]:
    runs = list(column.rows[row].values())
    return {
        "method": row,
        "dataset": column.dataset,
        "num_labeled": column.num_labeled,
        "precision": runs[0].settings["TRAIN.PRECISION"],
        "splits": "generated" if any(run.is_generated for run in runs) else "found",
        "departures": "; ".join(departures_of(runs[0], lambda _: True)),
        "epoch_seconds": round(statistics.fmean(run.epoch_seconds for run in runs), 2),
        "column": column.title,
        "measure": column.measure,
        "reference": row in column.references,
        "overlap_unknown": any(run.overlap_unknown for run in runs),
    }
