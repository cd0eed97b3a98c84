"""Detect forward hooks, which a speed-up must not bypass."""

from torch import nn


def has_forward_hooks(layer: nn.Module) -> bool:
    """Return whether a layer has a forward hook or pre-hook, which expects the layer to be called in the normal way."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks)
