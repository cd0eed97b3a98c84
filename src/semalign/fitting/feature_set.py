"""The source images as a fit sees them. Hidden labels are not here, so nothing can use them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from semalign.data.dataset import NO_LABEL, Dataset, Item

_FEWEST_FOR_A_MEAN = 5  # the mean of fewer images is mostly their classes


@dataclass(frozen=True)
class FeatureSet:
    features: Tensor  # of unit length
    labels: Tensor  # NO_LABEL where there is none
    domains: Tensor
    classes: int
    clusters: Tensor | None = None  # equal for copies of an image and for images of a group; None: each stands alone

    @classmethod
    def of(cls, dataset: Dataset, labeled: list[Item], unlabeled: list[Item], features: Tensor) -> "FeatureSet":
        """`features` has a row for each of those images."""
        labels = torch.tensor([item.label for item in labeled] + [NO_LABEL] * len(unlabeled), dtype=torch.long)
        numbers = {domain: number for number, domain in enumerate(dataset.sources)}
        # A part for validation can be a domain of its own.
        domains = torch.tensor([numbers.get(item.domain, len(numbers)) for item in labeled + unlabeled])
        seen: dict[str, int] = {}
        clusters = [seen.setdefault(dataset.identities.cluster(item.path), len(seen)) for item in labeled + unlabeled]
        return cls(F.normalize(features, dim=1), labels, domains, len(dataset.class_names), torch.tensor(clusters))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> "FeatureSet":
        clusters = None if self.clusters is None else self.clusters[rows]
        return FeatureSet(self.features[rows], self.labels[rows], self.domains[rows], self.classes, clusters)

    @property
    def is_labeled(self) -> Tensor:
        return self.labels != NO_LABEL

    @property
    def label_counts(self) -> Tensor:
        return self.labels[self.is_labeled].bincount(minlength=self.classes)

    @property
    def one_hot_labels(self) -> Tensor:
        """One-hot, and zero for an unlabeled image."""
        shares = torch.zeros(len(self), self.classes)
        shares[self.is_labeled, self.labels[self.is_labeled]] = 1
        return shares

    def centred(self) -> Tensor:
        """The features less their domain's mean, so that images lie by class and not by domain."""
        features = self.features.clone()
        for domain in self.domains.unique():
            rows = self.domains == domain
            features[rows] -= (self.features[rows] if rows.sum() >= _FEWEST_FOR_A_MEAN else self.features).mean(0)
        return features

    def turns(self) -> Tensor:
        """Each image's place in a fixed random order of those with its label and domain."""
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(0))
        cells, position = (self.domains * (self.classes + 1) + self.labels)[order].sort(stable=True)
        turns = torch.empty(len(self), dtype=torch.long)
        turns[order[position]] = torch.arange(len(self)) - torch.searchsorted(cells, cells)
        return turns

    def folds(self, count: int) -> Tensor:
        """Each labeled image's fold, with the clusters of every class dealt out evenly. An unlabeled one's is -1."""
        order = (self.labels * len(self) + self.turns()).argsort(stable=True)
        # In that order, the first labeled image of a cluster takes a turn, and the others follow it.
        clusters = (torch.arange(len(self)) if self.clusters is None else self.clusters)[order]
        keys = torch.where(self.is_labeled[order], clusters, -1 - torch.arange(len(self))).unique(return_inverse=True)[
            1
        ]
        firsts = torch.full((len(self),), len(self)).scatter_reduce(0, keys, torch.arange(len(self)), "amin")[keys]
        turns = firsts.unique(return_inverse=True)[1]
        return torch.where(self.is_labeled, turns[order.argsort()] % count, -1)

    def apart_from(self, left_out: Tensor) -> Tensor:
        """Which images a head may learn from, if it is to be tried on the labeled ones of those that are left out."""
        if self.clusters is None:
            return ~left_out
        return ~left_out & ~torch.isin(self.clusters, self.clusters[left_out & self.is_labeled])

    def sample(self, labeled: int, unlabeled: int) -> Tensor:
        """The rows of at most so many. Classes and domains take turns, so that the small ones stay whole."""
        order = self.turns().argsort(stable=True)
        is_labeled = self.is_labeled[order]
        return torch.cat([order[is_labeled][:labeled], order[~is_labeled][:unlabeled]]).sort().values
