"""From the sources' features to one head: a weighted sum of what the labels, the names and all images say."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from semalign.fitting.heads import Head, discriminant_head, names_head, probe_head
from semalign.fitting.sources import Sources
from semalign.fitting.spreading import guess_classes
from semalign.fitting.weighing import names_tell_classes, shares_of

LABELS, NAMES, IMAGES = "labels", "names", "images"
MOST_LABELED, MOST_UNLABELED = 5000, 5000  # in all that costs more than one pass over the images

_MOST_FOLDS, _FOLDS_OF_IMAGES = 6, 5
_UNTRIED_NAMES_SHARE = 0.6
_NEVER = -100.0  # the bias of a class that nothing tells of


@dataclass(frozen=True)
class Trial:
    """Labeled images, as seen by heads that were fitted without them."""

    images: Sources
    logits: Tensor
    probe_logits: Tensor
    leaves_out_domains: bool


@dataclass(frozen=True)
class Learnt:
    head: Head  # standardized, not calibrated
    shares: dict[str, float]
    is_known: Tensor  # for each class
    trial: Trial


def learn(sources: Sources, text: Tensor | None) -> Learnt:
    """`text` has the names' embeddings, in the features' space."""
    rows = sources.sample(MOST_LABELED, MOST_UNLABELED)
    sample = sources[rows]
    if text is not None and not _are_useful(text, sample):
        text = None
    domain_folds = _domain_folds(sample)
    trials = _Trials(sample, sample.folds(_FOLDS_OF_IMAGES) if domain_folds is None else domain_folds)

    heads, logits, names_share = {LABELS: _probe(sample)}, {LABELS: trials.logits(_probe)}, 0.0
    if text is not None:
        heads[NAMES], logits[NAMES] = _names(sample, text), trials.logits(lambda part: _names(part, text))
        names_share = trials.shares(logits)[NAMES] if len(trials.images) else _UNTRIED_NAMES_SHARE
    logits[IMAGES] = trials.logits(lambda part: _discriminant(part, guess_classes(part, text, names_share)))
    guesses = sources.label_shares
    guesses[rows] = guess_classes(sample, text, names_share)
    has_a_class = guesses.any(1)
    heads[IMAGES] = _discriminant(sources[has_a_class], guesses[has_a_class])

    probe_logits = logits[LABELS]
    if (sources.label_counts == 0).any() and text is not None:  # the probe would never vote for those classes
        del heads[LABELS], logits[LABELS]
    shares = trials.shares(logits)
    first, *others = (heads[name] * share for name, share in shares.items())
    head, is_known = sum(others, first), (sources.label_counts > 0) | (text is not None)
    mixed = torch.stack([logits[name] * share for name, share in shares.items()]).sum(0)
    trial = Trial(trials.images, mixed.masked_fill(~is_known, _NEVER), probe_logits, domain_folds is not None)
    return Learnt(Head(head.weight, head.bias.masked_fill(~is_known, _NEVER)), shares, is_known, trial)


def _probe(sources: Sources) -> Head:
    labeled = sources[sources.is_labeled]
    head = probe_head(labeled.features, labeled.labels, sources.classes)
    return head.standardized(sources.features, sources.label_counts > 0)


def _names(sources: Sources, text: Tensor) -> Head:
    return names_head(text, sources.features).standardized(sources.features)


def _discriminant(sources: Sources, shares: Tensor) -> Head:
    return discriminant_head(sources.features, shares).standardized(sources.features, shares.any(0))


def _are_useful(text: Tensor, sources: Sources) -> bool:
    """Where fewer than two classes have labels, the names are all there is."""
    if (sources.label_counts > 0).sum() < 2:
        return True
    labeled = sources[sources.is_labeled]
    return names_tell_classes(_names(sources, text)(labeled.features), labeled.labels)


def _domain_folds(sources: Sources) -> Tensor | None:
    """Leaving out a domain is the trial that is most like a new one, if the others have most of its classes."""
    folds = sources.domains % _MOST_FOLDS
    return folds if 2 * _can_be_tried(sources, folds).sum() > sources.is_labeled.sum() else None


def _can_be_tried(sources: Sources, folds: Tensor) -> Tensor:
    """The labeled images whose class has a label in another fold too, and in another cluster."""
    can_be_tried = torch.zeros(len(sources), dtype=torch.bool)
    for fold in folds[sources.is_labeled].unique():
        can_be_tried |= (folds == fold) & torch.isin(sources.labels, sources.labels[sources.apart_from(folds == fold)])
    return can_be_tried & sources.is_labeled


class _Trials:
    def __init__(self, sources: Sources, folds: Tensor) -> None:
        is_tried = _can_be_tried(sources, folds)
        self.images = sources[is_tried]
        self._sources, self._folds, self._folds_of_tried = sources, folds, folds[is_tried]

    def logits(self, fit: Callable[[Sources], Head]) -> Tensor:
        logits = torch.zeros(len(self.images), self.images.classes)
        for fold in self._folds_of_tried.unique():
            rows = self._folds_of_tried == fold
            logits[rows] = fit(self._sources[self._sources.apart_from(self._folds == fold)])(self.images.features[rows])
        return logits

    def shares(self, logits: dict[str, Tensor]) -> dict[str, float]:
        return dict(zip(logits, shares_of(list(logits.values()), self.images.labels), strict=True))
