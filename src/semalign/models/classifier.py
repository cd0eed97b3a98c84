"""The trained model, free of the method that trained it."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from semalign.data.images.bit_depth import ValueRange
from semalign.data.images.preprocessing import Preprocessing, ResizeMode
from semalign.models.backbone import Backbone, BackboneSpec
from semalign.models.heads import Head, Readout
from semalign.models.ood import OODDetector


class Classifier(nn.Module):
    """From pixels (images, 3, height, width), on the scale 0 to 255, to logits."""

    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        backbone: Backbone,
        readout: Readout,
        class_names: Sequence[str],
        fit: ResizeMode = "whole",
        value_range: ValueRange = (),
        ood_detector: OODDetector | None = None,
        interpolation: str = "bilinear",
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.doubt = ood_detector  # Checkpoints and exports store its tensors under this name.
        height, width = backbone.spec.size
        self.preprocessing = Preprocessing((height, width), fit, tuple(value_range), interpolation)
        self.class_names = list(class_names)
        self.unit_features = readout.unit_features
        bias = readout.weight.new_zeros(len(class_names)) if readout.bias is None else readout.bias
        self.register_buffer("weight", readout.weight.detach())
        self.register_buffer("bias", bias.detach())

    @property
    def ood_detector(self) -> OODDetector | None:
        return self.doubt

    def forward(self, pixels: Tensor) -> Tensor:
        return self.logits_of(self.backbone(pixels))

    def logits_of(self, features: Tensor) -> Tensor:
        return F.linear(F.normalize(features, dim=1) if self.unit_features else features, self.weight, self.bias)

    def initialize_head(self, head: Head, class_names: Sequence[str]) -> int:
        """Start a new head's rows from those of the classes with the same names. Returns how many it took."""
        rows = {row: self.class_names.index(name) for row, name in enumerate(class_names) if name in self.class_names}
        known = Readout(self.weight[list(rows.values())], self.bias[list(rows.values())], self.unit_features)
        return len(rows) if head.start_from(known, list(rows)) else 0

    def description(self) -> dict[str, Any]:
        """Plain values that, with the state dict, rebuild this model."""
        return {
            "backbone": {key: value for key, value in asdict(self.backbone.spec).items() if value is not None},
            "classes": self.class_names,
            "unit_features": self.unit_features,
            "preprocessing": {
                "fit": self.preprocessing.fit,
                "value_range": list(self.preprocessing.value_range),
                "interpolation": self.preprocessing.interpolation,
            },
        }

    @classmethod
    def restore(cls, description: dict[str, Any], tensors: dict[str, Tensor]) -> "Classifier":
        with torch.random.fork_rng(devices=[]):  # loading a model is no reason to move the caller's generator
            backbone = Backbone(BackboneSpec(**description["backbone"]))
        readout = Readout(tensors["weight"], tensors["bias"], description["unit_features"])
        of_doubt = {name.removeprefix("doubt."): each for name, each in tensors.items() if name.startswith("doubt.")}
        doubt = OODDetector(**of_doubt) if of_doubt else None
        classifier = cls(
            backbone, readout, description["classes"], ood_detector=doubt, **description.get("preprocessing", {})
        )
        classifier.load_state_dict(tensors)
        return classifier.eval()
