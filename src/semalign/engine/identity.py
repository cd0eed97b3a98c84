"""What makes two runs the same run, and how a run departs from the paper."""

import hashlib
import json
from typing import Any

from yacs.config import CfgNode

from semalign.config.load import options_of
from semalign.config.tree import Settings, flatten, frozen
from semalign.data.dataset import Dataset
from semalign.files import fingerprint, traceable
from semalign.methods import find_method
from semalign.models.weights import PAPER_WEIGHTS

# Tables have rows and columns for these, or state them apart.
_COORDINATES = ("SEED", "TRAINER.NAME", "DATASET.NAME", "DATASET.NUM_LABELED", "TRAIN.PRECISION", "TRAIN.COMPILE")


def resolved(cfg: CfgNode) -> CfgNode:
    """With each `auto` decided. bf16 is not yet shown to match fp32's accuracy, nor compiling to repay its start."""
    settings = flatten(cfg)
    settings["TRAIN.PRECISION"] = "fp32" if cfg.TRAIN.PRECISION == "auto" else cfg.TRAIN.PRECISION
    settings["TRAIN.COMPILE"] = cfg.TRAIN.COMPILE is True
    return frozen(settings)


def settings_identity(cfg: CfgNode) -> Settings:
    """The settings that can change the result, as JSON values. Local files stand as their fingerprints."""
    options = options_of(find_method(cfg.TRAINER.NAME))
    settings = flatten(resolved(cfg))
    settings["DATASET.TARGET_DOMAINS"] = sorted(set(cfg.DATASET.TARGET_DOMAINS))
    del settings["DATASET.SOURCE_DOMAINS"]  # in `data_identity`, once "all the others" has been spelt out
    identity = {
        key: fingerprint(value) if options[key].is_location else value
        for key, value in settings.items()
        if key in options and options[key].changes_result
    }
    return json.loads(json.dumps(identity))


def identity_changes(stored: Settings, identity: Settings) -> list[str]:
    """In words. A key that is newer than the stored run stood at its default there."""
    if stored["TRAINER.NAME"] == identity["TRAINER.NAME"]:
        options = options_of(find_method(identity["TRAINER.NAME"]))
        stored = json.loads(json.dumps({key: option.default for key, option in options.items()})) | stored
    return [f"{key} was {stored[key]}, now {now}" for key, now in identity.items() if stored.get(key, now) != now]


def data_identity(dataset: Dataset) -> Settings:
    listing = json.dumps([dataset.class_names, dataset.split.labeled, [item.path for item in dataset.split.unlabeled]])
    return {
        "DATASET.SOURCE_DOMAINS": dataset.sources,
        "training images": hashlib.sha256(listing.encode()).hexdigest()[:16],
    }


def departures(cfg: CfgNode) -> dict[str, Any]:
    """The settings that differ from the paper's."""
    options, settings = options_of(find_method(cfg.TRAINER.NAME)), flatten(cfg)
    paper = {key: option.default for key, option in options.items()}
    paper |= {key: cfg.OPTIM.MAX_EPOCH for key in options if key.endswith("_OPTIM.MAX_EPOCH")}
    if PAPER_WEIGHTS.get(cfg.MODEL.BACKBONE.NAME) == cfg.MODEL.BACKBONE.WEIGHTS:
        settings["MODEL.BACKBONE.WEIGHTS"] = ""

    def comparable(key: str, value: Any) -> Any:
        return set(value) if key.endswith((".TRANSFORMS", ".STRONG_TRANSFORMS")) else value

    return {
        key: traceable(settings[key]) if option.is_location else settings[key]
        for key, option in options.items()
        if option.changes_result
        and key not in _COORDINATES
        and not key.endswith("_DOMAINS")
        and comparable(key, settings[key]) != comparable(key, paper[key])
    }
