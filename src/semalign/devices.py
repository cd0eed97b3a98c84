"""The device that a run or a model uses, and how values reach it."""

import os
import shutil
import subprocess

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from semalign.errors import SemAlignError, first_line
from semalign.log import logger

CPU = torch.device("cpu")
_CURE = "Install a build of torch for this GPU and its driver (pytorch.org/get-started), or update the driver"


def gpus() -> list[torch.device]:
    """Those that torch sees, of whatever make."""
    kind = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return [torch.device(kind.type, index) for index in range(torch.accelerator.device_count())] if kind else []


def choose_device(use_gpu: bool) -> torch.device:
    if not use_gpu:
        return CPU
    if not (found := gpus()):
        warn_of_unseen_gpu()
        return CPU
    device = torch.device(found[0].type)  # without its index: a program may have made another the current one
    require_working(device)
    return device


def warn_of_unseen_gpu() -> None:
    """For when torch sees none, as with a build for the CPU alone, or a driver that is older than the build."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (tool := shutil.which("nvidia-smi")):
        return
    listing = subprocess.run([tool, "--list-gpus"], capture_output=True, text=True).stdout
    if listing.startswith("GPU "):
        logger.warning(
            f"torch {torch.__version__} cannot use {listing.partition(' (UUID')[0]}, so this runs on the CPU. {_CURE}."
        )


def require_working(device: torch.device) -> None:
    """torch offers a GPU even if it has no kernels for it, or if another program holds it."""
    try:
        torch.ones(1, device=device).add(1).item()
    except Exception as error:  # its kind differs between builds of torch
        raise SemAlignError(
            f"torch {torch.__version__} cannot use the GPU {device}: {first_line(error)}.\n"
            f"{_CURE}; if it is busy, free it. USE_CUDA False, or an empty CUDA_VISIBLE_DEVICES, takes the CPU."
        ) from None


def sent_to(device: torch.device, values: NDArray[np.generic]) -> Tensor:
    """From pinned memory, a copy need not wait for the work that the GPU has queued."""
    # Apple's GPUs have no float64.
    tensor = torch.from_numpy(values.astype(np.float32) if values.dtype == np.float64 else values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
