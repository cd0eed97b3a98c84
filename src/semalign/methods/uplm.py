"""UPLM (Khan et al., 2024): FixMatch that drops pseudo-labels which waver under dropout, and tests averaged weights."""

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

_PASSES, _DROPOUT = 10, 0.2
_SHARE_OF_THE_LAST = 2 / 3  # its own third, and that of the best model: this protocol selects none


class UPLM(Method):
    options = Method.options | {
        "CERTAINTY": Option(0.2, "that a pseudo-label needs under dropout", minimum=0, maximum=1),
        "DECAY": Option(0.999, "of the running average of the weights", minimum=0, maximum=1),
    }

    def __init__(self, backbone: Backbone, class_names: Sequence[str], cfg: CfgNode) -> None:
        super().__init__(backbone, class_names, cfg)
        self.teacher = Teacher(self, decay=self.settings.DECAY)

    def step(self, batch: Batch) -> Step:
        with torch.no_grad():
            pseudo = self.pseudo_label(self.features(batch.weak))
        certainty = self.certainty(batch.weak, pseudo.labels)
        pseudo.mask = pseudo.mask & (certainty >= self.settings.CERTAINTY)
        losses = self.settled({"supervised": self.supervised_loss(batch, self.features(batch.labeled(batch.weak)))})
        unsupervised = self.consistency_loss(batch, self.sampled_logits(self.features(batch.strong)), pseudo)
        return Step(losses | {"unsupervised": unsupervised}, pseudo, {"certainty": certainty.mean()})

    @torch.no_grad()
    def certainty(self, view: Tensor, labels: Tensor) -> Tensor:
        """1 - tanh of the variance of each label's logit, with dropout on features that are taken as at test time."""
        self.backbone.eval()
        features = self.features(view)
        self.backbone.train()
        logits = torch.stack([self.head(F.dropout(features, _DROPOUT)) for _ in range(_PASSES)])
        return 1 - logits.var(0, correction=0).gather(-1, labels[..., None])[..., 0].tanh()

    def after_step(self, batch: Batch) -> None:
        self.teacher.update(self)

    def tested_model(self) -> Teacher:
        return self.teacher.towards(self, _SHARE_OF_THE_LAST)
