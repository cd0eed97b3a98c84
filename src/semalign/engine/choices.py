"""The settings that follow from the images as they are. docs/training.md states each rule."""

import math
from collections import Counter

from semalign.config.config import Config
from semalign.config.option import AUTO
from semalign.config.tree import Settings
from semalign.data.dataset import NO_LABEL, Dataset, Item
from semalign.data.leakage import without_hidden_labels
from semalign.data.names import ONE_DOMAIN
from semalign.errors import SemAlignError, some

_SAMPLER = "DATALOADER.TRAIN_X.SAMPLER"
_BY_DOMAIN, _POOLED = "SeqDomainSampler", "RandomSampler"
_FEWEST_EPOCH_STEPS, _MOST_EPOCH_STEPS = 10, 200
_MOST_IMBALANCE = 1.5  # the largest class over the smallest
_MOST_SHIFT = 0.15  # of a source's labels, that would have to change class for it to have the shares of all
_MOST_SHIFT_IF_NEEDED = 1 / 3  # the same, for a method that cannot do without its domains
_MOST_GROUPS = 6


def own_choices(dataset: Dataset, batch_size: int, *, needs_domains: bool = False) -> Settings:
    """The value of each key that is `auto` on own images."""
    dataset = without_hidden_labels(dataset)
    sizes = Counter(item.label for item in dataset.split.labeled).values()
    is_imbalanced = max(sizes, default=0) > _MOST_IMBALANCE * min(sizes, default=0)
    is_pooled = is_imbalanced or len(dataset.sources) > _MOST_GROUPS or not _sources_are_alike(dataset)
    steps = math.ceil(len(dataset.train) / batch_size)
    return {
        "DATALOADER.TRAIN_X.BALANCED": is_imbalanced,
        _SAMPLER: _POOLED if is_pooled and not needs_domains else _BY_DOMAIN,
        "TRAIN.EPOCH_STEPS": min(max(steps, _FEWEST_EPOCH_STEPS), _MOST_EPOCH_STEPS),
    }


def with_workable_sampler(cfg: Config, dataset: Dataset, title: str, *, needs_domains: bool) -> Config:
    """For a new run. Sources that cannot each have a group are pooled, unless the user or the method objects."""
    has_labels, has_unlabeled = ({i.domain for i in part} for part in (dataset.split.labeled, dataset.split.unlabeled))
    lack, cure = "", ""
    if without := [name for name in dataset.sources if name not in has_labels]:
        lack, cure = f"{some(without)} has no labeled image", "Label some there, or name other --source-domains"
    elif (without := sorted(has_labels - has_unlabeled)) and has_unlabeled and not cfg["DATASET.ALL_AS_UNLABELED"]:
        lack, cure = f"{some(without)} has no unlabeled image", "Add DATASET.ALL_AS_UNLABELED True"
    if needs_domains:
        if dataset.sources == [ONE_DOMAIN]:
            lack, cure = "these images have no domains", "Give them some, by a level of folders or a column"
        elif cfg[_SAMPLER] == _POOLED:
            lack, cure = f"{_POOLED} pools them", f"Set {_SAMPLER} {_BY_DOMAIN}"
        elif not lack and cfg[_SAMPLER] == AUTO and _class_shift(dataset.split.labeled) > _MOST_SHIFT_IF_NEEDED:
            lack = "they hold such different classes that normalising each on its own would remove the class"
            cure = f"To train even so, set {_SAMPLER} {_BY_DOMAIN}"
        if lack:
            raise SemAlignError(
                f"{title} needs the source domains apart, but {lack}.\n{cure}; or choose a trainer such as SemAlign."
            )
    if not lack or cfg[_SAMPLER] != _BY_DOMAIN:
        return cfg
    if cfg.is_given(_SAMPLER):
        raise SemAlignError(f"{_BY_DOMAIN} needs a group for each source, but {lack}.\n{cure}; or use {_POOLED}.")
    return cfg.with_values({_SAMPLER: _POOLED})


def _sources_are_alike(dataset: Dataset) -> bool:
    """BatchNorm by domain takes out whatever tells the domains apart, and with unlike shares that is the class.

    The shares of the classes among unlabeled images are unknown, so any such image rules it out.
    """
    labeled = dataset.split.labeled
    return (
        all(item.label != NO_LABEL for item in dataset.train)
        and {item.domain for item in labeled} == set(dataset.sources)
        and _class_shift(labeled) <= _MOST_SHIFT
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
