"""Scoring a classifier on labeled images."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from semalign.data.dataset import Item
from semalign.data.store import ImageStore
from semalign.log import logger
from semalign.models.classifier import Classifier


@dataclass(frozen=True)
class Scores:
    features: Tensor
    logits: Tensor
    labels: Tensor

    @property
    def right(self) -> Tensor:
        return self.logits.argmax(1) == self.labels

    @property
    def accuracy(self) -> float:
        return 100 * int(self.right.sum()) / len(self.labels)

    def per_class(self, class_names: Sequence[str]) -> dict[str, float]:
        right = {name: self.right[self.labels == label] for label, name in enumerate(class_names)}
        return {name: 100 * int(flags.sum()) / len(flags) for name, flags in right.items() if len(flags)}


@torch.no_grad()
def score(classifier: Classifier, store: ImageStore, items: Sequence[Item], batch_size: int) -> Scores:
    classifier.eval()
    starts = tqdm(range(0, len(items), batch_size), desc="Evaluating", leave=False, disable=None)
    features = torch.cat([classifier.backbone(store.load(items[start : start + batch_size])) for start in starts])
    return Scores(features.cpu(), classifier.logits_of(features).cpu(), torch.tensor([item.label for item in items]))


def log_scores(scores: Scores, class_names: Sequence[str], per_class: bool) -> None:
    """In the form that Dassl's parse_test_res.py reads."""
    logger.info(
        f"=> result\n* total: {len(scores.labels):,}\n* correct: {int(scores.right.sum()):,}\n"
        f"* accuracy: {scores.accuracy:.1f}%\n* error: {100 - scores.accuracy:.1f}%"
    )
    if per_class:
        for name, accuracy in scores.per_class(class_names).items():
            logger.info(f"* class {name!r}: {accuracy:.1f}%")
