"""Defaults that depend on other settings or on the data. They override the paper's, and never the user's.

`dependent_defaults` applies before the images are read; `data_dependent_defaults` and `choose_sampler` apply after.
docs/training.md states each rule.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from semalign.config.config import Config, Settings
from semalign.config.keys import FOLDER
from semalign.config.option import AUTO, Option
from semalign.data.benchmarks import BENCHMARKS
from semalign.data.dataset import NO_LABEL, ONE_DOMAIN, Dataset, Item
from semalign.data.leakage import without_hidden_labels
from semalign.errors import SemAlignError, join_names
from semalign.inference.checkpoint import load_classifier_file
from semalign.models.pretrained.hf_to_timm import is_hugging_face
from semalign.models.pretrained.hub import is_local
from semalign.models.pretrained.input_stats import PAPER_WEIGHTS, InputStats, is_transformer, pretrained_input_stats

_INPUT_KEYS = ("INPUT.SIZE", "INPUT.PIXEL_MEAN", "INPUT.PIXEL_STD", "INPUT.INTERPOLATION")  # the fields of InputStats
# These were chosen on held-out source images; docs/training.md has the runs.
_TRANSFORMER_OPTIM = {
    "OPTIM.NAME": "adamw",
    "OPTIM.LR": 1e-5,
    "OPTIM.WEIGHT_DECAY": 0.05,
    "MODEL.BACKBONE.LAYER_DECAY": 0.8,
}
_BACKBONE_DEPENDENT_KEYS = ("MODEL.BACKBONE.NAME", "MODEL.BACKBONE.WEIGHTS", *_INPUT_KEYS, *_TRANSFORMER_OPTIM)

_SAMPLER = "DATALOADER.TRAIN_X.SAMPLER"
_BY_DOMAIN = "SeqDomainSampler"  # Each source domain is its own BatchNorm group.
_POOLED = "RandomSampler"  # All the source domains are one group.

_MIN_EPOCH_STEPS = 10
_MAX_EPOCH_STEPS = 200
_MAX_IMBALANCE_RATIO = 1.5  # of the largest class to the smallest; above it, classes are sampled equally
_MAX_GROUPS = 6  # With more source domains than this, batches are pooled.
_MAX_LABEL_SHIFT = 0.15  # See `_label_shift`. Above it, batches are pooled.
_MAX_LABEL_SHIFT_IF_DOMAINS_NEEDED = 1 / 3  # Above it, a method that needs its domains is refused.


def dependent_defaults(settings: Settings, given: Collection[str], options: Mapping[str, Option]) -> Settings:
    """Return the defaults that follow from the dataset's kind, the protocol, the backbone and the schedule.

    Args:
        settings: A value for every key: the user's or the stored run's, or else the plain default.
        given: The keys that the user or the stored run has set. They get no default here.
        options: The declarations of all the keys.

    Returns:
        The new defaults, and DATASET.PROTOCOL with `auto` resolved. A value of `auto` is decided later, from the data.
    """
    defaults: Settings = {}
    protocol = settings["DATASET.PROTOCOL"]
    if protocol == AUTO:
        protocol = "own" if settings["DATASET.NAME"] == FOLDER else "paper"
    if protocol == "own":
        defaults |= _own_protocol_defaults(settings, given, options)
    if not all(key in given for key in _BACKBONE_DEPENDENT_KEYS):  # a stored run gives them all
        defaults |= _backbone_defaults(settings, given)
    if protocol == "paper" or (settings | defaults)["MODEL.BACKBONE.NAME"] in PAPER_WEIGHTS:
        defaults.pop("INPUT.INTERPOLATION", None)  # The paper's protocol and backbone keep its exact resizing.
    if settings["DATASET.NAME"] not in BENCHMARKS:
        defaults |= {"DATASET.SEPARATE_COPIES": True, "INPUT.VALUE_RANGE": AUTO}
    schedule = (settings if "OPTIM.LR_SCHEDULER" in given else settings | defaults)["OPTIM.LR_SCHEDULER"]
    if schedule == "cosine_steps":
        defaults |= {key: schedule for key in options if key.endswith("_OPTIM.LR_SCHEDULER")}
    return {key: value for key, value in defaults.items() if key not in given} | {"DATASET.PROTOCOL": protocol}


def data_dependent_defaults(dataset: Dataset, batch_size: int, *, needs_domains: bool = False) -> Settings:
    """Return the class balancing, the sampler and the epoch length that `auto` stands for on this dataset.

    Args:
        dataset: The dataset. The labels that its split hides are not looked at.
        batch_size: The number of labeled images in a step.
        needs_domains: Whether the method needs a BatchNorm group for each source domain.
    """
    dataset = without_hidden_labels(dataset)
    class_sizes = Counter(item.label for item in dataset.split.labeled).values()
    is_imbalanced = max(class_sizes, default=0) > _MAX_IMBALANCE_RATIO * min(class_sizes, default=0)
    prefers_pooling = is_imbalanced or len(dataset.sources) > _MAX_GROUPS or not _have_similar_classes(dataset)
    steps = math.ceil(len(dataset.train) / batch_size)
    return {
        "DATALOADER.TRAIN_X.BALANCED": is_imbalanced,
        _SAMPLER: _POOLED if prefers_pooling and not needs_domains else _BY_DOMAIN,
        "TRAIN.EPOCH_STEPS": min(max(steps, _MIN_EPOCH_STEPS), _MAX_EPOCH_STEPS),
    }


def choose_sampler(cfg: Config, dataset: Dataset, title: str, *, needs_domains: bool) -> Config:
    """Return a new run's config, with the source domains pooled if they cannot each fill a BatchNorm group.

    Args:
        cfg: The run's config.
        dataset: Its dataset.
        title: The method's name, for messages.
        needs_domains: Whether the method needs a group for each source domain.

    Raises:
        SemAlignError: If the method needs such groups, or the user has asked for them, and the data does not allow it.
    """
    if needs_domains:
        if obstacle := _obstacle_to_domain_method(cfg, dataset):
            raise SemAlignError(
                f"{title} needs a separate group for each source domain, but {obstacle.cause}.\n"
                f"{obstacle.cure}; or choose a trainer such as SemAlign."
            )
        return cfg
    obstacle = _missing_images(cfg, dataset)
    if obstacle is None or cfg[_SAMPLER] != _BY_DOMAIN:
        return cfg
    if cfg.is_given(_SAMPLER):
        raise SemAlignError(
            f"{_BY_DOMAIN} needs a separate group for each source domain, but {obstacle.cause}.\n"
            f"{obstacle.cure}; or set {_SAMPLER} {_POOLED}."
        )
    return cfg.with_values({_SAMPLER: _POOLED})


def _own_protocol_defaults(settings: Settings, given: Collection[str], options: Mapping[str, Option]) -> Settings:
    """Return the defaults of DATASET.PROTOCOL "own", which suit a user's images rather than a benchmark."""
    defaults: Settings = {
        "INPUT.FIT": "whole",
        "DATASET.VAL_EVERY_CLASS": True,
        "DATALOADER.TRAIN_X.SAMPLER": AUTO,
        "DATALOADER.TRAIN_X.BALANCED": AUTO,
        "OPTIM.LR_SCHEDULER": "cosine_steps",
        "TRAIN.EPOCH_STEPS": 0 if "TRAIN.COUNT_ITER" in given else AUTO,
    }
    asks_for_flips = "INPUT.TRANSFORMS" in given and "random_flip" in settings["INPUT.TRANSFORMS"]
    if not asks_for_flips:
        for key, option in options.items():
            if key.endswith(("INPUT.TRANSFORMS", ".STRONG_TRANSFORMS")):
                defaults[key] = tuple(name for name in option.default if name != "random_flip")
    return defaults


def _backbone_defaults(settings: Settings, given: Collection[str]) -> Settings:
    """Return the input settings that the initial weights were trained with, and an optimiser for a transformer."""
    defaults: Settings = {}
    name = settings["MODEL.BACKBONE.NAME"]
    if settings["MODEL.INIT_WEIGHTS"]:
        earlier = load_classifier_file(settings["MODEL.INIT_WEIGHTS"])
        spec = earlier.backbone.spec
        defaults["MODEL.BACKBONE.NAME"] = spec.name
        stats = InputStats(tuple(spec.size), tuple(spec.mean), tuple(spec.std), earlier.preprocessing.interpolation)
        has_attention = is_transformer(spec.timm_name)
    elif settings["MODEL.BACKBONE.PRETRAINED"]:
        if is_hugging_face(name) and is_local(name):
            defaults["MODEL.BACKBONE.WEIGHTS"] = name  # A run's identity includes the content of this key's files.
        stats = pretrained_input_stats(name, settings["MODEL.BACKBONE.WEIGHTS"])
        has_attention = is_transformer(name)
    else:
        return {}
    if "normalize" not in settings["INPUT.TRANSFORMS"]:
        stats = stats._replace(mean=None, std=None)
    defaults |= {key: value for key, value in zip(_INPUT_KEYS, stats, strict=True) if value}
    chose_other_optimizer = "OPTIM.NAME" in given and settings["OPTIM.NAME"] != _TRANSFORMER_OPTIM["OPTIM.NAME"]
    if has_attention and not chose_other_optimizer:
        defaults |= _TRANSFORMER_OPTIM
    return defaults


class _Obstacle(NamedTuple):
    """Why the source domains cannot each have a BatchNorm group, as two parts of an error message."""

    cause: str
    cure: str


def _obstacle_to_domain_method(cfg: Config, dataset: Dataset) -> _Obstacle | None:
    if dataset.sources == [ONE_DOMAIN]:
        return _Obstacle("these images have no domains", "Give them domains, as a level of folders or a table column")
    if cfg[_SAMPLER] == _POOLED:
        return _Obstacle(f"{_POOLED} pools them", f"Set {_SAMPLER} {_BY_DOMAIN}")
    if obstacle := _missing_images(cfg, dataset):
        return obstacle
    if cfg[_SAMPLER] == AUTO and _label_shift(dataset.split.labeled) > _MAX_LABEL_SHIFT_IF_DOMAINS_NEEDED:
        return _Obstacle(
            "the domains hold such different classes that normalising each on its own would remove class information",
            f"To train anyway, set {_SAMPLER} {_BY_DOMAIN}",
        )
    return None


def _missing_images(cfg: Config, dataset: Dataset) -> _Obstacle | None:
    """Name the source domains that lack the labeled or the unlabeled images that a group of their own needs."""
    with_labeled = {item.domain for item in dataset.split.labeled}
    with_unlabeled = {item.domain for item in dataset.split.unlabeled}
    if lacking := [name for name in dataset.sources if name not in with_labeled]:
        cause = f"there is no labeled image in {join_names(lacking)}"
        return _Obstacle(cause, "Label some images there, or name other --source-domains")
    if with_unlabeled and not cfg["DATASET.ALL_AS_UNLABELED"] and (lacking := sorted(with_labeled - with_unlabeled)):
        return _Obstacle(f"there is no unlabeled image in {join_names(lacking)}", "Add DATASET.ALL_AS_UNLABELED True")
    return None


def _have_similar_classes(dataset: Dataset) -> bool:
    """Return whether all the source domains are known to have about the same class distribution.

    Per-domain BatchNorm removes whatever tells the domains apart. If their class distributions differ, that includes
    the class. The classes of unlabeled images are unknown, so a single such image makes the answer False.
    """
    labeled = dataset.split.labeled
    return (
        all(item.label != NO_LABEL for item in dataset.train)
        and {item.domain for item in labeled} == set(dataset.sources)
        and _label_shift(labeled) <= _MAX_LABEL_SHIFT
    )


def _label_shift(labeled: list[Item]) -> float:
    """Return the largest total variation distance between a domain's class distribution and the overall one.

    That is the fraction of the domain's labels that would have to change for the two distributions to match.
    """
    counts = Counter((item.domain, item.label) for item in labeled)
    domain_sizes = Counter(item.domain for item in labeled)
    class_sizes = Counter(item.label for item in labeled)
    distances = (
        sum(abs(counts[domain, label] / size - count / len(labeled)) for label, count in class_sizes.items()) / 2
        for domain, size in domain_sizes.items()
    )
    return max(distances, default=0)
