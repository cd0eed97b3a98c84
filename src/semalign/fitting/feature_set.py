"""The input of a fit: image features with their labels and domains, and the ways to sample and split them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from semalign.data.dataset import NO_LABEL, Dataset, Item

_MIN_IMAGES_FOR_DOMAIN_MEAN = 5  # the mean of fewer images reflects their classes more than their domain


@dataclass(frozen=True)
class FeatureSet:
    """The features, labels and domains of a set of images. Index it with a mask, row indices or a slice for a subset.

    It holds no hidden labels (the true labels of images that count as unlabeled), so a fit cannot use them.

    Attributes:
        features: Unit-length features, of shape (images, width).
        labels: Class indices, of shape (images,), with `NO_LABEL` for an unlabeled image.
        domains: Domain indices, of shape (images,).
        num_classes: The number of classes, including those that have no labels.
        clusters: Ids of shape (images,) that are equal for duplicates and for the images of a group, such as a patient.
            Cross-validation keeps each cluster together. None means that all images are independent.
    """

    features: Tensor
    labels: Tensor
    domains: Tensor
    num_classes: int
    clusters: Tensor | None = None

    @classmethod
    def from_items(cls, dataset: Dataset, labeled: list[Item], unlabeled: list[Item], features: Tensor) -> "FeatureSet":
        """Build the set for some images of a dataset.

        Args:
            dataset: It gives the classes, the source domains and the clusters.
            labeled: The images whose labels may be used.
            unlabeled: The other images. Any labels that they have are dropped.
            features: The backbone's features for `labeled + unlabeled`, of shape (images, width).
        """
        items = labeled + unlabeled
        labels = torch.tensor([item.label for item in labeled] + [NO_LABEL] * len(unlabeled), dtype=torch.long)
        domain_ids = {domain: index for index, domain in enumerate(dataset.sources)}
        # A validation split can be a domain of its own, which is not among the sources.
        domains = torch.tensor([domain_ids.get(item.domain, len(domain_ids)) for item in items])
        cluster_ids: dict[str, int] = {}
        clusters = [cluster_ids.setdefault(dataset.identities.cluster(item.path), len(cluster_ids)) for item in items]
        return cls(F.normalize(features, dim=1), labels, domains, len(dataset.class_names), torch.tensor(clusters))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> "FeatureSet":
        clusters = None if self.clusters is None else self.clusters[rows]
        return FeatureSet(self.features[rows], self.labels[rows], self.domains[rows], self.num_classes, clusters)

    @property
    def is_labeled(self) -> Tensor:
        """A mask of the labeled images, of shape (images,)."""
        return self.labels != NO_LABEL

    @property
    def label_counts(self) -> Tensor:
        """The number of labeled images in each class, of shape (classes,)."""
        return self.labels[self.is_labeled].bincount(minlength=self.num_classes)

    @property
    def one_hot_labels(self) -> Tensor:
        """A new tensor of one-hot labels, of shape (images, classes). An unlabeled image has a row of zeros."""
        one_hot = torch.zeros(len(self), self.num_classes)
        one_hot[self.is_labeled, self.labels[self.is_labeled]] = 1
        return one_hot

    def domain_centred_features(self) -> Tensor:
        """Return the features minus the mean of their domain, so that images group by class and not by domain."""
        features = self.features.clone()
        for domain in self.domains.unique():
            rows = self.domains == domain
            reference = self.features[rows] if rows.sum() >= _MIN_IMAGES_FOR_DOMAIN_MEAN else self.features
            features[rows] -= reference.mean(0)
        return features

    def balanced_sample(self, max_labeled: int, max_unlabeled: int) -> Tensor:
        """Return the sorted row indices of a fixed random sample of the images.

        It draws from every class and domain in turn, so the small ones are kept whole.
        """
        order = self._ranks_within_strata().argsort(stable=True)
        is_labeled = self.is_labeled[order]
        return torch.cat([order[is_labeled][:max_labeled], order[~is_labeled][:max_unlabeled]]).sort().values

    def folds(self, count: int) -> Tensor:
        """Divide the labeled images into `count` folds that are stratified by class and keep each cluster together.

        Returns:
            Each image's fold, of shape (images,), with -1 for an unlabeled image.
        """
        size = len(self)
        positions = torch.arange(size)
        order = (self.labels * size + self._ranks_within_strata()).argsort(stable=True)  # by class, then at random
        clusters = (positions if self.clusters is None else self.clusters)[order]
        clusters = torch.where(self.is_labeled[order], clusters, -1 - positions)  # each unlabeled image stands alone
        _, clusters = clusters.unique(return_inverse=True)
        # Number the clusters by their first image in that order, and deal them to the folds like cards.
        first_positions = torch.full((size,), size).scatter_reduce(0, clusters, positions, "amin")[clusters]
        _, cluster_ranks = first_positions.unique(return_inverse=True)
        return torch.where(self.is_labeled, cluster_ranks[order.argsort()] % count, -1)

    def training_mask(self, left_out: Tensor) -> Tensor:
        """Return a mask of the images that a head may be fitted on, if it is validated on the mask `left_out`.

        To prevent data leakage, it also excludes every image in the cluster of a labeled left-out image.
        """
        if self.clusters is None:
            return ~left_out
        return ~left_out & ~torch.isin(self.clusters, self.clusters[left_out & self.is_labeled])

    def _ranks_within_strata(self) -> Tensor:
        """Return each image's rank in a fixed random order of the images with the same label and domain."""
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(0))
        strata, positions = (self.domains * (self.num_classes + 1) + self.labels)[order].sort(stable=True)
        ranks = torch.empty(len(self), dtype=torch.long)
        ranks[order[positions]] = torch.arange(len(self)) - torch.searchsorted(strata, strata)
        return ranks
