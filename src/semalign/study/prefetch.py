"""Fetching the pretrained models of a sweep's runs, before the first of them starts."""

from collections.abc import Hashable

from semalign.config.config import Config
from semalign.config.keys import FIT
from semalign.engine.backbones import backbone_of
from semalign.engine.parts import method_of
from semalign.engine.runtime import callers_state_kept
from semalign.fitting.names import embedded_names


def models_of(cfg: Config) -> Hashable:
    """Equal for runs that load the same models. Numbers, such as rates and seeds, do not decide those."""
    keys = [key for key in cfg.options if key.startswith(("TRAINER.", "MODEL.", "DATASET.NAME"))]
    return tuple((key, cfg[key]) for key in keys if not isinstance(cfg[key], float))


def fetch_models(cfg: Config, class_names: list[str]) -> None:
    """Build what the run builds. That leaves its weights and its class embeddings in their caches."""
    with callers_state_kept():
        if cfg["TRAINER.NAME"] == FIT:
            backbone_of(cfg)
            embedded_names(cfg, class_names, [])
        else:
            method_of(cfg, class_names)
