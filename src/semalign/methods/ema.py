"""A running average of a method's model (Tarvainen and Valpola, 2017)."""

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
    """A method, or a teacher."""

    backbone: Backbone
    head: Head


class Teacher(nn.Module):
    """It is never trained, and always runs as at test time. BatchNorm's statistics are averaged with the weights."""

    def __init__(self, student: BackboneAndHead, decay: float) -> None:
        super().__init__()
        self.backbone, self.head = copy.deepcopy(student.backbone), copy.deepcopy(student.head)
        self.decay, self.updates = decay, 0
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @torch.no_grad()
    def forward(self, view: Iterable[Tensor]) -> Tensor:
        """Logits, (groups, images, classes)."""
        require_view(view)
        return self.head(self.backbone.forward_groups(view))

    @torch.no_grad()
    def update(self, student: BackboneAndHead) -> None:
        """Each update counts `decay` times as much as the next. The untrained model does not count at all."""
        self.updates += 1
        share = (1 - self.decay) / (1 - self.decay**self.updates) if self.decay < 1 else 1 / self.updates
        _move(self, student, share)

    @torch.no_grad()
    def towards(self, student: BackboneAndHead, share: float) -> "Teacher":
        """A copy, in which the student's present weights have that share."""
        blend = copy.deepcopy(self)
        _move(blend, student, share)
        return blend

    def get_extra_state(self) -> int:
        return self.updates

    def set_extra_state(self, state: int) -> None:
        self.updates = state


def _move(teacher: BackboneAndHead, student: BackboneAndHead, share: float) -> None:
    get_ema_multi_avg_fn(1 - share)(_averaged(teacher), _averaged(student), None)


def _averaged(model: BackboneAndHead) -> list[Tensor]:
    parts = (model.backbone, model.head)
    return [each for part in parts for each in (*part.parameters(), *part.buffers()) if each.is_floating_point()]
