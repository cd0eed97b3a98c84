"""Active learning: choose the unlabeled images that are most worth labeling, for `semalign suggest`.

Within each domain this is CLUE (Prabhu et al., ICCV 2021): k-means on the features, with each image weighted by the
entropy of its prediction. It picks images that are both uncertain and representative.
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

_MAX_CANDIDATES = 20_000


def select_for_labeling(sources: FeatureSet, logits: Tensor, count: int) -> list[int]:
    """Choose the unlabeled images to label next.

    Args:
        sources: The source images, labeled and unlabeled.
        logits: The model's logits for them, of shape (images, classes).
        count: How many to choose. Fewer are returned if there are not that many unlabeled images.

    Returns:
        Row indices into `sources`. The domains alternate, so the start of the list also covers all of them.
    """
    rows = sources.balanced_sample(max_labeled=0, max_unlabeled=max(_MAX_CANDIDATES, count))
    features = F.normalize(sources.domain_centred_features()[rows], dim=1)
    # A temperature of 2 evens out the entropies. Without it, a few very uncertain images would attract every cluster.
    entropy = torch.special.entr((logits[rows] / 2).softmax(1)).sum(1) + 1e-3
    domains = sources.domains[rows]
    chosen_by_domain = []
    for domain, quota in _domain_quotas(sources, domains, count).items():
        in_domain = domains == domain
        representatives = _cluster_representatives(features[in_domain], entropy[in_domain], quota)
        chosen_by_domain.append(rows[in_domain][representatives].tolist())
    interleaved = itertools.chain.from_iterable(itertools.zip_longest(*chosen_by_domain))
    return [row for row in interleaved if row is not None]


def _domain_quotas(sources: FeatureSet, candidate_domains: Tensor, count: int) -> Counter[int]:
    """Divide `count` evenly among the domains that have candidates. Any remainder goes to those with fewest labels."""
    label_counts = Counter(sources.domains[sources.is_labeled].tolist())
    candidate_counts = Counter(candidate_domains.tolist())
    quotas: Counter[int] = Counter()
    for _ in range(min(count, len(candidate_domains))):
        with_candidates_left = candidate_counts - quotas
        quotas[min(with_candidates_left, key=lambda domain: (quotas[domain], label_counts[domain], domain))] += 1
    return quotas


def _cluster_representatives(features: Tensor, weights: Tensor, count: int) -> list[int]:
    """Run weighted k-means, and return the row nearest to each centre, from the heaviest cluster to the lightest."""
    # k-means warns if there are fewer distinct images than clusters.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        kmeans = KMeans(count, random_state=0).fit(features.numpy(), sample_weight=weights.numpy())
    cluster_weights = torch.from_numpy(kmeans.labels_).bincount(weights, minlength=count)
    distances = torch.cdist(torch.from_numpy(kmeans.cluster_centers_), features)
    chosen: list[int] = []
    for cluster in cluster_weights.argsort(descending=True, stable=True):
        row = int(distances[cluster].argmin())
        chosen.append(row)
        distances[:, row] = torch.inf  # so that no other cluster chooses it too
    return chosen
