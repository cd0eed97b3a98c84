"""How a run's settings depart from its protocol's."""

from collections.abc import Mapping
from typing import Any

from semalign.config.config import Config
from semalign.config.option import Role
from semalign.config.tree import Settings
from semalign.engine.configure import build_config
from semalign.fingerprints import name_with_fingerprint
from semalign.models.pretraining import PAPER_WEIGHTS


def departures(cfg: Config, expected: Mapping[str, Any] | None = None) -> Settings:
    """The settings that differ from the protocol's. `expected` has those that follow from the data."""
    protocol = {key: cfg[key] for key in ("TRAINER.NAME", "DATASET.NAME", "DATASET.PROTOCOL", "OPTIM.MAX_EPOCH")}
    usual = build_config(stored=protocol).values | dict(expected or {})
    usual |= {"DATASET.PROTOCOL": "paper", "OPTIM.MAX_EPOCH": cfg.options["OPTIM.MAX_EPOCH"].default}
    return differences(cfg, usual)


def differences(cfg: Config, usual: Settings) -> Settings:
    """The settings that bear on a result and are not the usual ones, less those that a table states anyway."""
    settings = dict(cfg.values)
    if PAPER_WEIGHTS.get(settings["MODEL.BACKBONE.NAME"]) == settings["MODEL.BACKBONE.WEIGHTS"]:
        settings["MODEL.BACKBONE.WEIGHTS"] = ""

    def comparable(key: str, value: Any) -> Any:
        return set(value) if key.endswith((".TRANSFORMS", ".STRONG_TRANSFORMS")) else value

    return {
        key: name_with_fingerprint(settings[key]) if option.is_location else settings[key]
        for key, option in cfg.options.items()
        if cfg.changes_result(key)
        and option.role is not Role.STATED
        and not option.under_root
        and comparable(key, settings[key]) != comparable(key, usual.get(key, option.default))
    }
