"""Dassl's schedules, and one that falls with every step. A rate is a function of the step, so none has a state."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from semalign.engine.timeline import Timeline


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """docs/config.md explains each field, under OPTIM."""

    lr: float
    lr_scheduler: str
    max_epoch: int
    stepsize: Sequence[int]
    gamma: float
    warmup_epoch: int
    warmup_type: str
    warmup_cons_lr: float
    warmup_min_lr: float

    @classmethod
    def from_node(cls, node: Mapping[str, Any]) -> "Schedule":
        return cls(**{field.name: node[field.name.upper()] for field in fields(cls)})

    def rate(self, step: int, timeline: Timeline) -> float:
        warmup = max(0, self.warmup_epoch)
        if self.lr_scheduler != "cosine_steps":
            epoch = timeline.epoch_of(step)
            return self._warming(epoch / warmup) if epoch < warmup else self._by_epoch(epoch - warmup)
        warmup *= timeline.epoch_steps
        return self._warming(step / warmup) if step < warmup else self._cosine(step - warmup, timeline.steps - warmup)

    def _warming(self, share: float) -> float:
        if self.warmup_type == "constant":
            return self.warmup_cons_lr
        return self.lr * share if share else self.warmup_min_lr

    def _cosine(self, position: int, length: int) -> float:
        return self.lr * (1 + math.cos(math.pi * position / length)) / 2

    def _by_epoch(self, epoch: int) -> float:
        if self.lr_scheduler == "cosine":
            return self._cosine(epoch, self.max_epoch)
        if self.lr_scheduler == "multi_step":
            return self.lr * self.gamma ** sum(0 <= milestone <= epoch for milestone in self.stepsize)
        period = self.stepsize[-1] if self.stepsize and self.stepsize[-1] > 0 else self.max_epoch
        return self.lr * self.gamma ** (epoch // period)
