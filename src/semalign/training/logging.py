"""What a training run reports: its opening summary, its per-epoch metrics, the progress bar and TensorBoard."""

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
from semalign.errors import count_of, join_names
from semalign.methods import Batch, Step
from semalign.training.optim import Timeline
from semalign.utils.devices import device_name
from semalign.utils.log import logger

# Counts of unlabeled images, under the names that checkpoints store: all of them, those whose pseudo-label passed the
# threshold, those whose true label is known, those that are both, and those whose kept pseudo-label is correct.
_PSEUDO_LABEL_COUNTS = ("images", "kept", "known", "kept_known", "kept_right")
_LOGGED_METRICS = ("loss", "keep_rate", "pl_accuracy", "edu")
_MIN_ADVISED_STEPS = 100


def log_run_summary(
    cfg: Config,
    dataset: Dataset,
    title: str,
    engine: str,
    device: torch.device,
    steps: int,
    overrides: Collection[str],
) -> None:
    """Log the task, the split, the engine and any unusual settings, before a run's first step.

    Args:
        cfg: The run's config, with no `auto` left.
        dataset: Its dataset.
        title: The method's name.
        engine: "builtin" or "dassl".
        device: The device that it trains on.
        steps: The total number of steps.
        overrides: The keys whose values differ from the paper's.
    """
    split = dataset.split
    target = ", ".join(dataset.targets) or ("the test images" if dataset.test else "no target")
    logger.info(
        f"{title} on {cfg.DATASET.NAME}: {', '.join(dataset.sources)} -> {target}, "
        f"{len(dataset.class_names)} classes, seed {cfg.SEED}\n"
        f"Split: {len(split.labeled):,} labeled, {len(split.unlabeled):,} unlabeled "
        f"({split.origin}, {split.digest[:12]}); {len(dataset.val):,} held out\n"
        f"Engine: {engine}, {cfg.TRAIN.PRECISION} on {device_name(device)}; {count_of(steps, 'step')}"
    )
    if cfg.DATASET.PROTOCOL == "own":
        loader = cfg.DATALOADER.TRAIN_X
        is_pooled = loader.SAMPLER == "RandomSampler"
        grouping = "pool the source domains" if is_pooled else "have a BatchNorm group for each source domain"
        sampling = "equally often" if loader.BALANCED else "in proportion to their sizes"
        logger.info(f"Batches {grouping}, and sample the classes {sampling}.")
    if cfg.INPUT.VALUE_RANGE:
        black, white = cfg.INPUT.VALUE_RANGE
        logger.info(f"High-bit-depth images are scaled so that {black:g} is black and {white:g} is white.")
    if overrides:
        logger.info(f"These settings differ from the paper's: {join_names(overrides, 12)}.")
    if steps < _MIN_ADVISED_STEPS and not cfg.TRAIN.MAX_STEPS:
        logger.warning(f"This run has only {count_of(steps, 'step')}, which may be too few. Raise OPTIM.MAX_EPOCH.")


class EpochMeter:
    """Accumulates one epoch's losses, pseudo-label metrics and step times, without waiting for the GPU in each step.

    `add` only queues a step's values on their device. `read` fetches all that are queued, and waits for the GPU.

    Args:
        state: The result of `state_dict`, to resume an epoch.

    Attributes:
        step_seconds: The duration of each step that has been read.
        data_seconds: How long each step waited for its batch.
    """

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        state = state or {}
        self.step_seconds: list[float] = state.get("step_seconds", [])
        self.data_seconds: list[float] = state.get("data_seconds", [])
        self._totals: Counter[str] = Counter(state.get("totals"))
        self._pending: list[tuple[list[str], Tensor]] = []
        self.restart_clock()

    def state_dict(self) -> dict[str, Any] | None:
        """Return the totals and times of the steps that have been read, or None if there are none."""
        state = {"step_seconds": self.step_seconds, "data_seconds": self.data_seconds, "totals": dict(self._totals)}
        return state if self.step_seconds else None

    def restart_clock(self) -> None:
        """Leave the time since the last `read` out of the step times, as after saving a checkpoint."""
        self._read_at = self._step_ended = time.perf_counter()

    def record_data_time(self) -> None:
        """Record how long the current step has waited for its batch. Call this when the batch arrives."""
        self.data_seconds.append(time.perf_counter() - self._step_ended)

    @torch.no_grad()
    def add(self, batch: Batch, step: Step, loss: Tensor, true_labels: Tensor) -> None:
        """Queue one step's values.

        Args:
            batch: The step's batch.
            step: What the method returned for it.
            loss: The total loss, a scalar.
            true_labels: The true labels of the unlabeled images, (groups, unlabeled images); NO_LABEL where unknown.
        """
        values = {"loss": loss, **{f"loss_{name}": term for name, term in step.losses.items()}, **step.statistics}
        if step.pseudo_labels:
            kept = batch.unlabeled(step.pseudo_labels.mask)
            known = true_labels != NO_LABEL
            correct = batch.unlabeled(step.pseudo_labels.labels) == true_labels
            masks = torch.stack([torch.ones_like(kept), kept, known, kept & known, kept & correct])
            values |= dict(zip(_PSEUDO_LABEL_COUNTS, masks.sum((1, 2), dtype=torch.float32), strict=True))
        # Stacking makes a copy. A statistic may be a buffer, which the next step changes before this is read.
        self._pending.append((list(values), torch.stack([value.float() for value in values.values()])))
        self._step_ended = time.perf_counter()

    def read(self) -> None:
        """Wait for the queued steps, add their values to the totals, and divide the elapsed time equally among them."""
        for names, values in self._pending:
            self._totals.update(dict(zip(names, values.tolist(), strict=True)))
        now = time.perf_counter()
        self.step_seconds += [(now - self._read_at) / len(self._pending) for _ in self._pending]
        self._read_at = self._step_ended = now
        self._pending.clear()

    @property
    def is_finite(self) -> bool:
        """Return whether the loss was finite in every step that has been read."""
        return math.isfinite(self._totals["loss"])

    def summary(self) -> dict[str, float | None]:
        """Return the mean of each loss and statistic over the steps that have been read, and the pseudo-label metrics.

        Those are `keep_rate`, `pl_accuracy` (pseudo-label accuracy) and `edu` (effective data utilisation), in percent,
        as docs/method.md defines them. Each is None if no image counts towards it.
        """
        totals, steps = self._totals, len(self.step_seconds)
        means = {name: total / steps for name, total in totals.items() if name not in _PSEUDO_LABEL_COUNTS}
        return means | {
            "keep_rate": _percent(totals["kept"], totals["images"]),
            "pl_accuracy": _percent(totals["kept_right"], totals["kept_known"]),
            "edu": _percent(totals["kept_right"], totals["known"]),
        }


class Progress:
    """Shows a run's progress in a progress bar, in the log and in TensorBoard.

    Args:
        folder: The run folder. TensorBoard's files go into its tensorboard/.
        timeline: The run's steps and epochs.
        steps_done: The number of steps already taken, if the run is resumed.
    """

    def __init__(self, folder: Path, timeline: Timeline, steps_done: int) -> None:
        self._timeline = timeline
        self._steps_done = steps_done
        self._bar = tqdm(total=timeline.steps, initial=steps_done, unit="step", leave=False, disable=None)
        # purge_step hides what an interrupted run wrote after its last checkpoint.
        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=steps_done + 1)

    def advance(self) -> None:
        """Count one more finished step."""
        self._steps_done += 1
        self._bar.update()

    def report(self, epoch: int, meter: EpochMeter) -> None:
        """Log a progress line in Dassl's form, and write to TensorBoard. The values are means over the epoch so far."""
        summary = meter.summary()
        step_seconds, data_seconds = meter.step_seconds, meter.data_seconds
        epochs, epoch_steps = self._timeline.epochs, len(self._timeline.steps_of(epoch))
        metrics = " ".join(f"{name} {summary[name]:.4g}" for name in _LOGGED_METRICS if summary[name] is not None)
        eta = tqdm.format_interval(statistics.median(step_seconds) * (self._timeline.steps - self._steps_done))
        logger.info(
            f"epoch [{epoch + 1}/{epochs}] batch [{len(step_seconds)}/{epoch_steps}] "
            f"time {step_seconds[-1]:.4f} ({statistics.fmean(step_seconds):.4f}) "
            f"data {data_seconds[-1]:.4f} ({statistics.fmean(data_seconds):.4f}) "
            f"{metrics} eta {eta}"
        )
        self._bar.set_description(f"Epoch {epoch + 1}/{epochs}")
        self.write_scalars("train", summary)

    def write_scalars(self, section: str, values: Mapping[str, float | None]) -> None:
        """Write each value that is not None to TensorBoard as `section/name`, at the current step."""
        for name, value in values.items():
            if value is not None:
                self._writer.add_scalar(f"{section}/{name}", value, self._steps_done)

    def close(self) -> None:
        """Remove the progress bar, and flush and close TensorBoard's file."""
        self._bar.close()
        self._writer.close()


def _percent(count: float, total: float) -> float | None:
    return 100 * count / total if total else None
