"""From the sources' features to one head: a weighted sum of what the labels, the names and all images say.

How far to trust each head, judged on labels that it has not seen.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from semalign.fitting.cross_validation import IMAGE_FOLDS, CrossValidation, CrossValidator, leave_one_domain_out_folds
from semalign.fitting.feature_set import FeatureSet
from semalign.fitting.heads import AffineHead, lda_head, linear_probe_head, zero_shot_head
from semalign.fitting.label_propagation import propagate_labels

LABELS, NAMES, IMAGES = "labels", "names", "images"
MOST_LABELED, MOST_UNLABELED = 5000, 5000  # in all that costs more than one pass over the images
_UNTRIED_NAMES_SHARE = 0.6
_NEVER = -100.0  # the bias of a class that nothing tells of

_STEPS = 8  # of a share, from 0 to 1
_SCALES = torch.logspace(-1, 1.3, 16)
_SCALES_OF_GOOD_NAMES = torch.linspace(0.5, 3, 11)
_ODDS_OF_GOOD_NAMES = 2
_MOST_LOGITS = 100_000


@dataclass(frozen=True)
class FittedEnsemble:
    head: AffineHead  # standardized, not calibrated
    shares: dict[str, float]
    is_known: Tensor  # for each class
    cross_validation: CrossValidation


def fit_ensemble(sources: FeatureSet, text: Tensor | None) -> FittedEnsemble:
    """`text` has the names' embeddings, in the features' space."""
    rows = sources.sample(MOST_LABELED, MOST_UNLABELED)
    sample = sources[rows]
    if text is not None and not _are_useful(text, sample):
        text = None
    domain_folds = leave_one_domain_out_folds(sample)
    trials = CrossValidator(sample, sample.folds(IMAGE_FOLDS) if domain_folds is None else domain_folds)

    heads, logits, names_share = {LABELS: _probe(sample)}, {LABELS: trials.logits(_probe)}, 0.0
    if text is not None:
        heads[NAMES], logits[NAMES] = _names(sample, text), trials.logits(lambda part: _names(part, text))
        names_share = (
            _weights_by_name(logits, trials.images.labels)[NAMES] if len(trials.images) else _UNTRIED_NAMES_SHARE
        )
    logits[IMAGES] = trials.logits(lambda part: _discriminant(part, propagate_labels(part, text, names_share)))
    guesses = sources.one_hot_labels
    guesses[rows] = propagate_labels(sample, text, names_share)
    has_a_class = guesses.any(1)
    heads[IMAGES] = _discriminant(sources[has_a_class], guesses[has_a_class])

    probe_logits = logits[LABELS]
    if (sources.label_counts == 0).any() and text is not None:  # the probe would never vote for those classes
        del heads[LABELS], logits[LABELS]
    shares = _weights_by_name(logits, trials.images.labels)
    first, *others = (heads[name] * share for name, share in shares.items())
    head, is_known = sum(others, first), (sources.label_counts > 0) | (text is not None)
    mixed = torch.stack([logits[name] * share for name, share in shares.items()]).sum(0)
    trial = CrossValidation(trials.images, mixed.masked_fill(~is_known, _NEVER), probe_logits, domain_folds is not None)
    return FittedEnsemble(AffineHead(head.weight, head.bias.masked_fill(~is_known, _NEVER)), shares, is_known, trial)


def _weights_by_name(logits: dict[str, Tensor], labels: Tensor) -> dict[str, float]:
    return dict(zip(logits, ensemble_weights(list(logits.values()), labels), strict=True))


def _probe(sources: FeatureSet) -> AffineHead:
    labeled = sources[sources.is_labeled]
    head = linear_probe_head(labeled.features, labeled.labels, sources.classes)
    return head.standardized(sources.features, sources.label_counts > 0)


def _names(sources: FeatureSet, text: Tensor) -> AffineHead:
    return zero_shot_head(text, sources.features).standardized(sources.features)


def _discriminant(sources: FeatureSet, shares: Tensor) -> AffineHead:
    return lda_head(sources.features, shares).standardized(sources.features, shares.any(0))


def _are_useful(text: Tensor, sources: FeatureSet) -> bool:
    """Where fewer than two classes have labels, the names are all there is."""
    if (sources.label_counts > 0).sum() < 2:
        return True
    labeled = sources[sources.is_labeled]
    return zero_shot_beats_chance(_names(sources, text)(labeled.features), labeled.labels)


def zero_shot_beats_chance(logits: Tensor, labels: Tensor) -> bool:
    """Whether these labels are likelier under the names' standardized logits than under chance."""
    evidence = torch.stack([_log_likelihoods(scale * logits, labels).sum() for scale in _SCALES_OF_GOOD_NAMES])
    chance = -len(labels) * math.log(logits.shape[1])
    return bool(evidence.logsumexp(0) - math.log(len(evidence) / _ODDS_OF_GOOD_NAMES) > chance)


def ensemble_weights(logits: Sequence[Tensor], labels: Tensor) -> list[float]:
    """The posterior mean of the heads' shares. A few labels leave them even, where the best fit would pick one."""
    steps = [each for each in itertools.product(range(_STEPS + 1), repeat=len(logits)) if sum(each) == _STEPS]
    mixtures = torch.tensor(steps) / _STEPS
    rows = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[: _MOST_LOGITS // logits[0].shape[1]]
    mixed, labels = torch.einsum("mh,hic->mic", mixtures, torch.stack(list(logits))[:, rows]), labels[rows]
    evidence = torch.stack(
        [_log_likelihoods(scale * mixed, labels) @ class_balanced_weights(labels) for scale in _SCALES]
    )
    return (evidence.logsumexp(0).softmax(0) @ mixtures).tolist()


def _log_likelihoods(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.log_softmax(-1)[..., torch.arange(len(labels)), labels]


def class_balanced_weights(labels: Tensor) -> Tensor:
    """With a mean of 1, and the same sum for every class."""
    counts = labels.bincount(minlength=1)
    return len(labels) / (counts > 0).sum() / counts[labels]
