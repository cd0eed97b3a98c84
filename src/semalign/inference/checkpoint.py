"""Checkpoints: written whole or not at all, and read without running any code."""

import io
from pathlib import Path
from typing import Any

import torch

from semalign.errors import SemAlignError, some
from semalign.files import FORMATS, atomic_file, check_format
from semalign.models.classifier import Classifier
from semalign.models.weights import load_archive
from semalign.runs import migration
from semalign.runs.run import RECORD, Run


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
        has = f"epoch {some(sorted(kept), 20)}" if kept else position_of(content)
        raise SemAlignError(f"{folder} has {has}, not {epoch}. TRAIN.CHECKPOINT_FREQ keeps more.")
    return content


def read_checkpoint_file(path: Path) -> dict[str, Any]:
    try:
        content = dict(load_archive(path))
    except Exception:  # a damaged archive can raise anything
        raise SemAlignError(f"{path} is damaged, or holds code, which is never loaded. Get a fresh copy.") from None
    check_format("checkpoint", content.get("format"), path)
    return migration.checkpoint(content, path.with_name(RECORD))


def position_of(checkpoint: dict[str, Any]) -> str:
    """In words: the finished epochs, and any steps of the next."""
    if "doubt.centre" in checkpoint["weights"]:
        return "a fit"
    steps = len((checkpoint.get("epoch_so_far") or {}).get("step_seconds", ()))
    return f"epoch {checkpoint['epoch']}" + (f" and {steps:,} more steps" if steps else "")


def restore_classifier(checkpoint: dict[str, Any]) -> Classifier:
    return Classifier.restore(checkpoint["model"], checkpoint["weights"])


def load_classifier(folder: Path, epoch: int | None = None) -> Classifier:
    return restore_classifier(read_checkpoint(folder, epoch))
