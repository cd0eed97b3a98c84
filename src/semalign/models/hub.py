"""The files of a Hugging Face model, which is a local folder or an id on the hub."""

import os
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from semalign import limits
from semalign.files import read_json

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def is_local(model: str) -> bool:
    return os.path.exists(Path(model).expanduser())  # noqa: PTH110 (Path.exists raises on an overlong name)


def model_file(model: str, name: str) -> Path | None:
    """None if the model has no such file, or cannot be had."""
    if not is_local(model):
        return _downloaded(model, name)
    path = Path(model).expanduser() / name
    return path if path.is_file() else None


def description(model: str, name: str) -> dict[str, Any]:
    """One of its JSON files; empty if there is none."""
    path = model_file(model, name)
    return read_json(path, limits.RESULT_BYTES) if path else {}


def _downloaded(model: str, name: str) -> Path | None:
    try:
        return _download(model, name)
    except Exception:  # the hub's errors differ between its versions
        return None


@cache
def _download(model: str, name: str) -> Path:
    return Path(hf_hub_download(model, name))
