"""The defaults that depend on other settings. They lie over the paper's, and under all that the user gives.

The settings that follow from the images as they are. docs/training.md states each rule.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping

from semalign.config.config import Config, Settings
from semalign.config.keys import FOLDER
from semalign.config.option import AUTO, Option
from semalign.data.benchmarks import BENCHMARKS
from semalign.data.dataset import NO_LABEL, ONE_DOMAIN, Dataset, Item
from semalign.data.leakage import without_hidden_labels
from semalign.errors import SemAlignError, join_names
from semalign.inference.checkpoint import stored_classifier
from semalign.models.pretrained.hf_to_timm import is_hugging_face
from semalign.models.pretrained.hub import is_local
from semalign.models.pretrained.input_stats import PAPER_WEIGHTS, InputStats, is_transformer, pretrained_input_stats

_INPUT_KEYS = ("INPUT.SIZE", "INPUT.PIXEL_MEAN", "INPUT.PIXEL_STD", "INPUT.INTERPOLATION")  # the fields of OwnInput
# Chosen on held-out source images; docs/backbones.md has the runs.
_TRANSFORMER_RATES = {
    "OPTIM.NAME": "adamw",
    "OPTIM.LR": 1e-5,
    "OPTIM.WEIGHT_DECAY": 0.05,
    "MODEL.BACKBONE.LAYER_DECAY": 0.8,
}
_FOLLOW_THE_BACKBONE = ("MODEL.BACKBONE.NAME", "MODEL.BACKBONE.WEIGHTS", *_INPUT_KEYS, *_TRANSFORMER_RATES)

_SAMPLER = "DATALOADER.TRAIN_X.SAMPLER"
_BY_DOMAIN, _POOLED = "SeqDomainSampler", "RandomSampler"
_FEWEST_EPOCH_STEPS, _MOST_EPOCH_STEPS = 10, 200
_MOST_IMBALANCE = 1.5  # the largest class over the smallest
_MOST_SHIFT = 0.15  # of a source's labels, that would have to change class for it to have the shares of all
_MOST_SHIFT_IF_NEEDED = 1 / 3  # the same, for a method that cannot do without its domains
_MOST_GROUPS = 6


def dependent_defaults(settings: Settings, given: Collection[str], options: Mapping[str, Option]) -> Settings:
    """For the keys that were not given. `auto` stands for what the run decides once it has read its images."""
    defaults: Settings = {}
    is_folder = settings["DATASET.NAME"] == FOLDER
    protocol = settings["DATASET.PROTOCOL"]
    if protocol == AUTO:
        protocol = "own" if is_folder else "paper"
    if protocol == "own":
        defaults |= _own_images(settings, given, options)
    if not all(key in given for key in _FOLLOW_THE_BACKBONE):  # a stored run gives them all
        defaults |= _of_the_backbone(settings, given)
    if protocol == "paper" or (settings | defaults)["MODEL.BACKBONE.NAME"] in PAPER_WEIGHTS:
        defaults.pop("INPUT.INTERPOLATION", None)  # the paper's protocol and network hold to the pixel
    if settings["DATASET.NAME"] not in BENCHMARKS:
        defaults |= {"DATASET.SEPARATE_COPIES": True, "INPUT.VALUE_RANGE": AUTO}
    schedule = (settings if "OPTIM.LR_SCHEDULER" in given else settings | defaults)["OPTIM.LR_SCHEDULER"]
    if schedule == "cosine_steps":
        defaults |= {key: schedule for key in options if key.endswith("_OPTIM.LR_SCHEDULER")}
    return {key: value for key, value in defaults.items() if key not in given} | {"DATASET.PROTOCOL": protocol}


def _own_images(settings: Settings, given: Collection[str], options: Mapping[str, Option]) -> Settings:
    defaults: Settings = {
        "INPUT.FIT": "whole",
        "DATASET.VAL_EVERY_CLASS": True,
        "DATALOADER.TRAIN_X.SAMPLER": AUTO,
        "DATALOADER.TRAIN_X.BALANCED": AUTO,
        "OPTIM.LR_SCHEDULER": "cosine_steps",
        "TRAIN.EPOCH_STEPS": 0 if "TRAIN.COUNT_ITER" in given else AUTO,
    }
    asks_for_mirrors = "INPUT.TRANSFORMS" in given and "random_flip" in settings["INPUT.TRANSFORMS"]
    for key, option in options.items():
        if key.endswith(("INPUT.TRANSFORMS", ".STRONG_TRANSFORMS")) and not asks_for_mirrors:
            defaults[key] = tuple(name for name in option.default if name != "random_flip")
    return defaults


def _of_the_backbone(settings: Settings, given: Collection[str]) -> Settings:
    """The input that its first weights were trained on, and the rates that suit its family."""
    name, defaults = settings["MODEL.BACKBONE.NAME"], Settings()
    if settings["MODEL.INIT_WEIGHTS"]:
        earlier = stored_classifier(settings["MODEL.INIT_WEIGHTS"])
        spec = earlier.backbone.spec
        defaults["MODEL.BACKBONE.NAME"] = spec.name
        found = InputStats(tuple(spec.size), tuple(spec.mean), tuple(spec.std), earlier.preprocessing.interpolation)
        has_attention = is_transformer(spec.timm_name)
    elif settings["MODEL.BACKBONE.PRETRAINED"]:
        if is_hugging_face(name) and is_local(name):
            defaults["MODEL.BACKBONE.WEIGHTS"] = name  # a run is held to that key's content
        found, has_attention = pretrained_input_stats(name, settings["MODEL.BACKBONE.WEIGHTS"]), is_transformer(name)
    else:
        return {}
    if "normalize" not in settings["INPUT.TRANSFORMS"]:
        found = found._replace(mean=None, std=None)
    defaults |= {key: value for key, value in zip(_INPUT_KEYS, found, strict=True) if value}
    names_another = "OPTIM.NAME" in given and settings["OPTIM.NAME"] != _TRANSFORMER_RATES["OPTIM.NAME"]
    return defaults | (_TRANSFORMER_RATES if has_attention and not names_another else {})


def data_dependent_defaults(dataset: Dataset, batch_size: int, *, needs_domains: bool = False) -> Settings:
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


def choose_sampler(cfg: Config, dataset: Dataset, title: str, *, needs_domains: bool) -> Config:
    """For a new run. Sources that cannot each have a group are pooled, unless the user or the method objects."""
    has_labels, has_unlabeled = ({i.domain for i in part} for part in (dataset.split.labeled, dataset.split.unlabeled))
    lack, cure = "", ""
    if without := [name for name in dataset.sources if name not in has_labels]:
        lack, cure = f"{join_names(without)} has no labeled image", "Label some there, or name other --source-domains"
    elif (without := sorted(has_labels - has_unlabeled)) and has_unlabeled and not cfg["DATASET.ALL_AS_UNLABELED"]:
        lack, cure = f"{join_names(without)} has no unlabeled image", "Add DATASET.ALL_AS_UNLABELED True"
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
