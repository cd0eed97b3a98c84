"""Users' names in figures: in an installed font that has their letters, else as numbers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import matplotlib
from matplotlib import font_manager, ft2font

from semalign.escaping import for_terminal

_numbers: ContextVar[dict[str, str]] = ContextVar("numbers")


@contextmanager
def lettering(names: Iterable[str]) -> Iterator[dict[str, str]]:
    """Build and draw figures in here. It gives the names that no font has, each with the number that stands for it."""
    letters = {name: set(for_terminal(name)) for name in names}
    families, lacking = _fonts_for(set().union(*letters.values()))
    undrawable = [name for name in letters if letters[name] & lacking]
    numbers = {name: f"#{number}" for number, name in enumerate(undrawable, start=1)}
    token = _numbers.set(numbers)
    try:
        with matplotlib.rc_context({"font.family": [*matplotlib.rcParams["font.family"], *families]}):
            yield numbers
    finally:
        _numbers.reset(token)


def caption(text: str, longest: int = 22) -> str:
    """Users' text for matplotlib, which takes `$` for mathematics and drops a legend entry that starts with `_`."""
    text = _numbers.get({}).get(text, text)
    text = for_terminal(text if len(text) <= longest else text[: longest - 1] + "…").replace("$", r"\$")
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
