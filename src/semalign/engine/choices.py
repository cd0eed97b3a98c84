"""The settings that follow from the images as they are. docs/training.md states each rule."""

import math
from collections import Counter

from yacs.config import CfgNode

from semalign.config.option import AUTO
from semalign.config.tree import Settings, flatten, frozen
from semalign.data.dataset import NO_LABEL, Dataset, Item

_FEWEST_EPOCH_STEPS, _MOST_EPOCH_STEPS = 10, 200
_MOST_IMBALANCE = 1.5  # the largest class over the smallest
_MOST_SHIFT = 0.15  # of a source's labels, that would have to change class for it to have the shares of all
_MOST_GROUPS = 6


def own_choices(dataset: Dataset, batch_size: int) -> Settings:
    sizes = Counter(item.label for item in dataset.split.labeled).values()
    is_imbalanced = max(sizes, default=0) > _MOST_IMBALANCE * min(sizes, default=0)
    is_pooled = is_imbalanced or len(dataset.sources) > _MOST_GROUPS or not _sources_are_alike(dataset)
    steps = math.ceil(len(dataset.train) / batch_size)
    return {
        "DATALOADER.TRAIN_X.BALANCED": is_imbalanced,
        "DATALOADER.TRAIN_X.SAMPLER": "RandomSampler" if is_pooled else "SeqDomainSampler",
        "TRAIN.EPOCH_STEPS": min(max(steps, _FEWEST_EPOCH_STEPS), _MOST_EPOCH_STEPS),
    }


def decided(cfg: CfgNode, choices: Settings) -> CfgNode:
    """With these choices in the place of `auto`."""
    settings = flatten(cfg)
    return frozen(settings | {key: choice for key, choice in choices.items() if settings[key] == AUTO})


def _sources_are_alike(dataset: Dataset) -> bool:
    """BatchNorm by domain takes out whatever tells the domains apart, and with unlike shares that is the class.

    The shares of images without a label are unknown. Those of hidden labels count, as they do in drawing the split.
    """
    parts = [part for part in (dataset.split.labeled, dataset.split.unlabeled) if part]
    return all(
        {item.domain for item in part} == set(dataset.sources)
        and all(item.label != NO_LABEL for item in part)
        and _class_shift(part) <= _MOST_SHIFT
        for part in parts
    )


def _class_shift(labeled: list[Item]) -> float:
    """The largest total variation distance between a source's shares of the classes and those of all."""
    cells = Counter((item.domain, item.label) for item in labeled)
    domains, classes = Counter(item.domain for item in labeled), Counter(item.label for item in labeled)
    distances = (
        sum(abs(cells[domain, label] / size - count / len(labeled)) for label, count in classes.items()) / 2
        for domain, size in domains.items()
    )
    return max(distances, default=0)
