"""Between our config and one that a Dassl program has put together, where every key has a value, chosen or not."""

from collections.abc import Mapping

from yacs.config import CfgNode

from semalign.config.keys import SHARED_OPTIONS
from semalign.config.option import Option
from semalign.config.translation import DASSLS_KEYS
from semalign.config.tree import Settings, flatten, folder_defaults, frozen
from semalign.data.names import FOLDER
from semalign.engine.configure import build_config

# Our keys whose defaults depend on other settings, or that take any kind of number. There they start as None.
LEFT_OPEN = (
    *(".STRONG_TRANSFORMS", "_OPTIM.LR_SCHEDULER", "TRAIN.CHECKPOINT_SECONDS"),
    *("INPUT.FIT", "INPUT.VALUE_RANGE", "TRAIN.EPOCH_STEPS", "DATALOADER.TRAIN_X.BALANCED", "DATASET.PROTOCOL"),
    *("DATASET.LAYOUT", "DATASET.SUFFIXES", "DATASET.COLUMNS", "DATASET.LITERAL_LABELS"),
    *("DATASET.SEPARATE_COPIES", "DATASET.VAL_EVERY_CLASS"),
)


def given_in(cfg: CfgNode, options: Mapping[str, Option]) -> Settings:
    """Of the keys in `options`, those that the program's user has chosen."""
    unchosen = _unchosen_values(is_own_images=cfg.DATASET.NAME == FOLDER and cfg.DATASET.get("PROTOCOL") != "paper")
    settings = {key: tuple(value) if isinstance(value, list) else value for key, value in flatten(cfg).items()}
    return {key: value for key, value in settings.items() if key in options and value not in (None, unchosen.get(key))}


def _unchosen_values(*, is_own_images: bool) -> Settings:
    """Dassl's defaults that stand for "unset", and what paper.yaml and folder.yaml spell out for such a program."""
    values: Settings = {"SEED": -1, "MODEL.BACKBONE.NAME": ""}
    values |= {key: SHARED_OPTIONS[key].default for key in ("INPUT.PIXEL_MEAN", "INPUT.PIXEL_STD")}
    if is_own_images:
        papers = ("DATALOADER.TRAIN_X.SAMPLER", "TRAIN.COUNT_ITER", "OPTIM.LR_SCHEDULER")
        values |= {key: SHARED_OPTIONS[key].default for key in papers}
        values["INPUT.TRANSFORMS"] = tuple(folder_defaults()["INPUT.TRANSFORMS"])
    return values


def data_config(cfg: CfgNode) -> CfgNode:
    """Our config, of the program's data settings alone. Its trainer need not be ours, nor its other settings."""
    options = {key: option for key, option in SHARED_OPTIONS.items() if key.startswith(("DATASET.", "SEED"))}
    return build_config(given_in(cfg, options))


def with_dassls_keys(cfg: CfgNode) -> CfgNode:
    """Our config, with the keys that Dassl's own classes read and we do not."""
    return frozen({key: option.default for key, option in DASSLS_KEYS.items()} | flatten(cfg))
