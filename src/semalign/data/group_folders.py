"""Folders of patients, slides or videos, which the usual layout would take for classes or domains."""

import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from semalign.data.names import clean_name, is_blank
from semalign.errors import some

Branch = tuple[str, ...]  # the folders on the way to an image, without that of its split

_NUMBERED_GROUP = re.compile(
    r"(patient|pat|pt|subject|subj|sub|participant|donor|case|study|exam|slide|specimen|lesion|video|clip|p(?=.?\d\d))"
    r"[\W_]*(id|no|nr)?[\W_]*[a-z]?\d.*|(patient|subject|participant)[\W_]+[a-z]",
    re.IGNORECASE,
)
_NUMBERED_DOMAIN = re.compile(r"domain|site|hospital|cent(er|re)|cam|scanner|device|loc|env|source", re.IGNORECASE)
_FEW_NAMED_DOMAINS = 4  # more folders like `patient3` than this are hardly meant as domains
_FEW_DOMAINS = 20  # the same for bare ids, like `10253`


class Doubt(NamedTuple):
    cause: str
    choices: dict[str, str]  # the layouts of the branches, each with when to choose it


def doubt_about_groups(branches: Collection[Branch], named_domains: Collection[str]) -> Doubt | None:
    """Why these folders should not be read as `class` or `domain/class` unasked; None for ordinary folders."""
    branches = {branch for branch in branches if branch and not is_blank(branch[-1])}
    levels = [sorted(set(names)) for names in zip(*branches, strict=True)]
    if len(levels) == 1 and _are_numbered_groups(levels[0]):
        return Doubt(
            f"{some(levels[0], 3)} look like patients or other groups, not like classes",
            {"class": "if they are the classes", "group": "if they are groups without labels, for `fit --classes`"},
        )
    if len(levels) == 2:
        return _about_two_levels(branches, levels[0], levels[1], named_domains)
    if len(levels) == 3:
        return _about_three_levels(branches, levels)
    return None


def _about_two_levels(
    branches: Collection[Branch], upper: list[str], lower: list[str], named_domains: Collection[str]
) -> Doubt | None:
    has_one_class_each = len(branches) == len(upper)
    if _are_numbered_groups(upper):
        are_many = len(upper) > _FEW_NAMED_DOMAINS or has_one_class_each
    else:
        are_many = len(upper) > _FEW_DOMAINS and _are_ids(upper) and not all(map(_NUMBERED_DOMAIN.search, upper))
    shared = _share_in_several_folders(branches, 1)
    are_apart = len(upper) > 1 and not has_one_class_each and shared <= (0.1 if _are_ids(lower) else 0)

    if _are_numbered_groups(lower) or (are_apart and not _are_numbered_groups(upper)):
        cause = f"{some(lower, 3)} would be the classes, and {some(upper, 3)} the domains"
        return Doubt(
            f"{cause}, but {'they hardly share a class' if are_apart else 'the classes look like patients or cases'}",
            {
                "class/group": "if the inner folders are patients or other groups",
                "class/domain": "if they are domains",
                "class/any": "if they mean nothing",
                "domain/class": "if they are the classes",
            },
        )
    if are_apart or (are_many and set(map(clean_name, upper)).isdisjoint(map(clean_name, named_domains))):
        return Doubt(
            f"{some(upper, 3)} would be the domains, but they look like patients or other groups",
            {
                "group/class": "to keep each on one side of every split",
                "domain/class": "if they are domains",
                "any/class": "if they mean nothing",
            },
        )
    return None


def _about_three_levels(branches: Collection[Branch], levels: list[list[str]]) -> Doubt | None:
    """Three levels are never read unasked, but a level of groups suggests the layout."""
    layouts = [
        ("group/any/class", "group/class/any"),
        ("domain/group/class", "class/group/any"),
        ("domain/class/group", "class/domain/group"),
    ]
    for at, names in enumerate(levels):
        are_own_ids = at > 0 and len(names) > len(levels[at - 1]) > 1 and _are_ids(names)
        if _are_numbered_groups(names) or (are_own_ids and _share_in_several_folders(branches, at) <= 0.1):
            choices = {
                layout: f"if {some(levels[layout.split('/').index('class')], 2)} are the classes"
                for layout in layouts[at]
            }
            return Doubt(f"there are three levels, and {some(names, 3)} look like patients or other groups", choices)
    return None


def _are_numbered_groups(names: list[str]) -> bool:
    return len(names) > 1 and sum(bool(_NUMBERED_GROUP.fullmatch(name)) for name in names) > len(names) / 2


def _are_ids(names: list[str]) -> bool:
    return sum(any(map(str.isdigit, name)) for name in names) > len(names) / 2


def _share_in_several_folders(branches: Collection[Branch], at: int) -> float:
    """The share of the names at this level that are found in more than one folder."""
    places = Counter(name for _, name in {(branch[:at], clean_name(branch[at]).casefold()) for branch in branches})
    return sum(count > 1 for count in places.values()) / len(places)
