"""What the levels of a folder of images mean. A layout spells it out, as in `domain/class`.

Folders of patients, slides or videos, which the usual layout would take for classes or domains.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path
from typing import NamedTuple

from semalign.data.dataset import ONE_DOMAIN
from semalign.data.folder.groups import group_name
from semalign.data.folder.label_names import (
    COMPANIONS,
    ImageEntry,
    clean_name,
    is_blank,
    says_unlabeled,
    split_mentioned,
    split_named,
    words_of,
)
from semalign.errors import SemAlignError, join_names

_ROLES = ("domain", "class", "split", "group", "any")  # any other level is the name of the one folder to take there
_PICTURES = {"image", "images", "img", "imgs", "rgb", "jpeg", "photos", "raw"}

Branch = tuple[str, ...]  # the folders on the way to an image, without that of its split

_NUMBERED_GROUP = re.compile(
    r"(patient|pat|pt|subject|subj|sub|participant|donor|case|study|exam|slide|specimen|lesion|video|clip|p(?=.?\d\d))"
    r"[\W_]*(id|no|nr)?[\W_]*[a-z]?\d.*|(patient|subject|participant)[\W_]+[a-z]",
    re.IGNORECASE,
)
_NUMBERED_DOMAIN = re.compile(r"domain|site|hospital|cent(er|re)|cam|scanner|device|loc|env|source", re.IGNORECASE)
_FEW_NAMED_DOMAINS = 4  # more folders like `patient3` than this are hardly meant as domains
_FEW_DOMAINS = 20  # the same for bare ids, like `10253`


def find_layout(root: Path, paths: list[str], *, needs_labels: bool = True, domains: Collection[str] = ()) -> str:
    """The usual reading of these folders; where another is as likely, the user chooses. `domains` are those named."""
    folders = Counter(tuple(path.split("/")[:-1]) for path in paths)
    if not needs_labels and folders and all(len(steps) < 2 and all(map(says_unlabeled, steps)) for steps in folders):
        return "any"
    labeled = {steps: count for steps, count in folders.items() if not any(map(says_unlabeled, steps))}
    # A test folder often has no classes, and may hold the most images.
    telling = {steps: n for steps, n in labeled.items() if not steps or split_named(steps[-1]) != "test"} or labeled
    depths: Counter[int] = Counter()
    for steps, count in telling.items():
        depths[len(steps)] += count
    depth = depths.most_common(1)[0][0] if depths else 2
    levels = [{steps[at] for steps in labeled if len(steps) > at} for at in range(depth)]

    split_at = next((at for at, names in enumerate(levels) if _are_parts(names)), None)
    free = [at for at in range(depth) if at != split_at]

    def layout(roles: dict[int, str]) -> str:
        return "/".join(roles.get(at, "split") for at in range(depth))

    def usual(places: list[int]) -> dict[int, str]:
        return dict(zip(reversed(places), ["class", "domain", *["any"] * depth], strict=False))

    for at in free:
        pictures = sorted(name for name in levels[at] if _PICTURES.intersection(words_of(name)))
        has_companions = any(COMPANIONS.intersection(words_of(name)) for name in levels[at] - set(pictures[:1]))
        if pictures and len(free) > 1 and (has_companions or (at == free[-1] and len(levels[at]) == 1)):
            chosen = layout(usual([other for other in free if other != at]) | {at: pictures[0]})
            raise SemAlignError(
                f"In {root}, {join_names(sorted(levels[at]))} look like kinds of files, not like classes or domains.\n"
                f"To take {pictures[0]} alone, add DATASET.LAYOUT {chosen}; else DATASET.LAYOUT {layout(usual(free))}."
            )
    branches = {tuple(steps[at] for at in free) for steps in labeled if len(steps) == depth}
    if doubt := find_group_ambiguity(branches, domains):
        choices = [
            f"{layout(dict(zip(free, roles.split('/'), strict=True)))} {meaning}"
            for roles, meaning in doubt.choices.items()
        ]
        raise SemAlignError(f"In {root}, {doubt.cause}.\nAdd DATASET.LAYOUT {'; '.join(choices)}.")
    if len(free) not in (1, 2):
        raise _unexpected(root, "<domain>/<class>/<image> or <class>/<image>", paths[0] if paths else "no images")
    return layout(usual(free))


def read_layout(
    root: Path, paths: list[str], layout: str, *, literal: bool = False, needs_labels: bool = True
) -> list[ImageEntry]:
    levels = layout.strip("/").split("/")
    if any(levels.count(role) > 1 for role in ("class", "domain", "split")) or (needs_labels and "class" not in levels):
        raise SemAlignError(f"DATASET.LAYOUT {layout} must name the level of the class once, as in domain/class.")
    if levels.count("group") > 1:
        raise SemAlignError(f"DATASET.LAYOUT {layout} has two levels of groups. Keep the upper; call the other 'any'.")
    is_unlabeled = (lambda name: name.lower() in ("unlabeled", "unlabelled")) if literal else says_unlabeled
    expected = "/".join([*(f"<{level}>" if level in _ROLES else level for level in levels), "<image>"])

    @cache
    def read(folder: str) -> ImageEntry | None:
        return _read_folders([clean_name(step) for step in folder.split("/") if step], levels, is_unlabeled)

    entries = []
    for path in paths:
        try:
            meaning = read(path.rpartition("/")[0])
        except ValueError:
            raise _unexpected(root, expected, path) from None
        if meaning:
            entries.append(ImageEntry(path, *meaning[1:]))
    if not entries:
        raise _unexpected(root, expected, paths[0] if paths else "no images")
    return _with_domains(entries, root, expected)


def _read_folders(steps: list[str], levels: list[str], is_unlabeled: Callable[[str], bool]) -> ImageEntry | None:
    """What the images in a folder are; None if the layout leaves them out. An empty domain is one that is not told."""
    named = dict(zip(levels, steps, strict=False))
    unlabeled_at = next((at for at, step in enumerate(steps[: len(levels)]) if is_unlabeled(step)), None)
    for level, step in list(zip(levels, steps, strict=False))[:unlabeled_at]:
        if level not in _ROLES and step != level:
            return None
    split = named.get("split", "train")
    part = "train" if is_unlabeled(split) else split_mentioned(split)
    domain = named.get("domain", "") if "domain" in levels else ONE_DOMAIN
    if is_unlabeled(domain):  # beside the domains, and perhaps with a folder for each
        domain = "".join(steps[levels.index("domain") + 1 :][:1])
    is_bare_test = part == "test" and "class" in levels and len(steps) <= levels.index("class")
    fits = len(steps) == len(levels) or (len(steps) >= len(levels) - 1 and levels[-1] == "any")
    if part is None or not (fits or is_bare_test or unlabeled_at is not None):
        raise ValueError
    label = named.get("class", "") if fits and unlabeled_at is None else ""
    group = named.get("group", "") if unlabeled_at is None else _group_of_unlabeled(steps, levels, unlabeled_at)
    return ImageEntry("", label, domain, part if "split" in levels else None, group_name(group))


def _group_of_unlabeled(steps: list[str], levels: list[str], unlabeled_at: int) -> str:
    """An `unlabeled` folder takes the place of a class or a split, or else holds the other levels but the class."""
    above, below = steps[:unlabeled_at], steps[unlabeled_at + 1 :]
    takes_a_place = levels[unlabeled_at] in ("class", "split")
    levels_below = levels[unlabeled_at + takes_a_place :]
    if len(below) < len(levels_below):
        levels_below = [level for level in levels_below if level != "class"]
    if len(below) < len(levels_below):
        levels_below = [level for level in levels_below if level != "split"]
    return dict([*zip(levels, above, strict=False), *zip(levels_below, below, strict=False)]).get("group", "")


def _with_domains(entries: list[ImageEntry], root: Path, expected: str) -> list[ImageEntry]:
    """Unlabeled images beside the domains can belong to the only one; among several they could be the target's."""
    places = {(entry.path.partition("/")[0], entry.domain) for entry in entries}
    domains = {domain for top, domain in places if domain and not says_unlabeled(top)}
    domains = domains or {entry.domain for entry in entries}
    strays = [entry for entry in entries if entry.domain not in domains]
    if (lost := [entry for entry in strays if entry.split_name != "test"]) and len(domains) != 1:
        raise _unexpected(root, expected, lost[0].path)
    if not strays:
        return entries
    return [entry if entry.domain in domains else entry._replace(domain=min(domains)) for entry in entries]


def _are_parts(names: set[str]) -> bool:
    parts = [split_mentioned(name) for name in names]
    return all(parts) and "train" in parts and (len(set(parts)) > 1 or all(map(split_named, names)))


def _unexpected(root: Path, expected: str, found: str) -> SemAlignError:
    return SemAlignError(
        f"Unexpected layout in {root}. Expected: {expected}  Found: {found}\n"
        "Move --root up or down a level, move that file, name the levels in DATASET.LAYOUT, or use DATASET.TABLE."
    )


class LayoutAmbiguity(NamedTuple):
    cause: str
    choices: dict[str, str]  # the layouts of the branches, each with when to choose it


def find_group_ambiguity(branches: Collection[Branch], named_domains: Collection[str]) -> LayoutAmbiguity | None:
    """Why these folders should not be read as `class` or `domain/class` unasked; None for ordinary folders."""
    branches = {branch for branch in branches if branch and not is_blank(branch[-1])}
    levels = [sorted(set(names)) for names in zip(*branches, strict=True)]
    if len(levels) == 1 and _are_numbered_groups(levels[0]):
        return LayoutAmbiguity(
            f"{join_names(levels[0], 3)} look like patients or other groups, not like classes",
            {"class": "if they are the classes", "group": "if they are groups without labels, for `fit --classes`"},
        )
    if len(levels) == 2:
        return _about_two_levels(branches, levels[0], levels[1], named_domains)
    if len(levels) == 3:
        return _about_three_levels(branches, levels)
    return None


def _about_two_levels(
    branches: Collection[Branch], upper: list[str], lower: list[str], named_domains: Collection[str]
) -> LayoutAmbiguity | None:
    has_one_class_each = len(branches) == len(upper)
    if _are_numbered_groups(upper):
        are_many = len(upper) > _FEW_NAMED_DOMAINS or has_one_class_each
    else:
        are_many = len(upper) > _FEW_DOMAINS and _are_ids(upper) and not all(map(_NUMBERED_DOMAIN.search, upper))
    shared = _share_in_several_folders(branches, 1)
    are_apart = len(upper) > 1 and not has_one_class_each and shared <= (0.1 if _are_ids(lower) else 0)

    if _are_numbered_groups(lower) or (are_apart and not _are_numbered_groups(upper)):
        cause = f"{join_names(lower, 3)} would be the classes, and {join_names(upper, 3)} the domains"
        return LayoutAmbiguity(
            f"{cause}, but {'they hardly share a class' if are_apart else 'the classes look like patients or cases'}",
            {
                "class/group": "if the inner folders are patients or other groups",
                "class/domain": "if they are domains",
                "class/any": "if they mean nothing",
                "domain/class": "if they are the classes",
            },
        )
    if are_apart or (are_many and set(map(clean_name, upper)).isdisjoint(map(clean_name, named_domains))):
        return LayoutAmbiguity(
            f"{join_names(upper, 3)} would be the domains, but they look like patients or other groups",
            {
                "group/class": "to keep each on one side of every split",
                "domain/class": "if they are domains",
                "any/class": "if they mean nothing",
            },
        )
    return None


def _about_three_levels(branches: Collection[Branch], levels: list[list[str]]) -> LayoutAmbiguity | None:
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
                layout: f"if {join_names(levels[layout.split('/').index('class')], 2)} are the classes"
                for layout in layouts[at]
            }
            return LayoutAmbiguity(
                f"there are three levels, and {join_names(names, 3)} look like patients or other groups", choices
            )
    return None


def _are_numbered_groups(names: list[str]) -> bool:
    return len(names) > 1 and sum(bool(_NUMBERED_GROUP.fullmatch(name)) for name in names) > len(names) / 2


def _are_ids(names: list[str]) -> bool:
    return sum(any(map(str.isdigit, name)) for name in names) > len(names) / 2


def _share_in_several_folders(branches: Collection[Branch], at: int) -> float:
    """The share of the names at this level that are found in more than one folder."""
    places = Counter(name for _, name in {(branch[:at], clean_name(branch[at]).casefold()) for branch in branches})
    return sum(count > 1 for count in places.values()) / len(places)
