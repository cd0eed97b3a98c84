"""What the figures share. They never use pyplot, so they need no display and leave no global state.

Users' names in figures: in an installed font that has their letters, else as numbers.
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

_numbers: ContextVar[dict[str, str]] = ContextVar("numbers")


def canvas(rows: int, columns: int, width: float, height: float) -> tuple[Figure, Any]:
    """A grid of panels, each of that size in inches."""
    figure = Figure(figsize=(columns * width, rows * height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def as_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=120)
    return buffer.getvalue()


@contextmanager
def fonts_for_names(names: Iterable[str]) -> Iterator[dict[str, str]]:
    """Build and draw figures in here. It gives the names that no font has, each with the number that stands for it."""
    letters = {name: set(escape_for_terminal(name)) for name in names}
    families, lacking = _fonts_for(set().union(*letters.values()))
    undrawable = [name for name in letters if letters[name] & lacking]
    numbers = {name: f"#{number}" for number, name in enumerate(undrawable, start=1)}
    token = _numbers.set(numbers)
    try:
        with matplotlib.rc_context({"font.family": [*matplotlib.rcParams["font.family"], *families]}):
            yield numbers
    finally:
        _numbers.reset(token)


def figure_text(text: str, longest: int = 22) -> str:
    """Users' text for matplotlib, which takes `$` for mathematics and drops a legend entry that starts with `_`."""
    text = _numbers.get({}).get(text, text)
    text = escape_for_terminal(text if len(text) <= longest else text[: longest - 1] + "…").replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def _fonts_for(letters: set[str]) -> tuple[list[str], set[str]]:
    """The families that matplotlib's own font needs behind it, and the letters that none has."""

    def not_in(font: ft2font.FT2Font, wanted: set[str]) -> set[str]:
        return {letter for letter in wanted if not font.get_char_index(ord(letter))}

    families = []
    lacking = not_in(ft2font.FT2Font(font_manager.findfont(font_manager.FontProperties())), letters)
    # Asked of the system: matplotlib's own list is from the day that it was first used.
    for file in (
        sorted(font_manager.findSystemFonts(), key=lambda file: ("Regular" not in file, file)) if lacking else []
    ):
        with suppress(RuntimeError, OSError):  # a font of bitmaps, or a damaged one
            font = ft2font.FT2Font(file)
            if font.scalable and "Last" not in font.family_name and not_in(font, lacking) != lacking:
                font_manager.fontManager.addfont(file)
                families.append(font.family_name)
                lacking = not_in(font, lacking)
    return families, lacking
