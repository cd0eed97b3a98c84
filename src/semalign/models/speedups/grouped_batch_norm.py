"""Several BatchNorm batches in one pass, as if each had had its own. It gives a GPU fewer and larger kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class GroupedBatchNorm(nn.BatchNorm2d):
    affine_by_group: Sequence[tuple[Tensor, Tensor]] = ()
    num_batches_tracked: Tensor
    momentum: float

    def forward(self, maps: Tensor) -> Tensor:
        if not self.affine_by_group:
            return super().forward(maps)
        groups = zip(maps.chunk(len(self.affine_by_group)), self.affine_by_group, strict=True)
        statistics = self.running_mean, self.running_var
        return torch.cat(
            [F.batch_norm(group, *statistics, *affine, True, self.momentum, self.eps) for group, affine in groups]
        )


def _is_usual_norm(layer: nn.Module) -> bool:
    is_plain = type(layer) in (nn.BatchNorm2d, GroupedBatchNorm)
    return is_plain and bool(layer.affine and layer.track_running_stats) and layer.momentum is not None


def _may_mix_images(layer: nn.Module) -> bool:
    """A user's own layer or hook might, as MixStyle does."""
    is_foreign = not type(layer).__module__.startswith(("torch.", "timm.", "semalign."))
    is_other_norm = "running_var" in layer._buffers and not _is_usual_norm(layer)
    return is_foreign or is_other_norm or has_forward_hooks(layer)


def can_take_groups(network: nn.Module) -> bool:
    return not any(map(_may_mix_images, network.modules()))


def _training_norms(network: nn.Module) -> list[GroupedBatchNorm]:
    for norm in filter(_is_usual_norm, network.modules()):
        norm.__class__ = GroupedBatchNorm  # in place: its parameters and their names stay
    return [norm for norm in network.modules() if isinstance(norm, GroupedBatchNorm) and norm.training]


@contextmanager
def in_groups(network: nn.Module, groups: int) -> Iterator[None]:
    """For one pass, whose images are that many equal groups, one after the other."""
    if norms := _training_norms(network):
        # Each group has its own view of all the parameters, so that their gradients are summed at once.
        parameters: list[Tensor] = [parameter for norm in norms for parameter in (norm.weight, norm.bias)]
        views = [row.split(list(map(len, parameters))) for row in torch.cat(parameters).expand(groups, -1)]
        for number, norm in enumerate(norms):
            norm.affine_by_group = [(view[2 * number], view[2 * number + 1]) for view in views]
        torch._foreach_add_([norm.num_batches_tracked for norm in norms], groups)
    try:
        yield
    finally:
        for norm in norms:
            norm.affine_by_group = ()


def has_forward_hooks(layer: nn.Module) -> bool:
    """By a hook, which expects the layer to be called as usual."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks)
