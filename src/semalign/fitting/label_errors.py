"""Finding label errors, duplicates and outliers among a fit's source images, for `semalign audit`."""

from typing import NamedTuple

import torch

from semalign.fitting.calibration import fit_logit_scale
from semalign.fitting.feature_set import FeatureSet
from semalign.fitting.heads import lda_head
from semalign.fitting.storage import StoredFit

_NUM_FOLDS = 5
_MAX_CALIBRATION_LABELS = 5000


class LabelError(NamedTuple):
    """A labeled image whose cross-validated prediction disagrees with its label."""

    row: int  # in the feature set
    prediction: int  # the class that it probably has
    probability: float  # of that prediction


def find_label_errors(sources: FeatureSet) -> list[LabelError]:
    """Find likely label errors by cross-validating an LDA head on the labeled images.

    Returns:
        Each image whose out-of-fold prediction differs from its label, starting with the least probable label.
    """
    rows = sources.is_labeled.nonzero()[:, 0]
    labeled = sources[rows]
    features = sources.domain_centred_features()[rows]
    labels, one_hot = labeled.labels, labeled.one_hot_labels

    logits = torch.zeros_like(one_hot)
    is_validated = torch.zeros(len(labels), dtype=torch.bool)
    folds = labeled.folds(_NUM_FOLDS)
    for fold in folds.unique():
        in_fold = folds == fold
        train = labeled.training_mask(in_fold)
        is_known = one_hot[train].any(0)
        if is_known.sum() > 1:
            head = lda_head(features[train], one_hot[train]).standardized(features, is_known)
            logits[in_fold] = head(features[in_fold])
            is_validated[in_fold] = is_known[labels[in_fold]]
    if not is_validated.any():
        return []

    rows, logits, labels = rows[is_validated], logits[is_validated], labels[is_validated]
    stride = 1 + len(labels) // _MAX_CALIBRATION_LABELS
    log_probabilities = (fit_logit_scale(logits[::stride], labels[::stride]) * logits).log_softmax(1)
    top_log_probabilities, predictions = log_probabilities.max(1)
    order = log_probabilities.gather(1, labels[:, None])[:, 0].argsort(stable=True)
    errors = order[(predictions != labels)[order]]
    return [LabelError(int(rows[i]), int(predictions[i]), float(top_log_probabilities[i].exp())) for i in errors]


def find_duplicate_rows(fit: StoredFit) -> list[tuple[int, int]]:
    """Return (row, original row) for each duplicate: an identical file, or the same image in another size or format."""
    return [(row, original) for row, original in enumerate(fit.original_rows.tolist()) if row != original]


def find_outliers(fit: StoredFit) -> list[int]:
    """Return the rows that the model's OOD detector flags, starting with the image least similar to any class."""
    detector, features = fit.classifier.ood_detector, fit.sources.features
    assert detector is not None
    order = detector.cosines(features).argsort(stable=True)
    return order[detector.is_out_of_distribution(features, fit.logits)[order]].tolist()
