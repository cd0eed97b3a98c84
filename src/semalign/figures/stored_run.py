"""A run folder, opened to be looked at."""

import random
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from semalign.config.tree import Settings
from semalign.data.dataset import Item
from semalign.engine.evaluation import Scores
from semalign.engine.run_folder import read_result
from semalign.engine.stored_model import StoredModel
from semalign.engine.unseen import Reader
from semalign.methods.lookup import shipped_methods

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

    @property
    def method_settings(self) -> Mapping[str, Any]:
        """The one trainer's node that a run stores."""
        return next((node for node in self.cfg.TRAINER.values() if isinstance(node, Mapping)), {})

    def prototypes(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for method in shipped_methods().values():
            found |= method.page_prototypes(
                self.method_settings, self.checkpoint["method"], self.classifier.backbone.width
            )
        return found
