"""Users' text, made safe for the place where it is shown."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from tabulate import tabulate

_LATEX = {char: rf"\{char}" for char in "&%$#_{}"} | {char: f"{{{char}}}" for char in "[]*"}
_LATEX |= {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}", "<": "$<$", ">": "$>$", "|": "$|$"}
_LATEX |= {"±": r"$\pm$", "†": r"\dag{}", "‡": r"\ddag{}", "–": "--"}


def for_terminal(text: str) -> str:
    """With control characters, and bytes that are not text, spelt out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def for_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|<>&~$#])", r"\\\1", for_terminal(text))


def for_latex(text: str) -> str:
    return for_terminal(text).translate(str.maketrans(_LATEX))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], style: str = "text") -> str:
    escape, layout = {
        "text": (for_terminal, "simple"),
        "markdown": (for_markdown, "pipe"),
        "latex": (for_latex, "latex_raw"),
    }[style]
    cells = [[escape(str(cell)) for cell in row] for row in rows]
    return tabulate(cells, [escape(name) for name in header], layout, disable_numparse=True)


def csv_line(row: Sequence[object]) -> str:
    """Text that a spreadsheet would run as a formula gets the apostrophe that marks it as text."""

    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    output = io.StringIO()
    csv.writer(output).writerow(map(inert, row))
    return output.getvalue().removesuffix("\r\n")


def as_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(map(csv_line, [header, *rows]))
