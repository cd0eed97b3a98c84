"""Users' text, made safe for the place where it is shown.

A table with its title and notes, in each of a report's formats.
"""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tabulate import tabulate

from semalign.errors import escape_for_terminal

_LATEX = {char: rf"\{char}" for char in "&%$#_{}"} | {char: f"{{{char}}}" for char in "[]*"}
_LATEX |= {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}", "<": "$<$", ">": "$>$", "|": "$|$"}
_LATEX |= {"±": r"$\pm$", "†": r"\dag{}", "‡": r"\ddag{}", "–": "--"}

BEST, TIED_WITH_BEST = "textbf", "underline"  # as LaTeX sets them
_ROWS_ON_A_PAGE = 40  # LaTeX cuts off a taller float


def escape_for_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|<>&~$#])", r"\\\1", escape_for_terminal(text))


def escape_for_latex(text: str) -> str:
    return escape_for_terminal(text).translate(str.maketrans(_LATEX))


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]], style: str = "text") -> str:
    escape, layout = {
        "text": (escape_for_terminal, "simple"),
        "markdown": (escape_for_markdown, "pipe"),
        "latex": (escape_for_latex, "latex_raw"),
    }[style]
    cells = [[escape(str(cell)) for cell in row] for row in rows]
    return tabulate(cells, [escape(name) for name in header], layout, disable_numparse=True)


def format_csv_row(row: Sequence[object]) -> str:
    """Text that a spreadsheet would run as a formula gets the apostrophe that marks it as text."""

    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    output = io.StringIO()
    csv.writer(output).writerow(map(inert, row))
    return output.getvalue().removesuffix("\r\n")


def format_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(map(format_csv_row, [header, *rows]))


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    references: int = 0  # the last rows, which go below a rule
    emphasis: Mapping[tuple[int, int], str] = field(default_factory=dict)  # by row and column, for booktabs
    legend: str = ""  # of that emphasis

    def render(self, style: str) -> str:
        if style in ("latex", "booktabs"):
            return "\n\n".join(page._float(style) for page in self._pages())
        if style == "markdown":
            title, *notes = map(escape_for_markdown, [self.title, *self.notes])
            return "\n\n".join([f"**{title}**", self._ruled(style, "| *For reference* |"), *notes])
        title, *notes = map(escape_for_terminal, [self.title, *self.notes])
        return "\n".join([title, self._ruled(style), *notes])

    def _pages(self) -> list["Table"]:
        """A ranking stays whole; a list of runs goes on in further tables."""
        if self.emphasis or self.references or len(self.rows) <= _ROWS_ON_A_PAGE:
            return [self]
        parts = [self.rows[start : start + _ROWS_ON_A_PAGE] for start in range(0, len(self.rows), _ROWS_ON_A_PAGE)]
        return [
            replace(self, title=f"{self.title} ({number} of {len(parts)})", rows=rows)
            for number, rows in enumerate(parts, start=1)
        ]

    def _float(self, style: str) -> str:
        notes = [*self.notes, *([self.legend] if self.legend and style == "booktabs" else [])]
        footer = "".join(f"\n\\par {escape_for_latex(note)}" for note in notes)
        body = self._booktabs() if style == "booktabs" else self._ruled(style, r"\hline", lines_below=2)
        return (
            f"\\begin{{table}}[!htp]\n\\centering\\small\n\\caption{{{escape_for_latex(self.title)}}}\n{body}\n"
            f"\\par\\medskip\\raggedright\\footnotesize{footer}\n\\end{{table}}"
        )

    def _ruled(self, style: str, rule: str = "", lines_below: int = 0) -> str:
        """Without a rule of its own, it takes the header's."""
        lines = format_table(self.header, self.rows, style).split("\n")
        if 0 < self.references < len(self.rows):
            lines.insert(-self.references - lines_below, rule or lines[1])
        return "\n".join(lines)

    def _booktabs(self) -> str:
        def line(cells: list[str], row: int = -1) -> str:
            texts = [escape_for_latex(cell) for cell in cells]
            for column, text in enumerate(texts):
                if command := self.emphasis.get((row, column)):
                    texts[column] = rf"\{command}{{{text}}}"
            return " & ".join(texts) + r" \\"

        lines = [line(cells, row) for row, cells in enumerate(self.rows)]
        if 0 < self.references < len(lines):
            lines.insert(-self.references, r"\midrule")
        begin = rf"\begin{{tabular}}{{l{'c' * (len(self.header) - 1)}}}"
        return "\n".join([begin, r"\toprule", line(self.header), r"\midrule", *lines, r"\bottomrule", r"\end{tabular}"])
