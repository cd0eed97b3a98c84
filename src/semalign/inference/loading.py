"""From a run folder or an export to a model that predicts."""

from pathlib import Path

import torch

from semalign.inference.checkpoint import load_classifier
from semalign.inference.export import read_safetensors
from semalign.inference.prediction import Model
from semalign.log import logger
from semalign.runs.folder import RunFolder, read_result


def load_model(run: str | Path, epoch: int | None, device: torch.device) -> Model:
    folder = RunFolder(run)
    if folder.path.suffix == ".safetensors" and not folder.path.is_dir():
        return Model(read_safetensors(folder.path).to(device))
    classifier = load_classifier(folder.path, epoch).to(device)
    if epoch is not None:
        return Model(classifier)
    if not folder.result.exists():
        logger.warning(f"{folder.path} has no result, so its training may not have finished.")
    return Model(classifier, read_result(folder.result) if folder.result.exists() else None)
