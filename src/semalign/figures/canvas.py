"""Matplotlib helpers for all figures: a grid of panels, PNG output, and users' names as text.

Figures never use pyplot, so they need no display and leave no global state. A name is drawn in an installed font that
has its characters. If there is none, a placeholder such as "#1" is drawn in its place.
"""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import matplotlib
from matplotlib import font_manager, ft2font
from matplotlib.figure import Figure

from semalign.errors import escape_for_terminal

_placeholders: ContextVar[dict[str, str]] = ContextVar("placeholders")


def canvas(rows: int, columns: int, width: float, height: float) -> tuple[Figure, Any]:
    """Create a figure with a grid of panels, each `width` by `height` inches.

    Returns:
        The figure, and its axes as an array of shape (rows, columns).
    """
    figure = Figure(figsize=(columns * width, rows * height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def as_png(figure: Figure) -> bytes:
    """Render a figure, and return the bytes of the PNG file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=120)
    return buffer.getvalue()


@contextmanager
def fonts_for_names(names: Iterable[str]) -> Iterator[dict[str, str]]:
    """Add the fallback fonts that these names need. Both build and render the figures inside this context.

    Yields:
        For each name that no installed font can draw, the placeholder that `figure_text` returns for it, such as "#1".
    """
    characters = {name: set(escape_for_terminal(name)) for name in names}
    families, missing = _fallback_fonts(set().union(*characters.values()))
    undrawable = [name for name in characters if characters[name] & missing]
    placeholders = {name: f"#{number}" for number, name in enumerate(undrawable, start=1)}
    token = _placeholders.set(placeholders)
    try:
        with matplotlib.rc_context({"font.family": [*matplotlib.rcParams["font.family"], *families]}):
            yield placeholders
    finally:
        _placeholders.reset(token)


def figure_text(text: str, max_length: int = 22) -> str:
    """Shorten and escape a user's text so that matplotlib draws it literally, or return its placeholder if it has one.

    Matplotlib would otherwise read `$` as the start of a formula, and drop a legend entry that starts with `_`.
    """
    text = _placeholders.get({}).get(text, text)
    if len(text) > max_length:
        text = text[: max_length - 1] + "…"
    text = escape_for_terminal(text).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def _fallback_fonts(characters: set[str]) -> tuple[list[str], set[str]]:
    """Register fonts for what the default font lacks. Return their families, and the characters that no font has."""

    def missing_from(font: ft2font.FT2Font, wanted: set[str]) -> set[str]:
        return {character for character in wanted if not font.get_char_index(ord(character))}

    default_font = ft2font.FT2Font(font_manager.findfont(font_manager.FontProperties()))
    missing = missing_from(default_font, characters)
    if not missing:
        return [], missing
    families = []
    # Ask the system for its fonts: matplotlib's cached list dates from the first time that it was used.
    for file in sorted(font_manager.findSystemFonts(), key=lambda file: ("Regular" not in file, file)):
        with suppress(RuntimeError, OSError):  # a bitmap font, or a damaged file
            font = ft2font.FT2Font(file)
            # A "Last Resort" font has a box for every character.
            if font.scalable and "Last" not in font.family_name and missing_from(font, missing) != missing:
                font_manager.fontManager.addfont(file)
                families.append(font.family_name)
                missing = missing_from(font, missing)
    return families, missing
