"""How a run's settings depart from its protocol's."""

from collections.abc import Mapping
from typing import Any

from semalign.config.tree import Settings, flatten
from semalign.engine.configure import build_config
from semalign.fingerprints import name_with_fingerprint
from semalign.models.pretraining import PAPER_WEIGHTS
from semalign.runs.identity import Setup

# Tables have rows and columns for these, or state them apart.
_COORDINATES = ("SEED", "TRAINER.NAME", "DATASET.NAME", "DATASET.NUM_LABELED", "TRAIN.PRECISION", "TRAIN.COMPILE")


def departures(setup: Setup, expected: Mapping[str, Any] | None = None, most_bytes: int | None = None) -> Settings:
    """The settings that differ from the protocol's. `expected` has those that follow from the data."""
    options, settings = setup.options, setup.settings
    protocol = {key: settings[key] for key in ("TRAINER.NAME", "DATASET.NAME", "DATASET.PROTOCOL", "OPTIM.MAX_EPOCH")}
    usual = flatten(build_config(protocol)) | dict(expected or {})
    usual |= {"DATASET.PROTOCOL": "paper", "OPTIM.MAX_EPOCH": options["OPTIM.MAX_EPOCH"].default}
    return differences(setup, usual, most_bytes)


def differences(setup: Setup, usual: Settings, most_bytes: int | None = None) -> Settings:
    """The settings that bear on a result and are not the usual ones, less those that a table states anyway."""
    options, settings = setup.options, dict(setup.settings)
    if PAPER_WEIGHTS.get(settings["MODEL.BACKBONE.NAME"]) == settings["MODEL.BACKBONE.WEIGHTS"]:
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
