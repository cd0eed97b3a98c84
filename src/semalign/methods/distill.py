"""A small network learns a fitted model's probabilities (Hinton et al., 2015), on weak and strong views."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from semalign.config.option import Option, without
from semalign.errors import SemAlignError
from semalign.methods.base import Method, classifier_option
from semalign.methods.step import Batch, RunSize, Step


class Distill(Method):
    options = without(Method.options, "CONF_THRE") | {
        "CLASSIFIER": classifier_option("stochastic"),
        "PROBABILITIES": Option("", "the teacher's, as `fit --distill` writes them", is_location=True),
    }

    def before_training(self, size: RunSize) -> None:
        try:
            with np.load(Path(self.settings.PROBABILITIES).expanduser()) as stored:
                classes, rows = list(stored["classes"]), dict(zip(stored["digests"], stored["rows"], strict=True))
                self._teacher = json.loads(str(stored["teacher"])) if "teacher" in stored else None
        except (OSError, ValueError, KeyError, TypeError):
            raise SemAlignError(
                "Distill needs a teacher's PROBABILITIES. Start it by `semalign fit --distill`."
            ) from None
        # A teacher that knows other images may know those that this run is scored on.
        if classes != self.class_names or rows.keys() != set(size.digests):
            raise SemAlignError(f"{self.settings.PROBABILITIES} is for other images or classes than this run's.")
        self.targets = nn.Buffer(torch.from_numpy(np.stack([rows[each] for each in size.digests])), persistent=False)

    def result_entries(self) -> dict[str, Any]:
        return {"teacher": self._teacher} if self._teacher else {}

    def step(self, batch: Batch) -> Step:
        targets = self.targets[batch.indices].flatten(0, 1)

        def loss_on(view: torch.Tensor) -> torch.Tensor:
            return batch.scale * F.cross_entropy(self.sampled_logits(self.features(view)).flatten(0, 1), targets)

        return Step(self.settled({"weak": loss_on(batch.weak)}) | {"strong": loss_on(batch.strong)})
