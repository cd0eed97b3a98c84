"""Run several BatchNorm batches in one forward pass, with the same result as separate passes.

A GPU then gets fewer and larger kernels.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from semalign.models.speedups.hooks import has_forward_hooks


class GroupedBatchNorm(nn.BatchNorm2d):
    """A BatchNorm layer that normalises each group of its input separately while `grouped_pass` is active.

    Attributes:
        affine_by_group: The (weight, bias) of each group during a grouped pass, and otherwise empty.
    """

    affine_by_group: Sequence[tuple[Tensor, Tensor]] = ()
    num_batches_tracked: Tensor
    momentum: float

    def forward(self, maps: Tensor) -> Tensor:
        """Normalise maps, (groups * images, channels, height, width), with each group's own batch statistics."""
        if not self.affine_by_group:
            return super().forward(maps)
        groups = zip(maps.chunk(len(self.affine_by_group)), self.affine_by_group, strict=True)
        statistics = self.running_mean, self.running_var
        return torch.cat(
            [F.batch_norm(group, *statistics, *affine, True, self.momentum, self.eps) for group, affine in groups]
        )


def supports_grouped_pass(network: nn.Module) -> bool:
    """Return whether a grouped pass is safe: no layer but standard BatchNorm might mix the images of a batch."""
    return not any(map(_may_mix_images, network.modules()))


@contextmanager
def grouped_pass(network: nn.Module, groups: int) -> Iterator[None]:
    """Make BatchNorm treat its input as `groups` equal, consecutive batches. Run exactly one pass in this context."""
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


def _is_standard_norm(layer: nn.Module) -> bool:
    is_plain = type(layer) in (nn.BatchNorm2d, GroupedBatchNorm)
    return is_plain and bool(layer.affine and layer.track_running_stats) and layer.momentum is not None


def _may_mix_images(layer: nn.Module) -> bool:
    """Return whether a layer might mix the images of a batch, as a user's own layer or hook does in MixStyle."""
    is_foreign = not type(layer).__module__.startswith(("torch.", "timm.", "semalign."))
    is_other_norm = "running_var" in layer._buffers and not _is_standard_norm(layer)
    return is_foreign or is_other_norm or has_forward_hooks(layer)


def _training_norms(network: nn.Module) -> list[GroupedBatchNorm]:
    """Convert the network's standard BatchNorm layers to grouped ones, and return those in training mode."""
    for norm in filter(_is_standard_norm, network.modules()):
        norm.__class__ = GroupedBatchNorm  # in place: its parameters and their names stay
    return [norm for norm in network.modules() if isinstance(norm, GroupedBatchNorm) and norm.training]
