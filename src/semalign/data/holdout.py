"""Which labeled source images are kept out of training, to be scored."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping

from semalign.data.dataset import Item, with_labels

_FEWEST_TO_SPARE_ONE = 4  # pictures of a class


def hold_out(
    pool: list[Item], pictures: Mapping[str, str], share: float, *, keep: int, every_class: bool, needs_score: bool
) -> list[Item]:
    """A share of each domain's classes, rounded down: the same images for every seed.

    `pictures` tells copies, which are held out once and all leave training. `keep` images stay in each domain's class.
    With `every_class`, a class that rounds to none gives its share of all its images, and at least one: if any other
    class is scored, or if the run `needs_score` and some class can give a whole image.
    """
    labeled = with_labels(pool)
    picture = {item: pictures.get(item.path) or item.path for item in labeled}
    copies: defaultdict[str, list[Item]] = defaultdict(list)
    cells: defaultdict[tuple[str, int], list[Item]] = defaultdict(list)
    classes: defaultdict[int, list[Item]] = defaultdict(list)
    for item in sorted(labeled, key=lambda item: hashlib.sha256(item.path.encode(errors="surrogateescape")).digest()):
        copies[picture[item]].append(item)
        if len(copies[picture[item]]) == 1:
            cells[item.domain, item.label].append(item)
            classes[item.label].append(item)
    left = Counter((item.domain, item.label) for item in labeled)
    held: set[Item] = set()

    def take(candidates: list[Item], count: int) -> None:
        for item in candidates:
            if count <= 0:
                return
            leaving = [(copy.domain, copy.label) for copy in copies[picture[item]]]
            if all(left[cell] - leaving.count(cell) >= keep for cell in set(leaving)):
                left.subtract(leaving)
                held.add(item)
                count -= 1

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
