"""The EMA teacher: an exponential moving average of a method's model (Tarvainen and Valpola, 2017)."""

import copy
from collections.abc import Iterable
from typing import Protocol, Self

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from semalign.methods.step import require_view
from semalign.models.backbone import Backbone
from semalign.models.heads import Head


class BackboneAndHead(Protocol):
    """A model that consists of a backbone and a head, such as a `Method` or a `Teacher`."""

    backbone: Backbone
    head: Head


class Teacher(nn.Module):
    """An exponential moving average (EMA) of a student's backbone and head, with BatchNorm's running statistics.

    The teacher gets no gradients and always runs in eval mode. Create it in the method's `__init__`, call `update` in
    `after_step`, and return it from `tested_model` to have it evaluated and exported.

    Args:
        student: The model to copy, usually the method itself.
        decay: The EMA decay, from 0 to 1. With 0 the teacher is the latest student; with 1, the mean of all so far.

    Attributes:
        backbone: The averaged backbone.
        head: The averaged head.
        updates: The number of calls to `update` so far. It is stored in checkpoints.
    """

    def __init__(self, student: BackboneAndHead, decay: float) -> None:
        super().__init__()
        self.backbone, self.head = copy.deepcopy(student.backbone), copy.deepcopy(student.head)
        self.decay = decay
        self.updates = 0
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, whatever `mode` is."""
        return super().train(False)

    @torch.no_grad()
    def forward(self, view: Iterable[Tensor]) -> Tensor:
        """Return the teacher's logits, without gradients.

        Args:
            view: Pixels from 0 to 255, (groups, images, 3, height, width).

        Returns:
            The logits, (groups, images, classes).
        """
        require_view(view)
        return self.head(self.backbone.forward_groups(view))

    @torch.no_grad()
    def update(self, student: BackboneAndHead) -> None:
        """Add the student's current weights to the average.

        Each update counts `decay` times as much as the next. The average is bias-corrected: the untrained model does
        not count at all, so a high decay is safe in a short run.

        Args:
            student: The model that the teacher was copied from.
        """
        self.updates += 1
        weight = (1 - self.decay) / (1 - self.decay**self.updates) if self.decay < 1 else 1 / self.updates
        _move_towards(self, student, weight)

    @torch.no_grad()
    def towards(self, student: BackboneAndHead, share: float) -> "Teacher":
        """Return a copy of the teacher that is interpolated towards the student.

        Args:
            student: The model that the teacher was copied from.
            share: The student's weight in the mix, from 0 to 1.

        Returns:
            A new teacher, with the weights (1 - share) * teacher + share * student.
        """
        blend = copy.deepcopy(self)
        _move_towards(blend, student, share)
        return blend

    def get_extra_state(self) -> int:
        """Return the number of updates, for the state dict."""
        return self.updates

    def set_extra_state(self, state: int) -> None:
        """Restore the number of updates from a state dict."""
        self.updates = state


def _move_towards(teacher: BackboneAndHead, student: BackboneAndHead, weight: float) -> None:
    get_ema_multi_avg_fn(1 - weight)(_averaged_tensors(teacher), _averaged_tensors(student), None)


def _averaged_tensors(model: BackboneAndHead) -> list[Tensor]:
    modules = (model.backbone, model.head)
    return [
        tensor
        for module in modules
        for tensor in (*module.parameters(), *module.buffers())
        if tensor.is_floating_point()
    ]
