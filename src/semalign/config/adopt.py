"""Our config, from one that another program has put together."""

from collections.abc import Mapping

from yacs.config import CfgNode

from semalign.config.keys import SHARED_OPTIONS
from semalign.config.load import build_config, options_of
from semalign.config.option import Option
from semalign.config.tree import Settings, flatten
from semalign.methods import Method


def adopt(cfg: CfgNode, method: type[Method]) -> CfgNode:
    return build_config(_known(cfg, options_of(method)), {"TRAINER.NAME": method.__name__})


def adopt_data_settings(cfg: CfgNode) -> CfgNode:
    """For a trainer that is not ours, whose other settings are none of our business."""
    return build_config(
        _known(cfg, {key: option for key, option in SHARED_OPTIONS.items() if key.startswith(("DATASET.", "SEED"))})
    )


def _known(cfg: CfgNode, options: Mapping[str, Option]) -> Settings:
    """The keys that we have, less those that Dassl's defaults leave unset."""
    settings = {key: value for key, value in flatten(cfg).items() if key in options and value is not None}
    unset = {"SEED": -1, "MODEL.BACKBONE.NAME": ""}
    return {key: value for key, value in settings.items() if key not in unset or value != unset[key]}
