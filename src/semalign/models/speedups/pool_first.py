"""Save memory in a ResNet's stem by applying max pooling before the ReLU.

The stem's feature maps are a third of all that a ResNet keeps for the backward pass. This halves them.
"""

from typing import Any

import torch
from timm.models import ResNet
from torch import Tensor, nn

from semalign.models.speedups.hooks import has_forward_hooks


def pool_first(network: nn.Module) -> None:
    """Make a timm ResNet pool before its first ReLU in training, in place. Any other network is left unchanged."""
    if type(network) is ResNet:
        network.__class__ = _PoolingFirst  # in place: its parameters and their names stay


def _window(pool: nn.MaxPool2d) -> tuple[Any, ...]:
    return pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode


class _MaxPool(torch.autograd.Function):
    """Max pooling that saves only the input's shape and 16- or 32-bit indices. torch's saves the input and 64 bits."""

    @staticmethod
    def forward(maps: Tensor, pool: nn.MaxPool2d) -> tuple[Tensor, Tensor]:
        pooled, indices = torch.ops.aten.max_pool2d_with_indices(maps, *_window(pool))
        return pooled, indices.short() if maps[0, 0].numel() <= 2**15 else indices.int()

    @staticmethod
    def setup_context(context: Any, arguments: tuple[Tensor, nn.MaxPool2d], outputs: tuple[Tensor, Tensor]) -> None:
        context.shape, context.pool = arguments[0].shape, arguments[1]
        context.save_for_backward(outputs[1])

    @staticmethod
    def backward(context: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, None]:
        (indices,) = context.saved_tensors
        backward = torch.ops.aten.max_pool2d_with_indices_backward
        dtype, device = gradient.dtype, gradient.device
        maps_gradient = torch.empty(context.shape, dtype=dtype, device=device, memory_format=torch.channels_last)
        arguments = gradient, maps_gradient, *_window(context.pool), indices.long()  # only the input's shape is read
        if torch.is_grad_enabled():  # a method needs second-order gradients
            return backward(*arguments), None
        return backward.grad_input(*arguments, grad_input=maps_gradient), None


class _PoolingFirst(ResNet):
    """A ResNet that pools before its first ReLU. The two operations commute, so the result is the same."""

    def forward_features(self, images: Tensor) -> Tensor:
        if not (self.training and self._has_plain_stem()) or self.grad_checkpointing or torch.compiler.is_compiling():
            return super().forward_features(images)
        maps, _ = _MaxPool.apply(self.bn1(self.conv1(images)), self.maxpool)
        return self.layer4(self.layer3(self.layer2(self.layer1(maps.relu_()))))

    def _has_plain_stem(self) -> bool:
        """Return whether the stem is unmodified. Every pass checks, because a method may replace or hook a layer."""
        layers = self.act1, self.maxpool
        return tuple(map(type, layers)) == (nn.ReLU, nn.MaxPool2d) and not any(map(has_forward_hooks, layers))
