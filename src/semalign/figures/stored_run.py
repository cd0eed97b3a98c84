"""A run folder, opened to be looked at."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from semalign.config.tree import Settings
from semalign.data.dataset import Item
from semalign.data.readers import Reader
from semalign.engine.stored_model import StoredModel
from semalign.methods.lookup import shipped_methods


class StoredRun(StoredModel):
    def __init__(self, path: Path, given: Settings, read: Reader) -> None:
        super().__init__(path, given, read)
        self.result: dict[str, Any] = self.run.result_json or {}
        self.name: str = self.result.get("label") or self.cfg.LABEL or self.run.record.identity["TRAINER.NAME"]
        self.history: list[dict[str, Any]] = self.checkpoint["history"]

    @property
    def is_a_fit(self) -> bool:
        return self.classifier.doubt is not None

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
