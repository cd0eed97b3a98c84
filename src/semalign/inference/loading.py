"""From a run folder or an export to a model that predicts."""

from pathlib import Path

import torch

from semalign.errors import SemAlignError
from semalign.inference.checkpoint import load_classifier, read_checkpoint, read_checkpoint_file, restore_classifier
from semalign.inference.export import read_safetensors
from semalign.inference.prediction import Model
from semalign.log import logger
from semalign.models.classifier import Classifier
from semalign.runs.run import Run


def is_export(path: Path) -> bool:
    return path.suffix == ".safetensors" and not path.is_dir()


def load_model(path: str | Path, epoch: int | None, device: torch.device) -> Model:
    run = Run(path)
    if is_export(run.path):
        if epoch is not None:
            raise SemAlignError(f"{path} is an export, which holds one model. Name its run folder, or no epoch.")
        return Model(read_safetensors(run.path).to(device))
    classifier = load_classifier(run.path, epoch).to(device)
    if epoch is not None:
        return Model(classifier)
    if run.result_json is None:
        logger.warning(f"{run.path} has no result, so its training may not have finished.")
    return Model(classifier, run.result_json)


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
    return restore_classifier(read_checkpoint_file(path))


def is_model_of(run: Run, classifier: Classifier) -> bool:
    """Whether this is the run's latest model. A file in its folder may be of an earlier one, or of another run."""
    if not run.checkpoint().exists():
        return False
    stored, tensors = read_checkpoint(run.path)["weights"], classifier.state_dict()
    return stored.keys() == tensors.keys() and all(torch.equal(stored[name], tensors[name].cpu()) for name in stored)
