"""The mean of a run's last classifiers, which is steadier than the very last."""

import math

import torch

from semalign.models.classifier import Classifier


class WeightAverage:
    """Averages BatchNorm's running statistics too, so it needs no pass of its own. Training never sees it."""

    def __init__(self, share: float, total_steps: int) -> None:
        self._skipped = total_steps - math.ceil(share * total_steps)
        self.classifier: Classifier | None = None

    def covers(self, step: int) -> bool:
        return step > self._skipped

    @torch.no_grad()
    def add(self, latest: Classifier, step: int) -> None:
        """Steps count from 1."""
        if self.classifier is None:
            self.classifier = Classifier.restore(latest.description(), latest.state_dict()).to(latest.weight.device)
        for mean, tensor in zip(self.classifier.state_dict().values(), latest.state_dict().values(), strict=True):
            if mean.is_floating_point():
                mean.lerp_(tensor, 1 / (step - self._skipped))
