"""How far a sweep has come, and how long it still needs."""

import math
import statistics
import time
from pathlib import Path

from tqdm import tqdm

from semalign.runs.run import Run
from semalign.sweeps.sweep import Sweep
from semalign.utils.log import logger

_BETWEEN_REDRAWS = 1
_BETWEEN_LINES = 600  # seconds, where no terminal shows the bar


class SweepProgress:
    def __init__(self, sweep: Sweep) -> None:
        self.failures: dict[Path, str] = {}
        self._sweep, self._waiting = sweep, len(sweep.unfinished)
        self._done = len(sweep.runs) - self._waiting
        self._started: dict[Path, float] = {}  # of those that are running
        self._durations: list[float] = []
        self._bar = tqdm(
            total=len(sweep.runs), initial=self._done, bar_format="{desc} |{bar}|", leave=False, disable=None
        )
        self._said_at = -math.inf

    def start(self, run: Path) -> None:
        if run not in self._started:
            self._waiting -= 1
            self._started[run] = time.monotonic()

    def end(self, run: Path, failure: str | None) -> None:
        self.start(run)
        seconds = time.monotonic() - self._started.pop(run)
        if failure:
            self.failures[run] = failure
        else:
            self._done += 1
            self._durations += [seconds] if self._sweep.states[run] == "new" else []
        self._bar.update()
        logger.info(f"{run} {f'FAILED: {failure}' if failure else 'finished'}")
        self._said_at = -math.inf

    def show(self) -> None:
        """Not at every call: a status reads the log of each running run."""
        if time.monotonic() - self._said_at > (_BETWEEN_LINES if self._bar.disable else _BETWEEN_REDRAWS):
            say = logger.info if self._bar.disable else self._bar.set_description_str
            say(self.status())
            self._said_at = time.monotonic()

    def close(self) -> None:
        self._bar.close()

    def status(self) -> str:
        counts = (
            f"{self._done} of {len(self._sweep.runs)} done, {len(self._started)} running, {len(self.failures)} failed"
        )
        seconds = self._seconds_left()
        return counts if seconds is None else f"{counts}; about {tqdm.format_interval(seconds)} left"

    def _seconds_left(self) -> float | None:
        """A waiting run is taken to last as long as those so far; a running one says what it needs."""
        spent = {run: time.monotonic() - started for run, started in self._started.items()}
        told = {run: left for run in spent if (left := _seconds_told(self._sweep.folder / run)) is not None}
        if not spent or not (known := self._durations or [spent[run] + left for run, left in told.items()]):
            return None
        usual = statistics.fmean(known)
        of_running = [told.get(run, max(0, usual - seconds)) for run, seconds in spent.items()]
        return max(*of_running, (sum(of_running) + self._waiting * usual) / len(spent))


def _seconds_told(run: Path) -> int | None:
    """By the last line of its log."""
    log = Run(run).log
    before, _, clock = (log.read_text("utf-8", "replace") if log.exists() else "").rstrip().rpartition(" eta ")
    parts = clock.split(":")
    if not (before and all(map(str.isdecimal, parts))):
        return None
    return sum(int(part) * 60**place for place, part in enumerate(reversed(parts)))
