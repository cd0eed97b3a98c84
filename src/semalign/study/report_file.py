"""The file of `report --output`, which takes the place of an earlier report and of nothing else."""

import re
from pathlib import Path

from semalign.errors import SemAlignError
from semalign.study.csv_report import CSV_COLUMNS
from semalign.study.result_files import HELD_OUT, TARGET, TEST_PART

_OPENING_BYTES = 1024
_CSV_HEADER = ",".join(CSV_COLUMNS[:7])  # later releases add columns after these
_BEFORE_A_TITLE = r"\*\*|\\begin\{table\}.*\n(\\.*\n)*\\caption\{"  # in Markdown, and in LaTeX
_TITLE = rf"({TARGET}|{HELD_OUT}|{TEST_PART}) \(\\?%\), "
_OPENING = re.compile(f"{_CSV_HEADER},|({_BEFORE_A_TITLE})?{_TITLE}")


def refuse_other_file(path: Path) -> None:
    """A report is known by how it opens, in any of its formats. An empty file has nothing to lose."""
    if path.exists() and not (path.is_file() and _is_replaceable(path)):
        raise SemAlignError(f"{path} is not a report, and would be lost. Choose another --output.")


def _is_replaceable(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            opening = file.read(_OPENING_BYTES).decode("utf-8-sig", errors="replace")
    except OSError as error:
        raise SemAlignError(f"Cannot read {path}: {error.strerror}. Choose another --output.") from None
    return not opening or bool(_OPENING.match(opening))
