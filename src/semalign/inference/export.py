"""Exporting a classifier as one standalone file: safetensors, which SemAlign reads back, or ONNX."""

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

# How an ONNX file's metadata describes each INPUT.FIT. The braces take the interpolation.
_RESIZE_DESCRIPTIONS = {
    "whole": "resized ({}) to input_size, whatever its shape",
    "crop": "scaled ({}) until it just covers input_size, centre-cropped",
}


def write_safetensors(classifier: Classifier, path: Path) -> None:
    """Write the classifier's weights, with its architecture, classes, preprocessing and a checksum as metadata."""
    tensors = {name: tensor.contiguous() for name, tensor in classifier.state_dict().items()}
    description = {"format": FORMATS["export"]} | classifier.description() | {"sha256": _checksum(tensors)}
    with atomic_file(path) as file:
        file.write(safetensors.torch.save(tensors, {"semalign": json.dumps(description)}))


def read_safetensors(path: Path) -> Classifier:
    """Load the classifier that `write_safetensors` wrote, on the CPU and in eval mode.

    Raises:
        SemAlignError: If the file is missing, damaged, from a newer release, or not an export of SemAlign.
    """
    try:
        with safetensors.safe_open(path, "pt") as file:
            description = json.loads(file.metadata()["semalign"])
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError):
        raise SemAlignError(f"{path} is missing or damaged, or was not written by `semalign export`.") from None
    check_format("export", description.get("format"), path)
    tensors = safetensors.torch.load_file(path)
    if "sha256" in description and description["sha256"] != _checksum(tensors):
        raise SemAlignError(f"{path} is damaged. Get a fresh copy, or export it again.")
    return Classifier.restore(description, tensors)


def write_onnx(classifier: Classifier, path: Path) -> None:
    """Write the classifier as an ONNX model, whose metadata gives the class names and the preprocessing.

    The input `images` is float32 (batch, 3, height, width), from 0 to 1. The outputs are `probabilities` and `logits`,
    both (batch, classes), and for a fitted model `unsure`, which is bool (batch,).

    Raises:
        SemAlignError: If the ONNX packages are not installed, or if the backbone cannot be exported.
    """
    size, fit, value_range, interpolation = astuple(classifier.preprocessing)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _OnnxWrapper(classifier).eval().to(memory_format=torch.contiguous_format),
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
            f"{classifier.backbone.spec.name} does not export to ONNX: {first_line(error)}. Use --format safetensors."
        ) from None
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        node.ClearField("metadata_props")  # These are stack traces, which reveal the exporter's local paths.
    metadata = {
        "format": FORMATS["export"],
        "class_names": classifier.class_names,
        "input_size": list(size),
        "fit": fit,
        "value_range": list(value_range),
        "interpolation": interpolation,
    }
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    resizing = _RESIZE_DESCRIPTIONS[fit].format(interpolation)
    model.metadata_props.add(key="preprocessing", value=f"upright sRGB on white, {resizing}, divided by 255")
    with atomic_file(path) as file:
        file.write(model.SerializeToString())


class _OnnxWrapper(nn.Module):
    """The classifier with the input and the outputs that `write_onnx` describes."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features = self.classifier.backbone(255 * images)
        logits = self.classifier.logits_of(features)
        if detector := self.classifier.ood_detector:
            return logits.softmax(1), logits, detector.is_unsure(features, logits)
        return logits.softmax(1), logits


def _checksum(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(tensors[name].cpu().numpy().tobytes())
    return digest.hexdigest()
