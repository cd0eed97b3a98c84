"""Scoring a classifier on labeled images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from yacs.config import CfgNode

from semalign.data.copies import pictures_in
from semalign.data.dataset import Dataset, Item
from semalign.data.store import ImageStore
from semalign.errors import some
from semalign.files import digest_of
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


def reported_images(dataset: Dataset, cfg: CfgNode) -> tuple[list[Item], str]:
    """The images behind the headline accuracy, and their name; or none, and the reason."""
    if (dataset.test or dataset.copies.trained_on) and cfg.TEST.SPLIT == "test":
        name = ", ".join(dataset.targets) or "the test images"
        if dataset.copies.trained_on:
            name += f", less {len(dataset.copies.trained_on):,} that the model trained on"
        return dataset.test, name
    if dataset.val:
        return dataset.val, "held-out source images"
    return [], "nothing: there is no target, and no class has enough labels to hold out DATASET.VAL_PERCENT of them"


def scored_on(dataset: Dataset, cfg: CfgNode) -> dict[str, Any]:
    """All that a finished model's scores depend on. A result stands for as long as this does."""
    parts = [sorted((dataset.digests[item.path], item.label) for item in part) for part in (dataset.test, dataset.val)]
    return {"images": len(reported_images(dataset, cfg)[0]), "sha256": digest_of([parts, dataset.content])}


def find_caveats(scores: Scores, items: list[Item], dataset: Dataset) -> dict[str, Any]:
    """What an accuracy alone would hide. Each is logged too."""
    names, present = dataset.class_names, set(scores.labels.tolist())
    if unscored := [name for label, name in enumerate(names) if label not in present]:
        logger.warning(f"The score has no image of class {some(unscored, 20)}.")
    trained = pictures_in(dataset.train, dataset.digests)
    if copies := sum(dataset.digests[item.path] in trained for item in items):
        say = logger.info if dataset.is_benchmark else logger.warning
        say(f"{copies:,} of the {len(items):,} scored images are copies of training images, which this protocol keeps.")
    return {"unscored_classes": unscored, "scored_copies": copies, "predicts_only": only_prediction(scores, names)}


def only_prediction(scores: Scores, class_names: Sequence[str]) -> str | None:
    """The one class that the model gives to images of several classes, if it has come to that."""
    guesses = scores.logits.argmax(1).unique()
    if len(guesses) > 1 or len(scores.labels.unique()) < 2:
        return None
    logger.warning(f"The model predicts one class, {class_names[guesses[0]]!r}, for all {len(scores.labels):,} images.")
    return class_names[guesses[0]]


def log_scores(scores: Scores, class_names: Sequence[str], per_class: bool) -> None:
    """In the form that Dassl's parse_test_res.py reads."""
    logger.info(
        f"=> result\n* total: {len(scores.labels):,}\n* correct: {int(scores.right.sum()):,}\n"
        f"* accuracy: {scores.accuracy:.1f}%\n* error: {100 - scores.accuracy:.1f}%"
    )
    if per_class:
        for name, accuracy in scores.per_class(class_names).items():
            logger.info(f"* class {name!r}: {accuracy:.1f}%")
