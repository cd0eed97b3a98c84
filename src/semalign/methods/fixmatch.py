"""FixMatch (Sohn et al., 2020) as ssdg-benchmark runs it, which is the SemAlign paper's baseline."""

import torch

from semalign.methods.base import Method
from semalign.methods.step import Batch, Step


class FixMatch(Method):
    """Trains the strong view to predict the weak view's confident pseudo-labels."""

    @property
    def title(self) -> str:
        """The method's name in result tables, with "+ SC" if it uses the stochastic classifier."""
        return f"{super().title} + SC" if self.settings.get("CLASSIFIER") == "stochastic" else super().title

    def step(self, batch: Batch) -> Step:
        """Return the supervised loss on the weak view and the consistency loss on the strong view."""
        with torch.no_grad():
            pseudo = self.pseudo_label(self.features(batch.weak))
        # `settled` backpropagates this loss at once, which frees its memory before the strong view's pass.
        losses = self.settled({"supervised": self.supervised_loss(batch, self.features(batch.labeled(batch.weak)))})
        unsupervised = self.consistency_loss(batch, self.sampled_logits(self.features(batch.strong)), pseudo)
        return Step(losses | {"unsupervised": unsupervised}, pseudo)
