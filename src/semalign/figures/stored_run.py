"""A run folder, opened to be looked at."""

import random
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from semalign.config.tree import Settings, flatten
from semalign.data.dataset import Item
from semalign.engine.evaluation import Scores
from semalign.engine.run_folder import read_result
from semalign.engine.stored_model import StoredModel
from semalign.engine.unseen import Reader
from semalign.models.prototypes import Prototypes

_MOST_IMAGES = 20_000


class StoredRun(StoredModel):
    def __init__(self, path: Path, given: Settings, read: Reader) -> None:
        super().__init__(path, given, read)
        folder = self.run.folder
        self.result: dict[str, Any] = read_result(folder.result) if folder.result.exists() else {}
        self.name: str = self.result.get("label") or self.cfg.LABEL or self.run.identity["TRAINER.NAME"]
        self.history: list[dict[str, Any]] = self.checkpoint["history"]
        if len(self.items) > _MOST_IMAGES:
            self.items = random.Random(0).sample(self.items, _MOST_IMAGES)

    @cached_property
    def scores(self) -> Scores:
        """Of `items`: the images behind the run's accuracy."""
        return self.score(self.items)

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
        tensors = self.checkpoint["method"].items()
        state = {key.removeprefix("prototypes."): value for key, value in tensors if key.startswith("prototypes.")}
        if "embeddings" not in state:
            return None
        alpha = self.setting("RFR_ALPHA") if self.setting("APPLY_ORTH") else 1
        width = self.classifier.backbone.width
        prototypes = Prototypes(state["embeddings"], width, alpha=alpha, reduction=self.setting("RFR_REDUCTION"))
        prototypes.load_state_dict(state)
        return prototypes.embeddings, prototypes()
