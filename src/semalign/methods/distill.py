"""Knowledge distillation (Hinton et al., 2015) of a model from `semalign fit` into a small network."""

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
    """Trains a student to predict a teacher's stored class probabilities, from both the weak and the strong view."""

    options = without(Method.options, "CONF_THRE") | {
        "CLASSIFIER": classifier_option("stochastic"),
        "PROBABILITIES": Option(
            "",
            "The file of the teacher's class probabilities, which `semalign fit --distill` writes.",
            is_location=True,
        ),
    }

    def before_training(self, size: RunSize) -> None:
        """Load the teacher's probabilities, and refuse them unless they are for this run's images and classes."""
        try:
            with np.load(Path(self.settings.PROBABILITIES).expanduser()) as stored:
                classes = list(stored["classes"])
                rows = dict(zip(stored["digests"], stored["rows"], strict=True))
                self._teacher = json.loads(str(stored["teacher"])) if "teacher" in stored else None
        except (OSError, ValueError, KeyError, TypeError):
            raise SemAlignError(
                "Distill needs a readable file of the teacher's probabilities in TRAINER.DISTILL.PROBABILITIES.\n"
                "Run `semalign fit ROOT --distill BACKBONE`, which writes that file and trains the student."
            ) from None
        # Prevent data leakage: a teacher that was fitted on other images may have seen this run's test images.
        if classes != self.class_names or rows.keys() != set(size.digests):
            raise SemAlignError(
                f"{self.settings.PROBABILITIES} is for other images or classes than this run's.\n"
                "Run `semalign fit ROOT --distill BACKBONE` on this run's data, which writes a file that matches."
            )
        self.targets = nn.Buffer(torch.from_numpy(np.stack([rows[each] for each in size.digests])), persistent=False)

    def result_entries(self) -> dict[str, Any]:
        """Return the teacher's description for result.json, if the file of probabilities has one."""
        return {"teacher": self._teacher} if self._teacher else {}

    def step(self, batch: Batch) -> Step:
        """Return the cross-entropy against the teacher's probabilities, on the weak and on the strong view."""
        targets = self.targets[batch.indices].flatten(0, 1)

        def loss_on(view: torch.Tensor) -> torch.Tensor:
            return batch.scale * F.cross_entropy(self.sampled_logits(self.features(view)).flatten(0, 1), targets)

        return Step(self.settled({"weak": loss_on(batch.weak)}) | {"strong": loss_on(batch.strong)})
