"""FullMatch (Chen et al., CVPR 2023): FixMatch with losses on the classes and the images that FixMatch ignores."""

import torch

from semalign import losses
from semalign.methods.base import Method
from semalign.methods.step import Batch, Step


class FullMatch(Method):
    """FixMatch with the entropy meaning loss and adaptive negative learning."""

    def step(self, batch: Batch) -> Step:
        """Return FixMatch's two losses and the entropy meaning and adaptive negative losses, with k as a statistic."""
        with torch.no_grad():
            pseudo = self.pseudo_label(self.features(batch.weak))
        terms = self.settled({"supervised": self.supervised_loss(batch, self.features(batch.labeled(batch.weak)))})
        logits = self.sampled_logits(self.features(batch.strong))
        weak, strong, threshold = pseudo.logits.flatten(0, 1), logits.flatten(0, 1), self.settings.CONF_THRE
        k = losses.adaptive_k(weak, strong)
        terms["unsupervised"] = self.consistency_loss(batch, logits, pseudo)
        terms["entropy_meaning"] = batch.scale * losses.entropy_meaning(weak, strong, k, threshold)
        terms["adaptive_negative"] = batch.scale * losses.adaptive_negative(weak, strong, k, threshold)
        return Step(terms, pseudo, {"k": k.float()})
