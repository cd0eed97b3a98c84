"""A run's identity, and run.json, which records it.

The identity is everything that can change a run's result: most settings, the content of the local files that they name,
a user's method code, and the training images. A command may resume a stored run only if their identities agree.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from semalign.config.config import Config, Settings
from semalign.config.option import AUTO
from semalign.utils.files import FORMATS
from semalign.utils.fingerprints import fingerprint, locate

# Keys of an identity. They are stored in run.json, so their wording must not change.
METHOD_CODE = "the method's code"
METHOD_IMPORTS = "the code that the method imports"
TRAINING_IMAGES = "training images"
SOURCES = "DATASET.SOURCE_DOMAINS"


@dataclass(frozen=True)
class RunRecord:
    """The content of run.json. The field names are its keys; see docs/formats.md.

    Attributes:
        identity: The settings that can change the result, and digests of the training images and of a user's method.
        chosen: The config keys that the user set, in any of the commands that wrote the run.
        first_format: The format version of the release that started the run.
        former_defaults: For a run of an older format, the defaults of its release that differ from the current ones.
        former_fingerprints: For a run of format 1, a map from each file's current fingerprint to its stored one.
        scored_on: For an older result that does not identify its evaluation images, their count and digest.
    """

    identity: Settings
    chosen: list[str]
    first_format: int = FORMATS["run folder"]
    former_defaults: Settings = field(default_factory=dict)
    former_fingerprints: dict[str, str] = field(default_factory=dict)
    scored_on: dict[str, Any] | None = None


def identity_of(cfg: Config) -> Settings:
    """Return the settings that can change the result, as JSON values, with each local file as its fingerprint.

    The source domains and the training images are left out. They are compared once the dataset has been read, when
    "all but the target" has become a list of domains.
    """
    settings = absolute_settings(resolve_precision(cfg))
    settings["TRAINER.NAME"] = cfg.method_name
    settings["DATASET.TARGET_DOMAINS"] = sorted(set(settings["DATASET.TARGET_DOMAINS"]))
    identity = {
        key: fingerprint(settings[key]) if option.is_location else settings[key]
        for key, option in cfg.options.items()
        if cfg.changes_result(key) and key != SOURCES
    }
    identity[METHOD_CODE] = cfg.code_digest
    if cfg.imports_digest:
        identity[METHOD_IMPORTS] = cfg.imports_digest
    return _as_json(identity)


def changes_from(stored: Settings, cfg: Config) -> dict[str, str]:
    """Compare a config with a stored identity.

    A key that the stored identity lacks is taken to have had its default. A key that is still `auto` is not compared.

    Returns:
        For each key that differs, a description such as "OPTIM.LR was 0.003, now 0.1".
    """
    if stored["TRAINER.NAME"] == cfg.method_name:
        stored = {key: option.default for key, option in cfg.options.items() if not option.is_location} | stored
    stored = _as_json(stored)
    return {
        key: _describe_change(key, stored[key], value)
        for key, value in identity_of(cfg).items()
        if value not in (stored.get(key, value), AUTO)
    }


def resolve_precision(cfg: Config) -> Config:
    """Resolve TRAIN.PRECISION `auto` to fp32, and TRAIN.COMPILE `auto` to False, as training does.

    bf16 has not been shown to match the accuracy of fp32, nor compiling to repay its start-up time.
    """
    return cfg.resolve_auto({"TRAIN.PRECISION": "fp32", "TRAIN.COMPILE": False})


def absolute_settings(cfg: Config) -> Settings:
    """Return the settings that a run stores, with each local file as an absolute path."""
    settings = {key: cfg[key] for key in cfg.options}
    for key, option in cfg.options.items():
        if option.is_location:
            settings[key] = locate(cfg[key], cfg["DATASET.ROOT"] if option.under_root else "")
    return settings


def method_files(cfg: Config) -> dict[str, str]:
    """Return the digests of a user's method code, and of the method's files under DATASET.ROOT, for result.json."""
    options = cfg.options
    files = {key: value for key, value in identity_of(cfg).items() if key in options and options[key].under_root}
    code = {"code": cfg.code_digest, "imports": cfg.imports_digest if cfg.first_format >= 3 else ""}
    return files | {key: digest for key, digest in code.items() if digest}


def _describe_change(key: str, old: Any, new: Any) -> str:
    if key == METHOD_CODE:  # A built-in method has an empty digest.
        return f"{key} was {old or 'built in'}, now {new or 'built in'}"
    old, new = ("not set" if value == "" else value for value in (old, new))
    return f"{key} was {old}, now {new}"


def _as_json(settings: Settings) -> Settings:
    """Return the settings as they would be read back from JSON, with lists for tuples."""
    return json.loads(json.dumps(settings))
