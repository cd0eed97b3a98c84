"""The input and output of a method's `step`: `Batch`, `PseudoLabels` and `Step`, and the `RunSize` of the run."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from semalign.errors import SemAlignError

PerImage = TypeVar("PerImage", Tensor, "PseudoLabels")  # anything whose first axes are (groups, images)
VIEWS = ("weak", "strong", "plain")


@dataclass(frozen=True)
class Batch:
    """The images and labels of one training step.

    A batch is divided into groups. A group is one BatchNorm batch, and as a rule one source domain. In each group, the
    labeled images come first. The true labels of the unlabeled images are not here, so no method can use them.

    Each view is uint8, (groups, images, 3, height, width), or empty if `Method.views` does not name it.

    Attributes:
        labels: The class indices of the labeled images, (groups, labeled images).
        scale: The factor that turns a mean over the batch into the sum over domains that the baselines minimise.
        weak: The weakly augmented view.
        strong: The strongly augmented view.
        plain: The view without augmentation.
        indices: Each image's index among all training images, (groups, images).
        step: The number of steps before this one.
    """

    labels: Tensor
    scale: float
    weak: Tensor = field(default_factory=lambda: torch.empty(0))
    strong: Tensor = field(default_factory=lambda: torch.empty(0))
    plain: Tensor = field(default_factory=lambda: torch.empty(0))
    indices: Tensor = field(default_factory=lambda: torch.empty(0))
    step: int = 0

    def labeled(self, values: PerImage) -> PerImage:
        """Select the labeled images' entries.

        Args:
            values: A tensor of shape (groups, images, ...), such as a view or its features, or `PseudoLabels`.

        Returns:
            The same type, of shape (groups, labeled images, ...).
        """
        require_view(values)
        return values[:, : self.labels.shape[1]]

    def unlabeled(self, values: PerImage) -> PerImage:
        """Select the unlabeled images' entries.

        Args:
            values: A tensor of shape (groups, images, ...), such as a view or its features, or `PseudoLabels`.

        Returns:
            The same type, of shape (groups, unlabeled images, ...).
        """
        require_view(values)
        return values[:, self.labels.shape[1] :]


class PseudoLabels:
    """The predicted class of each image, and whether it is confident enough to train on. Nothing here has gradients.

    Args:
        logits: The logits to take the labels from, usually the weak view's, (groups, images, classes).
        threshold: The probability that a label needs to be kept: one number, or one for each class, (classes,).

    Attributes:
        logits: The detached logits, (groups, images, classes).
        probabilities: Their softmax, (groups, images, classes).
        labels: The most probable class, (groups, images).
        mask: True where the label is kept, (groups, images). Assign to it to apply another rule.
    """

    def __init__(self, logits: Tensor, threshold: float | Tensor) -> None:
        self.logits = logits.detach()
        self.probabilities = self.logits.softmax(-1)
        confidence, self.labels = self.probabilities.max(-1)
        is_per_class = isinstance(threshold, Tensor) and threshold.ndim == 1
        self.mask = confidence >= (torch.as_tensor(threshold)[self.labels] if is_per_class else threshold)

    def __getitem__(self, images: Any) -> "PseudoLabels":
        """Return the pseudo-labels of some images, by applying the index to every attribute."""
        selected = copy.copy(self)
        vars(selected).update({name: values[images] for name, values in vars(self).items()})
        return selected


@dataclass(frozen=True)
class Step:
    """The result of a method's `step`.

    Attributes:
        losses: Scalar losses, by name. Their sum is minimised, and each is logged as `loss_NAME`.
        pseudo_labels: The pseudo-labels of all the batch's images. The log's keep rate, pseudo-label accuracy and
            effective data utilisation (EDU) are computed from them.
        statistics: Scalar tensors, by name, that are only logged.
    """

    losses: dict[str, Tensor]
    pseudo_labels: PseudoLabels | None = None
    statistics: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class RunSize:
    """The size of a training run, as `Method.before_training` receives it.

    Attributes:
        images: The number of training images, labeled and unlabeled. `Batch.indices` are below this.
        groups: The number of groups in every batch.
        steps: The number of steps in the whole run.
        digests: The content hash of each training image's file, in the order of `Batch.indices`: labeled images first.
    """

    images: int
    groups: int
    steps: int
    digests: Sequence[str] = ()


def require_view(view: object) -> None:
    """Raise a `SemAlignError` if `view` is the empty placeholder for a view that the method did not ask for."""
    if isinstance(view, Tensor) and view.shape == (0,):
        raise SemAlignError(
            "The method reads a view that its batch does not have.\n"
            f"Name each view that `step` reads in `views`, out of {VIEWS}. `before_epoch` gets only `plain`."
        )
