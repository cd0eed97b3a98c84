"""Build timm networks, and inspect them for self-attention and for the blocks that their parameters belong to."""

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

_MERGE_WITH_PREVIOUS_GROUP = (99999,)  # the marker that timm's own `group_matcher` patterns use

Architecture = dict[str, Any]  # the arguments of `timm.create_model`, and LayerNorm's `eps`


def create_network(
    name: str, size: Size, architecture: Architecture | None = None, *, pretrained: bool | Path = False
) -> nn.Module:
    """Build a timm network without its classifier.

    Args:
        name: The timm name. If `architecture` is given, it is used only in error messages.
        size: The input's (height, width), for networks that have a fixed input size.
        architecture: The arguments to build the network from, in place of `name`.
        pretrained: False for random weights, True to have timm download them, or the path of a weights file.

    Raises:
        SemAlignError: The name is unknown, or timm cannot build the network or load its weights.
    """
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


@cache
def has_self_attention(name: str) -> bool:
    """Return whether the timm network of that name has self-attention before its pooling."""
    with _WithoutWeights(), torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        network = timm.create_model(name.partition(".")[0])
    return any(_is_self_attention(layer) for layer in network.modules())


def blocks_to_output(network: Any) -> dict[str, int]:
    """Return, by parameter name, the number of blocks between the parameter's own block and the output.

    The last block has 0, and so do the layers after it.

    Raises:
        SemAlignError: timm does not divide this network into blocks.
    """
    patterns = network.group_matcher(coarse=False) if hasattr(network, "group_matcher") else None
    if not isinstance(patterns, dict):
        raise SemAlignError(
            "timm does not divide this backbone into blocks, so it cannot be partly frozen or have layer-wise decay.\n"
            "Set MODEL.BACKBONE.LAYER_DECAY 1, and MODEL.BACKBONE.TRAINED_BLOCKS -1 (train all) or 0 (freeze all)."
        )
    block_numbers = group_parameters(network, patterns | {"rest": [("", _MERGE_WITH_PREVIOUS_GROUP)]}, reverse=True)
    last = max(block_numbers.values())
    return {name: last - number for name, number in block_numbers.items()}


class _WithoutWeights(TorchFunctionMode):
    """Creates weights and buffers on the meta device, where they take no memory and no time to initialise.

    `torch.device("meta")` would put all tensors there, but timm reads the values of some while it builds a network.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        device = {"device": "meta"} if func in (torch.empty, torch.zeros, torch.ones) else {}
        return func(*args, **(kwargs or {}) | device)


def _is_self_attention(layer: nn.Module) -> bool:
    """Return whether a layer has attention heads, projects queries, or has timm's standard class name for attention.

    Channel attention, as in SE-Net, has none of these.
    """
    if type(layer).__module__.startswith("timm.layers.attention_pool"):
        return False
    attributes = ("num_heads", "q", "qk", "qkv", "qkv_proj", "to_query")
    return type(layer).__name__ == "Attention" or any(hasattr(layer, attribute) for attribute in attributes)
