"""Time the training steps of any program that logs them in Dassl's format, including `semalign train`.

This module must not import torch: the peak memory that is measured for a child process starts from its parent's.
"""

import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from semalign.errors import SemAlignError

# The headings of the cells that `summary_rows` returns.
SUMMARY_HEADER = ("Run", "Seconds a step", "Range", "Speed", "Waiting for data", "Peak GB", "Seconds to first step")

# Captures the epoch, the batch, and the epoch's running means of the step time and the data time, from a line such as
# "epoch [1/20] batch [4/89] time 1.000 (3.500) data 0.000 (0.750) ...".
_STEP_LINE = re.compile(r"epoch \[(\d+)/\d+\].*?\[(\d+)/\d+\].*?time [\d.]+ \(([\d.]+)\).*?data [\d.]+ \(([\d.]+)\)")


class Timing(NamedTuple):
    """The measurements of one run of a training program.

    Attributes:
        seconds_per_step: The mean time of a step after the warm-up, including data loading.
        data_fraction: The fraction of that time spent waiting for data.
        seconds_to_first_step: The time from the program's launch to the start of its first step.
        peak_bytes: The peak resident memory of the program's largest process.
    """

    seconds_per_step: float
    data_fraction: float
    seconds_to_first_step: float
    peak_bytes: int


class Elapsed(NamedTuple):
    """A program's totals at one line of its log: steps taken, their time, and the part of it spent waiting for data."""

    steps: int
    seconds: float
    data_seconds: float


def time_command(command: str, warmup: int, steps: int) -> Timing:
    """Run a training program until it has taken enough steps to time, then stop it. This needs a POSIX system.

    The step time is a mean, because a median would hide the cost of each restart of a data loader.

    Args:
        command: A shell command that logs its steps in Dassl's format.
        warmup: The minimum number of initial steps that are not timed.
        steps: The minimum number of steps to time. Both counts extend to the next step that the program logs.

    Returns:
        The program's step time, start-up time and peak memory.

    Raises:
        SemAlignError: If the program ends before it has logged that many steps.
    """
    output: list[str] = []
    launched = time.perf_counter()
    # The trap makes the shell wait for the program on SIGTERM, so that the shell's peak memory includes the program's.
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
            output.append(line.strip())
            yield line

    seconds_to_first_step = start = end = None
    try:
        for elapsed in read_steps(lines()):
            if seconds_to_first_step is None:
                seconds_to_first_step = time.perf_counter() - launched - elapsed.seconds
            if start is None and elapsed.steps >= warmup:
                start = elapsed
            if start is not None and elapsed.steps >= start.steps + steps:
                end = elapsed
                break
    finally:
        peak_bytes = _stop(process)
    if seconds_to_first_step is None or start is None or end is None:
        last_lines = " ".join(filter(None, output[-2:]))
        raise SemAlignError(
            f"This command ended before it logged step {warmup + steps}: {command}\n"
            + (f"Its last output was: {last_lines}" if last_lines else "It printed no error.")
        )
    seconds = end.seconds - start.seconds
    data_fraction = (end.data_seconds - start.data_seconds) / seconds if seconds else 0
    return Timing(seconds / (end.steps - start.steps), data_fraction, seconds_to_first_step, peak_bytes)


def summary_rows(timings: Mapping[str, Sequence[Timing]]) -> list[list[str]]:
    """Summarise repeated timings as the rows of a table, under `SUMMARY_HEADER`.

    Args:
        timings: The repeats of each program, by name. Speeds are relative to the first program.

    Returns:
        One row for each program, with the median of each measurement and the range of the step times.
    """
    medians = {name: Timing(*map(statistics.median, zip(*repeats, strict=True))) for name, repeats in timings.items()}
    reference_seconds = next(iter(medians.values())).seconds_per_step
    rows = []
    for name, median in medians.items():
        step_times = [timing.seconds_per_step for timing in timings[name]]
        rows.append(
            [
                name,
                f"{median.seconds_per_step:#.3g}",
                f"{min(step_times):#.3g} to {max(step_times):#.3g}",
                f"{reference_seconds / median.seconds_per_step:.2f}x",
                f"{median.data_fraction:.0%}",
                f"{median.peak_bytes / 1e9:.1f}",
                f"{median.seconds_to_first_step:.1f}",
            ]
        )
    return rows


def read_steps(lines: Iterable[str]) -> Iterator[Elapsed]:
    """Yield the totals so far at each step line of a log in Dassl's format.

    A line gives the running means of its epoch, so the totals also cover the steps that were not logged.
    """
    epochs: dict[str, Elapsed] = {}
    for line in lines:
        if match := _STEP_LINE.search(line):
            epoch, batch, mean_seconds, mean_data_seconds = match.groups()
            steps = int(batch)
            epochs[epoch] = Elapsed(steps, steps * float(mean_seconds), steps * float(mean_data_seconds))
            yield Elapsed(*map(sum, zip(*epochs.values(), strict=True)))


def _stop(process: subprocess.Popen[str]) -> int:
    """Terminate the shell and every process that it started, and return the largest one's peak memory in bytes."""
    with process:
        while True:
            pid, _, usage = os.wait4(process.pid, os.WNOHANG)
            if pid:
                break
            os.killpg(process.pid, signal.SIGTERM)  # repeatedly: a program that is just starting misses the first one
            time.sleep(0.5)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)  # macOS reports bytes, and Linux kilobytes
