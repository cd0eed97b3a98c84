"""A classifier as one file that stands alone: safetensors, or ONNX."""

import hashlib
import json
import logging
import warnings
from dataclasses import astuple
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from semalign.errors import SemAlignError, first_line
from semalign.models.classifier import Classifier
from semalign.utils.files import FORMATS, atomic_file, check_format

_FITS = {
    "whole": "resized ({}) to input_size, whatever its shape",
    "crop": "scaled ({}) until it just covers input_size, centre-cropped",
}


def write_safetensors(classifier: Classifier, path: Path) -> None:
    tensors = {name: tensor.contiguous() for name, tensor in classifier.state_dict().items()}
    description = {"format": FORMATS["export"]} | classifier.description() | {"sha256": _digest(tensors)}
    with atomic_file(path) as file:
        file.write(safetensors.torch.save(tensors, {"semalign": json.dumps(description)}))


def read_safetensors(path: Path) -> Classifier:
    try:
        with safetensors.safe_open(path, "pt") as file:
            description = json.loads(file.metadata()["semalign"])
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError):
        raise SemAlignError(f"{path} is missing or damaged, or was not written by `semalign export`.") from None
    check_format("export", description.get("format"), path)
    tensors = safetensors.torch.load_file(path)
    if "sha256" in description and description["sha256"] != _digest(tensors):
        raise SemAlignError(f"{path} is damaged. Get a fresh copy, or export it again.")
    return Classifier.restore(description, tensors)


def _digest(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(tensors[name].cpu().numpy().tobytes())
    return digest.hexdigest()


class _Deployed(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features, doubt = self.classifier.backbone(255 * images), self.classifier.ood_detector
        logits = self.classifier.logits_of(features)
        return logits.softmax(1), logits, *([doubt.is_unsure(features, logits)] if doubt else [])


def write_onnx(classifier: Classifier, path: Path) -> None:
    """From `images`, float32 (any, 3, height, width) from 0 to 1, to `probabilities`, `logits` and any `unsure`."""
    size, fit, value_range, interpolation = astuple(classifier.preprocessing)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Deployed(classifier).eval().to(memory_format=torch.contiguous_format),
                (torch.zeros(2, 3, *size),),
                input_names=["images"],
                output_names=["probabilities", "logits", *(["unsure"] if classifier.ood_detector else [])],
                dynamic_shapes={"images": {0: torch.export.Dim("batch")}},
                dynamo=True,
                verbose=False,
            )
    except ImportError:
        raise SemAlignError("ONNX export needs onnx and onnxscript. Install semalign's extra [onnx].") from None
    except RuntimeError as error:
        raise SemAlignError(
            f"{classifier.backbone.spec.name} does not export to ONNX: {first_line(error)}. Use safetensors."
        ) from None
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        node.ClearField("metadata_props")  # stack traces, with the exporter's local paths
    facts = {"format": FORMATS["export"], "class_names": classifier.class_names, "input_size": list(size)}
    facts |= {"fit": fit, "value_range": list(value_range), "interpolation": interpolation}
    for key, value in facts.items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    in_words = f"upright sRGB on white, {_FITS[fit].format(interpolation)}, divided by 255"
    model.metadata_props.add(key="preprocessing", value=in_words)
    with atomic_file(path) as file:
        file.write(model.SerializeToString())
