"""What makes two runs' settings the same, and how a run departs from its protocol."""

import json
from collections.abc import Mapping
from typing import Any

from yacs.config import CfgNode

from semalign.config.load import build_config, options_of
from semalign.config.option import Option
from semalign.config.tree import Settings, flatten, frozen
from semalign.fingerprints import fingerprint, locate, name_with_fingerprint
from semalign.methods import find_method
from semalign.methods.lookup import code_digest
from semalign.models.normalization import PAPER_WEIGHTS

METHOD_CODE = "the method's code"

# Tables have rows and columns for these, or state them apart.
_COORDINATES = ("SEED", "TRAINER.NAME", "DATASET.NAME", "DATASET.NUM_LABELED", "TRAIN.PRECISION", "TRAIN.COMPILE")


def resolved(cfg: CfgNode) -> CfgNode:
    """With precision and compiling decided. bf16 is not yet shown to match fp32, nor compiling to repay its start."""
    settings = flatten(cfg)
    settings["TRAIN.PRECISION"] = "fp32" if cfg.TRAIN.PRECISION == "auto" else cfg.TRAIN.PRECISION
    settings["TRAIN.COMPILE"] = cfg.TRAIN.COMPILE is True
    return frozen(settings)


def located(cfg: CfgNode) -> Settings:
    """The settings, with each local file by its absolute path."""
    options, settings = options_of(find_method(cfg.TRAINER.NAME)), flatten(cfg)
    return settings | {
        key: locate(settings[key], cfg.DATASET.ROOT if option.under_root else "")
        for key, option in options.items()
        if option.is_location
    }


def settings_identity(cfg: CfgNode, most_bytes: int | None = None) -> Settings:
    """The settings that can change the result, as JSON values. Local files stand as their fingerprints."""
    method, settings = find_method(cfg.TRAINER.NAME), located(resolved(cfg))
    settings["TRAINER.NAME"] = method.__name__
    settings["DATASET.TARGET_DOMAINS"] = sorted(set(cfg.DATASET.TARGET_DOMAINS))
    identity = {
        key: fingerprint(settings[key], most_bytes) if option.is_location else settings[key]
        for key, option in _in_effect(options_of(method), settings).items()
        if key != "DATASET.SOURCE_DOMAINS"  # compared once "all the others" has been spelt out
    }
    return json.loads(json.dumps(identity | {METHOD_CODE: code_digest(cfg.TRAINER.NAME)}))


def identity_changes(stored: Settings, identity: Settings, trainer: str) -> list[str]:
    """In words. A key that is newer than the stored run stood at its default there."""
    options = options_of(find_method(trainer)) if stored["TRAINER.NAME"] == identity["TRAINER.NAME"] else {}
    stored = {key: option.default for key, option in options.items() if not option.is_location} | stored
    stored = json.loads(json.dumps(stored))
    return [
        f"{key} was {stored[key] or 'ours'}, now {now or 'ours'}"
        if key == METHOD_CODE
        else f"{key} was {stored[key]}, now {now}"
        for key, now in identity.items()
        if stored.get(key, now) != now
    ]


def method_files(cfg: CfgNode) -> dict[str, str]:
    """What a method reads that no departure shows: a user's code, and AdaIN's weights."""
    options, identity = options_of(find_method(cfg.TRAINER.NAME)), settings_identity(cfg)
    files = {key: value for key, value in identity.items() if key in options and options[key].under_root}
    return files | ({"code": identity[METHOD_CODE]} if identity[METHOD_CODE] else {})


def departures(
    cfg: CfgNode, expected: Mapping[str, Any] | None = None, most_bytes: int | None = None
) -> dict[str, Any]:
    """The settings that differ from the protocol's. `expected` has those that follow from the data."""
    options, settings = options_of(find_method(cfg.TRAINER.NAME)), flatten(cfg)
    protocol = {key: settings[key] for key in ("TRAINER.NAME", "DATASET.NAME", "DATASET.PROTOCOL", "OPTIM.MAX_EPOCH")}
    usual = flatten(build_config(protocol)) | dict(expected or {})
    usual |= {"DATASET.PROTOCOL": "paper", "OPTIM.MAX_EPOCH": options["OPTIM.MAX_EPOCH"].default}
    if PAPER_WEIGHTS.get(cfg.MODEL.BACKBONE.NAME) == cfg.MODEL.BACKBONE.WEIGHTS:
        settings["MODEL.BACKBONE.WEIGHTS"] = ""

    def comparable(key: str, value: Any) -> Any:
        return set(value) if key.endswith((".TRANSFORMS", ".STRONG_TRANSFORMS")) else value

    return {
        key: name_with_fingerprint(settings[key], most_bytes) if option.is_location else settings[key]
        for key, option in options.items()
        if option.changes_result
        and key not in _COORDINATES
        and not (key.endswith("_DOMAINS") or option.under_root)
        and comparable(key, settings[key]) != comparable(key, usual[key])
    }


def _in_effect(options: Mapping[str, Option], settings: Settings) -> dict[str, Option]:
    return {
        key: option
        for key, option in options.items()
        if option.changes_result and (not option.only_if or settings[f"{key.rpartition('.')[0]}.{option.only_if}"])
    }
