"""The defaults that depend on other settings. They lie over the paper's, and under all that the user gives."""

from collections.abc import Collection, Mapping
from typing import Any

from semalign.config.option import AUTO, Option
from semalign.config.tree import Settings
from semalign.data.benchmarks import BENCHMARKS
from semalign.data.names import FOLDER
from semalign.models.normalization import own_normalization


def dependent_defaults(settings: Settings, given: Collection[str], options: Mapping[str, Option]) -> Settings:
    """For the keys that were not given. `auto` stands for what the run decides once it has read its images."""
    defaults: dict[str, Any] = {}
    is_folder = settings["DATASET.NAME"] == FOLDER
    protocol = settings["DATASET.PROTOCOL"]
    if protocol == AUTO:
        protocol = "own" if is_folder else "paper"
    if is_folder:
        defaults["DATASET.SEPARATE_COPIES"] = True
    if settings["DATASET.NAME"] not in BENCHMARKS:
        defaults["INPUT.VALUE_RANGE"] = AUTO
    if protocol == "own":
        defaults |= _own_images(settings, given, options)
    if settings["MODEL.BACKBONE.PRETRAINED"] and "normalize" in settings["INPUT.TRANSFORMS"]:
        keys = ("INPUT.PIXEL_MEAN", "INPUT.PIXEL_STD")
        if not all(key in given for key in keys):
            found = own_normalization(settings["MODEL.BACKBONE.NAME"], settings["MODEL.BACKBONE.WEIGHTS"])
            defaults |= dict(zip(keys, found, strict=False))
    return {key: value for key, value in defaults.items() if key not in given} | {"DATASET.PROTOCOL": protocol}


def _own_images(settings: Settings, given: Collection[str], options: Mapping[str, Option]) -> Settings:
    defaults: Settings = {
        "INPUT.FIT": "whole",
        "DATASET.VAL_EVERY_CLASS": True,
        "DATALOADER.TRAIN_X.SAMPLER": AUTO,
        "DATALOADER.TRAIN_X.BALANCED": AUTO,
        "TRAIN.EPOCH_STEPS": 0 if "TRAIN.COUNT_ITER" in given else AUTO,
    }
    asks_for_mirrors = "INPUT.TRANSFORMS" in given and "random_flip" in settings["INPUT.TRANSFORMS"]
    for key, option in options.items():
        if key.endswith(("INPUT.TRANSFORMS", ".STRONG_TRANSFORMS")) and not asks_for_mirrors:
            defaults[key] = tuple(name for name in option.default if name != "random_flip")
    return defaults
