"""What is probably amiss among a fit's source images: wrong labels, copies and outliers."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from semalign.data.cache import ImageFiles
from semalign.data.preprocessing import Preprocessing
from semalign.fitting.heads import discriminant_head
from semalign.fitting.sources import Sources
from semalign.fitting.spreading import nearest
from semalign.fitting.stored_fit import StoredFit
from semalign.fitting.weighing import calibrating_scale

_FOLDS = 5
_MOST_CALIBRATING = 5000  # labels
_LEAST_COSINE_OF_A_COPY = 0.7  # less the sources' mean
_MOST_COMPARED = 5000  # pairs, by their pixels
_MOST_DIFFERENCE = 0.1  # of two copies' thumbnails, as a share of their contrast


class Suspect(NamedTuple):
    row: int
    guess: int
    probability: float  # of that guess


def wrong_labels(sources: Sources) -> list[Suspect]:
    """Those that a head fitted to the other labels disagrees with, the least likely label first."""
    rows = sources.is_labeled.nonzero()[:, 0]
    labeled, features = sources[rows], sources.centred()[rows]
    labels, shares, folds = labeled.labels, labeled.label_shares, labeled.folds(_FOLDS)
    logits, is_tried = torch.zeros_like(shares), torch.zeros(len(labels), dtype=torch.bool)
    for fold in folds.unique():
        left_out = folds == fold
        if (is_known := shares[~left_out].any(0)).sum() > 1:
            head = discriminant_head(features[~left_out], shares[~left_out]).standardized(features, is_known)
            logits[left_out], is_tried[left_out] = head(features[left_out]), is_known[labels[left_out]]
    if not is_tried.any():
        return []
    rows, logits, labels = rows[is_tried], logits[is_tried], labels[is_tried]
    every = 1 + len(labels) // _MOST_CALIBRATING
    log_probabilities = (calibrating_scale(logits[::every], labels[::every]) * logits).log_softmax(1)
    top, guesses = log_probabilities.max(1)
    order = log_probabilities.gather(1, labels[:, None])[:, 0].argsort(stable=True)
    return [Suspect(int(rows[at]), int(guesses[at]), float(top[at].exp())) for at in order[(guesses != labels)[order]]]


def copies(fit: StoredFit) -> list[tuple[int, int]]:
    """Each row that repeats another, with that one: in its bytes, or as the same picture in another size or format."""
    same_bytes = [(row, original) for row, original in enumerate(fit.originals.tolist()) if row != original]
    alike = sorted(_alike(fit.sources.features, fit.logits.argmax(1), fit.originals.unique()), reverse=True)[
        :_MOST_COMPARED
    ]
    pairs = list(dict.fromkeys((max(rows), min(rows)) for _, *rows in alike))
    files = ImageFiles(
        fit.dataset,
        [item.path for item in fit.items],
        Preprocessing((32, 32), "whole", fit.classifier.preprocessing.value_range),
    )
    return same_bytes + [pair for pair in pairs if _look_the_same(files, pair)]


def outliers(fit: StoredFit) -> list[int]:
    """The rows that are probably of no known class, the strangest first."""
    doubt, features = fit.classifier.doubt, fit.sources.features
    assert doubt is not None
    order = doubt.cosines(features).argsort(stable=True)
    return order[doubt.is_of_no_class(features, fit.logits)[order]].tolist()


def _alike(features: Tensor, guesses: Tensor, rows: Tensor) -> Iterator[tuple[float, int, int]]:
    """Each image's cosine with its nearest, where that is high. Copies get one guess, so only those are compared."""
    centre = features.mean(0)
    for guess in guesses[rows].unique():
        group = rows[guesses[rows] == guess]
        centred = F.normalize(features[group] - centre, dim=1)
        cosines, others = nearest(centred, centred, 2)
        is_alike = (cosines >= _LEAST_COSINE_OF_A_COPY) & (group[others] != group[:, None])
        own = group[:, None].expand_as(others)
        yield from zip(
            cosines[is_alike].tolist(), own[is_alike].tolist(), group[others][is_alike].tolist(), strict=True
        )


def _look_the_same(files: ImageFiles, rows: tuple[int, int]) -> bool:
    first, second = torch.from_numpy(files[rows]).float()
    return bool((first - second).square().mean() <= _MOST_DIFFERENCE**2 * first.var((0, 1)).mean())
