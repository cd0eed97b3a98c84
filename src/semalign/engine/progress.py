"""A run's progress: the bar, the log's lines and TensorBoard."""

import statistics
from collections.abc import Mapping
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from semalign.engine.meter import EpochMeter
from semalign.engine.timeline import Timeline
from semalign.log import logger


def _figures(values: Mapping[str, float | None]) -> str:
    return " ".join(f"{name} {value:.4g}" for name, value in values.items() if value is not None)


class Progress:
    def __init__(self, folder: Path, timeline: Timeline, steps_done: int) -> None:
        self._timeline, self._steps_done = timeline, steps_done
        self._bar = tqdm(total=timeline.steps, initial=steps_done, unit="step", leave=False, disable=None)
        # purge_step hides what a broken run wrote after its last checkpoint.
        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=steps_done + 1)

    def advance(self) -> None:
        self._steps_done += 1
        self._bar.update()

    def report(self, epoch: int, meter: EpochMeter) -> None:
        """A line in Dassl's form. Losses and rates are the epoch's so far."""
        summary, seconds, waits = meter.summary(), meter.step_seconds, meter.data_seconds
        epochs, steps = self._timeline.epochs, len(self._timeline.steps_of(epoch))
        left = tqdm.format_interval(statistics.median(seconds) * (self._timeline.steps - self._steps_done))
        logger.info(
            f"epoch [{epoch + 1}/{epochs}] batch [{len(seconds)}/{steps}] "
            f"time {seconds[-1]:.4f} ({statistics.fmean(seconds):.4f}) "
            f"data {waits[-1]:.4f} ({statistics.fmean(waits):.4f}) "
            f"{_figures({name: summary[name] for name in ('loss', 'keep_rate', 'pl_accuracy', 'edu')})} eta {left}"
        )
        self._bar.set_description(f"Epoch {epoch + 1}/{epochs}")
        self.plot("train", summary)

    def plot(self, section: str, values: Mapping[str, float | None]) -> None:
        for name, value in values.items():
            if value is not None:
                self._writer.add_scalar(f"{section}/{name}", value, self._steps_done)

    def close(self) -> None:
        self._bar.close()
        self._writer.close()
