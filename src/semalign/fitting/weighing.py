"""How far to trust each head, judged on labels that it has not seen."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

_STEPS = 8  # of a share, from 0 to 1
_SCALES = torch.logspace(-1, 1.3, 16)
_SCALES_OF_GOOD_NAMES = torch.linspace(0.5, 3, 11)
_ODDS_OF_GOOD_NAMES = 2
_MOST_LOGITS = 100_000


def names_tell_classes(logits: Tensor, labels: Tensor) -> bool:
    """Whether these labels are likelier under the names' standardized logits than under chance."""
    evidence = torch.stack([_log_likelihoods(scale * logits, labels).sum() for scale in _SCALES_OF_GOOD_NAMES])
    chance = -len(labels) * math.log(logits.shape[1])
    return bool(evidence.logsumexp(0) - math.log(len(evidence) / _ODDS_OF_GOOD_NAMES) > chance)


def shares_of(logits: Sequence[Tensor], labels: Tensor) -> list[float]:
    """The posterior mean of the heads' shares. A few labels leave them even, where the best fit would pick one."""
    steps = [each for each in itertools.product(range(_STEPS + 1), repeat=len(logits)) if sum(each) == _STEPS]
    mixtures = torch.tensor(steps) / _STEPS
    rows = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[: _MOST_LOGITS // logits[0].shape[1]]
    mixed, labels = torch.einsum("mh,hic->mic", mixtures, torch.stack(list(logits))[:, rows]), labels[rows]
    evidence = torch.stack([_log_likelihoods(scale * mixed, labels) @ _even_weights(labels) for scale in _SCALES])
    return (evidence.logsumexp(0).softmax(0) @ mixtures).tolist()


def calibrating_scale(logits: Tensor, labels: Tensor) -> float:
    """Temperature scaling. As in Platt's, n right answers vouch for no more than (n + 1) / (n + 2)."""
    weights, doubt = _even_weights(labels), 1 / (len(labels) + 2)
    scales = torch.logspace(-1.5, 1.5, 121)
    losses = [
        F.cross_entropy(scale * logits, labels, label_smoothing=doubt, reduction="none") @ weights for scale in scales
    ]
    return float(scales[torch.stack(losses).argmin()])


def _log_likelihoods(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.log_softmax(-1)[..., torch.arange(len(labels)), labels]


def _even_weights(labels: Tensor) -> Tensor:
    """With a mean of 1, and the same sum for every class."""
    counts = labels.bincount(minlength=1)
    return len(labels) / (counts > 0).sum() / counts[labels]
