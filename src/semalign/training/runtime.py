"""The device, the precision and the random generators of a run.

Ctrl-C and SIGTERM, held back until the run has saved its place.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from semalign.config.option import AUTO
from semalign.utils.allocator import keep_freed_memory

_STOPS: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM)


def should_use_winograd(device: torch.device, setting: bool | str) -> bool:
    """Only on x86 does torch have the fast kernel that the transforms need."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return device.type == "cpu" and (is_x86 if setting == AUTO else bool(setting))


def prepare_device(device: torch.device) -> None:
    """Only once the images are decoded: the memory that large ones took must go back to the system."""
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    elif device.type == "cpu":
        keep_freed_memory()


@contextmanager
def defer_interrupts(*, enabled: bool = True) -> Iterator[list[int]]:
    """Gives the signals that have come so far, and delivers them at the end. A second one of a kind is not held."""
    held: list[int] = []
    handlers: dict[int, Any] = {}

    def hold(number: int, _: object) -> None:
        held.append(number)
        signal.signal(number, handlers[number])

    if enabled and threading.current_thread() is threading.main_thread():  # no other may set a handler
        for number in _STOPS:
            if (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                handlers[number] = handler
                signal.signal(number, hold)
    try:
        yield held
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    for number in held:
        signal.raise_signal(number)
