"""Label propagation: soft pseudo-labels for the unlabeled source images, on which the LDA head is fitted."""

import torch
from torch import Tensor
from torch.nn import functional as F

from semalign.fitting.feature_set import FeatureSet
from semalign.fitting.heads import AffineHead, class_means, lda_head, zero_shot_head

_NUM_ROUNDS = 3
_STEPS_PER_ROUND = 10  # of propagation over the graph
_NUM_NEIGHBOURS = 7
_NEIGHBOUR_WEIGHT = 0.8  # an image's own prediction has the rest
_LOGIT_SCALE = 4  # sharpens the standardized logits before the softmax
_CHUNK_ROWS = 1024  # how many rows of the similarity matrix are in memory at once


def propagate_labels(sources: FeatureSet, text_embeddings: Tensor | None, zero_shot_weight: float) -> Tensor:
    """Infer soft labels for the unlabeled images from the labels, the class names and the nearest neighbours.

    Each round fits a head to the previous round's soft labels, mixes its logits with the zero-shot logits, and smooths
    the predictions over a k-nearest-neighbour graph. The first round uses the nearest class mean, and later ones LDA.

    Args:
        sources: The source images, labeled and unlabeled.
        text_embeddings: Of the class names, of shape (classes, width), or None to do without them.
        zero_shot_weight: The weight of the zero-shot logits in the mix, from 0 to 1.

    Returns:
        Class probabilities, of shape (images, classes). A labeled image keeps its one-hot label.
    """
    soft_labels = sources.one_hot_labels
    if sources.is_labeled.all():
        return soft_labels
    features = sources.domain_centred_features()
    graph = _knn_graph(features)
    is_labeled = sources.is_labeled[:, None]
    has_labels = sources.label_counts > 0
    is_known = has_labels | (text_embeddings is not None)

    if text_embeddings is None:
        zero_shot_logits = torch.zeros_like(soft_labels)
    else:
        zero_shot_logits = zero_shot_head(text_embeddings, features).standardized(features)(features)
    nearest_mean = AffineHead(F.normalize(class_means(features, soft_labels), dim=1), torch.zeros(sources.num_classes))
    # A class without labels has no mean yet, so it starts from its zero-shot logit.
    head_logits = torch.where(has_labels, nearest_mean.standardized(features, has_labels)(features), zero_shot_logits)

    for round_index in range(_NUM_ROUNDS):
        if round_index > 0:
            head_logits = lda_head(features, soft_labels).standardized(features, is_known)(features)
        logits = _LOGIT_SCALE * head_logits.lerp(zero_shot_logits, zero_shot_weight)
        initial = torch.where(is_labeled, soft_labels, logits.masked_fill(~is_known, -torch.inf).softmax(1))
        soft_labels = initial
        for _ in range(_STEPS_PER_ROUND):
            smoothed = F.normalize(initial.lerp(graph @ soft_labels, _NEIGHBOUR_WEIGHT), p=1, dim=1)
            soft_labels = torch.where(is_labeled, initial, smoothed)
    return soft_labels


def _knn_graph(features: Tensor) -> Tensor:
    """Return the k-nearest-neighbour graph as a sparse matrix of shape (images, images), with edges in both directions.

    Each row sums to 1, unless the image has no positive cosine with any neighbour.
    """
    num_images = len(features)
    cosines, neighbours = _nearest_neighbours(features, _NUM_NEIGHBOURS + 1)  # one of them is the image itself
    rows = torch.arange(num_images)[:, None].expand_as(neighbours)
    weights = (cosines.clamp(min=0) ** 3 * (neighbours != rows)).flatten().repeat(2)
    edges = torch.stack([torch.cat([rows, neighbours]).flatten(), torch.cat([neighbours, rows]).flatten()])
    degrees = torch.zeros(num_images).index_add(0, edges[0], weights).clamp(min=1e-12)
    shape = (num_images, num_images)
    return torch.sparse_coo_tensor(edges, weights / degrees[edges[0]], shape, check_invariants=False).coalesce()


def _nearest_neighbours(features: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the cosines and the row indices of each image's `count` most similar images, nearest first."""
    normalized = F.normalize(features, dim=1)
    count = min(count, len(features))
    found = [(F.normalize(chunk, dim=1) @ normalized.T).topk(count) for chunk in features.split(_CHUNK_ROWS)]
    return torch.cat([chunk.values for chunk in found]), torch.cat([chunk.indices for chunk in found])
