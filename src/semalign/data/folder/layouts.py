"""Read labels, domains, splits and groups from folder names.

A layout, such as `domain/class`, gives the role of each level of folders below the root. `find_layout` infers it, and
`read_layout` applies it. Folders of patients, slides or videos would be mistaken for classes or domains, so
`find_layout` refuses those and offers the layouts that could be meant.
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
    AUXILIARY_WORDS,
    ImageEntry,
    clean_name,
    first_split_mentioned,
    is_blank,
    means_unlabeled,
    split_named,
    words_of,
)
from semalign.errors import SemAlignError, join_names

_Branch = tuple[str, ...]  # the names of the folders from the root to an image, without that of its split

_ROLES = ("domain", "class", "split", "group", "any")  # any other word in a layout names the one folder to read there
_IMAGE_WORDS = {"image", "images", "img", "imgs", "rgb", "jpeg", "photos", "raw"}
_NUMBERED_GROUP = re.compile(
    r"(patient|pat|pt|subject|subj|sub|participant|donor|case|study|exam|slide|specimen|lesion|video|clip|p(?=.?\d\d))"
    r"[\W_]*(id|no|nr)?[\W_]*[a-z]?\d.*|(patient|subject|participant)[\W_]+[a-z]",
    re.IGNORECASE,
)
_DOMAIN_WORD = re.compile(r"domain|site|hospital|cent(er|re)|cam|scanner|device|loc|env|source", re.IGNORECASE)
_MAX_DOMAINS_NAMED_LIKE_GROUPS = 4  # more folders like `patient3` than this are unlikely to be meant as domains
_MAX_DOMAINS_NAMED_BY_ID = 20  # the same for bare ids, like `10253`
_MAX_REPEATED_IDS = 0.1  # ids look like groups if at most this fraction of them occur in more than one folder


class _Ambiguity(NamedTuple):
    """Why the default layout may be wrong, and the layouts that the user could mean."""

    cause: str
    choices: dict[str, str]  # each layout, without its split level, and when to choose it


def find_layout(root: Path, paths: list[str], *, needs_labels: bool = True, named_domains: Collection[str] = ()) -> str:
    """Infer the layout of a folder of images: `class` or `domain/class`, with a `split` level wherever there is one.

    Args:
        root: The folder, for error messages.
        paths: The paths of its images, from `root`.
        needs_labels: If it is False, a folder of unlabeled images is accepted too, and has the layout `any`.
        named_domains: The sources and targets that the user named. Naming a folder such as `subject8` confirms that
            its level holds domains and not groups.

    Raises:
        SemAlignError: The folders have too many or too few levels, or another layout is as likely. The message then
            lists the choices.
    """
    image_counts = Counter(tuple(path.split("/")[:-1]) for path in paths)
    is_all_unlabeled = all(len(names) < 2 and all(map(means_unlabeled, names)) for names in image_counts)
    if image_counts and is_all_unlabeled and not needs_labels:
        return "any"
    labeled = {names: count for names, count in image_counts.items() if not any(map(means_unlabeled, names))}
    depth = _most_common_depth(labeled)
    levels = [{names[level] for names in labeled if len(names) > level} for level in range(depth)]
    split_level = next((level for level, names in enumerate(levels) if _are_splits(names)), None)
    other_levels = [level for level in range(depth) if level != split_level]

    def layout(roles: dict[int, str]) -> str:
        return "/".join(roles.get(level, "split") for level in range(depth))

    def default_roles(free_levels: list[int]) -> dict[int, str]:
        """The innermost level is the class, and the one above it the domain."""
        return dict(zip(reversed(free_levels), ["class", "domain", *["any"] * depth], strict=False))

    default_layout = layout(default_roles(other_levels))
    for level in other_levels:
        image_folder = _image_folder_among(levels[level], is_innermost=level == other_levels[-1])
        if image_folder and len(other_levels) > 1:
            roles = default_roles([other for other in other_levels if other != level]) | {level: image_folder}
            raise SemAlignError(
                f"In {root}, the folder names at one level ({join_names(sorted(levels[level]))}) look like kinds of "
                f"files, not like classes or domains.\nTo read only '{image_folder}' at that level, add "
                f"DATASET.LAYOUT {layout(roles)}; if they are classes or domains, add DATASET.LAYOUT {default_layout}."
            )
    branches = {tuple(names[level] for level in other_levels) for names in labeled if len(names) == depth}
    if ambiguity := _find_group_ambiguity(branches, named_domains):
        choices = [
            f"{layout(dict(zip(other_levels, choice.split('/'), strict=True)))} {condition}"
            for choice, condition in ambiguity.choices.items()
        ]
        raise SemAlignError(f"In {root}, {ambiguity.cause}.\nAdd DATASET.LAYOUT {'; '.join(choices)}.")
    if len(other_levels) not in (1, 2):
        raise _unexpected_layout(root, "<domain>/<class>/<image> or <class>/<image>", paths[0])
    return default_layout


def read_layout(
    root: Path, paths: list[str], layout: str, *, literal: bool = False, needs_labels: bool = True
) -> list[ImageEntry]:
    """Read each image's label, domain, split and group from the names of its folders.

    Args:
        root: The folder, for error messages.
        paths: The paths of its images, from `root`.
        layout: The role of each level, such as `domain/class`. A level is `domain`, `class`, `split`, `group`, `any`,
            or the name of the one folder to read there, as in `class/images`.
        literal: DATASET.LITERAL_LABELS: only a folder named `unlabeled` or `unlabelled` holds unlabeled images.
        needs_labels: Require the layout to have a `class` level.

    Returns:
        An entry for each image that the layout selects, in the order of `paths`.

    Raises:
        SemAlignError: The layout is invalid, an image does not fit it, or it selects no image.
    """
    levels = layout.strip("/").split("/")
    _check_levels(layout, levels, needs_labels=needs_labels)
    if not paths:
        raise SemAlignError(
            f"Found no images in {root}.\nGive the folder that holds your images as ROOT or --root. If they are "
            "there, convert them to a common format such as JPEG, PNG or TIFF."
        )
    is_unlabeled = _is_literally_unlabeled if literal else means_unlabeled
    expected = "/".join([*(f"<{level}>" if level in _ROLES else level for level in levels), "<image>"])

    @cache
    def read(folder: str) -> ImageEntry | None:
        return _read_folder_names([clean_name(name) for name in folder.split("/") if name], levels, is_unlabeled)

    entries = []
    for path in paths:
        try:
            template = read(path.rpartition("/")[0])
        except ValueError:
            raise _unexpected_layout(root, expected, path) from None
        if template:
            entries.append(ImageEntry(path, *template[1:]))
    if not entries:
        raise _unexpected_layout(root, expected, paths[0])
    return _fill_in_domains(entries, root, expected)


def _most_common_depth(image_counts: dict[tuple[str, ...], int]) -> int:
    """Return the number of levels that most images have, given the number of images in each folder."""
    # A test folder often has no class folders, and may hold the most images.
    outside_test = {names: n for names, n in image_counts.items() if not names or split_named(names[-1]) != "test"}
    depths: Counter[int] = Counter()
    for names, count in (outside_test or image_counts).items():
        depths[len(names)] += count
    return depths.most_common(1)[0][0] if depths else 2


def _are_splits(names: set[str]) -> bool:
    splits = [first_split_mentioned(name) for name in names]
    return all(splits) and "train" in splits and (len(set(splits)) > 1 or all(map(split_named, names)))


def _image_folder_among(names: set[str], *, is_innermost: bool) -> str:
    """Return `images` if a level separates kinds of files, such as `images` and `masks`; otherwise an empty string."""
    image_folders = sorted(name for name in names if _IMAGE_WORDS.intersection(words_of(name)))
    if not image_folders:
        return ""
    has_auxiliary = any(AUXILIARY_WORDS.intersection(words_of(name)) for name in names - {image_folders[0]})
    return image_folders[0] if has_auxiliary or (is_innermost and len(names) == 1) else ""


def _check_levels(layout: str, levels: list[str], *, needs_labels: bool) -> None:
    for role in "class", "domain", "split", "group":
        if levels.count(role) > 1:
            keep = "the outermost" if role == "group" else "one"
            raise SemAlignError(
                f"DATASET.LAYOUT {layout} has more than one '{role}' level. Keep {keep}, and call the rest 'any'."
            )
    if needs_labels and "class" not in levels:
        raise SemAlignError(
            f"DATASET.LAYOUT {layout} has no 'class' level, so no image would have a label. "
            "Say which level holds the classes, as in domain/class."
        )


def _is_literally_unlabeled(name: str) -> bool:
    return name.lower() in ("unlabeled", "unlabelled")


def _read_folder_names(names: list[str], levels: list[str], is_unlabeled: Callable[[str], bool]) -> ImageEntry | None:
    """Describe the images in one folder, given the names of the folders from the root down to it.

    Returns:
        An entry without a path, whose domain is empty if the folders do not give it; or None if the layout leaves
        the folder out.

    Raises:
        ValueError: The folder does not fit the layout.
    """
    by_role = dict(zip(levels, names, strict=False))
    unlabeled_at = next((at for at, name in enumerate(names[: len(levels)]) if is_unlabeled(name)), None)
    for level, name in list(zip(levels, names, strict=False))[:unlabeled_at]:
        if level not in _ROLES and name != level:
            return None
    split_folder = by_role.get("split", "train")
    split = "train" if is_unlabeled(split_folder) else first_split_mentioned(split_folder)
    domain = by_role.get("domain", "") if "domain" in levels else ONE_DOMAIN
    if is_unlabeled(domain):  # `unlabeled` is beside the domains, and may have a subfolder for each
        subfolders = names[levels.index("domain") + 1 :]
        domain = subfolders[0] if subfolders else ""
    is_test_without_classes = split == "test" and "class" in levels and len(names) <= levels.index("class")
    fits = len(names) == len(levels) or (len(names) >= len(levels) - 1 and levels[-1] == "any")
    if split is None or not (fits or is_test_without_classes or unlabeled_at is not None):
        raise ValueError
    label = by_role.get("class", "") if fits and unlabeled_at is None else ""
    group = by_role.get("group", "") if unlabeled_at is None else _group_of_unlabeled(names, levels, unlabeled_at)
    return ImageEntry("", label, domain, split if "split" in levels else None, group_name(group))


def _group_of_unlabeled(names: list[str], levels: list[str], unlabeled_at: int) -> str:
    """Return the group folder of images in an `unlabeled` folder, or an empty string if they have none.

    `unlabeled` either replaces a class or a split folder, or holds the remaining levels except the class.
    """
    above, below = names[:unlabeled_at], names[unlabeled_at + 1 :]
    replaces_its_level = levels[unlabeled_at] in ("class", "split")
    levels_below = levels[unlabeled_at + 1 :] if replaces_its_level else levels[unlabeled_at:]
    for omitted in "class", "split":
        if len(below) < len(levels_below):
            levels_below = [level for level in levels_below if level != omitted]
    by_role = dict(zip(levels, above, strict=False)) | dict(zip(levels_below, below, strict=False))
    return by_role.get("group", "")


def _fill_in_domains(entries: list[ImageEntry], root: Path, expected: str) -> list[ImageEntry]:
    """Give a domain to the images whose folders name none.

    Unlabeled images beside a single domain belong to it. Beside several they are refused, because they could be the
    target's. Test images are never trained on, so they can take any domain.
    """
    top_folders = {(entry.path.partition("/")[0], entry.domain) for entry in entries}
    domains = {domain for top, domain in top_folders if domain and not means_unlabeled(top)}
    domains = domains or {entry.domain for entry in entries}
    without_domain = [entry for entry in entries if entry.domain not in domains]
    if not without_domain:
        return entries
    outside_test = [entry for entry in without_domain if entry.split_name != "test"]
    if outside_test and len(domains) != 1:
        raise _unexpected_layout(root, expected, outside_test[0].path)
    return [entry if entry.domain in domains else entry._replace(domain=min(domains)) for entry in entries]


def _unexpected_layout(root: Path, expected: str, found: str) -> SemAlignError:
    return SemAlignError(
        f"Unexpected layout in {root}. Expected: {expected}  Found: {found}\n"
        "If that file is misplaced, move it. Otherwise give a root one level up or down, describe the levels with "
        "DATASET.LAYOUT, or list the images with --table. For a benchmark, add --dataset."
    )


def _find_group_ambiguity(branches: Collection[_Branch], named_domains: Collection[str]) -> _Ambiguity | None:
    """Return why these folders should not be read as `class` or `domain/class` by default, or None if they should."""
    branches = {branch for branch in branches if branch and not is_blank(branch[-1])}
    levels = [sorted(set(names)) for names in zip(*branches, strict=True)]
    if len(levels) == 1 and _are_numbered_groups(levels[0]):
        return _Ambiguity(
            f"the folders {join_names(levels[0], 3)} look like patients or other groups, not like classes",
            {
                "class": "if they are the classes",
                "group": "if they are groups of unlabeled images, for `fit --classes`",
            },
        )
    if len(levels) == 2:
        return _two_level_ambiguity(branches, levels[0], levels[1], named_domains)
    if len(levels) == 3:
        return _three_level_ambiguity(branches, levels)
    return None


def _two_level_ambiguity(
    branches: Collection[_Branch], outer: list[str], inner: list[str], named_domains: Collection[str]
) -> _Ambiguity | None:
    """Check whether `domain/class` would take groups for the classes or for the domains."""
    has_one_class_each = len(branches) == len(outer)
    if _are_numbered_groups(outer):
        outer_are_groups = len(outer) > _MAX_DOMAINS_NAMED_LIKE_GROUPS or has_one_class_each
    else:
        are_many_ids = len(outer) > _MAX_DOMAINS_NAMED_BY_ID and _are_ids(outer)
        outer_are_groups = are_many_ids and not all(map(_DOMAIN_WORD.search, outer))
    max_repeated = _MAX_REPEATED_IDS if _are_ids(inner) else 0
    are_disjoint = len(outer) > 1 and not has_one_class_each and _fraction_repeated(branches, 1) <= max_repeated

    if _are_numbered_groups(inner) or (are_disjoint and not _are_numbered_groups(outer)):
        if are_disjoint:
            problem = "those domains have few or no classes in common"
        else:
            problem = "those classes look like patients or other groups"
        return _Ambiguity(
            f"the outer folders ({join_names(outer, 3)}) would be the domains and the inner folders "
            f"({join_names(inner, 3)}) the classes, but {problem}",
            {
                "class/group": "if the inner folders are patients or other groups",
                "class/domain": "if they are domains",
                "class/any": "to ignore them",
                "domain/class": "if they are the classes",
            },
        )
    is_confirmed = not set(map(clean_name, outer)).isdisjoint(map(clean_name, named_domains))
    if are_disjoint or (outer_are_groups and not is_confirmed):
        return _Ambiguity(
            f"the outer folders ({join_names(outer, 3)}) would be the domains, but they look like patients or other "
            "groups",
            {
                "group/class": "if they are groups, to keep each within one split",
                "domain/class": "if they are domains",
                "any/class": "to ignore them",
            },
        )
    return None


def _three_level_ambiguity(branches: Collection[_Branch], levels: list[list[str]]) -> _Ambiguity | None:
    """Suggest layouts for three levels, which are never inferred, if one of the levels looks like groups."""
    layouts_by_group_level = [
        ("group/any/class", "group/class/any"),
        ("domain/group/class", "class/group/any"),
        ("domain/class/group", "class/domain/group"),
    ]
    for level, names in enumerate(levels):
        are_nested_ids = level > 0 and len(names) > len(levels[level - 1]) > 1 and _are_ids(names)
        if _are_numbered_groups(names) or (are_nested_ids and _fraction_repeated(branches, level) <= _MAX_REPEATED_IDS):
            choices = {
                layout: f"if the classes are {join_names(levels[layout.split('/').index('class')], 2)}"
                for layout in layouts_by_group_level[level]
            }
            return _Ambiguity(
                f"there are three levels of folders, and {join_names(names, 3)} look like patients or other groups",
                choices,
            )
    return None


def _are_numbered_groups(names: list[str]) -> bool:
    """Return whether there are several names and most are like `patient3`."""
    return len(names) > 1 and sum(bool(_NUMBERED_GROUP.fullmatch(name)) for name in names) > len(names) / 2


def _are_ids(names: list[str]) -> bool:
    """Return whether most of the names have a digit."""
    return sum(any(map(str.isdigit, name)) for name in names) > len(names) / 2


def _fraction_repeated(branches: Collection[_Branch], level: int) -> float:
    """Return the fraction of the names at this level that occur in more than one parent folder."""
    parents_and_names = {(branch[:level], clean_name(branch[level]).casefold()) for branch in branches}
    parent_counts = Counter(name for _, name in parents_and_names)
    return sum(count > 1 for count in parent_counts.values()) / len(parent_counts)
