"""From a run folder or an export to a model that predicts."""

from pathlib import Path

import torch

from semalign.errors import SemAlignError
from semalign.inference.checkpoint import load_classifier, read_checkpoint_file, restore_classifier
from semalign.inference.export import read_safetensors
from semalign.inference.prediction import Model
from semalign.log import logger
from semalign.models.classifier import Classifier
from semalign.runs.folder import RunFolder, read_result


def is_export(path: Path) -> bool:
    return path.suffix == ".safetensors" and not path.is_dir()


def load_model(run: str | Path, epoch: int | None, device: torch.device) -> Model:
    folder = RunFolder(run)
    if is_export(folder.path):
        return Model(read_safetensors(folder.path).to(device))
    classifier = load_classifier(folder.path, epoch).to(device)
    if epoch is not None:
        return Model(classifier)
    if not folder.result.exists():
        logger.warning(f"{folder.path} has no result, so its training may not have finished.")
    return Model(classifier, read_result(folder.result) if folder.result.exists() else None)


def stored_classifier(file: str) -> Classifier:
    """Of a checkpoint or an export."""
    path = Path(file).expanduser()
    if not path.is_file() or path.suffix not in (".pt", ".safetensors"):
        raise SemAlignError(
            f"{file} is no checkpoint or export. MODEL.INIT_WEIGHTS takes a run folder or a .safetensors export.\n"
            "For other weights, use MODEL.BACKBONE.WEIGHTS."
        )
    if path.suffix == ".safetensors":
        return read_safetensors(path)
    return restore_classifier(read_checkpoint_file(path), path.parent)
