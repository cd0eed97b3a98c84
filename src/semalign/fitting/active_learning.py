"""The unlabeled images that are most worth a label: typical ones, among those that the model is least sure of.

Within each domain this is CLUE (Prabhu et al., ICCV 2021): k-means, with each image weighted by its entropy.
"""

import itertools
import warnings
from collections import Counter

import torch
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor
from torch.nn import functional as F

from semalign.fitting.feature_set import FeatureSet

_MOST_CANDIDATES = 20_000


def select_for_labeling(sources: FeatureSet, logits: Tensor, count: int) -> list[int]:
    """Their rows. The domains take turns, so that the first part of the list is spread too."""
    rows = sources.sample(0, max(_MOST_CANDIDATES, count))
    features = F.normalize(sources.centred()[rows], dim=1)
    # Softened, or a few hopeless images would draw every cluster.
    entropy = torch.special.entr((logits[rows] / 2).softmax(1)).sum(1) + 1e-3
    domains, chosen = sources.domains[rows], []
    for domain, quota in _quotas(sources, domains, count).items():
        members = domains == domain
        chosen.append(rows[members][_typical(features[members], entropy[members], quota)].tolist())
    return [row for turn in itertools.zip_longest(*chosen) for row in turn if row is not None]


def _quotas(sources: FeatureSet, domains: Tensor, count: int) -> Counter[int]:
    """Even, as far as the domains have candidates. What is left over goes to those with the fewest labels."""
    labels, left = Counter(sources.domains[sources.is_labeled].tolist()), Counter(domains.tolist())
    quotas: Counter[int] = Counter()
    for _ in range(min(count, len(domains))):
        quotas[min(left - quotas, key=lambda domain: (quotas[domain], labels[domain], domain))] += 1
    return quotas


def _typical(features: Tensor, weights: Tensor, count: int) -> list[int]:
    """The image nearest to each cluster's centre, the weightiest cluster first."""
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # of images that are all alike
        clusters = KMeans(count, random_state=0).fit(features.numpy(), sample_weight=weights.numpy())
    masses = torch.from_numpy(clusters.labels_).bincount(weights, minlength=count)
    distances = torch.cdist(torch.from_numpy(clusters.cluster_centers_), features)
    chosen: list[int] = []
    for cluster in masses.argsort(descending=True, stable=True):
        chosen.append(int(distances[cluster].argmin()))
        distances[:, chosen[-1]] = torch.inf
    return chosen
