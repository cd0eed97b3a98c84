"""When a fitted model is guessing, and when its images are not like those that it was fitted on.

Whether a set of images is from a new domain: whether they depart from the sources all in one direction.
"""

from collections import Counter

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_LEAST_PROBABILITY = 0.5

_FEWEST_IMAGES = 10
# What two images of a source may share, beyond what the sources span. Those of one class share more.
_OF_ANY_TWO, _MORE_IN_A_CLASS = 0.12, 0.75


class OODDetector(nn.Module):
    """It takes the backbone's features and the model's logits. `fitting.trust` sets its limits."""

    centre: Tensor  # of the sources' unit features
    prototypes: Tensor  # (any, width): the directions from there to each class, and to each class in each source
    basis: Tensor  # (any, width): the directions in which the sources vary most
    least_logit: Tensor
    least_cosine: Tensor
    usual_remainder: Tensor  # its squared length

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def cosines(self, features: Tensor) -> Tensor:
        """With the nearest prototype."""
        return (F.normalize(self._centred(features), dim=1) @ self.prototypes.T).amax(1)

    def residuals(self, features: Tensor) -> Tensor:
        """What the basis does not span."""
        centred = self._centred(features)
        return centred - centred @ self.basis.T @ self.basis

    def is_out_of_distribution(self, features: Tensor, logits: Tensor) -> Tensor:
        return (logits.to(self.centre).amax(1) < self.least_logit) | (self.cosines(features) < self.least_cosine)

    def is_unsure(self, features: Tensor, logits: Tensor) -> Tensor:
        is_probably_wrong = logits.to(self.centre).softmax(1).amax(1) < _LEAST_PROBABILITY
        return self.is_out_of_distribution(features, logits) | is_probably_wrong

    def _centred(self, features: Tensor) -> Tensor:
        return F.normalize(features.to(self.centre), dim=1) - self.centre


class DomainShiftDetector:
    """It keeps sums alone, so the images may be any number."""

    def __init__(self, doubt: OODDetector) -> None:
        self._doubt = doubt
        self._sum, self._squares = torch.zeros(len(doubt.centre), dtype=torch.float64), 0.0
        self._class_sizes: Counter[int] = Counter()

    def add(self, features: Tensor, logits: Tensor) -> None:
        residuals = self._doubt.residuals(features).cpu().double()
        self._sum += residuals.sum(0)
        self._squares += float(residuals.square().sum())
        self._class_sizes.update(logits.argmax(1).tolist())

    @property
    def has_shifted(self) -> bool:
        sizes = self._class_sizes.values()
        if (images := sum(sizes)) < _FEWEST_IMAGES:
            return False
        pairs = images * (images - 1)
        shared = (float(self._sum.square().sum()) - self._squares) / pairs
        of_one_class = sum(size * (size - 1) for size in sizes) / pairs
        return shared > (_OF_ANY_TWO + _MORE_IN_A_CLASS * of_one_class) * float(self._doubt.usual_remainder)
