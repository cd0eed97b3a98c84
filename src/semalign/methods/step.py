"""What goes into a method's step, and what comes out."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from semalign.errors import SemAlignError

OfImages = TypeVar("OfImages", Tensor, "PseudoLabels")
VIEWS = ("weak", "strong", "plain")


def require_view(view: object) -> None:
    """Refuse the empty tensor that a batch holds in place of a view that the method did not ask for."""
    if isinstance(view, Tensor) and view.shape == (0,):
        raise SemAlignError(
            "The method reads a view that its batch does not have.\n"
            f"Name each view that `step` reads in `views`, out of {VIEWS}. `before_epoch` gets only `plain`."
        )


@dataclass(frozen=True)
class RunSize:
    images: int  # to train on, the labeled ones first; a batch's indices are below this
    groups: int
    steps: int
    digests: Sequence[str] = ()  # of each of those images' files


@dataclass(frozen=True)
class Batch:
    """Views are uint8, (groups, images, 3, height, width), with each group's labeled images first.

    A group is one BatchNorm batch: a source domain, as a rule. A view that the method did not ask
    for is empty. The unlabeled images' true labels are not here, so no method can use them.
    """

    labels: Tensor  # (groups, labeled images)
    scale: float  # turns a mean over the batch into the baselines' sum over domains
    weak: Tensor = field(default_factory=lambda: torch.empty(0))
    strong: Tensor = field(default_factory=lambda: torch.empty(0))
    plain: Tensor = field(default_factory=lambda: torch.empty(0))
    indices: Tensor = field(default_factory=lambda: torch.empty(0))  # (groups, images): among all training images
    step: int = 0  # the number of steps before this one

    def labeled(self, values: OfImages) -> OfImages:
        require_view(values)
        return values[:, : self.labels.shape[1]]

    def unlabeled(self, values: OfImages) -> OfImages:
        require_view(values)
        return values[:, self.labels.shape[1] :]


class PseudoLabels:
    """The weak view's verdict on each image, (groups, images, ...), without gradients."""

    def __init__(self, logits: Tensor, threshold: float | Tensor) -> None:
        """The threshold is one for all, or one for each class."""
        self.logits = logits.detach()
        self.probabilities = self.logits.softmax(-1)
        confidence, self.labels = self.probabilities.max(-1)
        is_by_class = isinstance(threshold, Tensor) and threshold.ndim == 1
        self.mask = confidence >= (torch.as_tensor(threshold)[self.labels] if is_by_class else threshold)

    def __getitem__(self, images: Any) -> "PseudoLabels":
        part = copy.copy(self)
        vars(part).update({name: values[images] for name, values in vars(self).items()})
        return part


@dataclass(frozen=True)
class Step:
    losses: dict[str, Tensor]  # their sum is minimised
    pseudo_labels: PseudoLabels | None = None  # for the keep rate, pseudo-label accuracy and EDU
    statistics: dict[str, Tensor] = field(default_factory=dict)  # only logged
