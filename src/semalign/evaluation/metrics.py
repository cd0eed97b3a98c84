"""Scoring a classifier on labeled images."""

import itertools
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from scipy import stats
from torch import Tensor
from tqdm import tqdm

from semalign.data.dataset import Item
from semalign.data.loading.store import ImageStore
from semalign.models.classifier import Classifier
from semalign.utils.log import logger

Group = TypeVar("Group")


@dataclass(frozen=True)
class Scores:
    features: Tensor
    logits: Tensor
    labels: Tensor

    @classmethod
    @torch.no_grad()
    def of(cls, classifier: Classifier, features: Tensor, items: Sequence[Item]) -> "Scores":
        logits = classifier.logits_of(features.to(classifier.weight.device))
        return cls(features.cpu(), logits.cpu(), torch.tensor([item.label for item in items]))

    @property
    def right(self) -> Tensor:
        return self.logits.argmax(1) == self.labels

    @property
    def accuracy(self) -> float:
        return 100 * int(self.right.sum()) / len(self.labels)

    @property
    def balanced_accuracy(self) -> float:
        """The mean over the classes that have images."""
        labels = self.labels.tolist()
        return statistics.fmean(self.by_group(labels, sorted(set(labels))).values())

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's, at 95%: for new images that are drawn as these were."""
        low, high = stats.binomtest(int(self.right.sum()), len(self.labels)).proportion_ci(method="wilson")
        return 100 * float(low), 100 * float(high)

    def confusions(self) -> list[tuple[tuple[int, int], int]]:
        """Each true and wrongly predicted class with its count, the most frequent first."""
        pairs = zip(self.labels.tolist(), self.logits.argmax(1).tolist(), strict=True)
        return Counter(sorted(pair for pair in pairs if pair[0] != pair[1])).most_common()

    def per_class(self, class_names: Sequence[str]) -> dict[str, float]:
        return self.by_group([class_names[label] for label in self.labels.tolist()], class_names)

    def by_group(self, group_of_each: Sequence[Group], groups: Sequence[Group]) -> dict[Group, float]:
        """The accuracy of each of the groups that has images."""
        total, right = Counter(group_of_each), Counter(itertools.compress(group_of_each, self.right.tolist()))
        return {group: 100 * right[group] / total[group] for group in groups if total[group]}


@torch.no_grad()
def score_images(classifier: Classifier, store: ImageStore, items: Sequence[Item], batch_size: int) -> Scores:
    classifier.eval()
    starts = tqdm(range(0, len(items), batch_size), desc="Evaluating", leave=False, disable=None)
    features = torch.cat([classifier.backbone(store.load(items[start : start + batch_size])) for start in starts])
    return Scores.of(classifier, features, items)


def log_scores(scores: Scores, class_names: Sequence[str], per_class: bool) -> None:
    """In the form that Dassl's parse_test_res.py reads."""
    logger.info(
        f"=> result\n* total: {len(scores.labels):,}\n* correct: {int(scores.right.sum()):,}\n"
        f"* accuracy: {scores.accuracy:.1f}%\n* error: {100 - scores.accuracy:.1f}%"
    )
    if per_class:
        for name, accuracy in scores.per_class(class_names).items():
            logger.info(f"* class {name!r}: {accuracy:.1f}%")
