"""Writing tables as plain text, Markdown, LaTeX, CSV or JSON Lines.

`table_lines` is the writer. `format_table` joins its lines, and `Table` adds a report's title and notes. Cells may hold
users' class names and paths, so each style escapes what is special in it.
"""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from semalign.errors import escape_for_terminal

# The values of `Table.emphasis`, which are LaTeX commands.
BEST = "textbf"
TIED_WITH_BEST = "underline"

_MAX_ROWS_PER_PAGE = 40  # LaTeX cuts off a taller float
_LATEX_ESCAPES = {char: rf"\{char}" for char in "&%$#_{}"} | {char: f"{{{char}}}" for char in "[]*"}
_LATEX_ESCAPES |= {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}", "<": "$<$", ">": "$>$", "|": "$|$"}
_LATEX_ESCAPES |= {"±": r"$\pm$", "†": r"\dag{}", "‡": r"\ddag{}", "–": "--"}


def table_lines(
    header: Sequence[str], rows: Iterable[Sequence[object]], style: str = "text", widths: Sequence[int] = ()
) -> Iterator[str]:
    """Yield the lines of a table, without line endings.

    CSV, JSON Lines and text with `widths` are streamed: each row's line is yielded before the next row is read. The
    other forms read all rows first, to measure the columns.

    Args:
        header: The names of the columns.
        rows: The cells of each row.
        style: "text", "markdown", "latex", "csv" or "jsonl".
        widths: For "text", the width of each column if it is known in advance. See `column_width`.
    """
    if style == "csv":
        yield from map(_csv_line, itertools.chain([header], rows))
    elif style == "jsonl":
        yield from (json.dumps(dict(zip(header, row, strict=True))) for row in rows)
    elif style == "text" and widths:
        rule = ["-" * width for width in widths]
        yield from (_padded_line(row, widths) for row in itertools.chain([header, rule], rows))
    else:
        yield from _measured_lines(header, rows, style)


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]], style: str = "text") -> str:
    """Return a table as one string, without a final newline. `style` is as for `table_lines`."""
    return "\n".join(table_lines(header, rows, style))


def format_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a table as CSV, without a final newline."""
    return format_table(header, rows, "csv")


def column_width(cells: Iterable[object]) -> int:
    """Return the width of a text column that holds any of these cells."""
    return max(len(escape_for_terminal(str(cell))) for cell in cells)


@dataclass(frozen=True)
class Table:
    """A table of a report, with its title and notes.

    Attributes:
        title: The caption.
        header: The names of the columns.
        rows: The cells of each row.
        notes: Sentences that are shown under the table.
        references: How many of the last rows are only for reference. A rule sets them apart.
        emphasis: `BEST` or `TIED_WITH_BEST`, by (row, column). Only the "booktabs" style shows it.
        legend: A note that explains the emphasis.
    """

    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    references: int = 0
    emphasis: Mapping[tuple[int, int], str] = field(default_factory=dict)
    legend: str = ""

    def render(self, style: str) -> str:
        """Return the title, the table and the notes in the style "text", "markdown", "latex" or "booktabs"."""
        if style in ("latex", "booktabs"):
            return "\n\n".join(page._latex_float(style) for page in self._pages())
        if style == "markdown":
            title, *notes = map(_escape_for_markdown, [self.title, *self.notes])
            return "\n\n".join([f"**{title}**", self._body(style, rule="| *For reference* |"), *notes])
        title, *notes = map(escape_for_terminal, [self.title, *self.notes])
        return "\n".join([title, self._body(style), *notes])

    def _body(self, style: str, rule: str = "", closing_lines: int = 0) -> str:
        """Return the table with `rule`, by default the header's, above its reference rows.

        `closing_lines` is the number of lines that the style writes after the last row.
        """
        lines = list(table_lines(self.header, self.rows, style))
        if 0 < self.references < len(self.rows):
            lines.insert(-self.references - closing_lines, rule or lines[1])
        return "\n".join(lines)

    def _pages(self) -> list["Table"]:
        """Split a long list of runs into tables that each fit on a page. A ranking of methods stays whole."""
        if self.emphasis or self.references or len(self.rows) <= _MAX_ROWS_PER_PAGE:
            return [self]
        starts = range(0, len(self.rows), _MAX_ROWS_PER_PAGE)
        pages = [self.rows[start : start + _MAX_ROWS_PER_PAGE] for start in starts]
        return [
            replace(self, title=f"{self.title} ({number} of {len(pages)})", rows=rows)
            for number, rows in enumerate(pages, start=1)
        ]

    def _latex_float(self, style: str) -> str:
        notes = [*self.notes, self.legend] if self.legend and style == "booktabs" else self.notes
        footer = "".join(f"\n\\par {_escape_for_latex(note)}" for note in notes)
        body = self._booktabs_body() if style == "booktabs" else self._body(style, rule=r"\hline", closing_lines=2)
        return (
            f"\\begin{{table}}[!htp]\n\\centering\\small\n\\caption{{{_escape_for_latex(self.title)}}}\n{body}\n"
            f"\\par\\medskip\\raggedright\\footnotesize{footer}\n\\end{{table}}"
        )

    def _booktabs_body(self) -> str:
        def line(cells: list[str], row: int = -1) -> str:
            texts = [_escape_for_latex(cell) for cell in cells]
            for column, text in enumerate(texts):
                if command := self.emphasis.get((row, column)):
                    texts[column] = rf"\{command}{{{text}}}"
            return " & ".join(texts) + r" \\"

        lines = [line(cells, row) for row, cells in enumerate(self.rows)]
        if 0 < self.references < len(lines):
            lines.insert(-self.references, r"\midrule")
        begin = rf"\begin{{tabular}}{{l{'c' * (len(self.header) - 1)}}}"
        return "\n".join([begin, r"\toprule", line(self.header), r"\midrule", *lines, r"\bottomrule", r"\end{tabular}"])


def _measured_lines(header: Sequence[str], rows: Iterable[Sequence[object]], style: str) -> list[str]:
    from tabulate import tabulate  # slow to import, and not needed to load a model or to predict

    escape, layout = {
        "text": (escape_for_terminal, "simple"),
        "markdown": (_escape_for_markdown, "pipe"),
        "latex": (_escape_for_latex, "latex_raw"),
    }[style]
    cells = [[escape(str(cell)) for cell in row] for row in rows]
    return tabulate(cells, [escape(name) for name in header], layout, disable_numparse=True).split("\n")


def _padded_line(row: Sequence[object], widths: Sequence[int]) -> str:
    cells = (escape_for_terminal(str(cell)).ljust(width) for cell, width in zip(row, widths, strict=True))
    return "  ".join(cells).rstrip()


def _csv_line(row: Sequence[object]) -> str:
    output = io.StringIO()
    csv.writer(output).writerow(map(_escape_for_spreadsheet, row))
    return output.getvalue().removesuffix("\r\n")


def _escape_for_spreadsheet(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _escape_for_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|<>&~$#])", r"\\\1", escape_for_terminal(text))


def _escape_for_latex(text: str) -> str:
    return escape_for_terminal(text).translate(str.maketrans(_LATEX_ESCAPES))
