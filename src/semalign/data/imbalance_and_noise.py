"""A split made harder on purpose: a long tail of classes, and wrong labels. What is scored stays as it is."""

import math
import random
from collections import defaultdict
from dataclasses import replace

from semalign.data.dataset import NO_LABEL, Dataset, Item, Split


def add_imbalance_and_label_noise(dataset: Dataset, long_tail: float, wrong_labels: float, seed: int) -> Dataset:
    classes, split = len(dataset.class_names), dataset.split
    if long_tail > 1:
        ranks = random.Random(f"tail {seed}").sample(range(classes), classes)
        shares = [long_tail ** (-rank / (classes - 1)) for rank in ranks]
        split = Split(_thinned(split.labeled, shares, seed), _thinned(split.unlabeled, shares, seed), split.origin)
    if wrong_labels:
        split = replace(split, labeled=_mislabeled(split.labeled, wrong_labels, classes, seed))
    return replace(dataset, split=split)


def _thinned(items: list[Item], shares: list[float], seed: int) -> list[Item]:
    """Each domain keeps its class's share, rounded up. A longer tail keeps a part of what a shorter one does."""
    cells = defaultdict(list)
    for item in random.Random(f"thinning {seed}").sample(items, len(items)):
        cells[item.domain, item.label].append(item)
    kept = set()
    for (_, label), cell in cells.items():
        kept.update(cell if label == NO_LABEL else cell[: math.ceil(round(shares[label] * len(cell), 9))])
    return [item for item in items if item in kept]


def _mislabeled(items: list[Item], share: float, classes: int, seed: int) -> list[Item]:
    """Each gets any other class alike. A larger share has the wrong labels of a smaller one too."""
    rng = random.Random(f"wrong labels {seed}")
    chosen = rng.sample(items, len(items))[: round(share * len(items))]
    wrong = {item: item._replace(label=(item.label + rng.randrange(1, classes)) % classes) for item in chosen}
    return [wrong.get(item, item) for item in items]
