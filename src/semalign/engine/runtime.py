"""The device, the precision and the random generators of a run."""

import platform
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from semalign.allocator import keep_freed_memory
from semalign.config.option import AUTO
from semalign.devices import gpus
from semalign.errors import SemAlignError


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


def wants_winograd(device: torch.device, setting: bool | str) -> bool:
    """Only on x86 does torch have the fast kernel that the transforms need."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return device.type == "cpu" and (is_x86 if setting == AUTO else bool(setting))


def prepare_device(device: torch.device) -> None:
    """Only once the images are decoded: the memory that large ones took must go back to the system."""
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    elif device.type == "cpu":
        keep_freed_memory()


def stream_seed(seed: int, position: int, purpose: str) -> int:
    """A generator starts from the seed and its step or epoch alone, so resuming needs no random state.

    Each purpose has its own, so that all methods meet the same batches and views.
    """
    return int(np.random.SeedSequence([seed, position, *purpose.encode()]).generate_state(1)[0])


def seed_globals(seed: int) -> None:
    """The generators that methods draw from."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contextmanager
def callers_state_kept() -> Iterator[None]:
    """A run seeds the global generators and tunes cuDNN. The program that called it gets its own back."""
    python_state, numpy_state, tunes = random.getstate(), np.random.get_state(), torch.backends.cudnn.benchmark
    devices = gpus()
    with torch.random.fork_rng(range(len(devices)), device_type=devices[0].type if devices else "cuda"):
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            torch.backends.cudnn.benchmark = tunes
