"""To describe."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from semalign.fitting.feature_set import FeatureSet
from semalign.fitting.heads import AffineHead

_MOST_FOLDS, IMAGE_FOLDS = 6, 5
_FEWEST_TRIED = 10  # labels, to say that features have failed


@dataclass(frozen=True)
class CrossValidation:
    """Labeled images, as seen by heads that were fitted without them."""

    images: FeatureSet
    logits: Tensor
    probe_logits: Tensor
    leaves_out_domains: bool


def leave_one_domain_out_folds(sources: FeatureSet) -> Tensor | None:
    """Leaving out a domain is the trial that is most like a new one, if the others have most of its classes."""
    folds = sources.domains % _MOST_FOLDS
    return folds if 2 * _can_be_tried(sources, folds).sum() > sources.is_labeled.sum() else None


def _can_be_tried(sources: FeatureSet, folds: Tensor) -> Tensor:
    """The labeled images whose class has a label in another fold too, and in another cluster."""
    can_be_tried = torch.zeros(len(sources), dtype=torch.bool)
    for fold in folds[sources.is_labeled].unique():
        can_be_tried |= (folds == fold) & torch.isin(sources.labels, sources.labels[sources.apart_from(folds == fold)])
    return can_be_tried & sources.is_labeled


class CrossValidator:
    def __init__(self, sources: FeatureSet, folds: Tensor) -> None:
        is_tried = _can_be_tried(sources, folds)
        self.images = sources[is_tried]
        self._sources, self._folds, self._folds_of_tried = sources, folds, folds[is_tried]

    def logits(self, fit: Callable[[FeatureSet], AffineHead]) -> Tensor:
        logits = torch.zeros(len(self.images), self.images.classes)
        for fold in self._folds_of_tried.unique():
            rows = self._folds_of_tried == fold
            logits[rows] = fit(self._sources[self._sources.apart_from(self._folds == fold)])(self.images.features[rows])
        return logits


class DomainAccuracy(NamedTuple):
    """How a source fared in the trial, in percent."""

    labels: int
    accuracy: float
    probe_accuracy: float


def accuracy_by_domain(trial: CrossValidation, source_names: list[str]) -> dict[str, DomainAccuracy]:
    def of(rows: Tensor) -> DomainAccuracy:
        are_right = (
            logits[rows].argmax(1) == trial.images.labels[rows] for logits in (trial.logits, trial.probe_logits)
        )
        return DomainAccuracy(int(rows.sum()), *(100 * float(each.double().mean()) for each in are_right))

    return {source_names[domain]: of(trial.images.domains == domain) for domain in trial.images.domains.unique()}


def is_near_chance(trial: CrossValidation) -> bool:
    """Whether the classes' mean accuracy was nearer to chance than to all."""
    labels, guesses = trial.images.labels, trial.logits.argmax(1)
    if len(labels) < _FEWEST_TRIED:
        return False
    accuracy = torch.stack([(guesses[labels == label] == label).float().mean() for label in labels.unique()]).mean()
    return bool(accuracy < (1 + 1 / trial.images.classes) / 2)
