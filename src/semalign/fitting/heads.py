"""Affine heads on unit features. Each is scaled alike, so that a weighted sum of them is one too."""

import warnings
from dataclasses import dataclass

import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from torch import Tensor

_PRIOR_IMAGES = 0.8  # for each dimension: a round covariance counts as this many images
_LEAST_SHRINKAGE = 0.1
_PROBE_C = 10
_TINY = 1e-12


@dataclass(frozen=True)
class AffineHead:
    weight: Tensor  # (classes, width)
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return features @ self.weight.T + self.bias

    def __add__(self, other: "AffineHead") -> "AffineHead":
        return AffineHead(self.weight + other.weight, self.bias + other.bias)

    def __mul__(self, factor: float) -> "AffineHead":
        return AffineHead(self.weight * factor, self.bias * factor)

    def standardized(self, features: Tensor, is_known: Tensor | None = None) -> "AffineHead":
        """On these images, its logits get a mean of 0 over the classes, and vary by 1 within each.

        A class that it does not know stays at 0, which says nothing.
        """
        known = torch.ones(len(self.bias)) if is_known is None else is_known.float()
        share = known / known.sum().clamp(min=1)
        head = AffineHead((self.weight - share @ self.weight) * known[:, None], (self.bias - share @ self.bias) * known)
        spread = float((head(features).var(0, correction=0) @ share).sqrt())
        return head * (1 / spread if spread > 1e-6 else 0)


def zero_shot_head(text: Tensor, features: Tensor) -> AffineHead:
    """Cosines with the names, less what each name scores on any image."""
    return AffineHead(text, -text @ features.mean(0))


def linear_probe_head(features: Tensor, labels: Tensor, classes: int) -> AffineHead:
    """The plain probe: logistic regression with C = 10. A class without labels has zeros."""
    head, present = AffineHead(torch.zeros(classes, features.shape[1]), torch.zeros(classes)), labels.unique()
    if len(present) < 2:
        return head
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")  # one label a class is no slip here
        # Equal weights do what C does, which scikit-learn 1.10 deprecates and earlier ones have no other name for.
        probe = LogisticRegression(max_iter=200).fit(features.numpy(), labels.numpy(), [_PROBE_C] * len(labels))
    rows = present[-len(probe.coef_) :]  # for two classes it has only the second's row
    head.weight[rows], head.bias[rows] = torch.tensor(probe.coef_).float(), torch.tensor(probe.intercept_).float()
    return head


def class_means(features: Tensor, shares: Tensor) -> Tensor:
    """`shares` has each image's share in each class."""
    return shares.T @ features / shares.sum(0).clamp(min=_TINY)[:, None]


def lda_head(features: Tensor, shares: Tensor) -> AffineHead:
    """Linear discriminant analysis with equal priors. What varies within a class, such as the domain, is discounted."""
    centre = features.mean(0)
    features, (images, width) = features - centre, features.shape
    means = class_means(features, shares)
    total = features.T @ features / images
    within = total - means.T @ (means * shares.mean(0)[:, None])
    # With one image a class there is no scatter within any.
    variance = max(float(within.trace()), 0.1 * float(total.trace()), _TINY) / width
    within.diagonal().add_((_LEAST_SHRINKAGE + _PRIOR_IMAGES * width / images) * variance)
    weight = torch.linalg.solve(within, means.T).T
    return AffineHead(weight, -(weight * (means / 2 + centre)).sum(1))
