"""Our config, from one that another program has put together."""

from collections.abc import Mapping

from yacs.config import CfgNode

from semalign.config.keys import SHARED_OPTIONS
from semalign.config.load import build_config
from semalign.config.option import Option
from semalign.config.tree import Settings, flatten
from semalign.data.names import FOLDER

# Our keys whose defaults depend on the dataset or on a stored run. In another program's config they start as None.
LEFT_OPEN = (
    ".STRONG_TRANSFORMS",
    *("INPUT.FIT", "INPUT.VALUE_RANGE", "TRAIN.EPOCH_STEPS", "DATALOADER.TRAIN_X.BALANCED", "DATASET.PROTOCOL"),
    *("DATASET.LAYOUT", "DATASET.SUFFIXES", "DATASET.COLUMNS", "DATASET.LITERAL_LABELS"),
    *("DATASET.SEPARATE_COPIES", "DATASET.VAL_EVERY_CLASS"),
)
_UNSET = {"SEED": -1, "MODEL.BACKBONE.NAME": ""}  # in Dassl's defaults
_UNSET |= {key: SHARED_OPTIONS[key].default for key in ("INPUT.PIXEL_MEAN", "INPUT.PIXEL_STD")}
# What paper.yaml and folder.yaml spell out for such a program is no choice of the user's.
_UNSET_FOR_OWN_IMAGES = {key: SHARED_OPTIONS[key].default for key in ("DATALOADER.TRAIN_X.SAMPLER", "TRAIN.COUNT_ITER")}
_UNSET_FOR_OWN_IMAGES |= {"INPUT.TRANSFORMS": ("random_translation", "normalize")}


def given_in(cfg: CfgNode, options: Mapping[str, Option]) -> Settings:
    """The keys that we have, less those that were left unset."""
    is_own = cfg.DATASET.NAME == FOLDER and cfg.DATASET.get("PROTOCOL") != "paper"
    unset = _UNSET | (_UNSET_FOR_OWN_IMAGES if is_own else {})
    settings = {key: tuple(value) if isinstance(value, list) else value for key, value in flatten(cfg).items()}
    return {key: value for key, value in settings.items() if key in options and value not in (None, unset.get(key))}


def adopt_data_settings(cfg: CfgNode) -> CfgNode:
    """For a trainer that is not ours, whose other settings are none of our business."""
    options = {key: option for key, option in SHARED_OPTIONS.items() if key.startswith(("DATASET.", "SEED"))}
    return build_config(given_in(cfg, options))
