"""Calibration by temperature scaling, and the thresholds of the OOD (out-of-distribution) detector.

Both are fitted on the source images and their cross-validated predictions. Held-out images are only ever scored.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from semalign.fitting.ensemble import MAX_LABELED, MAX_UNLABELED, FittedEnsemble, class_balanced_weights
from semalign.fitting.feature_set import FeatureSet
from semalign.fitting.heads import AffineHead
from semalign.models.ood import OODDetector

_UNCALIBRATED_SCALE = 3.0
# The OOD thresholds, as fractions of the source images' median top logit and median cosine with the nearest prototype.
# Known classes in a new domain tend to stay above them, and unknown classes to fall below.
_OOD_LOGIT_FRACTION = 0.55
_OOD_COSINE_FRACTION = 0.3
_MIN_IMAGES_FOR_THRESHOLDS = 20  # with fewer, the cosine threshold and the detection of domain shift are off
_MIN_IMAGES_PER_DOMAIN_PROTOTYPE = 5
_MAX_PRINCIPAL_COMPONENTS = 128


def calibration_scale(ensemble: FittedEnsemble) -> float | None:
    """Return the logit scale (1 / temperature) that calibrates the ensemble's cross-validated predictions.

    The result is None if no label could be cross-validated.
    """
    labels, logits = ensemble.cross_validation.images.labels, ensemble.cross_validation.logits
    rows = ensemble.is_known[labels]
    if not rows.any():
        return None
    index_among_known = ensemble.is_known.cumsum(0) - 1
    return fit_logit_scale(logits[rows][:, ensemble.is_known], index_among_known[labels[rows]])


def calibrate(ensemble: FittedEnsemble, sources: FeatureSet, scale: float | None) -> tuple[AffineHead, OODDetector]:
    """Scale the ensemble's head, and fit an OOD detector for it.

    Args:
        ensemble: The result of `fit_ensemble`.
        sources: The images that it was fitted on.
        scale: The result of `calibration_scale`. With None, a fixed scale is used and the head is not calibrated.

    Returns:
        The scaled head, and a detector whose logit threshold is on the same scale.
    """
    scale = scale or _UNCALIBRATED_SCALE
    sample = sources[sources.balanced_sample(MAX_LABELED, MAX_UNLABELED)]
    top_logits, predictions = ensemble.head(sample.features).max(1)
    min_logit = _OOD_LOGIT_FRACTION * top_logits.median()

    # A new domain that is no harder than a left-out source must not look OOD, so the threshold also lets 90% of the
    # correct cross-validated predictions pass.
    cv_top_logits, cv_predictions = ensemble.cross_validation.logits.max(1)
    correct_top_logits = cv_top_logits[cv_predictions == ensemble.cross_validation.images.labels]
    if len(correct_top_logits):
        min_logit = min_logit.minimum(correct_top_logits.quantile(0.1))

    pseudo_labeled = replace(sample, labels=torch.where(sample.is_labeled, sample.labels, predictions))
    return ensemble.head * scale, _fit_ood_detector(pseudo_labeled, scale * min_logit)


def fit_logit_scale(logits: Tensor, labels: Tensor) -> float:
    """Find the logit scale (1 / temperature) with the lowest class-balanced cross-entropy: temperature scaling.

    As in Platt scaling, the labels are smoothed, so that n correct predictions support a confidence of only about
    (n + 1) / (n + 2).

    Args:
        logits: Of shape (images, classes), from a head that was not fitted on these images.
        labels: Of shape (images,).
    """
    weights = class_balanced_weights(labels)
    smoothing = 1 / (len(labels) + 2)
    scales = torch.logspace(-1.5, 1.5, 121)
    losses = [
        F.cross_entropy(scale * logits, labels, label_smoothing=smoothing, reduction="none") @ weights
        for scale in scales
    ]
    return float(scales[torch.stack(losses).argmin()])


def _fit_ood_detector(images: FeatureSet, min_logit: Tensor) -> OODDetector:
    """Fit the detector on images that all have a label or a pseudo-label.

    One random half gives the prototypes and the principal components. The other half shows how far from those an unseen
    in-distribution image lies, which sets the thresholds. The final prototypes then use all the images.
    """
    features, labels = images.features, images.labels
    fit_rows, threshold_rows = torch.randperm(len(features), generator=torch.Generator().manual_seed(0)).tensor_split(2)
    centre = features.mean(0)
    centred = features - centre
    num_components = min(_MAX_PRINCIPAL_COMPONENTS, features.shape[1] // 2)
    # These keywords become buffer names, which checkpoints store.
    detector = OODDetector(
        centre=centre,
        prototypes=_prototypes(centred[fit_rows], labels[fit_rows]),
        basis=torch.linalg.svd(centred[fit_rows], full_matrices=False).Vh[:num_components].clone(),
        least_logit=min_logit,
        least_cosine=torch.tensor(-math.inf),
        usual_remainder=torch.tensor(math.inf),  # the mean squared length of an in-distribution residual
    )
    if len(features) >= _MIN_IMAGES_FOR_THRESHOLDS:
        detector.least_cosine = _OOD_COSINE_FRACTION * detector.cosines(features[threshold_rows]).median()
        detector.usual_remainder = detector.residuals(features[threshold_rows]).square().sum(1).mean()
    # A class can look quite different in one of the sources, so it also gets a prototype in each.
    domain_and_class = images.domains * images.num_classes + labels
    domain_prototypes = _prototypes(centred, domain_and_class, min_size=_MIN_IMAGES_PER_DOMAIN_PROTOTYPE)
    detector.prototypes = torch.cat([_prototypes(centred, labels), domain_prototypes])
    return detector


def _prototypes(features: Tensor, groups: Tensor, min_size: int = 1) -> Tensor:
    """Return the unit-length mean feature of each group that has at least `min_size` images."""
    _, group_indices, sizes = groups.unique(return_inverse=True, return_counts=True)
    sums = torch.zeros(len(sizes), features.shape[1]).index_add(0, group_indices, features)
    return F.normalize(sums[sizes >= min_size], dim=1)
