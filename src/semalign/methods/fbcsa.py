"""FBC-SA (Galappaththige et al., 2024): FixMatch, with features pulled to each domain's class means."""

import math
import random
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from semalign.config.option import without
from semalign.losses import masked_cross_entropy
from semalign.methods.base import Method, another_group
from semalign.methods.step import Batch, RunSize, Step

_CONFORMITY_WEIGHT = 0.1
_ALIGNMENT_WEIGHT = 0.5
_MAX_IMAGES_PER_PASS = 2048  # the official code makes one pass, of at most 1,248 images on the benchmarks


class FBCSA(Method):
    """FixMatch with a feature-based conformity loss and a semantic alignment loss.

    Both compare each feature with the class prototypes of its own domain and of a random other one.
    """

    options = without(Method.options, "CLASSIFIER")
    needs_domains = True
    stores_epoch_state = True
    prototypes: Tensor  # (groups, classes, width): the mean unit feature of each class in each domain

    @property
    def title(self) -> str:
        """The method's name in result tables."""
        return "FBC-SA"

    def before_training(self, size: RunSize) -> None:
        """Register the buffer of prototypes, whose shape depends on the number of groups."""
        self.register_buffer("prototypes", torch.zeros(size.groups, self.num_classes, self.backbone.width))

    @torch.no_grad()
    def before_epoch(self, labeled_batches: Iterable[Batch]) -> None:
        """Recompute each domain's class prototypes from the labeled images."""
        batches = list(labeled_batches)
        images = torch.cat([batch.plain for batch in batches], dim=1)
        chunks = images.tensor_split(math.ceil(images.shape[1] / _MAX_IMAGES_PER_PASS), dim=1)
        features = F.normalize(torch.cat([self.features(chunk) for chunk in chunks], dim=1), dim=2)
        members = F.one_hot(torch.cat([batch.labels for batch in batches], dim=1), self.num_classes).to(features)
        sums, counts = members.mT @ features, members.sum(1)[..., None]
        # A class that a domain lacks takes the other domains' mean. The official code divides by zero there.
        self.prototypes = torch.where(counts > 0, sums / counts.clamp(min=1), sums.sum(0) / counts.sum(0).clamp(min=1))

    def step(self, batch: Batch) -> Step:
        """Return FixMatch's two losses, and the conformity and alignment losses."""
        # The official code runs the weak view twice, for the same features. `repeats` replays only BatchNorm's update.
        weak, repeats = zip(*(self.backbone.forward_repeatably(images) for images in batch.weak), strict=True)
        pseudo = self.pseudo_label(torch.stack(weak))
        losses = {"supervised": self.supervised_loss(batch, self.features(batch.labeled(batch.weak)))}
        strong, terms = [], []
        for group, images in enumerate(batch.strong):
            strong.append(self.head(self.backbone(images)))
            repeats[group]()
            terms.append(self._prototype_terms(group, weak[group], pseudo.labels[group], pseudo.mask[group]))
        losses["unsupervised"] = self.consistency_loss(batch, torch.stack(strong), pseudo)
        conformity, alignment = batch.scale * torch.stack(terms).mean(0)
        return Step(
            losses | {"conformity": _CONFORMITY_WEIGHT * conformity, "alignment": _ALIGNMENT_WEIGHT * alignment}, pseudo
        )

    def _prototype_terms(self, group: int, features: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
        """Return one group's conformity and alignment losses, stacked, from its features, (images, width)."""
        unit = F.normalize(features, dim=1)
        own, other = (unit @ self.prototypes[k].T for k in (group, another_group(group, len(self.prototypes))))
        conformity = masked_cross_entropy(own, labels, mask) + masked_cross_entropy(other, labels, mask)
        # With fewer than five classes the range is empty, and the official code fails.
        top_k = random.choice(range(2, math.ceil(self.num_classes / 2)) or [2])
        nearest, classes = own.topk(top_k, dim=1)
        alignment = 2 - nearest[:, 0] - other.gather(1, classes[:, :1])[:, 0] + nearest[:, 1:].mean(1)
        return torch.stack([conformity, (alignment * mask).mean()])
