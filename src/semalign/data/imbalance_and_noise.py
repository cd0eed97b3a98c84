"""Add long-tailed class imbalance and symmetric label noise to the training split, for robustness experiments."""

import math
import random
from collections import defaultdict
from dataclasses import replace

from semalign.data.dataset import NO_LABEL, Dataset, Item, Split


def add_imbalance_and_label_noise(
    dataset: Dataset, imbalance_ratio: float, noise_fraction: float, seed: int
) -> Dataset:
    """Subsample and mislabel the training images. The validation and test images do not change.

    Args:
        dataset: A dataset that is already split.
        imbalance_ratio: DATASET.LONG_TAIL. The classes are ranked at random, and the fraction of images that each keeps
            falls exponentially from 1 to 1 / `imbalance_ratio`. A ratio of 1 keeps all images.
        noise_fraction: DATASET.WRONG_LABELS, the fraction of the labeled images that get a wrong label.
        seed: The seed of the split.
    """
    num_classes = len(dataset.class_names)
    split = dataset.split
    if imbalance_ratio > 1:
        ranks = random.Random(f"tail {seed}").sample(range(num_classes), num_classes)
        keep_fractions = [imbalance_ratio ** (-rank / (num_classes - 1)) for rank in ranks]
        labeled = _subsample(split.labeled, keep_fractions, seed)
        unlabeled = _subsample(split.unlabeled, keep_fractions, seed)
        split = Split(labeled, unlabeled, split.origin)
    if noise_fraction:
        split = replace(split, labeled=_add_label_noise(split.labeled, noise_fraction, num_classes, seed))
    return replace(dataset, split=split)


def _subsample(items: list[Item], keep_fractions: list[float], seed: int) -> list[Item]:
    """Keep `keep_fractions[label]` of each class in each domain, rounded up, and every image of unknown class.

    With the same seed, a higher imbalance ratio keeps a subset of what a lower one keeps.
    """
    by_domain_and_class = defaultdict(list)
    for item in random.Random(f"thinning {seed}").sample(items, len(items)):
        by_domain_and_class[item.domain, item.label].append(item)
    kept = set()
    for (_, label), members in by_domain_and_class.items():
        count = len(members) if label == NO_LABEL else math.ceil(round(keep_fractions[label] * len(members), 9))
        kept.update(members[:count])
    return [item for item in items if item in kept]


def _add_label_noise(items: list[Item], fraction: float, num_classes: int, seed: int) -> list[Item]:
    """Give a fraction of the items a wrong label, drawn uniformly from the other classes.

    With the same seed, a larger fraction includes the wrong labels of a smaller one.
    """
    rng = random.Random(f"wrong labels {seed}")
    chosen = rng.sample(items, len(items))[: round(fraction * len(items))]
    noisy = {item: item._replace(label=(item.label + rng.randrange(1, num_classes)) % num_classes) for item in chosen}
    return [noisy.get(item, item) for item in items]
