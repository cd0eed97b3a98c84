"""Merging layers of settings, and validating the result.

A layer is the flat settings from one source: a config file, the flags, or the `KEY VALUE` pairs. A later layer
overrides an earlier one.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from semalign.config.config import Config, Settings
from semalign.config.dassl_keys import DASSL_BENCHMARK_NAMES
from semalign.config.keys import SHARED_OPTIONS, TRANSFORMS
from semalign.config.option import AUTO, Option, is_in_effect
from semalign.errors import SemAlignError, unknown_name
from semalign.utils.log import logger


def merge_layers(
    layers: Sequence[Mapping[str, Any]], options: Mapping[str, Option], other_options: Mapping[str, Option]
) -> Settings:
    """Parse and merge layers of settings. Defaults are not filled in.

    Args:
        layers: Flat settings, from the lowest priority to the highest.
        options: The keys that the command reads.
        other_options: The keys of other trainers. They are checked and then ignored, because a sweep sends the same
            settings to all of its trainers.

    Raises:
        SemAlignError: If a key is unknown or a value is invalid.
    """
    given = {}
    for layer in layers:
        for key, value in layer.items():
            if key in options:
                given[key] = options[key].parse(key, value)
            elif key in other_options:
                other_options[key].parse(key, value)
                logger.info(f"{key} belongs to another trainer, and is not used.")
            else:
                raise unknown_name("config key", key, [*options, *other_options])
    if len(given.get("INPUT.SIZE", ())) == 1:  # One number means a square.
        given["INPUT.SIZE"] *= 2
    return given


def last_given(layers: Sequence[Mapping[str, Any]], key: str) -> str:
    """Return a shared text key's value in the last layer that has it, or else its default, without merging."""
    return str(next((layer[key] for layer in reversed(layers) if key in layer), SHARED_OPTIONS[key].default))


def validate_list_settings(settings: Settings, strong: Sequence[str] | None) -> None:
    """Raise `SemAlignError` if a list-valued setting has the wrong length or order, or names an unknown transform.

    Args:
        settings: The value of every key.
        strong: The trainer's STRONG_TRANSFORMS, or None if it has no strong augmentation.
    """
    for key, length in [("INPUT.SIZE", 2), ("INPUT.PIXEL_MEAN", 3), ("INPUT.PIXEL_STD", 3)]:
        if len(settings[key]) != length:
            raise SemAlignError(f"{key} must have {length} numbers, not {settings[key]}.")
    value_range = settings["INPUT.VALUE_RANGE"]
    if value_range not in (AUTO, ()) and not (len(value_range) == 2 and value_range[0] < value_range[1]):
        raise SemAlignError(
            f"INPUT.VALUE_RANGE must be the (min,max) pixel values, such as (0,4095), not {value_range}."
        )
    if len(settings["DATASET.COLUMNS"]) not in (0, 2, 3, 4):
        raise SemAlignError(
            "DATASET.COLUMNS must name 2 to 4 columns: the path, the label, and optionally the domain and the split."
        )
    weak = settings["INPUT.TRANSFORMS"]
    for name in [*weak, *(strong or ())]:
        if name not in TRANSFORMS:
            raise unknown_name("transform", name, TRANSFORMS)
    if strong is not None and ("normalize" in weak) != ("normalize" in strong):
        raise SemAlignError("'normalize' must be in both INPUT.TRANSFORMS and STRONG_TRANSFORMS, or in neither.")


def check_for_ignored_settings(cfg: Config) -> None:
    """Refuse settings that a new run would ignore or misread, and warn about those that another key switches off."""
    settings = cfg.values
    for key, option in cfg.options.items():
        if cfg.is_given(key) and settings[key] != option.default and not is_in_effect(key, option, settings):
            switch, *values = option.only_if
            logger.warning(f"{key} has no effect unless {switch} is {' or '.join(map(str, values))}.")
    if settings["DATASET.NAME"] in DASSL_BENCHMARK_NAMES.values():
        for key in ("DATASET.VAL_PERCENT", "DATASET.VAL_EVERY_CLASS"):
            if settings[key] != SHARED_OPTIONS[key].default and cfg.is_given(key):
                raise SemAlignError(f"{settings['DATASET.NAME']} has its own validation split. Leave out {key}.")
    if settings["MODEL.BACKBONE.WEIGHTS"] and not settings["MODEL.BACKBONE.PRETRAINED"]:
        raise SemAlignError(
            "MODEL.BACKBONE.WEIGHTS would not be used, as MODEL.BACKBONE.PRETRAINED is False. Leave out one of them."
        )
    if settings["MODEL.BACKBONE.WEIGHTS"] and settings["MODEL.INIT_WEIGHTS"]:
        raise SemAlignError(
            "MODEL.BACKBONE.WEIGHTS would not be used, as MODEL.INIT_WEIGHTS is set too. Leave out one of them."
        )
    for key in ("INPUT.PIXEL_MEAN", "INPUT.PIXEL_STD"):
        if not all(0 <= value <= 1 for value in settings[key]):
            raise SemAlignError(f"{key} must be on a scale from 0 to 1, but is {settings[key]}. Divide it by 255.")
        if "normalize" not in settings["INPUT.TRANSFORMS"] and settings[key] != SHARED_OPTIONS[key].default:
            raise SemAlignError(f"{key} would not be used. Add 'normalize' to INPUT.TRANSFORMS, or leave out {key}.")
