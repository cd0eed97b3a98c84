"""A run's steps, and the epochs that they fall in. Both count from 0."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Timeline:
    epoch_steps: int
    steps: int

    @property
    def epochs(self) -> int:
        return math.ceil(self.steps / self.epoch_steps)

    def epoch_of(self, step: int) -> int:
        return step // self.epoch_steps

    def steps_of(self, epoch: int) -> range:
        return range(epoch * self.epoch_steps, min((epoch + 1) * self.epoch_steps, self.steps))
