"""What the levels of a folder of images mean. A layout spells it out, as in `domain/class`."""

from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path

from semalign.data.names import ONE_DOMAIN, Entry, clean_name, part_mentioned, part_named, says_unlabeled, words_of
from semalign.errors import SemAlignError, some

_ROLES = ("domain", "class", "split", "any")  # any other level is the name of the one folder to take there
_PICTURES = {"image", "images", "img", "imgs", "rgb", "jpeg", "photos", "raw"}
_COMPANIONS = {"mask", "masks", "seg", "segmentation", "segmentations", "annotations", "ann", "labels", "gt", "truth"}
_COMPANIONS |= {"groundtruth", "depth", "thumbnails", "thumbs"}


def find_layout(root: Path, paths: list[str], *, needs_labels: bool = True) -> str:
    """The usual reading of these folders. Where another is as likely, the choice is the user's."""
    folders = Counter(tuple(path.split("/")[:-1]) for path in paths)
    if not needs_labels and folders and all(len(steps) < 2 and all(map(says_unlabeled, steps)) for steps in folders):
        return "any"
    labeled = {steps: count for steps, count in folders.items() if not any(map(says_unlabeled, steps))}
    # A test folder often has no classes, and may hold the most images.
    telling = {steps: n for steps, n in labeled.items() if not steps or part_named(steps[-1]) != "test"} or labeled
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
        has_companions = any(_COMPANIONS.intersection(words_of(name)) for name in levels[at] - set(pictures[:1]))
        if pictures and len(free) > 1 and (has_companions or (at == free[-1] and len(levels[at]) == 1)):
            chosen = layout(usual([other for other in free if other != at]) | {at: pictures[0]})
            raise SemAlignError(
                f"In {root}, {some(sorted(levels[at]))} look like kinds of files, not like classes or domains.\n"
                f"To take {pictures[0]} alone, add DATASET.LAYOUT {chosen}; else DATASET.LAYOUT {layout(usual(free))}."
            )
    if len(free) not in (1, 2):
        raise _unexpected(root, "<domain>/<class>/<image> or <class>/<image>", paths[0] if paths else "no images")
    return layout(usual(free))


def read_layout(
    root: Path, paths: list[str], layout: str, *, literal: bool = False, needs_labels: bool = True
) -> list[Entry]:
    levels = layout.strip("/").split("/")
    if any(levels.count(role) > 1 for role in ("class", "domain", "split")) or (needs_labels and "class" not in levels):
        raise SemAlignError(f"DATASET.LAYOUT {layout} must name the level of the class once, as in domain/class.")
    is_unlabeled = (lambda name: name.lower() in ("unlabeled", "unlabelled")) if literal else says_unlabeled
    expected = "/".join([*(f"<{level}>" if level in _ROLES else level for level in levels), "<image>"])

    @cache
    def read(folder: str) -> Entry | None:
        return _read_folders([clean_name(step) for step in folder.split("/") if step], levels, is_unlabeled)

    entries = []
    for path in paths:
        try:
            meaning = read(path.rpartition("/")[0])
        except ValueError:
            raise _unexpected(root, expected, path) from None
        if meaning:
            entries.append(Entry(path, *meaning[1:]))
    if not entries:
        raise _unexpected(root, expected, paths[0] if paths else "no images")
    return _with_domains(entries, root, expected)


def _read_folders(steps: list[str], levels: list[str], is_unlabeled: Callable[[str], bool]) -> Entry | None:
    """What the images in a folder are; None if the layout leaves them out. An empty domain is one that is not told."""
    named = dict(zip(levels, steps, strict=False))
    unlabeled_at = next((at for at, step in enumerate(steps[: len(levels)]) if is_unlabeled(step)), None)
    for level, step in list(zip(levels, steps, strict=False))[:unlabeled_at]:
        if level not in _ROLES and step != level:
            return None
    split = named.get("split", "train")
    part = "train" if is_unlabeled(split) else part_mentioned(split)
    domain = named.get("domain", "") if "domain" in levels else ONE_DOMAIN
    if is_unlabeled(domain):  # beside the domains, and perhaps with a folder for each
        domain = "".join(steps[levels.index("domain") + 1 :][:1])
    is_bare_test = part == "test" and "class" in levels and len(steps) <= levels.index("class")
    fits = len(steps) == len(levels) or (len(steps) >= len(levels) - 1 and levels[-1] == "any")
    if part is None or not (fits or is_bare_test or unlabeled_at is not None):
        raise ValueError
    label = named.get("class", "") if fits and unlabeled_at is None else ""
    return Entry("", label, domain, part if "split" in levels else None)


def _with_domains(entries: list[Entry], root: Path, expected: str) -> list[Entry]:
    """Unlabeled images beside the domains can belong to the only one; among several they could be the target's."""
    places = {(entry.path.partition("/")[0], entry.domain) for entry in entries}
    domains = {domain for top, domain in places if domain and not says_unlabeled(top)}
    domains = domains or {entry.domain for entry in entries}
    strays = [entry for entry in entries if entry.domain not in domains]
    if (lost := [entry for entry in strays if entry.part != "test"]) and len(domains) != 1:
        raise _unexpected(root, expected, lost[0].path)
    if not strays:
        return entries
    return [entry if entry.domain in domains else entry._replace(domain=min(domains)) for entry in entries]


def _are_parts(names: set[str]) -> bool:
    parts = [part_mentioned(name) for name in names]
    return all(parts) and "train" in parts and (len(set(parts)) > 1 or all(map(part_named, names)))


def _unexpected(root: Path, expected: str, found: str) -> SemAlignError:
    return SemAlignError(
        f"Unexpected layout in {root}. Expected: {expected}  Found: {found}\n"
        "Move --root up or down a level, move that file, name the levels in DATASET.LAYOUT, or use DATASET.TABLE."
    )
