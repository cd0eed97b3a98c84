"""Checkpoints: written whole or not at all, and read without running any code.

From a run folder or an export to a model that predicts.
"""

import io
from pathlib import Path
from typing import Any

import torch

from semalign.errors import SemAlignError, join_names
from semalign.inference.export import read_safetensors
from semalign.models.classifier import Classifier
from semalign.models.pretrained.weights import load_archive
from semalign.runs import migration
from semalign.runs.run import RECORD, Run
from semalign.utils.files import FORMATS, atomic_file, check_format


def write_checkpoint(paths: list[Path], classifier: Classifier, training_state: dict[str, Any]) -> None:
    """The classifier shares its tensors with the training state, so it adds little to the file."""
    content = {"format": FORMATS["checkpoint"], "model": classifier.description(), "weights": classifier.state_dict()}
    buffer = io.BytesIO()  # torch's own writer hides a full disk behind an obscure error
    torch.save(content | training_state, buffer)
    for path in paths:
        with atomic_file(path) as file:
            file.write(buffer.getbuffer())


def read_checkpoint(folder: Path, epoch: int | None = None) -> dict[str, Any]:
    """That epoch's checkpoint, or the latest."""
    path = Run(folder).checkpoint(epoch)
    if not path.is_file():
        path = Run(folder).checkpoint()
    if not path.is_file():
        raise SemAlignError(f"There is no checkpoint in {folder}. Name the folder of a run that has saved one.")
    content = read_checkpoint_file(path)
    at_its_end = [] if content.get("epoch_so_far") else [content["epoch"]]
    if epoch not in (None, *at_its_end):
        kept = {*map(str, at_its_end), *(file.stem.rpartition("-")[2] for file in folder.glob("checkpoint-*.pt"))}
        has = f"epoch {join_names(sorted(kept), 20)}" if kept else describe_position(content)
        raise SemAlignError(f"{folder} has {has}, not {epoch}. TRAIN.CHECKPOINT_FREQ keeps more.")
    return content


def read_checkpoint_file(path: Path) -> dict[str, Any]:
    try:
        content = dict(load_archive(path))
    except Exception:  # a damaged archive can raise anything
        raise SemAlignError(f"{path} is damaged, or holds code, which is never loaded. Get a fresh copy.") from None
    check_format("checkpoint", content.get("format"), path)
    return migration.checkpoint(content, path.with_name(RECORD))


def describe_position(checkpoint: dict[str, Any]) -> str:
    """In words: the finished epochs, and any steps of the next."""
    if "doubt.centre" in checkpoint["weights"]:
        return "a fit"
    steps = len((checkpoint.get("epoch_so_far") or {}).get("step_seconds", ()))
    return f"epoch {checkpoint['epoch']}" + (f" and {steps:,} more steps" if steps else "")


def restore_classifier(checkpoint: dict[str, Any]) -> Classifier:
    return Classifier.restore(checkpoint["model"], checkpoint["weights"])


def load_classifier(folder: Path, epoch: int | None = None) -> Classifier:
    return restore_classifier(read_checkpoint(folder, epoch))


def is_export(path: Path) -> bool:
    return path.suffix == ".safetensors" and not path.is_dir()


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
