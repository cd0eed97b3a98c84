"""timm's networks: building one, and where its parameters lie in it."""

import warnings
from functools import cache
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import group_parameters
from torch import nn
from torch.overrides import TorchFunctionMode

from semalign.data.images.preprocessing import Size
from semalign.errors import SemAlignError, first_line, unknown_name

_WITH_THE_PREVIOUS = (99999,)  # as timm's own patterns say it

Architecture = dict[str, Any]  # the arguments of `timm.create_model`, and LayerNorm's `eps`


def create_network(
    name: str, size: Size, architecture: Architecture | None = None, *, pretrained: bool | Path = False
) -> nn.Module:
    """The one that timm knows by that name, unless an architecture is given. `pretrained` may be the weights' file."""
    arguments: Architecture = dict(architecture or {"model_name": name})
    eps = arguments.pop("eps", None)
    if not timm.is_model(arguments["model_name"]) or ":" in arguments["model_name"]:
        raise unknown_name("backbone", name, timm.list_models())
    if isinstance(pretrained, Path):  # `custom_load` would read it as the authors' original .npz
        arguments["pretrained_cfg_overlay"] = {"file": str(pretrained), "custom_load": False}
    try:
        defaults = timm.get_pretrained_cfg(arguments["model_name"])
        sizing = {"img_size": tuple(size)} if defaults and defaults.fixed_input_size else {}
        network = timm.create_model(**arguments, pretrained=bool(pretrained), num_classes=0, **sizing)
    except Exception as error:  # timm raises many kinds
        raise SemAlignError(
            f"Cannot get the backbone {name}: {first_line(error)}.\n"
            "Check the name, or set MODEL.BACKBONE.WEIGHTS to a local copy of its weights."
        ) from None
    for module in network.modules():
        if eps and isinstance(module, nn.LayerNorm):
            module.eps = eps
    return network


class _WithoutWeights(TorchFunctionMode):
    """Makes weights and buffers on the meta device, where they take no memory and no time to initialise.

    `torch.device("meta")` would move all tensors there, but timm reads the values of some while it builds a network.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        device = {"device": "meta"} if func in (torch.empty, torch.zeros, torch.ones) else {}
        return func(*args, **(kwargs or {}) | device)


@cache
def has_self_attention(name: str) -> bool:
    """Whether a timm network has self-attention before its pooling."""
    with _WithoutWeights(), torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        network = timm.create_model(name.partition(".")[0])
    return any(_is_self_attention(layer) for layer in network.modules())


def _is_self_attention(layer: nn.Module) -> bool:
    """It has heads, projects queries, or has timm's usual name. Channel attention, as in SE-Net, does none of that."""
    if type(layer).__module__.startswith("timm.layers.attention_pool"):
        return False
    parts = ("num_heads", "q", "qk", "qkv", "qkv_proj", "to_query")
    return type(layer).__name__ == "Attention" or any(hasattr(layer, part) for part in parts)


def blocks_to_output(network: Any) -> dict[str, int]:
    """By parameter, the number of blocks between its own and the output. What follows the last block is part of it."""
    patterns = network.group_matcher(coarse=False) if hasattr(network, "group_matcher") else None
    if not isinstance(patterns, dict):
        raise SemAlignError("timm does not divide this backbone into blocks. Train it whole at one rate, or freeze it.")
    places = group_parameters(network, patterns | {"rest": [("", _WITH_THE_PREVIOUS)]}, reverse=True)
    last = max(places.values())
    return {name: last - place for name, place in places.items()}
