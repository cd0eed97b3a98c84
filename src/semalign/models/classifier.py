"""The trained model as it is stored, evaluated and exported. It needs none of its training method's code."""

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
    """A backbone with one linear layer, and the class names and preprocessing that prediction needs.

    Args:
        backbone: The feature extractor.
        readout: The linear layer, from `Head.readout`.
        class_names: The names of the classes, in the order of the logits.
        fit: How an image is resized to the backbone's input: "whole" keeps all of it, and "crop" keeps its centre.
        value_range: The (min, max) pixel values of high-bit-depth images that state no bit depth, or empty if unknown.
        ood_detector: The out-of-distribution detector, which only models from `semalign fit` have.
        interpolation: The resizing filter, "bilinear" or "bicubic".
    """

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
        """The out-of-distribution detector, or None if the model has none."""
        return self.doubt

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the logits, (images, classes), of pixels from 0 to 255, (images, 3, height, width)."""
        return self.logits_of(self.backbone(pixels))

    def logits_of(self, features: Tensor) -> Tensor:
        """Return the logits, (images, classes), of the backbone's features, (images, width)."""
        return F.linear(F.normalize(features, dim=1) if self.unit_features else features, self.weight, self.bias)

    def initialize_head(self, head: Head, class_names: Sequence[str]) -> int:
        """Copy this model's weights into a new head, for the classes whose names both have.

        Args:
            head: The head to change.
            class_names: The names of the new head's classes.

        Returns:
            The number of classes that were copied. It is 0 if `Head.start_from` declines the weights.
        """
        rows = {row: self.class_names.index(name) for row, name in enumerate(class_names) if name in self.class_names}
        known = Readout(self.weight[list(rows.values())], self.bias[list(rows.values())], self.unit_features)
        return len(rows) if head.start_from(known, list(rows)) else 0

    def description(self) -> dict[str, Any]:
        """Return the plain values from which `restore` rebuilds this model, together with its state dict."""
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
        """Rebuild a model, in eval mode, from its `description` and its state dict."""
        with torch.random.fork_rng(devices=[]):  # loading a model must not advance the caller's generator
            backbone = Backbone(BackboneSpec(**description["backbone"]))
        readout = Readout(tensors["weight"], tensors["bias"], description["unit_features"])
        ood_tensors = {name.removeprefix("doubt."): each for name, each in tensors.items() if name.startswith("doubt.")}
        detector = OODDetector(**ood_tensors) if ood_tensors else None
        classifier = cls(
            backbone, readout, description["classes"], ood_detector=detector, **description.get("preprocessing", {})
        )
        classifier.load_state_dict(tensors)
        return classifier.eval()
