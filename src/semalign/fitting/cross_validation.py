"""Cross-validation on the labeled source images: leave-one-domain-out where possible, and k-fold otherwise.

The out-of-fold predictions set the ensemble weights and the calibration, and give the accuracies that a fit reports.
Duplicates and images of one group are never on both sides of a fold.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from semalign.fitting.feature_set import FeatureSet
from semalign.fitting.heads import AffineHead

_MAX_DOMAIN_FOLDS = 6  # with more sources than this, a fold has several
_NUM_IMAGE_FOLDS = 5
_MIN_LABELS_FOR_CHANCE_CHECK = 10


@dataclass(frozen=True)
class CrossValidation:
    """Out-of-fold predictions: the logits of labeled images, from heads that were fitted without them.

    Attributes:
        images: The labeled images that could be cross-validated.
        logits: The ensemble's logits for them, of shape (images, classes).
        probe_logits: The linear probe's logits, of the same shape, as a baseline.
        leaves_out_domains: True for leave-one-domain-out, False for k-fold over images.
    """

    images: FeatureSet
    logits: Tensor
    probe_logits: Tensor
    leaves_out_domains: bool


class CrossValidator:
    """Divides the source images into folds once, and computes the out-of-fold logits of any kind of head.

    Attributes:
        images: The labeled images that can be cross-validated, because their class has labels outside their fold.
        leaves_out_domains: True for leave-one-domain-out, False for k-fold over images.
    """

    def __init__(self, sources: FeatureSet) -> None:
        domain_folds = _leave_one_domain_out_folds(sources)
        self.leaves_out_domains = domain_folds is not None
        self._sources = sources
        self._source_folds = sources.folds(_NUM_IMAGE_FOLDS) if domain_folds is None else domain_folds
        can_validate = _can_validate(sources, self._source_folds)
        self.images = sources[can_validate]
        self._image_folds = self._source_folds[can_validate]

    def out_of_fold_logits(self, fit_head: Callable[[FeatureSet], AffineHead]) -> Tensor:
        """Fit a head without each fold in turn, and return its logits for `images`, of shape (images, classes)."""
        logits = torch.zeros(len(self.images), self.images.num_classes)
        for fold in self._image_folds.unique():
            head = fit_head(self._sources[self._sources.training_mask(self._source_folds == fold)])
            in_fold = self._image_folds == fold
            logits[in_fold] = head(self.images.features[in_fold])
        return logits


class DomainAccuracy(NamedTuple):
    """The cross-validated accuracy on one source domain. result.json stores these fields under "left_out"."""

    labels: int  # how many of the domain's labels were cross-validated
    accuracy: float  # of the ensemble, in percent
    probe_accuracy: float  # of the linear probe alone, in percent


def accuracy_by_domain(cross_validation: CrossValidation, source_names: list[str]) -> dict[str, DomainAccuracy]:
    """Return the accuracy on each source domain that has cross-validated labels, by the domain's name."""
    images = cross_validation.images

    def accuracy(logits: Tensor, rows: Tensor) -> float:
        return 100 * float((logits[rows].argmax(1) == images.labels[rows]).double().mean())

    accuracies = {}
    for domain in images.domains.unique():
        rows = images.domains == domain
        accuracies[source_names[domain]] = DomainAccuracy(
            labels=int(rows.sum()),
            accuracy=accuracy(cross_validation.logits, rows),
            probe_accuracy=accuracy(cross_validation.probe_logits, rows),
        )
    return accuracies


def balanced_accuracy(cross_validation: CrossValidation) -> Tensor:
    """Return the mean of the per-class accuracies, as a scalar from 0 to 1. There must be at least one label."""
    labels, predictions = cross_validation.images.labels, cross_validation.logits.argmax(1)
    return torch.stack([(predictions[labels == label] == label).float().mean() for label in labels.unique()]).mean()


def is_near_chance(cross_validation: CrossValidation) -> bool:
    """Return whether the balanced accuracy is nearer to chance than to 100%. With under ten labels, return False."""
    if len(cross_validation.images) < _MIN_LABELS_FOR_CHANCE_CHECK:
        return False
    chance = 1 / cross_validation.images.num_classes
    return bool(balanced_accuracy(cross_validation) < (1 + chance) / 2)


def _leave_one_domain_out_folds(sources: FeatureSet) -> Tensor | None:
    """Return each image's fold by its domain, or None unless those folds can validate more than half of the labels.

    Leaving out a domain is the best estimate for a new domain, but only if the other domains have most of its classes.
    """
    folds = sources.domains % _MAX_DOMAIN_FOLDS
    return folds if 2 * _can_validate(sources, folds).sum() > sources.is_labeled.sum() else None


def _can_validate(sources: FeatureSet, folds: Tensor) -> Tensor:
    """Return a mask of the labeled images whose class still has a label once their fold is left out."""
    can_validate = torch.zeros(len(sources), dtype=torch.bool)
    for fold in folds[sources.is_labeled].unique():
        in_fold = folds == fold
        training_labels = sources.labels[sources.training_mask(in_fold)]
        can_validate |= in_fold & torch.isin(sources.labels, training_labels)
    return can_validate & sources.is_labeled
