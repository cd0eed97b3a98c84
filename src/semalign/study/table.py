"""A table with its title and notes, in each of a report's formats."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from semalign import escaping

BEST, LEVEL = "textbf", "underline"  # as LaTeX sets them
_ROWS_ON_A_PAGE = 40  # LaTeX cuts off a taller float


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
            title, *notes = map(escaping.for_markdown, [self.title, *self.notes])
            return "\n\n".join([f"**{title}**", self._ruled(style, "| *For reference* |"), *notes])
        title, *notes = map(escaping.for_terminal, [self.title, *self.notes])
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
        footer = "".join(f"\n\\par {escaping.for_latex(note)}" for note in notes)
        body = self._booktabs() if style == "booktabs" else self._ruled(style, r"\hline", lines_below=2)
        return (
            f"\\begin{{table}}[!htp]\n\\centering\\small\n\\caption{{{escaping.for_latex(self.title)}}}\n{body}\n"
            f"\\par\\medskip\\raggedright\\footnotesize{footer}\n\\end{{table}}"
        )

    def _ruled(self, style: str, rule: str = "", lines_below: int = 0) -> str:
        """Without a rule of its own, it takes the header's."""
        lines = escaping.table(self.header, self.rows, style).split("\n")
        if 0 < self.references < len(self.rows):
            lines.insert(-self.references - lines_below, rule or lines[1])
        return "\n".join(lines)

    def _booktabs(self) -> str:
        def line(cells: list[str], row: int = -1) -> str:
            texts = [escaping.for_latex(cell) for cell in cells]
            for column, text in enumerate(texts):
                if command := self.emphasis.get((row, column)):
                    texts[column] = rf"\{command}{{{text}}}"
            return " & ".join(texts) + r" \\"

        lines = [line(cells, row) for row, cells in enumerate(self.rows)]
        if 0 < self.references < len(lines):
            lines.insert(-self.references, r"\midrule")
        begin = rf"\begin{{tabular}}{{l{'c' * (len(self.header) - 1)}}}"
        return "\n".join([begin, r"\toprule", line(self.header), r"\midrule", *lines, r"\bottomrule", r"\end{tabular}"])
