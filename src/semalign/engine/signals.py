"""Ctrl-C and SIGTERM, held back until the run has saved its place."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_STOPS: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def stops_held_back(*, enabled: bool = True) -> Iterator[list[int]]:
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
