"""FreeMatch (Wang et al., ICLR 2023): self-adaptive thresholds and class fairness, with an EMA teacher."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from yacs.config import CfgNode

from semalign.config.option import Option, without
from semalign.methods.base import Method
from semalign.methods.ema import Teacher
from semalign.methods.step import Batch, PseudoLabels, Step
from semalign.models.backbone import Backbone


class FreeMatch(Method):
    """FixMatch with a threshold for each class that follows the model's confidence, and a class fairness loss.

    Attributes:
        global_threshold: The moving average of the weak view's top probability, a scalar.
        class_probabilities: The moving average of its probabilities, (classes,).
        histogram: The moving average of how often it predicts each class, (classes,).
        teacher: The EMA of the model. It is evaluated, but gives no pseudo-labels.
    """

    options = without(Method.options, "CONF_THRE") | {
        "MOMENTUM": Option(
            0.999, "Momentum of the moving averages that set the adaptive thresholds.", minimum=0.0, maximum=1.0
        ),
        "FAIRNESS_WEIGHT": Option(0.01, "Weight of the class fairness loss.", minimum=0.0),
        "DECAY": Option(
            0.999, "Decay of the EMA teacher, which is the model that is evaluated.", minimum=0.0, maximum=1.0
        ),
    }

    def __init__(self, backbone: Backbone, class_names: list[str], cfg: CfgNode) -> None:
        super().__init__(backbone, class_names, cfg)
        self.global_threshold = nn.Buffer(torch.tensor(1 / self.num_classes))
        self.class_probabilities = nn.Buffer(torch.ones(self.num_classes) / self.num_classes)
        self.histogram = nn.Buffer(torch.ones(self.num_classes) / self.num_classes)
        self.teacher = Teacher(self, decay=self.settings.DECAY)

    def step(self, batch: Batch) -> Step:
        """Update the thresholds, and return the supervised, consistency and fairness losses."""
        with torch.no_grad():
            weak = self.head(self.features(batch.weak))
        self.update_averages(weak.flatten(0, 1).softmax(-1))
        pseudo = PseudoLabels(weak, self.global_threshold * self.class_probabilities / self.class_probabilities.max())
        losses = self.settled({"supervised": self.supervised_loss(batch, self.features(batch.labeled(batch.weak)))})
        logits = self.sampled_logits(self.features(batch.strong))
        fairness = self.fairness(logits.flatten(0, 1), pseudo.mask.flatten())
        losses["unsupervised"] = self.consistency_loss(batch, logits, pseudo)
        losses["fairness"] = batch.scale * self.settings.FAIRNESS_WEIGHT * fairness
        return Step(losses, pseudo, {"global_threshold": self.global_threshold})

    def update_averages(self, probabilities: Tensor) -> None:
        """Update the three moving averages with the weak view's probabilities, (images, classes)."""
        confidence, labels = probabilities.max(-1)
        weight = 1 - self.settings.MOMENTUM
        self.global_threshold.lerp_(confidence.mean(), weight)
        self.class_probabilities.lerp_(probabilities.mean(0), weight)
        self.histogram.lerp_(F.one_hot(labels, self.num_classes).to(probabilities).mean(0), weight)

    def fairness(self, logits: Tensor, mask: Tensor) -> Tensor:
        """Return the fairness loss, which is a negative cross-entropy as in the USB code base.

        Args:
            logits: The logits of the strong view, (images, classes).
            mask: Which images have a confident pseudo-label, (images,).

        Returns:
            A scalar. It is zero if the mask keeps no image.
        """
        predictions = F.one_hot(logits.argmax(-1), self.num_classes).to(logits)
        kept = _balanced(mask.to(logits) @ logits.softmax(-1), mask.to(logits) @ predictions)
        return mask.any() * (_balanced(self.class_probabilities, self.histogram) * (kept + 1e-12).log()).sum()

    def after_step(self, batch: Batch) -> None:
        """Update the EMA teacher."""
        self.teacher.update(self)

    def tested_model(self) -> Teacher:
        """Return the EMA teacher."""
        return self.teacher


def _balanced(probabilities: Tensor, histogram: Tensor) -> Tensor:
    """Return the paper's SumNorm(probabilities / histogram). A class that is never predicted gets zero."""
    ratio = probabilities * torch.where(histogram > 1e-12, histogram.reciprocal(), 0)
    return ratio / ratio.sum().clamp_min(1e-12)
