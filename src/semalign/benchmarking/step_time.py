"""Timing any program that logs its steps as Dassl does, ours among them."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from semalign.errors import SemAlignError

_STEP_LINE = re.compile(r"epoch \[(\d+)/\d+\].*?\[(\d+)/\d+\].*?time [\d.]+ \(([\d.]+)\).*?data [\d.]+ \(([\d.]+)\)")


class Elapsed(NamedTuple):
    steps: int
    seconds: float
    data_seconds: float


class Timing(NamedTuple):
    seconds_per_step: float
    data_share: float
    seconds_to_first_step: float
    peak_bytes: int  # of the largest process


def read_steps(lines: Iterable[str]) -> Iterator[Elapsed]:
    """The totals at each step line. A line's means cover the steps between lines too, within its epoch."""
    epochs: dict[str, Elapsed] = {}
    for line in lines:
        if match := _STEP_LINE.search(line):
            steps = int(match[2])
            epochs[match[1]] = Elapsed(steps, steps * float(match[3]), steps * float(match[4]))
            yield Elapsed(*map(sum, zip(*epochs.values(), strict=True)))


def time_command(command: str, warmup: int, steps: int) -> Timing:
    """Run a shell command until it has taken that many steps after the warm-up, then stop it.

    The step time is a mean: a median would hide what a loader costs whenever it restarts.
    """
    said: list[str] = []
    started = time.perf_counter()
    # The trap keeps the shell waiting for the program, so that the program's peak memory reaches us.
    process = subprocess.Popen(
        f"trap exit TERM\n{command}\nexit",
        shell=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | {"PYTHONUNBUFFERED": "1"},
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    )

    def lines() -> Iterator[str]:
        for line in process.stdout or ():
            said.append(line.strip())
            yield line

    first_step = first = last = None
    try:
        for elapsed in read_steps(lines()):
            first_step = first_step or time.perf_counter() - started - elapsed.seconds
            first = first or (elapsed if elapsed.steps >= warmup else None)
            if first and elapsed.steps >= first.steps + steps:
                last = elapsed
                break
    finally:
        peak = _stop(process)
    if not (first_step and first and last):
        ending = " ".join(filter(None, said[-2:]))
        raise SemAlignError(f"This ended before step {warmup + steps}: {command}\nIt said: {ending}")
    seconds = last.seconds - first.seconds
    data_share = (last.data_seconds - first.data_seconds) / seconds if seconds else 0
    return Timing(seconds / (last.steps - first.steps), data_share, first_step, peak)


def _stop(process: subprocess.Popen[str]) -> int:
    """End the shell and all that it started, and return their peak memory in bytes."""
    with process:
        # Again and again: a program that was just starting misses the first signal.
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            os.killpg(process.pid, signal.SIGTERM)
            time.sleep(0.5)
    return ended[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)
