"""Layers of flat settings: merging them, and checking each value as it enters."""

from collections.abc import Mapping, Sequence
from typing import Any

from semalign.config.config import Config, Settings
from semalign.config.dassl_keys import DASSL_BENCHMARK_NAMES
from semalign.config.keys import SHARED_OPTIONS, TRANSFORMS
from semalign.config.option import AUTO, Option, is_in_effect
from semalign.errors import SemAlignError, unknown_name
from semalign.utils.log import logger


def last_given(layers: Sequence[Mapping[str, Any]], key: str) -> str:
    """One of the shared keys of text, before the layers are merged."""
    return str(next((layer[key] for layer in reversed(layers) if key in layer), SHARED_OPTIONS[key].default))


def merge_layers(
    layers: Sequence[Mapping[str, Any]], options: Mapping[str, Option], others: Mapping[str, Option]
) -> Settings:
    """What the layers give, later over earlier. `others` are other trainers' keys, which a sweep sends to all."""
    given = {}
    for layer in layers:
        for key, value in layer.items():
            if key in options:
                given[key] = options[key].parse(key, value)
            elif key in others:
                others[key].parse(key, value)
                logger.info(f"{key} belongs to another trainer, and is not used.")
            else:
                raise unknown_name("config key", key, [*options, *others])
    if len(given.get("INPUT.SIZE", ())) == 1:
        given["INPUT.SIZE"] *= 2
    return given


def validate_list_settings(settings: Settings, strong: Sequence[str] | None) -> None:
    """`strong` has the strong view's transforms, if the trainer has any."""
    for key, length in [("INPUT.SIZE", 2), ("INPUT.PIXEL_MEAN", 3), ("INPUT.PIXEL_STD", 3)]:
        if len(settings[key]) != length:
            raise SemAlignError(f"{key} must have {length} numbers, not {settings[key]}.")
    limits = settings["INPUT.VALUE_RANGE"]
    if limits not in (AUTO, ()) and not (len(limits) == 2 and limits[0] < limits[1]):
        raise SemAlignError(
            f"INPUT.VALUE_RANGE must be the values of black and of white, as in (0,4095), not {limits}."
        )
    if len(settings["DATASET.COLUMNS"]) not in (0, 2, 3, 4):
        raise SemAlignError(
            "DATASET.COLUMNS names the columns of the path and the label, and then any of the domain and the part."
        )
    weak = settings["INPUT.TRANSFORMS"]
    for name in [*weak, *(strong or ())]:
        if name not in TRANSFORMS:
            raise unknown_name("transform", name, TRANSFORMS)
    if strong is not None and ("normalize" in weak) != ("normalize" in strong):
        raise SemAlignError("'normalize' must be in both INPUT.TRANSFORMS and STRONG_TRANSFORMS, or in neither.")


def check_for_ignored_settings(cfg: Config) -> None:
    """Refuse the settings that a new run would pass over or misread, and name those that another key switches off."""
    settings, is_benchmark = cfg.values, cfg["DATASET.NAME"] in DASSL_BENCHMARK_NAMES.values()
    for key, option in cfg.options.items():
        if cfg.is_given(key) and settings[key] != option.default and not is_in_effect(key, option, settings):
            switch, *values = option.only_if
            logger.warning(f"{key} has no effect unless {switch} is {' or '.join(map(str, values))}.")
    for key in ("DATASET.VAL_PERCENT", "DATASET.VAL_EVERY_CLASS") if is_benchmark else ():
        if settings[key] != SHARED_OPTIONS[key].default and cfg.is_given(key):
            raise SemAlignError(f"{settings['DATASET.NAME']} has its own held-out images. Leave out {key}.")
    if settings["MODEL.BACKBONE.WEIGHTS"] and not settings["MODEL.BACKBONE.PRETRAINED"]:
        raise SemAlignError(
            "MODEL.BACKBONE.WEIGHTS would not be used, as MODEL.BACKBONE.PRETRAINED is False. Leave out one of them."
        )
    if settings["MODEL.BACKBONE.WEIGHTS"] and settings["MODEL.INIT_WEIGHTS"]:
        raise SemAlignError("MODEL.BACKBONE.WEIGHTS would not be used beside MODEL.INIT_WEIGHTS. Leave out one.")
    for key in ("INPUT.PIXEL_MEAN", "INPUT.PIXEL_STD"):
        if not all(0 <= value <= 1 for value in settings[key]):
            raise SemAlignError(f"{key} is on the scale from 0 to 1, unlike {settings[key]}. Divide it by 255.")
        if "normalize" not in settings["INPUT.TRANSFORMS"] and settings[key] != SHARED_OPTIONS[key].default:
            raise SemAlignError(f"{key} would not be used. Add 'normalize' to the transforms, or leave it out.")
