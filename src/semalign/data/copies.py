"""Files with equal bytes are one picture. It has one label, and lies on one side of every score."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from semalign.data.dataset import NO_LABEL, Copies, Item
from semalign.errors import some
from semalign.log import logger

Digests = Mapping[str, str]


def pictures_in(items: Iterable[Item], digests: Digests) -> set[str]:
    return {digest for item in items if (digest := digests[item.path])}


def set_apart(items: list[Item], pictures: set[str], digests: Digests) -> tuple[list[Item], list[Item]]:
    """The items that are none of these pictures, and those that are."""
    copies = [item for item in items if digests[item.path] in pictures]
    return [item for item in items if digests[item.path] not in pictures] if copies else items, copies


def one_label_each(items: list[Item], digests: Digests) -> tuple[list[Item], list[Item]]:
    """The items with every disputed label removed, and those that had one."""
    label_of: dict[str, int] = {}
    disputed = set()
    for path, label, _ in items:
        if label != NO_LABEL and (digest := digests[path]) and label_of.setdefault(digest, label) != label:
            disputed.add(digest)
    if not disputed:
        return items, []
    settled = [item._replace(label=NO_LABEL) if digests[item.path] in disputed else item for item in items]
    return settled, [item for item in items if digests[item.path] in disputed and item.label != NO_LABEL]


def report_copies(copies: Copies, digests: Digests) -> None:
    def paths(items: list[Item]) -> str:
        return f"{len(items):,} ({some((item.path for item in items), 3)})"

    if copies.of_target:
        logger.warning(f"Source images left out of training, as copies of target images: {paths(copies.of_target)}.")
    if copies.of_held_out:
        logger.info(f"Source images left out, as copies of held-out images: {paths(copies.of_held_out)}.")
    if copies.two_labels:
        groups = defaultdict(list)
        for item in copies.two_labels:
            groups[digests[item.path]].append(item.path)
        named = some((" = ".join(group[:3]) for group in groups.values()), 5)
        logger.warning(f"Pictures under two labels, which are taken as unlabeled: {len(groups):,} ({named}).")
