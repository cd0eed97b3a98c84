"""How far a fitted head can be trusted: its calibration, its limits of doubt, and what its trial showed."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from semalign.fitting.heads import Head
from semalign.fitting.learning import MOST_LABELED, MOST_UNLABELED, Learnt, Trial
from semalign.fitting.sources import Sources
from semalign.fitting.weighing import calibrating_scale
from semalign.models.doubt import Doubt

_UNCALIBRATED_SCALE = 3.0
# Shares of the sources' medians. A new domain keeps more than that, and an unknown class less.
_OF_THE_USUAL_LOGIT, _OF_THE_USUAL_COSINE = 0.55, 0.3
_FEWEST_IMAGES = 20  # to tell what is usual
_FEWEST_OF_A_KIND = 5
_MOST_DIRECTIONS = 128
_FEWEST_TRIED = 10  # labels, to say that features have failed


class LeftOut(NamedTuple):
    """How a source fared in the trial, in percent."""

    labels: int
    accuracy: float
    probe_accuracy: float


def scale_for(learnt: Learnt) -> float | None:
    """What calibrates the head, on the labels of its trial. None if there are none. Held-out labels only ever score."""
    labels, logits = learnt.trial.images.labels, learnt.trial.logits
    rows = learnt.is_known[labels]
    among_known = learnt.is_known.cumsum(0) - 1
    return calibrating_scale(logits[rows][:, learnt.is_known], among_known[labels[rows]]) if rows.any() else None


def calibrated(learnt: Learnt, sources: Sources, scale: float | None) -> tuple[Head, Doubt]:
    scale = scale or _UNCALIBRATED_SCALE
    sample = sources[sources.sample(MOST_LABELED, MOST_UNLABELED)]
    top, guesses = learnt.head(sample.features).max(1)
    least_logit = _OF_THE_USUAL_LOGIT * top.median()
    tried_top, tried_guesses = learnt.trial.logits.max(1)
    if len(right := tried_top[tried_guesses == learnt.trial.images.labels]):  # as hard a domain must not be unsure
        least_logit = least_logit.minimum(right.quantile(0.1))
    guessed = replace(sample, labels=torch.where(sample.is_labeled, sample.labels, guesses))
    return learnt.head * scale, _doubt(guessed, scale * least_logit)


def _doubt(images: Sources, least_logit: Tensor) -> Doubt:
    """Half the images say what is usual, and the others how far from it an unseen one may lie."""
    features, labels = images.features, images.labels
    first, second = torch.randperm(len(features), generator=torch.Generator().manual_seed(0)).tensor_split(2)
    centre = features.mean(0)
    half = features[first] - centre
    doubt = Doubt(
        centre=centre,
        prototypes=_directions(half, labels[first]),
        basis=torch.linalg.svd(half, full_matrices=False).Vh[: min(_MOST_DIRECTIONS, features.shape[1] // 2)].clone(),
        least_logit=least_logit,
        least_cosine=torch.tensor(-math.inf),
        usual_remainder=torch.tensor(math.inf),
    )
    if len(features) >= _FEWEST_IMAGES:
        doubt.least_cosine = _OF_THE_USUAL_COSINE * doubt.cosines(features[second]).median()
        doubt.usual_remainder = doubt.remainders(features[second]).square().sum(1).mean()
    # A class can look quite different in one of the sources.
    in_domains = _directions(features - centre, images.domains * images.classes + labels, fewest=_FEWEST_OF_A_KIND)
    doubt.prototypes = torch.cat([_directions(features - centre, labels), in_domains])
    return doubt


def _directions(features: Tensor, groups: Tensor, fewest: int = 1) -> Tensor:
    """Of the mean of each group that has so many images."""
    _, numbers, sizes = groups.unique(return_inverse=True, return_counts=True)
    sums = torch.zeros(len(sizes), features.shape[1]).index_add(0, numbers, features)
    return F.normalize(sums[sizes >= fewest], dim=1)


def left_out(trial: Trial, source_names: list[str]) -> dict[str, LeftOut]:
    def of(rows: Tensor) -> LeftOut:
        are_right = (
            logits[rows].argmax(1) == trial.images.labels[rows] for logits in (trial.logits, trial.probe_logits)
        )
        return LeftOut(int(rows.sum()), *(100 * float(each.double().mean()) for each in are_right))

    return {source_names[domain]: of(trial.images.domains == domain) for domain in trial.images.domains.unique()}


def has_failed(trial: Trial) -> bool:
    """Whether the classes' mean accuracy was nearer to chance than to all."""
    labels, guesses = trial.images.labels, trial.logits.argmax(1)
    if len(labels) < _FEWEST_TRIED:
        return False
    accuracy = torch.stack([(guesses[labels == label] == label).float().mean() for label in labels.unique()]).mean()
    return bool(accuracy < (1 + 1 / trial.images.classes) / 2)
