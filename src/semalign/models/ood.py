"""Out-of-distribution (OOD) detection for single images, and a domain-shift test for a set of images.

Both compare features with those of the source images, which the model was fitted on.
"""

from collections import Counter

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_MIN_PROBABILITY = 0.5  # a prediction below this is unsure

_MIN_IMAGES = 10  # with fewer, no domain shift is reported
# The mean dot product that the residuals of two images may have without a shift, as a fraction of a source residual's
# mean squared length. Two images of the same class are more alike, so they are allowed more.
_PAIR_ALLOWANCE = 0.12
_SAME_CLASS_EXTRA_ALLOWANCE = 0.75


class OODDetector(nn.Module):
    """Flags images that seem to belong to no known class, and predictions that are probably wrong.

    `semalign.fitting.calibration` computes its buffers and passes them by keyword. Their names are keys in checkpoints
    and exports. The methods take the backbone's features, (images, width), and the model's logits, (images, classes).

    Attributes:
        centre: The mean of the sources' unit features, (width,).
        prototypes: Unit directions from the centre to each class, and to each class in each source, (any, width).
        basis: The principal components of the sources' features, (components, width).
        least_logit: An image whose top logit is below this scalar is OOD.
        least_cosine: An image whose cosine with the nearest prototype is below this scalar is OOD.
        usual_remainder: The mean squared length of a source image's residual, a scalar.
    """

    centre: Tensor
    prototypes: Tensor
    basis: Tensor
    least_logit: Tensor
    least_cosine: Tensor
    usual_remainder: Tensor

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def cosines(self, features: Tensor) -> Tensor:
        """Return each image's cosine similarity to its nearest prototype, (images,)."""
        return (F.normalize(self._centred(features), dim=1) @ self.prototypes.T).amax(1)

    def residuals(self, features: Tensor) -> Tensor:
        """Return the component of each centred feature that the principal components do not span, (images, width)."""
        centred = self._centred(features)
        return centred - centred @ self.basis.T @ self.basis

    def is_out_of_distribution(self, features: Tensor, logits: Tensor) -> Tensor:
        """Return whether each image has too low a top logit or is too far from every prototype, (images,)."""
        return (logits.to(self.centre).amax(1) < self.least_logit) | (self.cosines(features) < self.least_cosine)

    def is_unsure(self, features: Tensor, logits: Tensor) -> Tensor:
        """Return whether each image is OOD or has a top probability below one half, (images,)."""
        is_probably_wrong = logits.to(self.centre).softmax(1).amax(1) < _MIN_PROBABILITY
        return self.is_out_of_distribution(features, logits) | is_probably_wrong

    def _centred(self, features: Tensor) -> Tensor:
        return F.normalize(features.to(self.centre), dim=1) - self.centre


class DomainShiftDetector:
    """Tests whether a set of images is from a new domain, by whether their residuals point in a common direction.

    Call `add` for each batch, then read `has_shifted`. Only sums are kept, so memory does not grow with the images.
    """

    def __init__(self, detector: OODDetector) -> None:
        self._detector = detector
        self._residual_sum = torch.zeros(len(detector.centre), dtype=torch.float64)
        self._squared_length_sum = 0.0
        self._class_sizes: Counter[int] = Counter()

    def add(self, features: Tensor, logits: Tensor) -> None:
        """Add a batch of images, given by their features, (images, width), and logits, (images, classes)."""
        residuals = self._detector.residuals(features).cpu().double()
        self._residual_sum += residuals.sum(0)
        self._squared_length_sum += float(residuals.square().sum())
        self._class_sizes.update(logits.argmax(1).tolist())

    @property
    def has_shifted(self) -> bool:
        """Whether the images so far show a domain shift. It is False for fewer than ten images."""
        sizes = self._class_sizes.values()
        if (images := sum(sizes)) < _MIN_IMAGES:
            return False
        pairs = images * (images - 1)
        mean_dot_product = (float(self._residual_sum.square().sum()) - self._squared_length_sum) / pairs
        same_class_fraction = sum(size * (size - 1) for size in sizes) / pairs
        allowance = _PAIR_ALLOWANCE + _SAME_CLASS_EXTRA_ALLOWANCE * same_class_fraction
        return mean_dot_product > allowance * float(self._detector.usual_remainder)
