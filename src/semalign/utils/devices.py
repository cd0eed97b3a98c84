"""The device that a run or a model uses, and how values reach it."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from semalign.errors import SemAlignError, first_line
from semalign.utils.log import logger

CPU = torch.device("cpu")
_CURE = "Install a build of torch for this GPU and its driver (pytorch.org/get-started), or update the driver"


def available_gpus() -> list[torch.device]:
    """Those that torch sees, of whatever make."""
    kind = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return [torch.device(kind.type, index) for index in range(torch.accelerator.device_count())] if kind else []


def choose_device(use_gpu: bool) -> torch.device:
    if not use_gpu:
        return CPU
    if not (found := available_gpus()):
        warn_if_gpu_unusable()
        return CPU
    device = torch.device(found[0].type)  # without its index: a program may have made another the current one
    check_gpu_works(device)
    return device


def warn_if_gpu_unusable() -> None:
    """For when torch sees none, as with a build for the CPU alone, or a driver that is older than the build."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (tool := shutil.which("nvidia-smi")):
        return
    listing = subprocess.run([tool, "--list-gpus"], capture_output=True, text=True).stdout
    if listing.startswith("GPU "):
        logger.warning(
            f"torch {torch.__version__} cannot use {listing.partition(' (UUID')[0]}, so this runs on the CPU. {_CURE}."
        )


def check_gpu_works(device: torch.device) -> None:
    """torch offers a GPU even if it has no kernels for it, or if another program holds it."""
    try:
        torch.ones(1, device=device).add(1).item()
    except Exception as error:  # its kind differs between builds of torch
        raise SemAlignError(
            f"torch {torch.__version__} cannot use the GPU {device}: {first_line(error)}.\n"
            f"{_CURE}; if it is busy, free it. USE_CUDA False, or an empty CUDA_VISIBLE_DEVICES, takes the CPU."
        ) from None


def to_device(device: torch.device, values: NDArray[np.generic]) -> Tensor:
    """From pinned memory, a copy need not wait for the work that the GPU has queued."""
    # Apple's GPUs have no float64.
    tensor = torch.from_numpy(values.astype(np.float32) if values.dtype == np.float64 else values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def device_name(device: torch.device) -> str:
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).get_device_name(device)
    if device.type != "cpu":
        return device.type
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {torch.get_num_threads()} threads"


def check_precision(device: torch.device, precision: str) -> None:
    if device.type == "cuda" and precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise SemAlignError(f"{device_name(device)} has no bf16. Use TRAIN.PRECISION fp16 or fp32.")
    if device.type == "cpu" and precision == "fp16":
        raise SemAlignError("TRAIN.PRECISION fp16 needs a GPU. Use fp32 or bf16.")
    if device.type == "mps" and precision == "fp16":
        raise SemAlignError("TRAIN.PRECISION fp16 is not supported on Apple's GPUs. Use fp32.")
