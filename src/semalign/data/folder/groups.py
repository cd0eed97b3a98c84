"""Read groups from a table. A group is the images of one patient, slide or video, which must all be in one split."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from semalign.config.option import AUTO
from semalign.data.folder.label_names import (
    ImageEntry,
    clean_name,
    could_mean_unknown,
    is_blank,
    whole_number,
    words_of,
)
from semalign.data.folder.table_columns import NO_COLUMN, Table, columns_called
from semalign.errors import SemAlignError, count_of, join_names

_ID = "(id|ids|uid|uuid|instanceuid|identifier|no|nr|num|number|name|code|key|idx|index|barcode|hash)"
_PREFIX = "(anon|anonymous|anonymized|anonymised|unique|original|source|src|parent)?"
# The names of group columns, in lower case and without spaces, in order of priority. People come first, because their
# studies and slides may be numbered 1, 2, 3 for each person.
_GROUP_COLUMN_NAMES = [
    re.compile(f"{_PREFIX}(({alone})s?{_ID}?|({only_with_id}){_ID}|id({alone}))")
    for alone, only_with_id in [
        ("patient|subject|participant|donor|mrn", "p|pt|pat|subj|sub|person|individual|animal|mouse"),
        (
            "case|study|exam|accession|slide|wsi|specimen|biopsy|lesion|video|clip|recording|group",
            "series|scan|visit|encounter|session|sample|sequence|seq|track|volume|plant",
        ),
    ]
]
_NEVER_A_CLASS = re.compile("patient|participant|donor|mrn")  # a subject, a person or a case can be the class
_ORDINARY_ID = re.compile(r"\w.*\d|\d")  # most cells match, and this test is faster than those for n/a
_LEADING_ZEROS = re.compile(r"(?<![\d.])0+(?=\d)")
_MAX_MERGED_GROUPS = 3  # a further column may merge this many groups into one that holds most of the images


class Groups(NamedTuple):
    """The groups of a table's rows.

    Attributes:
        names: Each row's group, or an empty string if it has none.
        columns: The indices of the columns that give the groups.
        rejected: The columns that are named like groups but are not used: by index, a reason that follows "it".
        possible: Each row's values in the rejected columns. See `ImageEntry.possible_groups`.
    """

    names: list[str]
    columns: list[int]
    rejected: dict[int, str]
    possible: list[tuple[str, ...]]


def read_groups(
    table: Table, setting: str, taken: Collection[int], paths: list[str], labels: list[str], domains: list[str]
) -> Groups:
    """Find a table's group columns, and return the group of each row.

    If there are several group columns, rows that have the same value in any of them are one group.

    Args:
        table: The table.
        setting: DATASET.GROUP: the name of a column, `auto` to look for common names, or `none`.
        taken: The indices of the columns that already have another role.
        paths: Each row's image path.
        labels: Each row's label. Under `auto`, a column that only repeats the labels is rejected.
        domains: Each row's domain. Under `auto`, a column that only repeats the domains is rejected.

    Raises:
        SemAlignError: The table lacks the column that `setting` names.
    """
    names = [""] * len(paths)
    used: list[int] = []
    rejected: dict[int, str] = {}
    possible: list[tuple[str, ...]] = [()] * len(paths)
    if setting.casefold() == NO_COLUMN:
        return Groups(names, used, rejected, possible)
    is_named = setting not in (AUTO, "")
    candidates = _named_columns(table, setting) if is_named else _detect_columns(table, taken)
    for column in candidates:
        cells = table.column(column)
        normalised = {cell: group_name(cell) for cell in set(cells)}
        values = [normalised[cell] for cell in cells]
        if not is_named and (reason := _reason_to_reject(table.name(column), values, labels, domains)):
            rejected[column] = reason
            if not used:  # a run stores the values of its first group column, so only such a column can match them
                possible = [(*row, value) if value else row for row, value in zip(possible, values, strict=True)]
            continue
        if used:
            prefix = table.name(column).casefold()  # so that slide 7 is not taken for patient 7
            filled = [name or (value and f"{prefix} {value}") for name, value in zip(names, values, strict=True)]
            values = _merge(filled, values)
            if _merges_too_much(names, values):
                rejected[column] = "would put most images in one group"
                continue
        names = values
        used.append(column)
    if used and len(set(paths)) < len(paths):  # an image may have a row for each of its lesions
        names = _merge(names, paths)
    return Groups(names, used, rejected, possible)


def group_name(text: str) -> str:
    """Normalise a group's id, so that `7`, `7.0` and `007` are one group, as are `P07` and `p7`.

    A placeholder such as `n/a` or `unknown` gives an empty string, which means no group.
    """
    name = clean_name(unicodedata.normalize("NFKC", text)).rstrip(".")
    name = whole_number(name) or name.casefold()
    if not _ORDINARY_ID.match(name) and (is_blank(name) or could_mean_unknown(name)):
        return ""
    return _LEADING_ZEROS.sub("", name)


def describe_groups(entries: Sequence[ImageEntry], origin: str) -> str:
    """Return a log line that counts the groups. `origin` names the column, or the level of folders, that gave them."""
    domain_counts = Counter(group for group, _ in {(entry.group, entry.domain) for entry in entries} if group)
    line = f"Found {count_of(len(domain_counts), 'group')} in {origin}."
    if ungrouped := sum(not entry.group for entry in entries):
        line += f" {count_of(ungrouped, 'image has', 'images have')} no group."
    if across_domains := sum(count > 1 for count in domain_counts.values()):
        line += f" {count_of(across_domains, 'group is', 'groups are')} in more than one domain."
    return line


def _named_columns(table: Table, name: str) -> list[int]:
    """Return the columns of this name. If there are none, compare again without spaces and punctuation."""

    def alphanumeric(text: str) -> str:
        return re.sub(r"[\W_]", "", text.casefold())

    found = columns_called(table.header, name) or [
        column for column, cell in enumerate(table.header) if alphanumeric(cell) == alphanumeric(name) != ""
    ]
    if not found:
        raise SemAlignError(
            f"DATASET.GROUP names the column {name!r}, but {table.path} has no such column.\n"
            f"Choose from {join_names(filter(None, map(str.strip, table.header)), 20)}. "
            f"Or set it to {AUTO} to detect the column, or to {NO_COLUMN} for no groups."
        )
    return found


def _detect_columns(table: Table, taken: Collection[int]) -> list[int]:
    """Return the columns that are named like groups, in order of priority."""
    names = {column: "".join(words_of(cell)) for column, cell in enumerate(table.header) if column not in taken}
    found: list[int] = []
    for pattern in _GROUP_COLUMN_NAMES:
        matches = [column for column, name in names.items() if pattern.fullmatch(name)]
        # The column with the most distinct values comes first, so that the order of the columns changes nothing.
        found += sorted(matches, key=lambda column: (-len(set(table.column(column))), names[column]))
    return found


def _reason_to_reject(column_name: str, values: list[str], labels: list[str], domains: list[str]) -> str:
    """Return why a column that is named like a group does not hold groups, or an empty string if it does."""
    distinct = set(values) - {""}
    if len(set(values)) < 2:
        return "has only one value" if distinct else "is empty"
    for role, others in ("label", labels), ("domain", domains):
        if role == "label" and _NEVER_A_CLASS.search(column_name.casefold()):
            continue
        known = {other for other in set(others) if not is_blank(other)}
        if not 1 < len(distinct) <= len(known):
            continue
        pairs = {(other, value) for other, value in zip(others, values, strict=True) if value and other in known}
        if len(pairs) == len({other for other, _ in pairs}) and {value for _, value in pairs} == distinct:
            return f"is determined by the {role}"
    return ""


def _merge(groups: Sequence[str], links: Sequence[str]) -> list[str]:
    """Merge the groups of rows that have the same link (union-find). A merged group takes the name that sorts first."""
    parents: dict[str, str] = {}

    def find(name: str) -> str:
        while (parent := parents.get(name, name)) != name:
            parents[name] = parents.get(parent, parent)
            name = parents[name]
        return name

    group_of_link: dict[str, str] = {}
    for group, link in set(zip(groups, links, strict=True)):
        if group and link:
            first, second = sorted([find(group), find(group_of_link.setdefault(link, group))])
            parents[second] = first
    return [find(group or group_of_link.get(link, "")) for group, link in zip(groups, links, strict=True)]


def _merges_too_much(before: list[str], after: list[str]) -> bool:
    """Return whether a merge leaves too little to hold out.

    That happens with slides that are numbered from 1 for each patient, or with the two arms of a study.
    """
    sizes = Counter(filter(None, after))
    largest, size = sizes.most_common(1)[0]
    merged = {old for old, new in zip(before, after, strict=True) if old and new == largest}
    return len(sizes) == 1 or (size > len(after) / 2 and len(merged) > _MAX_MERGED_GROUPS)
