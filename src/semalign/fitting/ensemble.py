"""The ensemble of a fit: a weighted sum of a linear probe, a zero-shot head and an LDA head.

The ensemble weights come from cross-validation, so each head is judged on labels that it was not fitted on. All three
heads are affine, so their weighted sum is a single affine head.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from semalign.fitting.cross_validation import CrossValidation, CrossValidator
from semalign.fitting.feature_set import FeatureSet
from semalign.fitting.heads import AffineHead, lda_head, linear_probe_head, zero_shot_head
from semalign.fitting.label_propagation import propagate_labels

# The keys of the heads. result.json stores these strings, which name what each head is fitted on.
LINEAR_PROBE = "labels"
ZERO_SHOT = "names"
LDA = "images"

# Any step that costs more than one pass over the images works on a sample of at most this many.
MAX_LABELED = 5000
MAX_UNLABELED = 5000

_DEFAULT_ZERO_SHOT_WEIGHT = 0.6  # in label propagation, if no label can be cross-validated
_UNKNOWN_CLASS_LOGIT = -100.0  # so that a class with no labels and no usable name is never predicted

# The posterior of the ensemble weights is computed on a grid of weights and logit scales.
_WEIGHT_GRID_STEPS = 8  # each weight is a multiple of 1/8
_LOGIT_SCALE_GRID = torch.logspace(-1, 1.3, 16)
_MAX_LOGITS = 100_000  # images times classes, at each point of the grid

# A Bayesian test drops a zero-shot head that does no better than chance. These are its prior: the logit scales that a
# useful head may have, and the odds that the head is useful.
_INFORMATIVE_SCALES = torch.linspace(0.5, 3, 11)
_INFORMATIVE_PRIOR_ODDS = 2


@dataclass(frozen=True)
class FittedEnsemble:
    """The result of `fit_ensemble`.

    Attributes:
        head: The weighted sum of the standardized heads. It is not calibrated yet.
        weights: The ensemble weights, which sum to 1, under the keys `LINEAR_PROBE`, `ZERO_SHOT` and `LDA`. A head that
            was dropped has no entry.
        is_known: A mask of shape (classes,). It is False for a class with no labels and no usable name.
        cross_validation: The out-of-fold predictions.
    """

    head: AffineHead
    weights: dict[str, float]
    is_known: Tensor
    cross_validation: CrossValidation


def fit_ensemble(sources: FeatureSet, text_embeddings: Tensor | None) -> FittedEnsemble:
    """Fit the linear probe, the zero-shot head and the LDA head, and weight them by cross-validation.

    Args:
        sources: The source images, labeled and unlabeled.
        text_embeddings: The embeddings of the class names in the space of the image features, of shape (classes,
            width), or None for no zero-shot head. They are also ignored if they do not beat chance on the labels.
    """
    sample_rows = sources.balanced_sample(MAX_LABELED, MAX_UNLABELED)
    sample = sources[sample_rows]
    if text_embeddings is not None and not _should_use_zero_shot(sample, text_embeddings):
        text_embeddings = None
    validator = CrossValidator(sample)
    cv_labels = validator.images.labels

    probe_logits = validator.out_of_fold_logits(_fit_linear_probe)
    heads = {LINEAR_PROBE: _fit_linear_probe(sample)}
    cv_logits = {LINEAR_PROBE: probe_logits}

    zero_shot_weight = 0.0  # how far label propagation relies on the zero-shot head
    if text_embeddings is not None:
        heads[ZERO_SHOT] = _fit_zero_shot(sample, text_embeddings)
        cv_logits[ZERO_SHOT] = validator.out_of_fold_logits(lambda train: _fit_zero_shot(train, text_embeddings))
        if len(cv_labels):
            zero_shot_weight = _weights_by_head(cv_logits, cv_labels)[ZERO_SHOT]
        else:
            zero_shot_weight = _DEFAULT_ZERO_SHOT_WEIGHT

    cv_logits[LDA] = validator.out_of_fold_logits(
        lambda train: _fit_lda(train, propagate_labels(train, text_embeddings, zero_shot_weight))
    )
    # The final LDA head takes every label, including those outside the sample.
    soft_labels = sources.one_hot_labels
    soft_labels[sample_rows] = propagate_labels(sample, text_embeddings, zero_shot_weight)
    has_soft_label = soft_labels.any(1)
    heads[LDA] = _fit_lda(sources[has_soft_label], soft_labels[has_soft_label])

    if (sources.label_counts == 0).any() and text_embeddings is not None:
        # The other two heads can predict a class that has no labels, but the probe would never vote for it.
        del heads[LINEAR_PROBE], cv_logits[LINEAR_PROBE]

    weights = _weights_by_head(cv_logits, cv_labels)
    first_head, *other_heads = (heads[key] * weight for key, weight in weights.items())
    head = sum(other_heads, first_head)
    logits = torch.stack([cv_logits[key] * weight for key, weight in weights.items()]).sum(0)
    is_known = (sources.label_counts > 0) | (text_embeddings is not None)
    return FittedEnsemble(
        head=AffineHead(head.weight, head.bias.masked_fill(~is_known, _UNKNOWN_CLASS_LOGIT)),
        weights=weights,
        is_known=is_known,
        cross_validation=CrossValidation(
            images=validator.images,
            logits=logits.masked_fill(~is_known, _UNKNOWN_CLASS_LOGIT),
            probe_logits=probe_logits,
            leaves_out_domains=validator.leaves_out_domains,
        ),
    )


def ensemble_weights(logits: Sequence[Tensor], labels: Tensor) -> list[float]:
    """Return the posterior mean of the heads' weights, given their out-of-fold logits.

    With few labels the posterior mean keeps the weights nearly even, where maximum likelihood would pick one head.

    Args:
        logits: For each head, its standardized logits, of shape (images, classes).
        labels: Of shape (images,).

    Returns:
        One weight for each head. They sum to 1.
    """
    steps = itertools.product(range(_WEIGHT_GRID_STEPS + 1), repeat=len(logits))
    grid = torch.tensor([point for point in steps if sum(point) == _WEIGHT_GRID_STEPS]) / _WEIGHT_GRID_STEPS
    max_images = _MAX_LOGITS // logits[0].shape[1]
    rows = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[:max_images]
    labels = labels[rows]
    # m: a mixture on the grid, h: a head, i: an image, c: a class
    mixed_logits = torch.einsum("mh,hic->mic", grid, torch.stack(list(logits))[:, rows])
    image_weights = class_balanced_weights(labels)
    log_likelihoods = torch.stack(
        [_log_likelihoods(scale * mixed_logits, labels) @ image_weights for scale in _LOGIT_SCALE_GRID]
    )
    posterior = log_likelihoods.logsumexp(0).softmax(0)
    return (posterior @ grid).tolist()


def zero_shot_beats_chance(logits: Tensor, labels: Tensor) -> bool:
    """Return whether a zero-shot head explains the labels better than chance does, by posterior odds.

    Args:
        logits: The head's standardized logits, of shape (images, classes).
        labels: Of shape (images,).
    """
    by_scale = torch.stack([_log_likelihoods(scale * logits, labels).sum() for scale in _INFORMATIVE_SCALES])
    chance_log_likelihood = -len(labels) * math.log(logits.shape[1])
    return bool(by_scale.logsumexp(0) - math.log(len(by_scale) / _INFORMATIVE_PRIOR_ODDS) > chance_log_likelihood)


def class_balanced_weights(labels: Tensor) -> Tensor:
    """Return a weight for each label, such that the mean is 1 and every class has the same total."""
    counts = labels.bincount(minlength=1)
    return len(labels) / (counts > 0).sum() / counts[labels]


def _weights_by_head(logits: dict[str, Tensor], labels: Tensor) -> dict[str, float]:
    return dict(zip(logits, ensemble_weights(list(logits.values()), labels), strict=True))


def _fit_linear_probe(sources: FeatureSet) -> AffineHead:
    labeled = sources[sources.is_labeled]
    head = linear_probe_head(labeled.features, labeled.labels, sources.num_classes)
    return head.standardized(sources.features, sources.label_counts > 0)


def _fit_zero_shot(sources: FeatureSet, text_embeddings: Tensor) -> AffineHead:
    return zero_shot_head(text_embeddings, sources.features).standardized(sources.features)


def _fit_lda(sources: FeatureSet, soft_labels: Tensor) -> AffineHead:
    return lda_head(sources.features, soft_labels).standardized(sources.features, soft_labels.any(0))


def _should_use_zero_shot(sources: FeatureSet, text_embeddings: Tensor) -> bool:
    if (sources.label_counts > 0).sum() < 2:  # the class names are all there is to go on
        return True
    labeled = sources[sources.is_labeled]
    return zero_shot_beats_chance(_fit_zero_shot(sources, text_embeddings)(labeled.features), labeled.labels)


def _log_likelihoods(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each label's log-probability: logits of shape (..., images, classes) give shape (..., images)."""
    return logits.log_softmax(-1)[..., torch.arange(len(labels)), labels]
