"""BatchNorm over several groups in one pass, as if each had had a pass of its own.

It gives a GPU fewer and larger kernels. Only for compiled passes, which fuse its operations.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


class GroupedBatchNorm(nn.BatchNorm2d):
    groups = 1
    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def forward(self, maps: Tensor) -> Tensor:
        if self.groups == 1 or not self.training:
            return super().forward(maps)
        channels_last = maps.movedim(1, -1)
        rows = channels_last.reshape(self.groups, -1, self.num_features).to(self.weight.dtype)
        variance, mean = torch.var_mean(rows, dim=1, correction=0, keepdim=True)
        self._track(mean[:, 0], variance[:, 0] * (rows.shape[1] / (rows.shape[1] - 1)))
        # The bias by group, so that all the backward pass's sums have one shape, and fuse.
        normalized = (rows - mean) * (self.weight * (variance + self.eps).rsqrt()) + self.bias.expand_as(mean)
        return normalized.to(maps.dtype).view(channels_last.shape).movedim(-1, 1)

    @torch.no_grad()
    def _track(self, means: Tensor, variances: Tensor) -> None:
        for running, of_groups in [(self.running_mean, means), (self.running_var, variances)]:
            moved = running
            for statistic in of_groups:
                moved = moved.lerp(statistic, self.momentum)
            running.copy_(moved)
        self.num_batches_tracked += self.groups


def _is_usual(norm: nn.Module) -> bool:
    return type(norm) is nn.BatchNorm2d and norm.affine and norm.track_running_stats and norm.momentum is not None


def group_norms(network: nn.Module) -> list[GroupedBatchNorm] | None:
    """Teach the network's BatchNorm layers about groups. None, and no change, if one is of an unusual kind."""
    norms = [module for module in network.modules() if isinstance(module, _BatchNorm)]
    if not all(map(_is_usual, norms)):
        return None
    for norm in norms:
        norm.__class__ = GroupedBatchNorm  # in place: its parameters and their names stay
    return [norm for norm in norms if isinstance(norm, GroupedBatchNorm)]


@contextmanager
def in_groups(norms: Sequence[GroupedBatchNorm], groups: int) -> Iterator[None]:
    for norm in norms:
        norm.groups = groups
    try:
        yield
    finally:
        for norm in norms:
            norm.groups = 1
