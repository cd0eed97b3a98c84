"""The training loop: it takes optimisation steps, and keeps the state that a checkpoint stores.

Batches, random generators and learning rates are all functions of the step number, so that number is all that a
resumed run needs to know of them. The loop reads no config; `trainer.build_loop` assembles it from one.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from semalign.methods import Batch, Method
from semalign.training.batches import Batches
from semalign.training.logging import EpochMeter
from semalign.training.optim import BACKBONE_NODE, Optimizers, Timeline
from semalign.utils.seeding import derive_seed, seed_everything


class Loop:
    """Trains a method step by step. Its `state_dict` holds all that is needed to resume from the current step.

    Attributes:
        method: The method that is trained.
        optimizers: Its optimisers and learning-rate schedules.
        batches: The source of its batches.
        timeline: The run's steps and epochs.
        step: The number of steps taken so far.
        meter: The metrics of the current epoch.
        history: The metrics of each finished epoch, as result.json stores them.
        step_seconds: The duration of each step of the finished epochs.
    """

    def __init__(self, method: Method, optimizers: Optimizers, batches: Batches, timeline: Timeline, seed: int) -> None:
        self.method = method
        self.optimizers = optimizers
        self.batches = batches
        self.timeline = timeline
        self._seed = seed
        self.step = 0
        self.meter = EpochMeter()
        self.history: list[dict[str, Any]] = []
        self.step_seconds: list[float] = []

    @property
    def epoch(self) -> int:
        """Return the epoch that the next step belongs to, counted from 0."""
        return self.timeline.epoch_of(self.step)

    @property
    def is_finished(self) -> bool:
        """Return whether all the run's steps have been taken."""
        return self.step == self.timeline.steps

    def rest_of_epoch(self) -> Iterator[int]:
        """Take the current epoch's remaining steps, and add the epoch to `history` when the iterator is exhausted.

        Yields:
            After each step, the number of steps that this epoch has had so far.
        """
        epoch = self.epoch
        steps = self.timeline.steps_of(epoch)
        self.method.train()
        if self.step == steps.start:
            seed_everything(derive_seed(self._seed, epoch, "before the epoch"))
            self.method.before_epoch(self.batches.labeled_pass(epoch, self.step))
        self.meter.restart_clock()
        batches = self.batches.for_epoch(epoch, range(self.step, steps.stop), skipped=self.step - steps.start)
        while self.step < steps.stop:
            self._take_step(batches)
            yield self.step - steps.start
        self._finish_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the training state, under its keys in a checkpoint. "epoch_so_far" is None between epochs."""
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
        """Restore the training state from a checkpoint's content."""
        # An older checkpoint lacks the state that `before_epoch` computes. It is computed again, so any value will do.
        placeholders = self.method.state_dict() if state.get("lacks_epoch_state") else {}
        self.method.load_state_dict(placeholders | state["method"])
        self.optimizers.load_state_dict(state["optimizers"])
        self.step = state["step"]
        self.history = state["history"]
        self.step_seconds = state["step_seconds"]
        self.meter = EpochMeter(state["epoch_so_far"])

    def _take_step(self, batches: Iterator[tuple[Batch, Tensor]]) -> None:
        """Take one step. Keep no tensor after this call: leftovers of the autograd graph would fragment the heap."""
        seed_everything(derive_seed(self._seed, self.step, "globals"))
        batch, true_labels = next(batches)
        self.meter.record_data_time()
        self.optimizers.set_learning_rates(self.step, self.timeline)
        output = self.method.step(batch)
        loss = torch.stack(list(output.losses.values())).sum()
        self.optimizers.minimize(loss)
        with torch.no_grad():
            self.method.after_step(batch)
        self.meter.add(batch, output, loss, true_labels)
        self.step += 1

    def _finish_epoch(self, epoch: int) -> None:
        self.meter.read()
        first_step = self.timeline.steps_of(epoch).start
        learning_rate = self.optimizers.schedules[BACKBONE_NODE].learning_rate(first_step, self.timeline)
        seconds = self.meter.step_seconds
        self.history.append({"epoch": epoch + 1, **self.meter.summary(), "lr": learning_rate, "seconds": sum(seconds)})
        self.step_seconds += seconds
        self.meter = EpochMeter()
