"""Which labeled source images are kept out of training, to be scored."""

import hashlib
from collections import Counter, defaultdict

from semalign.data.dataset import Item, with_labels
from semalign.data.identities import Identities

_FEWEST_TO_SPARE_ONE = 4  # distinct images of a class


def hold_out(
    pool: list[Item], identities: Identities, share: float, *, keep: int, every_class: bool, needs_score: bool
) -> list[Item]:
    """A share of each domain's classes, rounded down: the same images for every seed.

    A cluster leaves training whole, and each of its images is held out once. `keep` images stay in each domain's class.
    With `every_class`, a class that rounds to none gives its share of all its images, and at least one: if any other
    class is scored, or if the run `needs_score` and some class can give a whole image.
    """
    labeled = with_labels(pool)
    files: defaultdict[str, list[Item]] = defaultdict(list)  # by cluster
    distinct: defaultdict[str, dict[str, Item]] = defaultdict(dict)  # by cluster, the first file of each image
    cells: defaultdict[tuple[str, int], list[Item]] = defaultdict(list)
    classes: defaultdict[int, list[Item]] = defaultdict(list)
    for item in sorted(labeled, key=lambda item: hashlib.sha256(item.path.encode(errors="surrogateescape")).digest()):
        cluster = identities.cluster(item.path)
        files[cluster].append(item)
        if distinct[cluster].setdefault(identities.image(item.path), item) is item:
            cells[item.domain, item.label].append(item)
            classes[item.label].append(item)
    left = Counter((item.domain, item.label) for item in labeled)
    held: set[Item] = set()

    def take(candidates: list[Item], count: int) -> None:
        count -= sum(item in held for item in candidates)
        sizes = Counter(identities.cluster(item.path) for item in candidates if item not in held)
        for cluster, size in sizes.items():
            if count <= 0:
                return
            leaving = Counter((item.domain, item.label) for item in files[cluster])
            is_too_large = size > max(1, len(candidates) / 2)  # as a patient with most of a class is
            if not is_too_large and all(left[cell] - number >= keep for cell, number in leaving.items()):
                left.subtract(leaving)
                held.update(distinct[cluster].values())
                count -= size

    def share_of(items: list[Item]) -> int:
        return int(len(items) * share + 1e-9)

    for items in cells.values():
        take(items, share_of(items))
    if every_class and (held or (needs_score and any(map(share_of, classes.values())))):
        scored = {item.label for item in held}
        for label, items in classes.items():
            if label not in scored and len(items) >= _FEWEST_TO_SPARE_ONE:
                take(items, max(1, share_of(items)))
    return [item for item in labeled if item in held]
