"""Process-wide setup for training: tuning for the device, and deferring Ctrl-C until a checkpoint is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from semalign.config.option import AUTO
from semalign.utils.allocator import keep_freed_memory

_STOP_SIGNALS: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM)


def should_use_winograd(device: torch.device, setting: bool | str) -> bool:
    """Return whether to train with Winograd convolutions on this device, given TRAIN.WINOGRAD.

    They are only for CPUs, and `auto` means only x86, where torch has the fast kernel that their transforms need.
    """
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return device.type == "cpu" and (is_x86 if setting == AUTO else bool(setting))


def prepare_device(device: torch.device) -> None:
    """Turn on cuDNN's autotuning for a CUDA device, or make the allocator keep freed memory for the CPU.

    Call this only after the images are decoded, so that the memory that large ones took goes back to the system.
    """
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    elif device.type == "cpu":
        keep_freed_memory()


@contextmanager
def defer_interrupts(*, enabled: bool = True) -> Iterator[list[int]]:
    """Defer Ctrl-C and SIGTERM until the block ends. A second signal of the same kind is delivered at once.

    Nothing is deferred if `enabled` is False, or outside the main thread, which alone may set signal handlers.

    Yields:
        A list that fills with the numbers of the deferred signals, so that the block can save its state and return.
    """
    deferred: list[int] = []
    original_handlers: dict[int, Any] = {}

    def defer(number: int, _: object) -> None:
        deferred.append(number)
        signal.signal(number, original_handlers[number])

    if enabled and threading.current_thread() is threading.main_thread():
        for number in _STOP_SIGNALS:
            if (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                original_handlers[number] = handler
                signal.signal(number, defer)
    try:
        yield deferred
    finally:
        for number, handler in original_handlers.items():
            signal.signal(number, handler)
    for number in deferred:
        signal.raise_signal(number)
