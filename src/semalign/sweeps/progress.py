"""Show the progress of a sweep, with an estimate of the time left."""

import math
import statistics
import time
from pathlib import Path

from tqdm import tqdm

from semalign.runs.run import Run
from semalign.sweeps.sweep import Sweep
from semalign.utils.log import logger

_REDRAW_SECONDS = 1
_LOG_SECONDS = 600  # between status lines, when there is no terminal to draw the progress bar in


class SweepProgress:
    """The progress display of a sweep: a bar in a terminal, and occasional log lines anywhere else.

    Its methods identify a run by its folder, relative to the sweep's folder.

    Attributes:
        failures: The reason for each failure so far, by run.
    """

    def __init__(self, sweep: Sweep) -> None:
        self.failures: dict[Path, str] = {}
        self._sweep = sweep
        self._num_waiting = len(sweep.unfinished)
        self._num_done = len(sweep.runs) - self._num_waiting
        self._start_times: dict[Path, float] = {}  # of the runs in progress
        self._durations: list[float] = []  # of the runs that went from start to finish; a resumed run takes less time
        self._bar = tqdm(
            total=len(sweep.runs), initial=self._num_done, bar_format="{desc} |{bar}|", leave=False, disable=None
        )
        self._last_shown = -math.inf

    def start(self, run: Path) -> None:
        """Record that a run has started. Calling this again for a run in progress has no effect."""
        if run not in self._start_times:
            self._num_waiting -= 1
            self._start_times[run] = time.monotonic()

    def end(self, run: Path, failure: str | None) -> None:
        """Record and log that a run has ended. `failure` is why it failed, or None if it succeeded."""
        self.start(run)  # a Slurm job can start and end between two polls
        seconds = time.monotonic() - self._start_times.pop(run)
        if failure:
            self.failures[run] = failure
        else:
            self._num_done += 1
            if self._sweep.states[run] == "new":
                self._durations.append(seconds)
        self._bar.update()
        logger.info(f"{run} FAILED: {failure}" if failure else f"{run} finished")
        self._last_shown = -math.inf

    def show(self) -> None:
        """Show the status, unless it was shown recently: computing it reads the log of every run in progress."""
        interval = _LOG_SECONDS if self._bar.disable else _REDRAW_SECONDS
        if time.monotonic() - self._last_shown > interval:
            display = logger.info if self._bar.disable else self._bar.set_description_str
            display(self.status())
            self._last_shown = time.monotonic()

    def close(self) -> None:
        """Remove the progress bar from the terminal."""
        self._bar.close()

    def status(self) -> str:
        """Return a line such as "2 of 5 done, 1 running, 1 failed; about 19:00 left"."""
        done = f"{self._num_done} of {len(self._sweep.runs)} done"
        counts = f"{done}, {len(self._start_times)} running, {len(self.failures)} failed"
        seconds = self._seconds_left()
        return counts if seconds is None else f"{counts}; about {tqdm.format_interval(seconds)} left"

    def _seconds_left(self) -> float | None:
        """Estimate the time left, or return None if there is nothing to estimate it from.

        A run in progress logs its own ETA. A waiting run is assumed to take the mean duration of the finished runs or,
        until one has finished, the mean expected duration of those in progress.
        """
        elapsed = {run: time.monotonic() - started for run, started in self._start_times.items()}
        etas = {run: eta for run in elapsed if (eta := _logged_eta(self._sweep.folder / run)) is not None}
        durations = self._durations or [elapsed[run] + eta for run, eta in etas.items()]
        if not elapsed or not durations:
            return None
        mean_duration = statistics.fmean(durations)
        remaining = [etas.get(run, max(0, mean_duration - seconds)) for run, seconds in elapsed.items()]
        total_work = sum(remaining) + self._num_waiting * mean_duration
        return max(*remaining, total_work / len(elapsed))


def _logged_eta(run: Path) -> int | None:
    """Return the seconds in the "eta H:MM:SS" that ends a run's log, or None if the log ends in anything else."""
    log = Run(run).log
    text = log.read_text("utf-8", "replace") if log.exists() else ""
    before, _, clock = text.rstrip().rpartition(" eta ")
    fields = clock.split(":")
    if not (before and all(map(str.isdecimal, fields))):
        return None
    return sum(int(field) * 60**power for power, field in enumerate(reversed(fields)))
