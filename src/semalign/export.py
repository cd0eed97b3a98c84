"""A classifier as one file that stands alone: safetensors, or ONNX."""

import json
import logging
import warnings
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from semalign.errors import SemAlignError, first_line
from semalign.files import FORMATS, atomic_file, check_format
from semalign.models.classifier import Classifier

_PREPROCESSING = "RGB, scaled bilinearly until the shorter side is max(input_size), centre-cropped, divided by 255"


def write_safetensors(classifier: Classifier, path: Path) -> None:
    tensors = {name: tensor.contiguous() for name, tensor in classifier.state_dict().items()}
    description = json.dumps({"format": FORMATS["export"]} | classifier.description())
    with atomic_file(path) as file:
        file.write(safetensors.torch.save(tensors, {"semalign": description}))


def read_safetensors(path: Path) -> Classifier:
    try:
        with safetensors.safe_open(path, "pt") as file:
            description = json.loads(file.metadata()["semalign"])
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError):
        raise SemAlignError(f"{path} is missing, or was not written by `semalign export`.") from None
    check_format("export", description.get("format"), path)
    return Classifier.restore(description, safetensors.torch.load_file(path))


class _Deployed(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.classifier(255 * images)
        return logits.softmax(1), logits


def write_onnx(classifier: Classifier, path: Path) -> None:
    """From `images`, float32 (any number, 3, height, width) from 0 to 1, to `probabilities` and `logits`."""
    size = classifier.backbone.spec.size
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Deployed(classifier).eval().to(memory_format=torch.contiguous_format),
                (torch.zeros(2, 3, *size),),
                input_names=["images"],
                output_names=["probabilities", "logits"],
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
    for key, value in facts.items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    model.metadata_props.add(key="preprocessing", value=_PREPROCESSING)
    with atomic_file(path) as file:
        file.write(model.SerializeToString())
