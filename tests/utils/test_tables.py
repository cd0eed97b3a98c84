"""The table writer's styles, and which of them stream."""

import pytest

from semalign.utils.tables import column_width, format_table, table_lines

HEADER = ["name", "n"]
ROWS = [["=a|b", 7], ["tab\there", 10]]


@pytest.mark.parametrize(
    ("style", "lines"),
    [
        ("text", ["name       n", "---------  ---", "=a|b       7", r"tab\there  10"]),
        ("csv", ["name,n", "'=a|b,7", "tab\there,10"]),
        ("jsonl", ['{"name": "=a|b", "n": 7}', r'{"name": "tab\there", "n": 10}']),
    ],
)
def test_each_style_escapes_what_is_special_in_it(style, lines):
    assert format_table(HEADER, ROWS, style).split("\n") == lines


def test_a_text_table_with_known_widths():
    widths = [column_width(column) for column in zip(HEADER, *ROWS, strict=True)]
    lines = ["name       n", "---------  --", "=a|b       7", r"tab\there  10"]
    assert list(table_lines(HEADER, ROWS, "text", widths)) == lines


@pytest.mark.parametrize("style", ["text", "csv", "jsonl"])
def test_a_line_is_yielded_before_the_next_row_is_read(style):
    rows = iter(ROWS)
    next(line for line in table_lines(HEADER, rows, style, widths=[9, 2]) if "a|b" in line)
    assert list(rows) == ROWS[1:]
