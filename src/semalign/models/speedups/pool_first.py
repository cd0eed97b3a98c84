"""A ResNet's first maps are a third of all that it keeps for the backward pass. This keeps half as many."""

from typing import Any

import torch
from timm.models import ResNet
from torch import Tensor, nn

from semalign.models.speedups.grouped_batch_norm import has_forward_hooks


def _window(pool: nn.MaxPool2d) -> tuple[Any, ...]:
    return pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode


class _MaxPool(torch.autograd.Function):
    """torch's own holds on to its input, though it needs only the shape, and to 64 bits for each maximum's place."""

    @staticmethod
    def forward(maps: Tensor, pool: nn.MaxPool2d) -> tuple[Tensor, Tensor]:
        pooled, places = torch.ops.aten.max_pool2d_with_indices(maps, *_window(pool))
        return pooled, places.short() if maps[0, 0].numel() <= 2**15 else places.int()

    @staticmethod
    def setup_context(context: Any, arguments: tuple[Tensor, nn.MaxPool2d], outputs: tuple[Tensor, Tensor]) -> None:
        context.shape, context.pool = arguments[0].shape, arguments[1]
        context.save_for_backward(outputs[1])

    @staticmethod
    def backward(context: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, None]:
        (places,), backward = context.saved_tensors, torch.ops.aten.max_pool2d_with_indices_backward
        dtype, device = gradient.dtype, gradient.device
        of_maps = torch.empty(context.shape, dtype=dtype, device=device, memory_format=torch.channels_last)
        arguments = gradient, of_maps, *_window(context.pool), places.long()  # the result stands in for the input
        if torch.is_grad_enabled():  # a method wants a gradient of this gradient
            return backward(*arguments), None
        return backward.grad_input(*arguments, grad_input=of_maps), None


class _PoolingFirst(ResNet):
    """ReLU and a maximum give the same in either order."""

    def forward_features(self, images: Tensor) -> Tensor:
        if not (self.training and self._has_plain_stem()) or self.grad_checkpointing or torch.compiler.is_compiling():
            return super().forward_features(images)
        maps, _ = _MaxPool.apply(self.bn1(self.conv1(images)), self.maxpool)
        return self.layer4(self.layer3(self.layer2(self.layer1(maps.relu_()))))

    def _has_plain_stem(self) -> bool:
        """Asked each time, as a method may replace a layer or watch it."""
        layers = self.act1, self.maxpool
        return tuple(map(type, layers)) == (nn.ReLU, nn.MaxPool2d) and not any(map(has_forward_hooks, layers))


def pool_first(network: nn.Module) -> None:
    if type(network) is ResNet:
        network.__class__ = _PoolingFirst  # in place: its parameters and their names stay
