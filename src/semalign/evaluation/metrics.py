"""A classifier's outputs on labeled images, and the metrics computed from them. Accuracies are in percent."""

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
    """A classifier's outputs on labeled images, held on the CPU, with the metrics that follow from them.

    Attributes:
        features: The backbone's features, (images, width).
        logits: The classifier's logits, (images, classes).
        labels: The true class indices, (images,).
    """

    features: Tensor
    logits: Tensor
    labels: Tensor

    @classmethod
    @torch.no_grad()
    def from_features(cls, classifier: Classifier, features: Tensor, items: Sequence[Item]) -> "Scores":
        """Apply the classifier's head to `features`, (images, width), which were extracted from `items`."""
        logits = classifier.logits_of(features.to(classifier.weight.device))
        return cls(features.cpu(), logits.cpu(), torch.tensor([item.label for item in items]))

    @property
    def is_correct(self) -> Tensor:
        """Return whether each prediction is correct, as a bool tensor (images,)."""
        return self.logits.argmax(1) == self.labels

    @property
    def accuracy(self) -> float:
        """Return the top-1 accuracy, in percent."""
        return 100 * int(self.is_correct.sum()) / len(self.labels)

    @property
    def balanced_accuracy(self) -> float:
        """Return the mean of the per-class accuracies, in percent. Classes without images do not count."""
        labels = self.labels.tolist()
        return statistics.fmean(self.by_group(labels, sorted(set(labels))).values())

    @property
    def interval(self) -> tuple[float, float]:
        """Return the 95% Wilson confidence interval of the accuracy, for new images from the same distribution."""
        low, high = stats.binomtest(int(self.is_correct.sum()), len(self.labels)).proportion_ci(method="wilson")
        return 100 * float(low), 100 * float(high)

    def confusions(self) -> list[tuple[tuple[int, int], int]]:
        """Return the errors as ((true class, predicted class), count), the most frequent first."""
        pairs = zip(self.labels.tolist(), self.logits.argmax(1).tolist(), strict=True)
        return Counter(sorted((label, predicted) for label, predicted in pairs if label != predicted)).most_common()

    def per_class(self, class_names: Sequence[str]) -> dict[str, float]:
        """Return the accuracy of each class that has images, by class name."""
        return self.by_group([class_names[label] for label in self.labels.tolist()], class_names)

    def by_group(self, image_groups: Sequence[Group], groups: Sequence[Group]) -> dict[Group, float]:
        """Return the accuracy of each group that has images.

        Args:
            image_groups: The group of each image, such as its domain or its class.
            groups: The groups to report, in the order of the result.
        """
        total = Counter(image_groups)
        correct = Counter(itertools.compress(image_groups, self.is_correct.tolist()))
        return {group: 100 * correct[group] / total[group] for group in groups if total[group]}


@torch.no_grad()
def score_images(classifier: Classifier, store: ImageStore, items: Sequence[Item], batch_size: int) -> Scores:
    """Put the classifier in eval mode, and run it on `items`, whose pixels are loaded from `store`."""
    classifier.eval()
    starts = tqdm(range(0, len(items), batch_size), desc="Evaluating", leave=False, disable=None)
    features = torch.cat([classifier.backbone(store.load(items[start : start + batch_size])) for start in starts])
    return Scores.from_features(classifier, features, items)


def log_scores(scores: Scores, class_names: Sequence[str], per_class: bool) -> None:
    """Log the accuracy in the form that Dassl's parse_test_res.py reads; with `per_class`, each class's too."""
    logger.info(
        f"=> result\n* total: {len(scores.labels):,}\n* correct: {int(scores.is_correct.sum()):,}\n"
        f"* accuracy: {scores.accuracy:.1f}%\n* error: {100 - scores.accuracy:.1f}%"
    )
    if per_class:
        for name, accuracy in scores.per_class(class_names).items():
            logger.info(f"* class {name!r}: {accuracy:.1f}%")
