"""The three classifier heads of a fit: the linear probe, the zero-shot head and the LDA head.

Each is an affine map from unit-length features to logits. Once standardized, their logits are on the same scale, so the
heads can be added up with weights.
"""

import warnings
from dataclasses import dataclass

import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from torch import Tensor

_PROBE_C = 10  # the inverse strength of the linear probe's L2 penalty
# LDA shrinks its covariance towards an isotropic prior, which counts as this many images per feature dimension.
_PRIOR_IMAGES_PER_DIMENSION = 0.8
_MIN_SHRINKAGE = 0.1
_EPSILON = 1e-12


@dataclass(frozen=True)
class AffineHead:
    """A linear classifier. Call it on features of shape (images, width) for logits of shape (images, classes).

    Adding two heads adds their logits, and multiplying a head by a number scales its logits.
    """

    weight: Tensor  # (classes, width)
    bias: Tensor  # (classes,)

    def __call__(self, features: Tensor) -> Tensor:
        """Return the logits, of shape (images, classes)."""
        return features @ self.weight.T + self.bias

    def __add__(self, other: "AffineHead") -> "AffineHead":
        return AffineHead(self.weight + other.weight, self.bias + other.bias)

    def __mul__(self, factor: float) -> "AffineHead":
        return AffineHead(self.weight * factor, self.bias * factor)

    def standardized(self, features: Tensor, is_known: Tensor | None = None) -> "AffineHead":
        """Return this head, shifted and scaled so that its logits are comparable with those of other heads.

        Each image's logits get a mean of 0 over the classes. A logit's variance over the images becomes 1 on average.

        Args:
            features: The images on which to measure that variance, of shape (images, width).
            is_known: A mask of the classes that the head was fitted for, by default all. Any other class gets a logit
                of 0, which is neither for nor against it.
        """
        known = torch.ones(len(self.bias)) if is_known is None else is_known.float()
        class_weights = known / known.sum().clamp(min=1)
        centred = AffineHead(
            weight=(self.weight - class_weights @ self.weight) * known[:, None],
            bias=(self.bias - class_weights @ self.bias) * known,
        )
        std = float((centred(features).var(0, correction=0) @ class_weights).sqrt())
        return centred * (1 / std if std > 1e-6 else 0)


def linear_probe_head(features: Tensor, labels: Tensor, num_classes: int) -> AffineHead:
    """Fit a linear probe: logistic regression with C = 10.

    Args:
        features: Of the labeled images, of shape (images, width).
        labels: Of shape (images,).
        num_classes: The number of logits. A class without labels gets a weight and a bias of zero, and so do all
            classes if fewer than two have labels.
    """
    head = AffineHead(torch.zeros(num_classes, features.shape[1]), torch.zeros(num_classes))
    labeled_classes = labels.unique()
    if len(labeled_classes) < 2:
        return head
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")  # one label per class is normal here
        # Equal sample weights have the effect of C. scikit-learn 1.10 deprecates that parameter, and earlier versions
        # have no other name for it.
        probe = LogisticRegression(max_iter=200).fit(features.numpy(), labels.numpy(), [_PROBE_C] * len(labels))
    rows = labeled_classes[-len(probe.coef_) :]  # with two classes, scikit-learn has a row for the second only
    head.weight[rows] = torch.tensor(probe.coef_).float()
    head.bias[rows] = torch.tensor(probe.intercept_).float()
    return head


def zero_shot_head(text_embeddings: Tensor, features: Tensor) -> AffineHead:
    """Build a zero-shot head: an image's similarity with each class name, minus that name's mean similarity.

    Args:
        text_embeddings: Of the class names, of shape (classes, width).
        features: The images over which that mean is taken, of shape (images, width). They need no labels.
    """
    return AffineHead(text_embeddings, -text_embeddings @ features.mean(0))


def lda_head(features: Tensor, soft_labels: Tensor) -> AffineHead:
    """Fit linear discriminant analysis (LDA), with covariance shrinkage and equal class priors.

    LDA discounts the directions in which images vary within a class, such as those of the domain.

    Args:
        features: Of shape (images, width).
        soft_labels: Each image's class probabilities, of shape (images, classes).
    """
    num_images, width = features.shape
    centre = features.mean(0)
    features = features - centre
    means = class_means(features, soft_labels)
    total_covariance = features.T @ features / num_images
    within_covariance = total_covariance - means.T @ (means * soft_labels.mean(0)[:, None])
    # With one image per class the within-class covariance is zero, so part of the total variance is the lower bound.
    variance = max(float(within_covariance.trace()), 0.1 * float(total_covariance.trace()), _EPSILON) / width
    shrinkage = _MIN_SHRINKAGE + _PRIOR_IMAGES_PER_DIMENSION * width / num_images
    within_covariance.diagonal().add_(shrinkage * variance)
    weight = torch.linalg.solve(within_covariance, means.T).T
    return AffineHead(weight, -(weight * (means / 2 + centre)).sum(1))


def class_means(features: Tensor, soft_labels: Tensor) -> Tensor:
    """Return each class's mean feature, of shape (classes, width), given soft labels of shape (images, classes)."""
    return soft_labels.T @ features / soft_labels.sum(0).clamp(min=_EPSILON)[:, None]
