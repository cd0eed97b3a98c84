"""A run's config: the paper's settings, then each layer over them, checked as it enters."""

from collections.abc import Mapping, Sequence
from typing import Any

from yacs.config import CfgNode

from semalign.config.defaults import dependent_defaults
from semalign.config.keys import SHARED_OPTIONS, TRANSFORMS
from semalign.config.option import AUTO, Option, under
from semalign.config.tree import Settings, frozen
from semalign.errors import SemAlignError, unknown
from semalign.log import logger
from semalign.methods import Method, all_methods, find_method
from semalign.methods.lookup import reference_to


def options_of(method: type[Method]) -> dict[str, Option]:
    """Every key that a run of this method has."""
    return SHARED_OPTIONS | under(method.node(), method.options)


def last_given(layers: Sequence[Mapping[str, Any]], key: str) -> str:
    """One of the shared keys of text, before the layers are merged."""
    return str(next((layer[key] for layer in reversed(layers) if key in layer), SHARED_OPTIONS[key].default))


def build_config(*layers: Mapping[str, Any], more_options: Mapping[str, Option] | None = None) -> CfgNode:
    """Merge flat settings, later over earlier. Of the trainers' nodes only the chosen one is kept."""
    trainer = last_given(layers, "TRAINER.NAME")
    method = find_method(trainer)
    options = options_of(method) | dict(more_options or {})
    settings = merge(options, [with_own_node(layer, method) for layer in layers])
    settings["TRAINER.NAME"] = reference_to(trainer)
    for key, value in settings.items():
        if key.endswith("_OPTIM.MAX_EPOCH") and value == 0:
            settings[key] = settings["OPTIM.MAX_EPOCH"]
    _check_lists(settings, settings.get(f"{method.node()}.STRONG_TRANSFORMS"))
    return frozen(settings)


def merge(options: Mapping[str, Option], layers: Sequence[Mapping[str, Any]]) -> Settings:
    """Parse the layers over the defaults. Another trainer's keys pass, since a sweep sends a key to all."""
    settings = {key: option.default for key, option in options.items()}
    methods = all_methods().values()
    nodes = {f"TRAINER.{alias}": method for method in methods for alias in method.node_aliases}
    nodes |= {method.node(): method for method in methods}
    others = {key: option for node, method in nodes.items() for key, option in under(node, method.options).items()}
    for layer in layers:
        for key, value in layer.items():
            if key in options:
                settings[key] = options[key].parse(key, value)
            elif key in others:
                others[key].parse(key, value)
                logger.info(f"{key} belongs to another trainer, and is not used.")
            else:
                raise unknown("config key", key, [*options, *others])
    if len(settings["INPUT.SIZE"]) == 1:
        settings["INPUT.SIZE"] *= 2
    return settings | dependent_defaults(settings, {key for layer in layers for key in layer}, options)


def with_own_node(layer: Mapping[str, Any], method: type[Method]) -> Settings:
    """Move keys from the nodes that the method's official code reads into ours."""
    moved = {}
    for key, value in layer.items():
        for alias in method.node_aliases:
            if key.startswith(f"TRAINER.{alias}."):
                key = method.node() + key.removeprefix(f"TRAINER.{alias}")
        moved[key] = value
    return moved


def _check_lists(settings: Settings, strong: Sequence[str] | None) -> None:
    for key, length in [("INPUT.SIZE", 2), ("INPUT.PIXEL_MEAN", 3), ("INPUT.PIXEL_STD", 3)]:
        if len(settings[key]) != length:
            raise SemAlignError(f"{key} must have {length} numbers, not {settings[key]}.")
    limits = settings["INPUT.VALUE_RANGE"]
    if limits not in (AUTO, ()) and not (len(limits) == 2 and limits[0] < limits[1]):
        raise SemAlignError(
            f"INPUT.VALUE_RANGE must be the values of black and of white, as in (0,4095), not {limits}."
        )
    if len(settings["DATASET.COLUMNS"]) not in (0, 2, 3):
        raise SemAlignError(
            "DATASET.COLUMNS names the columns of the path, the label and, if there is one, the domain."
        )
    weak = settings["INPUT.TRANSFORMS"]
    for name in [*weak, *(strong or ())]:
        if name not in TRANSFORMS:
            raise unknown("transform", name, TRANSFORMS)
    if strong is not None and ("normalize" in weak) != ("normalize" in strong):
        raise SemAlignError("'normalize' must be in both INPUT.TRANSFORMS and STRONG_TRANSFORMS, or in neither.")


def refuse_unheeded(cfg: CfgNode) -> None:
    """Settings that a new run would pass over, or take for something else."""
    backbone, images = cfg.MODEL.BACKBONE, cfg.INPUT
    if backbone.WEIGHTS and not backbone.PRETRAINED:
        raise SemAlignError(
            "MODEL.BACKBONE.WEIGHTS would not be used, as MODEL.BACKBONE.PRETRAINED is False. Leave out one of them."
        )
    for key in ("PIXEL_MEAN", "PIXEL_STD"):
        if not all(0 <= value <= 1 for value in images[key]):
            raise SemAlignError(f"INPUT.{key} is on the scale from 0 to 1, unlike {images[key]}. Divide it by 255.")
        if "normalize" not in images.TRANSFORMS and images[key] != SHARED_OPTIONS[f"INPUT.{key}"].default:
            raise SemAlignError(f"INPUT.{key} would not be used. Add 'normalize' to the transforms, or leave it out.")
