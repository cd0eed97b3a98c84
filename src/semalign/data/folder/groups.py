"""Groups: images of one patient, slide or video, which must stay on one side of every split."""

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
from semalign.errors import SemAlignError, join_names

_ID = "(id|ids|uid|uuid|instanceuid|identifier|no|nr|num|number|name|code|key|idx|index|barcode|hash)"
_PREFIX = "(anon|anonymous|anonymized|anonymised|unique|original|source|src|parent)?"
_ORDINARY_ID = re.compile(r"\w.*\d|\d")  # most cells are, and this test is quicker than those for n/a
_LEADING_ZEROS = re.compile(r"(?<![\d.])0+(?=\d)")
_FEW_GROUPS = 3
_NEVER_A_CLASS = re.compile("patient|participant|donor|mrn")  # unlike a subject, a person or a case
# Column names without spaces and case. People come first, for their studies and slides may be numbered 1, 2, 3.
_GROUP_NAMES = [
    re.compile(f"{_PREFIX}(({alone})s?{_ID}?|({only_with_id}){_ID}|id({alone}))")
    for alone, only_with_id in [
        ("patient|subject|participant|donor|mrn", "p|pt|pat|subj|sub|person|individual|animal|mouse"),
        (
            "case|study|exam|accession|slide|wsi|specimen|biopsy|lesion|video|clip|recording|group",
            "series|scan|visit|encounter|session|sample|sequence|seq|track|volume|plant",
        ),
    ]
]


class Groups(NamedTuple):
    names: list[str]  # for each row; empty where it has no group
    columns: list[int]  # those that give the groups
    rejected: dict[int, str]  # columns that are named like groups but give none, each with the reason
    possible: list[tuple[str, ...]]  # for each row, its values in the rejected columns


def group_name(text: str) -> str:
    """One spelling of a group: `7`, `7.0` and `007` are one, as are `P07` and `p7`. Empty for a cell such as n/a."""
    name = clean_name(unicodedata.normalize("NFKC", text)).rstrip(".")
    name = whole_number(name) or name.casefold()
    if not _ORDINARY_ID.match(name) and (is_blank(name) or could_mean_unknown(name)):
        return ""
    return _LEADING_ZEROS.sub("", name)


def read_groups(
    table: Table, setting: str, taken: Collection[int], paths: list[str], labels: list[str], domains: list[str]
) -> Groups:
    """`setting` is DATASET.GROUP, and `taken` are the columns that have another role.

    Where a table has several group columns, rows that share a value in any of them are one group.
    """
    names, used, rejected = [""] * len(paths), list[int](), dict[int, str]()
    possible: list[tuple[str, ...]] = [()] * len(paths)
    if setting.casefold() == NO_COLUMN:
        return Groups(names, used, rejected, possible)
    is_named = setting not in (AUTO, "")
    for at in _named_columns(table, setting) if is_named else _usual_columns(table, taken):
        cells = table.column(at)
        spellings = {cell: group_name(cell) for cell in set(cells)}
        values = [spellings[cell] for cell in cells]
        if not is_named and (reason := _why_no_group(table.name(at), values, labels, domains)):
            rejected[at] = reason
            if not used:  # a leading column's values are what a run stores as its groups
                possible = [(*own, value) if value else own for own, value in zip(possible, values, strict=True)]
            continue
        if used:
            column = table.name(at).casefold()  # so that slide 7 is not taken for patient 7
            own_names = [name or (value and f"{column} {value}") for name, value in zip(names, values, strict=True)]
            values = _merge(own_names, values)
            if _merges_too_much(names, values):
                rejected[at] = "would put most images in one group"
                continue
        names = values
        used.append(at)
    if used and len(set(paths)) < len(paths):  # an image may have a row for each of its lesions
        names = _merge(names, paths)
    return Groups(names, used, rejected, possible)


def describe_groups(entries: Sequence[ImageEntry], origin: str) -> str:
    """A line for the log. `origin` names the column, or the level of folders."""
    domains_of_group = Counter(group for group, _ in {(entry.group, entry.domain) for entry in entries} if group)
    line = f"Groups, from {origin}: {len(domains_of_group):,}."
    if without := sum(not entry.group for entry in entries):
        line += f" Images without a group: {without:,}."
    if shared := sum(count > 1 for count in domains_of_group.values()):
        line += f" Groups that are in several domains: {shared:,}."
    return line


def _named_columns(table: Table, name: str) -> list[int]:
    def plain(text: str) -> str:
        return re.sub(r"[\W_]", "", text.casefold())

    found = columns_called(table.header, name) or [
        at for at, cell in enumerate(table.header) if plain(cell) == plain(name) != ""
    ]
    if not found:
        raise SemAlignError(
            f"DATASET.GROUP names the column {name!r}, which {table.path} lacks.\n"
            f"Choose from {join_names(filter(None, map(str.strip, table.header)), 20)}; or {AUTO}, or {NO_COLUMN}."
        )
    return found


def _usual_columns(table: Table, taken: Collection[int]) -> list[int]:
    names = {at: "".join(words_of(cell)) for at, cell in enumerate(table.header) if at not in taken}
    found = [[at for at, name in names.items() if pattern.fullmatch(name)] for pattern in _GROUP_NAMES]
    # Within a rank, the column with the most values leads, so that the order of the columns changes nothing.
    return [at for rank in found for at in sorted(rank, key=lambda at: (-len(set(table.column(at))), names[at]))]


def _why_no_group(column: str, values: list[str], labels: list[str], domains: list[str]) -> str:
    distinct = set(values) - {""}
    if len(set(values)) < 2:
        return "has one value" if distinct else "is empty"
    for role, others in ("label", labels), ("domain", domains):
        known = {other for other in set(others) if not is_blank(other)}
        if not 1 < len(distinct) <= len(known) or (role == "label" and _NEVER_A_CLASS.search(column.casefold())):
            continue
        pairs = {(other, value) for other, value in zip(others, values, strict=True) if value and other in known}
        if len(pairs) == len({other for other, _ in pairs}) and {value for _, value in pairs} == distinct:
            return f"follows from the {role}"
    return ""


def _merge(groups: Sequence[str], links: Sequence[str]) -> list[str]:
    """Merge the groups of rows that share a link (union-find). A merged group takes the first of its names."""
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
    """Slides that are numbered from 1 for each patient, or a study's two arms, would leave nothing to hold out."""
    sizes = Counter(filter(None, after))
    largest, size = sizes.most_common(1)[0]
    merged = {old for old, new in zip(before, after, strict=True) if old and new == largest}
    return len(sizes) == 1 or (size > len(after) / 2 and len(merged) > _FEW_GROUPS)
