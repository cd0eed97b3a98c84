"""timm's networks: building one, and where its parameters lie in it."""

from typing import Any

import timm
from timm.models import group_parameters
from torch import nn

from semalign.data.preprocessing import Size
from semalign.errors import SemAlignError, first_line, unknown
from semalign.models.towers import Architecture

_WITH_THE_PREVIOUS = (99999,)  # as timm's own patterns say it


def is_watched(layer: nn.Module) -> bool:
    """By a hook, which expects the layer to be called as usual."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks)


def create_network(
    name: str, size: Size, architecture: Architecture | None = None, *, pretrained: bool = False
) -> nn.Module:
    """The one that timm knows by that name, unless an architecture is given."""
    arguments: Architecture = dict(architecture or {"model_name": name})
    eps = arguments.pop("eps", None)
    if not timm.is_model(arguments["model_name"]) or ":" in arguments["model_name"]:
        raise unknown("backbone", name, timm.list_models())
    try:
        defaults = timm.get_pretrained_cfg(arguments["model_name"])
        sizing = {"img_size": tuple(size)} if defaults and defaults.fixed_input_size else {}
        network = timm.create_model(**arguments, pretrained=pretrained, num_classes=0, **sizing)
    except Exception as error:  # timm and the hub raise many kinds
        raise SemAlignError(
            f"Cannot get the backbone {name}: {first_line(error)}.\n"
            "Check the name, or set MODEL.BACKBONE.WEIGHTS to a local copy of its weights."
        ) from None
    for module in network.modules():
        if eps and isinstance(module, nn.LayerNorm):
            module.eps = eps
    return network


def blocks_above(network: Any) -> dict[str, int]:
    """By parameter, the number of blocks between its own and the output. What follows the last block is part of it."""
    patterns = network.group_matcher(coarse=False) if hasattr(network, "group_matcher") else None
    if not isinstance(patterns, dict):
        raise SemAlignError("timm does not divide this backbone into blocks. Train it whole at one rate, or freeze it.")
    places = group_parameters(network, patterns | {"rest": [("", _WITH_THE_PREVIOUS)]}, reverse=True)
    last = max(places.values())
    return {name: last - place for name, place in places.items()}
