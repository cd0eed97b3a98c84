"""What the figures share. They never use pyplot, so they need no display and leave no global state."""

import io
import warnings
from typing import Any

from matplotlib.figure import Figure

from semalign.escaping import for_terminal


def canvas(rows: int, columns: int, width: float, height: float) -> tuple[Figure, Any]:
    """A grid of panels, each of that size in inches."""
    figure = Figure(figsize=(columns * width, rows * height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def caption(text: str, longest: int = 22) -> str:
    """Users' text for matplotlib, which takes `$` for mathematics and drops a legend entry that starts with `_`."""
    text = for_terminal(text if len(text) <= longest else text[: longest - 1] + "…")
    return " " * text.startswith("_") + text.replace("$", r"\$")


def as_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the page's tables have the names in full
        figure.savefig(buffer, format="png", dpi=120)
    return buffer.getvalue()
