"""An epoch's losses, pseudo-label measures and times, gathered without waiting for the GPU.

A run's progress: the bar, the log's lines and TensorBoard.

What a run says of itself before its first step.
"""

import math
import statistics
import time
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from semalign.config.config import Config
from semalign.data.dataset import NO_LABEL, Dataset
from semalign.errors import join_names
from semalign.methods import Batch, Step
from semalign.training.optim import Timeline
from semalign.utils.devices import device_name
from semalign.utils.log import logger

_COUNTS = ("images", "kept", "known", "kept_known", "kept_right")

_FEW_STEPS = 100


def _percent(part: float, whole: float) -> float | None:
    return 100 * part / whole if whole else None


class EpochMeter:
    def __init__(self, state: dict[str, Any] | None = None) -> None:
        state = state or {}
        self.step_seconds: list[float] = state.get("step_seconds", [])
        self.data_seconds: list[float] = state.get("data_seconds", [])
        self._totals: Counter[str] = Counter(state.get("totals"))
        self._pending: list[tuple[list[str], Tensor]] = []
        self.restart_clock()

    def state_dict(self) -> dict[str, Any] | None:
        """Of the steps that have been read; None before the first."""
        state = {"step_seconds": self.step_seconds, "data_seconds": self.data_seconds, "totals": dict(self._totals)}
        return state if self.step_seconds else None

    def restart_clock(self) -> None:
        """The time since the last reading was no step's."""
        self._read_at = self._step_ended = time.perf_counter()

    def data_arrived(self) -> None:
        self.data_seconds.append(time.perf_counter() - self._step_ended)

    @torch.no_grad()
    def add(self, batch: Batch, step: Step, loss: Tensor, true_labels: Tensor) -> None:
        values = {"loss": loss, **{f"loss_{name}": term for name, term in step.losses.items()}, **step.statistics}
        if step.pseudo_labels:
            kept, known = batch.unlabeled(step.pseudo_labels.mask), true_labels != NO_LABEL
            right = batch.unlabeled(step.pseudo_labels.labels) == true_labels
            counted = (torch.ones_like(kept), kept, known, kept & known, kept & right)
            values |= dict(zip(_COUNTS, torch.stack(counted).sum((1, 2), dtype=torch.float32), strict=True))
        # A copy: a statistic may be a buffer, which the next step changes before this is read.
        self._pending.append((list(values), torch.stack([value.float() for value in values.values()])))
        self._step_ended = time.perf_counter()

    def read(self) -> None:
        """Wait for the steps since the last reading, and share the time that has passed among them."""
        for names, values in self._pending:
            self._totals.update(dict(zip(names, values.tolist(), strict=True)))
        now = time.perf_counter()
        self.step_seconds += [(now - self._read_at) / len(self._pending) for _ in self._pending]
        self._read_at = self._step_ended = now
        self._pending.clear()

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self._totals["loss"])

    def summary(self) -> dict[str, float | None]:
        """Means over the steps so far. A rate is None where no image could count towards it."""
        totals = self._totals
        return {name: total / len(self.step_seconds) for name, total in totals.items() if name not in _COUNTS} | {
            "keep_rate": _percent(totals["kept"], totals["images"]),
            "pl_accuracy": _percent(totals["kept_right"], totals["kept_known"]),
            "edu": _percent(totals["kept_right"], totals["known"]),
        }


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


def log_run_summary(
    cfg: Config,
    dataset: Dataset,
    title: str,
    engine: str,
    device: torch.device,
    steps: int,
    departures: Collection[str],
) -> None:
    split, loader = dataset.split, cfg.DATALOADER.TRAIN_X
    target = ", ".join(dataset.targets) or ("the test images" if dataset.test else "no target")
    logger.info(
        f"{title} on {cfg.DATASET.NAME}: {', '.join(dataset.sources)} -> {target}, "
        f"{len(dataset.class_names)} classes, seed {cfg.SEED}\n"
        f"Split: {len(split.labeled):,} labeled, {len(split.unlabeled):,} unlabeled "
        f"({split.origin}, {split.digest[:12]}); {len(dataset.val):,} held out\n"
        f"Engine: {engine}, {cfg.TRAIN.PRECISION} on {device_name(device)}; {steps:,} steps"
    )
    if cfg.DATASET.PROTOCOL == "own":
        groups = "pool the sources" if loader.SAMPLER == "RandomSampler" else "have a group for each source"
        logger.info(f"Batches {groups}, and draw the classes {'equally' if loader.BALANCED else 'as they come'}.")
    if cfg.INPUT.VALUE_RANGE:
        logger.info("Deep images are scaled from {:g}, which is black, to {:g}.".format(*cfg.INPUT.VALUE_RANGE))
    if departures:
        logger.info(f"Not at the paper's settings: {join_names(departures, 12)}")
    if steps < _FEW_STEPS and not cfg.TRAIN.MAX_STEPS:
        logger.warning(f"{steps} steps are few. Raise OPTIM.MAX_EPOCH.")
