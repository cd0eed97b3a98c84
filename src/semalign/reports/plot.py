"""Accuracy over one axis of a sweep: a line for each method, and a panel for each dataset."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from semalign.config.keys import SHARED_OPTIONS
from semalign.errors import SemAlignError
from semalign.figures.canvas import canvas, figure_text, fonts_for_names
from semalign.reports.columns import Column, row_names
from semalign.reports.load import TARGET, ReportedRun, describe
from semalign.reports.statistics import pooled_means
from semalign.utils.files import atomic_file

_TITLES = {
    "labels": "Labels for each class and source",
    "sources": "Source domains",
    "DATASET.LONG_TAIL": "Largest class over the smallest",
    "DATASET.WRONG_LABELS": "Share of wrong labels",
}
_MARKERS = "osD^vPX"

Curve = dict[float, list[float]]  # at each place on the axis, each seed's mean


def curves(columns: Sequence[Column], axis: str) -> dict[str, dict[str, Curve]]:
    """By panel and row. Where several columns share a place, as choices of sources do, a seed needs all their runs."""
    places: dict[str, dict[float, list[Column]]] = defaultdict(lambda: defaultdict(list))
    for column in columns:
        places[_panel_of(column, axis)][_place_of(column.results[0], axis)].append(column)
    if all(len(panel) < 2 for panel in places.values()):
        raise SemAlignError(f"These runs do not differ in {axis}. Name what the sweep varies with --over.")
    found = {}
    for title, panel in places.items():
        rows = row_names(column for group in panel.values() for column in group)
        found[title] = {row: {x: means for x in sorted(panel) if (means := _seed_means(row, panel[x]))} for row in rows}
    return found


def write_plot(columns: Sequence[Column], axis: str, title: str, path: Path) -> None:
    panels = curves(columns, axis)
    rows, references = row_names(columns), {row for column in columns for row in column.references}
    with fonts_for_names([*panels, *rows]):
        figure, (axes,) = canvas(1, len(panels), 5.5, 4.2)
        lines = {}
        for panel, (name, by_row) in zip(axes, panels.items(), strict=True):
            for row, curve in by_row.items():
                means, spreads = (
                    [of(seeds) for seeds in curve.values()] for of in (statistics.fmean, statistics.pstdev)
                )
                style = _style(rows.index(row), is_reference=row in references)
                lines[row] = panel.errorbar(list(curve), means, spreads, markersize=4, capsize=2, **style)
            _scale(panel, sorted({x for curve in by_row.values() for x in curve}))
            panel.set(title=figure_text(name, 60), xlabel=_TITLES.get(axis) or figure_text(axis, 60), ylabel=title)
        figure.legend(lines.values(), [figure_text(row, 40) for row in lines], loc="outside lower center", ncols=3)
        with atomic_file(path) as file:
            figure.savefig(file, format=path.suffix[1:], dpi=150)


def _style(number: int, *, is_reference: bool) -> dict[str, str]:
    """The ten colours repeat, and print may have none: so the markers differ too."""
    marker = _MARKERS[number % len(_MARKERS)]
    return {"color": f"C{number}", "marker": marker, "linestyle": "--" if is_reference else "-"}


def _scale(panel: Any, places: list[float]) -> None:
    if places and places[0] > 0 and places[-1] >= 10 * places[0]:
        panel.set_xscale("log")
        panel.minorticks_off()
    panel.set_xticks(places, [f"{x:.3g}" for x in places])
    panel.grid(alpha=0.3)


def _place_of(result: ReportedRun, axis: str) -> float:
    if axis in ("labels", "sources"):
        return result.labels_per_class if axis == "labels" else len(result.sources)
    try:
        return float(result.settings[axis].strip("[]").partition(",")[0] if axis in result.settings else _default(axis))
    except (ValueError, KeyError, TypeError):
        raise SemAlignError(
            f"--over takes labels, sources, or a shared key whose values are numbers, unlike {axis}."
        ) from None


def _default(key: str) -> Any:
    default = SHARED_OPTIONS[key].default
    return default[0] if isinstance(default, tuple) and default else default


def _panel_of(column: Column, axis: str) -> str:
    """All that tells the column from others, but for the axis."""
    result = column.results[0]
    parts = [column.name, result.origin, describe(result, [key for key in column.split_by if key != axis])]
    parts += [column.budget] if axis not in ("labels", "sources") else []
    parts += [f"{result.labels_per_class:g} labels a class"] if axis == "sources" else []
    parts += [f"from {'+'.join(column.sources)}"] if column.sources and axis != "sources" else []
    return ", ".join(filter(None, [*parts, "" if column.measure == TARGET else column.measure]))


def _seed_means(row: str, columns: Sequence[Column]) -> list[float]:
    return list(pooled_means(row, columns, weights=[len(column.targets) for column in columns]).values())
