"""UPLM (Khan et al., 2024): uncertainty-guided pseudo-labels, with model averaging."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from yacs.config import CfgNode

from semalign.config.option import Option
from semalign.methods.base import Method
from semalign.methods.ema import Teacher
from semalign.methods.step import Batch, Step
from semalign.models.backbone import Backbone

_DROPOUT_PASSES = 10
_DROPOUT = 0.2
# UPLM tests the mean of the last, the best and the EMA model. No best model is selected here, so the last counts twice.
_LAST_MODEL_WEIGHT = 2 / 3


class UPLM(Method):
    """FixMatch that also drops pseudo-labels which are uncertain under dropout, and evaluates averaged weights."""

    options = Method.options | {
        "CERTAINTY": Option(
            0.2,
            "Minimum certainty of a kept pseudo-label: 1 - tanh of the variance of its logit under dropout.",
            minimum=0,
            maximum=1,
        ),
        "DECAY": Option(
            0.999,
            "Decay of the EMA of the weights, which is averaged with the last weights for evaluation.",
            minimum=0,
            maximum=1,
        ),
    }

    def __init__(self, backbone: Backbone, class_names: Sequence[str], cfg: CfgNode) -> None:
        super().__init__(backbone, class_names, cfg)
        self.teacher = Teacher(self, decay=self.settings.DECAY)

    def step(self, batch: Batch) -> Step:
        """Return FixMatch's two losses, keeping only the pseudo-labels that are both confident and certain."""
        with torch.no_grad():
            pseudo = self.pseudo_label(self.features(batch.weak))
        certainty = self.certainty(batch.weak, pseudo.labels)
        pseudo.mask = pseudo.mask & (certainty >= self.settings.CERTAINTY)
        losses = self.settled({"supervised": self.supervised_loss(batch, self.features(batch.labeled(batch.weak)))})
        unsupervised = self.consistency_loss(batch, self.sampled_logits(self.features(batch.strong)), pseudo)
        return Step(losses | {"unsupervised": unsupervised}, pseudo, {"certainty": certainty.mean()})

    @torch.no_grad()
    def certainty(self, view: Tensor, labels: Tensor) -> Tensor:
        """Estimate how certain each pseudo-label is, by Monte Carlo dropout on features computed in eval mode.

        Args:
            view: The weak view, (groups, images, 3, height, width).
            labels: The pseudo-labels, (groups, images).

        Returns:
            1 - tanh of the variance of each label's logit, (groups, images).
        """
        self.backbone.eval()
        features = self.features(view)
        self.backbone.train()
        logits = torch.stack([self.head(F.dropout(features, _DROPOUT)) for _ in range(_DROPOUT_PASSES)])
        return 1 - logits.var(0, correction=0).gather(-1, labels[..., None])[..., 0].tanh()

    def after_step(self, batch: Batch) -> None:
        """Update the EMA of the weights."""
        self.teacher.update(self)

    def tested_model(self) -> Teacher:
        """Return a weighted average of the current weights and their EMA."""
        return self.teacher.towards(self, _LAST_MODEL_WEIGHT)
