"""How far a fitted head can be trusted: its calibration, its limits of doubt, and what its trial showed."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from semalign.fitting.ensemble import MOST_LABELED, MOST_UNLABELED, FittedEnsemble, class_balanced_weights
from semalign.fitting.feature_set import FeatureSet
from semalign.fitting.heads import AffineHead
from semalign.models.ood import OODDetector

_UNCALIBRATED_SCALE = 3.0
# Shares of the sources' medians. A new domain keeps more than that, and an unknown class less.
_OF_THE_USUAL_LOGIT, _OF_THE_USUAL_COSINE = 0.55, 0.3
_FEWEST_IMAGES = 20  # to tell what is usual
_FEWEST_OF_A_KIND = 5
_MOST_DIRECTIONS = 128


def calibration_scale(ensemble: FittedEnsemble) -> float | None:
    """What calibrates the head, on the labels of its trial. None if there are none. Held-out labels only ever score."""
    labels, logits = ensemble.cross_validation.images.labels, ensemble.cross_validation.logits
    rows = ensemble.is_known[labels]
    among_known = ensemble.is_known.cumsum(0) - 1
    return fit_logit_scale(logits[rows][:, ensemble.is_known], among_known[labels[rows]]) if rows.any() else None


def calibrate(ensemble: FittedEnsemble, sources: FeatureSet, scale: float | None) -> tuple[AffineHead, OODDetector]:
    scale = scale or _UNCALIBRATED_SCALE
    sample = sources[sources.sample(MOST_LABELED, MOST_UNLABELED)]
    top, guesses = ensemble.head(sample.features).max(1)
    least_logit = _OF_THE_USUAL_LOGIT * top.median()
    tried_top, tried_guesses = ensemble.cross_validation.logits.max(1)
    if len(
        right := tried_top[tried_guesses == ensemble.cross_validation.images.labels]
    ):  # as hard a domain must not be unsure
        least_logit = least_logit.minimum(right.quantile(0.1))
    guessed = replace(sample, labels=torch.where(sample.is_labeled, sample.labels, guesses))
    return ensemble.head * scale, _doubt(guessed, scale * least_logit)


def _doubt(images: FeatureSet, least_logit: Tensor) -> OODDetector:
    """Half the images say what is usual, and the others how far from it an unseen one may lie."""
    features, labels = images.features, images.labels
    first, second = torch.randperm(len(features), generator=torch.Generator().manual_seed(0)).tensor_split(2)
    centre = features.mean(0)
    half = features[first] - centre
    doubt = OODDetector(
        centre=centre,
        prototypes=_directions(half, labels[first]),
        basis=torch.linalg.svd(half, full_matrices=False).Vh[: min(_MOST_DIRECTIONS, features.shape[1] // 2)].clone(),
        least_logit=least_logit,
        least_cosine=torch.tensor(-math.inf),
        usual_remainder=torch.tensor(math.inf),
    )
    if len(features) >= _FEWEST_IMAGES:
        doubt.least_cosine = _OF_THE_USUAL_COSINE * doubt.cosines(features[second]).median()
        doubt.usual_remainder = doubt.residuals(features[second]).square().sum(1).mean()
    # A class can look quite different in one of the sources.
    in_domains = _directions(features - centre, images.domains * images.classes + labels, fewest=_FEWEST_OF_A_KIND)
    doubt.prototypes = torch.cat([_directions(features - centre, labels), in_domains])
    return doubt


def _directions(features: Tensor, groups: Tensor, fewest: int = 1) -> Tensor:
    """Of the mean of each group that has so many images."""
    _, numbers, sizes = groups.unique(return_inverse=True, return_counts=True)
    sums = torch.zeros(len(sizes), features.shape[1]).index_add(0, numbers, features)
    return F.normalize(sums[sizes >= fewest], dim=1)


def fit_logit_scale(logits: Tensor, labels: Tensor) -> float:
    """Temperature scaling. As in Platt's, n right answers vouch for no more than (n + 1) / (n + 2)."""
    weights, doubt = class_balanced_weights(labels), 1 / (len(labels) + 2)
    scales = torch.logspace(-1.5, 1.5, 121)
    losses = [
        F.cross_entropy(scale * logits, labels, label_smoothing=doubt, reduction="none") @ weights for scale in scales
    ]
    return float(scales[torch.stack(losses).argmin()])
