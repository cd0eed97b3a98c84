"""A run folder, opened to be looked at."""

import random
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from yacs.config import CfgNode

from semalign.config.tree import Settings, flatten, frozen
from semalign.data.dataset import Dataset, Item
from semalign.engine.builtin import pixels_for
from semalign.engine.checkpoint import read_checkpoint
from semalign.engine.evaluation import Scores, reported_images, score
from semalign.engine.run_folder import RunFolder, read_result
from semalign.engine.runtime import choose_device
from semalign.models.classifier import Classifier
from semalign.models.prototypes import Prototypes

_MOST_IMAGES = 20_000


class StoredRun:
    def __init__(self, path: Path, overrides: Settings, read_dataset: Callable[[CfgNode], Dataset]) -> None:
        folder = RunFolder(path)
        self.cfg = frozen(folder.settings() | overrides)
        self.result: dict[str, Any] = read_result(folder.result) if folder.result.exists() else {}
        self.name: str = self.result.get("label") or self.cfg.LABEL or self.cfg.TRAINER.NAME
        checkpoint = read_checkpoint(folder.path)
        self.history: list[dict[str, Any]] = checkpoint["history"]
        self._method_state = {
            key: value for key, value in checkpoint["method"].items() if key.startswith("prototypes.")
        }
        self.classifier = Classifier.restore(checkpoint["model"], checkpoint["weights"])
        self.classifier.to(choose_device(self.cfg.USE_CUDA))
        self.pixels = pixels_for(self.classifier, read_dataset(self.cfg), self.cfg)
        self.dataset = self.pixels.dataset
        items, self.evaluated_on = reported_images(self.dataset, self.cfg)
        self.items = random.Random(0).sample(items, _MOST_IMAGES) if len(items) > _MOST_IMAGES else items

    @cached_property
    def scores(self) -> Scores:
        """Of `items`: the images behind the run's accuracy."""
        return score(self.classifier, self.pixels.evaluation, self.items, self.cfg.DATALOADER.TEST.BATCH_SIZE)

    def load(self, items: list[Item]) -> Tensor:
        """Held-out or target images, as the model sees them."""
        return self.pixels.evaluation.load(items)

    def setting(self, name: str) -> Any:
        """One of the method's own, or None if it has none of that name."""
        settings = flatten(self.cfg.TRAINER)
        return next((value for key, value in settings.items() if key.partition(".")[2] == name), None)

    @torch.no_grad()
    def prototypes(self) -> tuple[Tensor, Tensor] | None:
        """Before and after the refinement, if the method has any."""
        state = {key.removeprefix("prototypes."): value for key, value in self._method_state.items()}
        if "embeddings" not in state:
            return None
        alpha = self.setting("RFR_ALPHA") if self.setting("APPLY_ORTH") else 1
        width = self.classifier.backbone.width
        prototypes = Prototypes(state["embeddings"], width, alpha=alpha, reduction=self.setting("RFR_REDUCTION"))
        prototypes.load_state_dict(state)
        return prototypes.embeddings, prototypes()
