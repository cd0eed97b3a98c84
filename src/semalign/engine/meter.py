"""An epoch's losses, pseudo-label measures and times, gathered without waiting for the GPU."""

import math
import time
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from semalign.data.dataset import NO_LABEL
from semalign.methods import Batch, Step

_COUNTS = ("images", "kept", "known", "kept_known", "kept_right")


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
