"""Guessing the classes of the unlabeled source images, from the labels, the names and their neighbours."""

import torch
from torch import Tensor
from torch.nn import functional as F

from semalign.fitting.feature_set import FeatureSet
from semalign.fitting.heads import AffineHead, class_means, lda_head, zero_shot_head

_NEIGHBOURS = 7
_NEIGHBOURS_SAY = 0.8  # against an image's own logits
_HOPS = 10
_ROUNDS = 3
_SHARPNESS = 4  # of standardized logits
_CHUNK = 1024  # rows of similarities in memory at once


def propagate_labels(sources: FeatureSet, text: Tensor | None, names_share: float) -> Tensor:
    """Each image's share in each class. Every round fits a head to the last one's guesses, and smooths what it says."""
    shares = sources.one_hot_labels
    if sources.is_labeled.all():
        return shares
    features, is_labeled = sources.centred(), sources.is_labeled[:, None]
    graph = neighbour_graph(features)
    by_names = (
        torch.zeros_like(shares) if text is None else zero_shot_head(text, features).standardized(features)(features)
    )
    has_labels = sources.label_counts > 0
    is_known = has_labels | (text is not None)
    nearest_mean = AffineHead(F.normalize(class_means(features, shares), dim=1), torch.zeros(sources.classes))
    # Until a class has images, its name speaks for them.
    by_images = torch.where(has_labels, nearest_mean.standardized(features, has_labels)(features), by_names)
    for done in range(_ROUNDS):
        if done:
            by_images = lda_head(features, shares).standardized(features, is_known)(features)
        logits = _SHARPNESS * by_images.lerp(by_names, names_share)
        shares = own = torch.where(is_labeled, shares, logits.masked_fill(~is_known, -torch.inf).softmax(1))
        for _ in range(_HOPS):
            shares = torch.where(is_labeled, own, F.normalize(own.lerp(graph @ shares, _NEIGHBOURS_SAY), p=1, dim=1))
    return shares


def nearest(features: Tensor, among: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The cosines and the rows of the most similar ones, the nearest first."""
    among = F.normalize(among, dim=1)
    found = [(F.normalize(part, dim=1) @ among.T).topk(min(count, len(among))) for part in features.split(_CHUNK)]
    return torch.cat([each.values for each in found]), torch.cat([each.indices for each in found])


def neighbour_graph(features: Tensor) -> Tensor:
    """Sparse, with links both ways. Each row sums to 1, unless that image is like no other."""
    cosines, others = nearest(features, features, _NEIGHBOURS + 1)
    own = torch.arange(len(features))[:, None].expand_as(others)
    weights = (cosines.clamp(min=0) ** 3 * (others != own)).flatten().repeat(2)
    links = torch.stack([torch.cat([own, others]).flatten(), torch.cat([others, own]).flatten()])
    totals = torch.zeros(len(features)).index_add(0, links[0], weights).clamp(min=1e-12)
    size = len(features), len(features)
    return torch.sparse_coo_tensor(links, weights / totals[links[0]], size, check_invariants=False).coalesce()
