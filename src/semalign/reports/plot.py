"""Plot accuracy against one axis of a sweep, with a line for each method and a panel for each dataset."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from semalign.config.keys import SHARED_OPTIONS
from semalign.errors import SemAlignError
from semalign.figures.canvas import canvas, figure_text, fonts_for_names
from semalign.reports.columns import Column, qualify_budget, row_names
from semalign.reports.load import TARGET_ACCURACY, describe_settings
from semalign.reports.statistics import pooled_seed_means
from semalign.utils.files import atomic_file

_AXIS_LABELS = {
    "labels": "Labels for each class and source",
    "sources": "Source domains",
    "DATASET.LONG_TAIL": "Imbalance ratio (largest class / smallest)",
    "DATASET.WRONG_LABELS": "Label noise (fraction of wrong labels)",
}
_MARKERS = "osD^vPX"

Curve = dict[float, list[float]]  # for each x value, the mean accuracy of each seed


def write_plot(columns: Sequence[Column], axis: str, y_label: str, path: Path) -> None:
    """Plot each row's mean accuracy over seeds, with its standard deviation as error bars, and save the figure.

    Args:
        columns: The report's columns.
        axis: The x axis: "labels", "sources", or a config key whose values are numbers.
        y_label: The label of the y axis.
        path: The file to write. Its suffix decides the format.

    Raises:
        SemAlignError: If the axis is not numeric, or the runs do not vary along it.
    """
    panels = curves(columns, axis)
    rows = row_names(columns)
    references = {row for column in columns for row in column.references}
    x_label = _AXIS_LABELS.get(axis) or figure_text(axis, 60)
    with fonts_for_names([*panels, *rows]):
        figure, (axes,) = canvas(1, len(panels), 5.5, 4.2)
        lines = {}
        for panel, (title, curve_by_row) in zip(axes, panels.items(), strict=True):
            for row, curve in curve_by_row.items():
                means = [statistics.fmean(seed_means) for seed_means in curve.values()]
                stds = [statistics.pstdev(seed_means) for seed_means in curve.values()]
                style = _line_style(rows.index(row), is_reference=row in references)
                lines[row] = panel.errorbar(list(curve), means, stds, markersize=4, capsize=2, **style)
            _format_x_axis(panel, sorted({x for curve in curve_by_row.values() for x in curve}))
            panel.set(title=figure_text(title, 60), xlabel=x_label, ylabel=y_label)
        figure.legend(lines.values(), [figure_text(row, 40) for row in lines], loc="outside lower center", ncols=3)
        with atomic_file(path) as file:
            figure.savefig(file, format=path.suffix[1:], dpi=150)


def curves(columns: Sequence[Column], axis: str) -> dict[str, dict[str, Curve]]:
    """Return the data that `write_plot` draws, by the panel's title and then by row.

    Columns with the same x value, such as different choices of two source domains, are pooled. A seed then counts only
    if it is complete in all of them.
    """
    panels: dict[str, dict[float, list[Column]]] = defaultdict(lambda: defaultdict(list))
    for column in columns:
        panels[_panel_title(column, axis, columns)][_x_value(column, axis)].append(column)
    if all(len(columns_by_x) < 2 for columns_by_x in panels.values()):
        raise SemAlignError(f"These runs do not differ in {axis}. Name what the sweep varies with --over.")
    curves_by_panel = {}
    for title, columns_by_x in panels.items():
        rows = row_names(column for group in columns_by_x.values() for column in group)
        curves_by_panel[title] = {row: _curve(row, columns_by_x) for row in rows}
    return curves_by_panel


def _curve(row: str, columns_by_x: dict[float, list[Column]]) -> Curve:
    curve = {}
    for x, columns in sorted(columns_by_x.items()):
        # Weighting each column by its number of targets gives every run the same weight.
        if means := pooled_seed_means(row, columns, weights=[len(column.targets) for column in columns]):
            curve[x] = list(means.values())
    return curve


def _line_style(index: int, *, is_reference: bool) -> dict[str, str]:
    """Return a line's style. Markers vary too, because the ten colours repeat and a print may be in greyscale."""
    marker = _MARKERS[index % len(_MARKERS)]
    return {"color": f"C{index}", "marker": marker, "linestyle": "--" if is_reference else "-"}


def _format_x_axis(panel: Any, x_values: list[float]) -> None:
    """Put a tick at each of the sorted x values, on a log scale if they span a factor of ten or more."""
    if x_values and x_values[0] > 0 and x_values[-1] >= 10 * x_values[0]:
        panel.set_xscale("log")
        panel.minorticks_off()
    panel.set_xticks(x_values, [f"{x:.3g}" for x in x_values])
    panel.grid(alpha=0.3)


def _x_value(column: Column, axis: str) -> float:
    """Return a column's position on the axis. A key that holds a list, such as INPUT.SIZE, counts by its first item."""
    run = column.runs[0]
    if axis == "labels" and column.is_short_of_labels:
        return statistics.fmean(each.num_labels_used / len(each.sources) / len(each.classes) for each in column.runs)
    if axis == "labels":
        return run.labels_per_class
    if axis == "sources":
        return len(run.sources)
    try:
        if axis in run.settings:
            return float(run.settings[axis].strip("[]").partition(",")[0])
        default: Any = SHARED_OPTIONS[axis].default
        return float(default[0] if isinstance(default, tuple) and default else default)
    except (ValueError, KeyError, TypeError):
        raise SemAlignError(
            f"Cannot plot over {axis}. --over takes labels, sources, or a numeric config key that all trainers have."
        ) from None


def _panel_title(column: Column, axis: str, all_columns: Sequence[Column]) -> str:
    """Return everything that distinguishes a column from the others, except for its position on the axis."""
    run = column.runs[0]
    same_budget = [other for other in all_columns if other.budget == column.budget]
    parts = [column.name, run.variant, describe_settings(run, [key for key in column.split_by if key != axis])]
    if axis == "sources":
        parts.append(qualify_budget(f"{run.labels_per_class:g} labels a class", same_budget))
    elif axis != "labels":
        parts.append(qualify_budget(column.budget, same_budget))
    if column.sources and axis != "sources":
        parts.append(f"from {'+'.join(column.sources)}")
    if column.measure != TARGET_ACCURACY:
        parts.append(column.measure)
    return ", ".join(filter(None, parts))
