"""Choosing between the CPU and a GPU, checking that the choice works, and copying arrays to it."""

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
_GPU_ADVICE = "Install a build of torch for this GPU and its driver (pytorch.org/get-started), or update the driver"


def choose_device(use_gpu: bool) -> torch.device:
    """Return the current GPU if `use_gpu` is set and torch sees one, and otherwise the CPU.

    Raises:
        SemAlignError: If torch sees a GPU but cannot compute on it.
    """
    if not use_gpu:
        return CPU
    if not (gpus := available_gpus()):
        warn_if_gpu_unusable()
        return CPU
    device = torch.device(gpus[0].type)  # No index: the calling program may have made another GPU the current one.
    check_gpu_works(device)
    return device


def available_gpus() -> list[torch.device]:
    """Return the GPUs that torch sees, from any vendor."""
    kind = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return [torch.device(kind.type, index) for index in range(torch.accelerator.device_count())] if kind else []


def warn_if_gpu_unusable() -> None:
    """Warn if `nvidia-smi` lists a GPU. Call this when torch sees none.

    That happens with a CPU-only build of torch, or with a driver that is older than the build.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (nvidia_smi := shutil.which("nvidia-smi")):
        return
    listing = subprocess.run([nvidia_smi, "--list-gpus"], capture_output=True, text=True).stdout
    if listing.startswith("GPU "):
        gpu = listing.partition(" (UUID")[0]
        logger.warning(f"torch {torch.__version__} cannot use {gpu}, so this runs on the CPU. {_GPU_ADVICE}.")


def check_precision(device: torch.device, precision: str) -> None:
    """Raise `SemAlignError` if the device does not support this value of TRAIN.PRECISION."""
    if device.type == "cuda" and precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise SemAlignError(f"{device_name(device)} has no bf16 support. Use TRAIN.PRECISION fp16 or fp32.")
    if device.type == "cpu" and precision == "fp16":
        raise SemAlignError("TRAIN.PRECISION fp16 needs a GPU. Use fp32 or bf16.")
    if device.type == "mps" and precision == "fp16":
        raise SemAlignError("TRAIN.PRECISION fp16 is not supported on Apple's GPUs. Use fp32.")


def to_device(device: torch.device, values: NDArray[np.generic]) -> Tensor:
    """Return an array as a tensor on the device. float64 becomes float32, as Apple's GPUs have no float64.

    A copy to a CUDA device goes through pinned memory, so it does not wait for the work that the GPU has queued.
    """
    tensor = torch.from_numpy(values.astype(np.float32) if values.dtype == np.float64 else values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def device_name(device: torch.device) -> str:
    """Return the hardware's name for logs and results: the GPU's model, or the CPU's with its number of threads."""
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).get_device_name(device)
    if device.type != "cpu":
        return device.type
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {torch.get_num_threads()} threads"


def check_gpu_works(device: torch.device) -> None:
    """Run one small operation, since torch lists a GPU even if it has no kernels for it or another program holds it."""
    try:
        torch.ones(1, device=device).add(1).item()
    except Exception as error:  # The type of the exception differs between builds of torch.
        raise SemAlignError(
            f"torch {torch.__version__} cannot use the GPU {device}: {first_line(error)}.\n"
            f"{_GPU_ADVICE}. If the GPU is busy, free it. "
            "To run on the CPU, set USE_CUDA False or an empty CUDA_VISIBLE_DEVICES."
        ) from None
