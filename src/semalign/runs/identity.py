"""What makes two runs the same, and run.json, which records it."""

import json
from dataclasses import dataclass, field
from typing import Any

from semalign.config.config import Config, Settings
from semalign.config.option import AUTO
from semalign.utils.files import FORMATS
from semalign.utils.fingerprints import fingerprint, locate

METHOD_CODE = "the method's code"
METHOD_IMPORTS = "the code that the method imports"
TRAINING_IMAGES = "training images"
SOURCES = "DATASET.SOURCE_DOMAINS"


@dataclass(frozen=True)
class RunRecord:
    """The content of run.json. docs/formats.md describes each field."""

    identity: Settings
    chosen: list[str]
    first_format: int = FORMATS["run folder"]
    former_defaults: Settings = field(default_factory=dict)
    former_fingerprints: dict[str, str] = field(default_factory=dict)
    scored_on: dict[str, Any] | None = None


def resolve_precision(cfg: Config) -> Config:
    """For training, `auto` is fp32 and no compiling: bf16 is not shown to match, nor compiling to repay its start."""
    return cfg.with_choices({"TRAIN.PRECISION": "fp32", "TRAIN.COMPILE": False})


def absolute_settings(cfg: Config) -> Settings:
    """The settings that a run stores, with each local file by its absolute path."""
    return {
        key: locate(cfg[key], cfg["DATASET.ROOT"] if option.under_root else "") if option.is_location else cfg[key]
        for key, option in cfg.options.items()
    }


def identity_of(cfg: Config) -> Settings:
    """The settings that can change the result, as JSON values. Local files stand as their fingerprints.

    The sources are left out: they are compared once the images have spelt out "all but the target".
    """
    settings = absolute_settings(resolve_precision(cfg))
    settings["TRAINER.NAME"] = cfg.method_name
    settings["DATASET.TARGET_DOMAINS"] = sorted(set(settings["DATASET.TARGET_DOMAINS"]))
    identity = {
        key: fingerprint(settings[key]) if option.is_location else settings[key]
        for key, option in cfg.options.items()
        if cfg.changes_result(key) and key != SOURCES
    }
    imports = {METHOD_IMPORTS: cfg.imports_digest} if cfg.imports_digest else {}
    return _as_json(identity | {METHOD_CODE: cfg.code_digest} | imports)


def changes_from(stored: Settings, cfg: Config) -> dict[str, str]:
    """By key, how the config differs from a stored identity, in words.

    A key that the stored identity lacks stood at its default. One that still waits for the images is not compared yet.
    """
    if stored["TRAINER.NAME"] == cfg.method_name:
        stored = {key: option.default for key, option in cfg.options.items() if not option.is_location} | stored
    stored = _as_json(stored)
    return {
        key: f"{key} was {stored[key] or 'ours'}, now {now or 'ours'}"
        if key == METHOD_CODE
        else f"{key} was {stored[key]}, now {now}"
        for key, now in identity_of(cfg).items()
        if now not in (stored.get(key, now), AUTO)
    }


def method_files(cfg: Config) -> dict[str, str]:
    """The digests of what a method reads and no departure shows: a user's code, and files under the root."""
    options = cfg.options
    files = {key: value for key, value in identity_of(cfg).items() if key in options and options[key].under_root}
    code = {"code": cfg.code_digest, "imports": cfg.imports_digest if cfg.first_format >= 3 else ""}
    return files | {key: digest for key, digest in code.items() if digest}


def _as_json(settings: Settings) -> Settings:
    return json.loads(json.dumps(settings))
