"""A run's config: the paper's settings, then each layer over them, checked as it enters."""

from collections.abc import Mapping, Sequence
from typing import Any

from yacs.config import CfgNode

from semalign.config.keys import SHARED_OPTIONS, TRANSFORMS
from semalign.config.option import Option, under
from semalign.config.tree import Settings, frozen
from semalign.errors import SemAlignError, unknown
from semalign.log import logger
from semalign.methods import Method, all_methods, find_method


def options_of(method: type[Method]) -> dict[str, Option]:
    """Every key that a run of this method has."""
    return SHARED_OPTIONS | under(method.node(), method.options)


def trainer_in(layers: Sequence[Mapping[str, Any]]) -> str:
    names = [layer["TRAINER.NAME"] for layer in layers if "TRAINER.NAME" in layer]
    return str(names[-1] if names else SHARED_OPTIONS["TRAINER.NAME"].default)


def build_config(*layers: Mapping[str, Any], more_options: Mapping[str, Option] | None = None) -> CfgNode:
    """Merge flat settings, later over earlier. Of the trainers' nodes only the chosen one is kept."""
    method = find_method(trainer_in(layers))
    options = options_of(method) | dict(more_options or {})
    settings = merge(options, [_with_own_node(layer, method) for layer in layers])
    settings["TRAINER.NAME"] = method.__name__
    for key, value in settings.items():
        if key.endswith("_OPTIM.MAX_EPOCH") and value == 0:
            settings[key] = settings["OPTIM.MAX_EPOCH"]
    _check_views(settings, settings.get(f"{method.node()}.STRONG_TRANSFORMS"))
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
    return settings


def _with_own_node(layer: Mapping[str, Any], method: type[Method]) -> Settings:
    """Move keys from the nodes that the method's official code reads into ours."""
    moved = {}
    for key, value in layer.items():
        for alias in method.node_aliases:
            if key.startswith(f"TRAINER.{alias}."):
                key = method.node() + key.removeprefix(f"TRAINER.{alias}")
        moved[key] = value
    return moved


def _check_views(settings: Settings, strong: Sequence[str] | None) -> None:
    for key, length in [("INPUT.SIZE", 2), ("INPUT.PIXEL_MEAN", 3), ("INPUT.PIXEL_STD", 3)]:
        if len(settings[key]) != length:
            raise SemAlignError(f"{key} must have {length} numbers, not {settings[key]}.")
    weak = settings["INPUT.TRANSFORMS"]
    for name in [*weak, *(strong or ())]:
        if name not in TRANSFORMS:
            raise unknown("transform", name, TRANSFORMS)
    if strong is not None and ("normalize" in weak) != ("normalize" in strong):
        raise SemAlignError("'normalize' must be in both INPUT.TRANSFORMS and STRONG_TRANSFORMS, or in neither.")
