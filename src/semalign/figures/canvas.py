"""What the figures share. They never use pyplot, so they need no display and leave no global state."""

import io
from typing import Any

from matplotlib.figure import Figure


def canvas(rows: int, columns: int, width: float, height: float) -> tuple[Figure, Any]:
    """A grid of panels, each of that size in inches."""
    figure = Figure(figsize=(columns * width, rows * height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def as_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=120)
    return buffer.getvalue()
