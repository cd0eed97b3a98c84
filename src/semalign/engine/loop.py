"""Taking steps. Batches, generators and rates are functions of the step, so its number is the whole position."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from semalign.engine import runtime
from semalign.engine.batches import Batches
from semalign.engine.meter import EpochMeter
from semalign.engine.optimization import BACKBONE, Optimizers
from semalign.engine.timeline import Timeline
from semalign.methods import Batch, Method


class Loop:
    def __init__(self, method: Method, optimizers: Optimizers, batches: Batches, timeline: Timeline, seed: int) -> None:
        self.method, self.optimizers, self.batches, self.timeline = method, optimizers, batches, timeline
        self._seed = seed
        self.step = 0  # the number that have been taken
        self.meter = EpochMeter()  # of the epoch under way
        self.history: list[dict[str, Any]] = []  # of the finished epochs
        self.step_seconds: list[float] = []  # likewise

    @property
    def epoch(self) -> int:
        return self.timeline.epoch_of(self.step)

    @property
    def is_finished(self) -> bool:
        return self.step == self.timeline.steps

    def rest_of_epoch(self) -> Iterator[int]:
        """Take its steps one by one, and give the number that it has had so far. Then enter it in the history."""
        epoch, method = self.epoch, self.method
        steps = self.timeline.steps_of(epoch)
        method.train()
        if self.step == steps.start:
            runtime.seed_globals(runtime.stream_seed(self._seed, epoch, "before the epoch"))
            method.before_epoch(self.batches.labeled_pass(epoch, self.step))
        self.meter.restart_clock()
        batches = self.batches.of_epoch(epoch, range(self.step, steps.stop), skipped=self.step - steps.start)
        while self.step < steps.stop:
            self._take_step(batches)
            yield self.step - steps.start
        self._close_epoch(epoch)

    def _take_step(self, batches: Iterator[tuple[Batch, Tensor]]) -> None:
        """Nothing of it outlives the call: the scraps of a spent graph would cut up the memory that it has freed."""
        runtime.seed_globals(runtime.stream_seed(self._seed, self.step, "globals"))
        batch, true_labels = next(batches)
        self.meter.data_arrived()
        self.optimizers.set_rates(self.step, self.timeline)
        outcome = self.method.step(batch)
        loss = torch.stack(list(outcome.losses.values())).sum()
        self.optimizers.minimize(loss)
        with torch.no_grad():
            self.method.after_step(batch)
        self.meter.add(batch, outcome, loss, true_labels)
        self.step += 1

    def _close_epoch(self, epoch: int) -> None:
        self.meter.read()
        rate = self.optimizers.schedules[BACKBONE].rate(self.timeline.steps_of(epoch).start, self.timeline)
        seconds = self.meter.step_seconds
        self.history.append({"epoch": epoch + 1, **self.meter.summary(), "lr": rate, "seconds": sum(seconds)})
        self.step_seconds += seconds
        self.meter = EpochMeter()

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": len(self.history),
            "step": self.step,
            "method": self.method.state_dict(),
            "optimizers": self.optimizers.state_dict(),
            "history": self.history,
            "step_seconds": self.step_seconds,
            "epoch_so_far": self.meter.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        unstored = self.method.state_dict() if state.get("lacks_epoch_state") else {}  # `before_epoch` sets it again
        self.method.load_state_dict(unstored | state["method"])
        self.optimizers.load_state_dict(state["optimizers"])
        self.step, self.history, self.step_seconds = state["step"], state["history"], state["step_seconds"]
        self.meter = EpochMeter(state["epoch_so_far"])
