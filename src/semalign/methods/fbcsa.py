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
_LARGEST_PASS = 2048  # images; upstream's single pass has 1,248 at most on the benchmarks


class FBCSA(Method):
    options = without(Method.options, "CLASSIFIER")
    needs_domains = True
    stores_epoch_state = True
    prototypes: Tensor

    @property
    def title(self) -> str:
        return "FBC-SA"

    def before_training(self, size: RunSize) -> None:
        self.register_buffer("prototypes", torch.zeros(size.groups, self.num_classes, self.backbone.width))

    @torch.no_grad()
    def before_epoch(self, labeled_batches: Iterable[Batch]) -> None:
        batches = list(labeled_batches)
        images = torch.cat([batch.plain for batch in batches], dim=1)
        parts = images.tensor_split(math.ceil(images.shape[1] / _LARGEST_PASS), dim=1)
        features = F.normalize(torch.cat([self.features(part) for part in parts], dim=1), dim=2)
        members = F.one_hot(torch.cat([batch.labels for batch in batches], dim=1), self.num_classes).to(features)
        sums, counts = members.mT @ features, members.sum(1)[..., None]
        # A class that a domain lacks takes the other domains' mean; upstream divides by zero.
        self.prototypes = torch.where(counts > 0, sums / counts.clamp(min=1), sums.sum(0) / counts.sum(0).clamp(min=1))

    def step(self, batch: Batch) -> Step:
        # Upstream passes the weak view twice, for the same features. Here the second pass only moves BatchNorm.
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
        unit = F.normalize(features, dim=1)
        own, other = (unit @ self.prototypes[k].T for k in (group, another_group(group, len(self.prototypes))))
        conformity = masked_cross_entropy(own, labels, mask) + masked_cross_entropy(other, labels, mask)
        depth = random.choice(range(2, math.ceil(self.num_classes / 2)) or [2])  # upstream fails below five classes
        nearest, classes = own.topk(depth, dim=1)
        alignment = 2 - nearest[:, 0] - other.gather(1, classes[:, :1])[:, 0] + nearest[:, 1:].mean(1)
        return torch.stack([conformity, (alignment * mask).mean()])
