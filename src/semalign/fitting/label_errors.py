"""What is probably amiss among a fit's source images: wrong labels, copies and outliers."""

from typing import NamedTuple

import torch

from semalign.fitting.calibration import fit_logit_scale
from semalign.fitting.feature_set import FeatureSet
from semalign.fitting.heads import lda_head
from semalign.fitting.storage import StoredFit

_FOLDS = 5
_MOST_CALIBRATING = 5000  # labels


class Suspect(NamedTuple):
    row: int
    guess: int
    probability: float  # of that guess


def find_label_errors(sources: FeatureSet) -> list[Suspect]:
    """Those that a head fitted to the other labels disagrees with, the least likely label first."""
    rows = sources.is_labeled.nonzero()[:, 0]
    labeled, features = sources[rows], sources.centred()[rows]
    labels, shares, folds = labeled.labels, labeled.one_hot_labels, labeled.folds(_FOLDS)
    logits, is_tried = torch.zeros_like(shares), torch.zeros(len(labels), dtype=torch.bool)
    for fold in folds.unique():
        left_out = folds == fold
        others = labeled.apart_from(left_out)
        if (is_known := shares[others].any(0)).sum() > 1:
            head = lda_head(features[others], shares[others]).standardized(features, is_known)
            logits[left_out], is_tried[left_out] = head(features[left_out]), is_known[labels[left_out]]
    if not is_tried.any():
        return []
    rows, logits, labels = rows[is_tried], logits[is_tried], labels[is_tried]
    every = 1 + len(labels) // _MOST_CALIBRATING
    log_probabilities = (fit_logit_scale(logits[::every], labels[::every]) * logits).log_softmax(1)
    top, guesses = log_probabilities.max(1)
    order = log_probabilities.gather(1, labels[:, None])[:, 0].argsort(stable=True)
    return [Suspect(int(rows[at]), int(guesses[at]), float(top[at].exp())) for at in order[(guesses != labels)[order]]]


def find_duplicate_rows(fit: StoredFit) -> list[tuple[int, int]]:
    """Each row that repeats another, with that one: in its bytes, or as the same picture in another size or format."""
    return [(row, original) for row, original in enumerate(fit.originals.tolist()) if row != original]


def find_outliers(fit: StoredFit) -> list[int]:
    """The rows that are probably of no known class, the strangest first."""
    doubt, features = fit.classifier.ood_detector, fit.sources.features
    assert doubt is not None
    order = doubt.cosines(features).argsort(stable=True)
    return order[doubt.is_out_of_distribution(features, fit.logits)[order]].tolist()
