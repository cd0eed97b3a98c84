"""Reading and writing checkpoints, and loading the classifier from a run folder, a checkpoint or an export.

A checkpoint is written atomically, and reading one never runs code. docs/formats.md describes its keys.
"""

import io
from pathlib import Path
from typing import Any

import torch

from semalign.errors import SemAlignError, count_of, join_names
from semalign.inference.export import read_safetensors
from semalign.models.classifier import Classifier
from semalign.models.pretrained.weights import load_archive
from semalign.runs import migration
from semalign.runs.run import RECORD, Run
from semalign.utils.files import FORMATS, atomic_file, check_format


def write_checkpoint(paths: list[Path], classifier: Classifier, training_state: dict[str, Any]) -> None:
    """Write the same checkpoint to each of `paths`, atomically.

    Args:
        paths: The files to write, in order.
        classifier: The model for inference. It shares its tensors with the training state, so it adds little size.
        training_state: The other top-level keys of the checkpoint, such as "epoch" and "optimizers".
    """
    content = {"format": FORMATS["checkpoint"], "model": classifier.description(), "weights": classifier.state_dict()}
    buffer = io.BytesIO()  # torch's own file writer hides a full disk behind an obscure error
    torch.save(content | training_state, buffer)
    for path in paths:
        with atomic_file(path) as file:
            file.write(buffer.getbuffer())


def read_checkpoint(folder: Path, epoch: int | None = None) -> dict[str, Any]:
    """Return the content of a run's checkpoint, converted to the current format.

    Args:
        folder: The run folder.
        epoch: The number of finished epochs, or None for the latest checkpoint.

    Raises:
        SemAlignError: If the run has no checkpoint from the end of that epoch, or if the file is damaged.
    """
    path = Run(folder).checkpoint(epoch)
    if not path.is_file():
        path = Run(folder).checkpoint()
    if not path.is_file():
        raise SemAlignError(f"There is no checkpoint in {folder}. Name the folder of a run that has saved one.")
    content = _read_checkpoint_file(path)
    is_mid_epoch = bool(content.get("epoch_so_far"))
    if epoch is None or (epoch == content["epoch"] and not is_mid_epoch):
        return content

    epochs = {file.stem.rpartition("-")[2] for file in folder.glob("checkpoint-*.pt")}
    if not is_mid_epoch:
        epochs.add(str(content["epoch"]))
    available = f"epoch {join_names(sorted(epochs), 20)}" if epochs else describe_position(content)
    raise SemAlignError(
        f"{folder} has no checkpoint of epoch {epoch}, only of {available}. "
        "To keep more, train with TRAIN.CHECKPOINT_FREQ."
    )


def describe_position(checkpoint: dict[str, Any]) -> str:
    """Describe how far training had come, as in "epoch 3" or "epoch 3 and 20 more steps"; or return "a fit"."""
    if "doubt.centre" in checkpoint["weights"]:  # Only a fit has an OOD detector, which is stored as "doubt".
        return "a fit"
    steps = len((checkpoint.get("epoch_so_far") or {}).get("step_seconds", ()))
    return f"epoch {checkpoint['epoch']}" + (f" and {count_of(steps, 'more step')}" if steps else "")


def restore_classifier(checkpoint: dict[str, Any]) -> Classifier:
    """Rebuild the classifier from a checkpoint's content, on the CPU and in eval mode."""
    return Classifier.restore(checkpoint["model"], checkpoint["weights"])


def load_classifier(folder: Path, epoch: int | None = None) -> Classifier:
    """Load the classifier of a run folder, from the checkpoint of `epoch` or from the latest."""
    return restore_classifier(read_checkpoint(folder, epoch))


def load_export(path: Path, epoch: int | None = None) -> Classifier:
    """Load the classifier of an export. Asking for an `epoch` is refused, since an export holds one model."""
    if epoch is not None:
        raise SemAlignError(f"{path} is an export, which holds one model. Leave out the epoch, or name the run folder.")
    return read_safetensors(path)


def load_classifier_file(file: str) -> Classifier:
    """Load the classifier from the checkpoint (.pt) or the export (.safetensors) that MODEL.INIT_WEIGHTS names."""
    path = Path(file).expanduser()
    if not path.is_file() or path.suffix not in (".pt", ".safetensors"):
        raise SemAlignError(
            f"{file} is not a checkpoint or an export. MODEL.INIT_WEIGHTS takes those, or a run folder.\n"
            "For other weights, use MODEL.BACKBONE.WEIGHTS."
        )
    if path.suffix == ".safetensors":
        return read_safetensors(path)
    return restore_classifier(_read_checkpoint_file(path))


def is_export(path: Path) -> bool:
    """Return whether the path names an exported `.safetensors` file rather than a run folder."""
    return path.suffix == ".safetensors" and not path.is_dir()


def is_latest_model(run: Run, classifier: Classifier) -> bool:
    """Return whether the folder holds a run whose latest checkpoint has exactly the classifier's weights.

    A file in a run's folder may hold an earlier model of that run, or the model of another run.
    """
    if not (run.is_started and run.checkpoint().exists()):
        return False
    stored = read_checkpoint(run.path)["weights"]
    tensors = classifier.state_dict()
    return stored.keys() == tensors.keys() and all(torch.equal(stored[name], tensors[name].cpu()) for name in stored)


def _read_checkpoint_file(path: Path) -> dict[str, Any]:
    try:
        content = dict(load_archive(path))
    except Exception:  # a damaged archive can raise anything
        raise SemAlignError(f"{path} is damaged, or holds code, which is never loaded. Get a fresh copy.") from None
    check_format("checkpoint", content.get("format"), path)
    return migration.checkpoint(content, path.with_name(RECORD))
