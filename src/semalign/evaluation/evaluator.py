"""Evaluation of a model on the images that it was not trained on. Accuracies are in percent.

`Evaluation` is the only path from a model to its metrics: both training engines, `fit`, `evaluate`, `--eval-only` and
`visualize` use it. `evaluation_summary` and `format_summary` produce what `semalign evaluate` prints.
"""

import random
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from semalign.data.dataset import Dataset, Item
from semalign.data.leakage import exact_duplicates_in_training, scorable
from semalign.data.loading.store import DatasetImages
from semalign.errors import SemAlignError, count_of, escape_for_terminal, join_names
from semalign.evaluation.metrics import Scores, score_images
from semalign.models.classifier import Classifier
from semalign.utils.log import logger
from semalign.utils.tables import format_table

_COLLAPSE_CHECK_IMAGES = 256  # training images sampled to see whether the model predicts a single class
_MAX_CONFUSIONS = 10  # listed in a summary


class Evaluation:
    """The evaluation of one model on one dataset. Scores are computed on first use, and cached.

    Args:
        dataset: The dataset. Images that the model was trained on are never scored.
        score: A function that runs the model on some of the dataset's items.
        test_split: TEST.SPLIT. "val" reports on the held-out source images, even if there are test images.

    Attributes:
        images: All the validation and test images that may be scored.
        items: The images behind the reported accuracy. A run may have none.
        evaluated_on: A description of `items`, as result.json stores it.
    """

    def __init__(self, dataset: Dataset, score: Callable[[Sequence[Item]], Scores], test_split: str) -> None:
        self._dataset = dataset
        self._score = score
        self.images = scorable(dataset, test_split)
        self.items = self.images.reported
        self.evaluated_on = self.images.name

    @classmethod
    def from_pixels(
        cls, classifier: Classifier, pixels: DatasetImages, test_split: str, batch_size: int
    ) -> "Evaluation":
        """Create an evaluation that runs the whole classifier, backbone included, on a dataset's decoded images."""

        def score(items: Sequence[Item]) -> Scores:
            store = pixels.evaluation if items[0] in pixels.evaluation else pixels.train
            return score_images(classifier, store, items, batch_size)

        return cls(pixels.dataset, score, test_split)

    @cached_property
    def scores(self) -> Scores:
        """Return the scores on `items`, or raise `SemAlignError` if there are no such images."""
        if not self.items:
            raise SemAlignError(
                f"There are no images to evaluate on ({self.evaluated_on.removeprefix('nothing: ')}).\n"
                "Name other images with --target-domains or --root."
            )
        return self._score(self.items)

    @cached_property
    def held_out_scores(self) -> Scores:
        """Return the scores on the held-out source images, or raise `SemAlignError` if there are none."""
        if not self.images.val:
            raise SemAlignError("There are no held-out source images to evaluate on. Raise DATASET.VAL_PERCENT.")
        if self.items is self.images.val:
            return self.scores
        return self._score(self.images.val)

    def logged_scores(self) -> Scores:
        """Return `scores`, after logging which images they are on and any caveats."""
        logger.info(f"Evaluate on {self.evaluated_on}")
        self._log_caveats()
        return self.scores

    def metrics(self) -> dict[str, Any]:
        """Return the metrics and caveats under their keys in result.json, and log the caveats.

        An accuracy is None if there are no images to compute it on.
        """
        logger.info(f"Evaluate on {self.evaluated_on}")
        names = self._dataset.class_names
        metrics: dict[str, Any] = {
            "accuracy": self.scores.accuracy if self.items else None,
            "balanced_accuracy": self.scores.balanced_accuracy if self.items else None,
            "val_accuracy": self.held_out_scores.accuracy if self.images.val else None,
            "val_accuracy_by_source": self._val_accuracy_by_source(),
            "val_labels": len(self.images.val),
            "per_class_accuracy": self.scores.per_class(names) if self.items else {},
        }
        if self.items:
            metrics |= self._log_caveats()
        else:
            metrics |= {"unscored_classes": names, "scored_copies": 0, "predicts_only": None}
        # Images of fewer than two classes cannot show that a model predicts a single class, so use training images.
        if len({item.label for item in self.items}) < 2:
            sample = _sample_with_every_class(self._dataset.split.labeled)
            metrics["predicts_only"] = _warn_if_collapsed(self._score(sample), names) if sample else None
        return metrics

    def _val_accuracy_by_source(self) -> dict[str, float]:
        domains = [item.domain for item in self.images.val]
        return self.held_out_scores.by_group(domains, self._dataset.sources) if domains else {}

    def _log_caveats(self) -> dict[str, Any]:
        """Log what the accuracy alone would hide, and return it under its keys in result.json."""
        names = self._dataset.class_names
        present = set(self.scores.labels.tolist())
        if unscored := [name for label, name in enumerate(names) if label not in present]:
            logger.warning(
                f"The accuracy leaves out {count_of(len(unscored), 'class', 'classes')} with no image to score: "
                f"{join_names(unscored, 20)}."
            )
        if duplicates := len(exact_duplicates_in_training(self.items, self._dataset)):
            log = logger.info if self._dataset.is_benchmark else logger.warning
            log(
                f"The scored images include {count_of(duplicates, 'duplicate')} of training images, "
                f"out of {len(self.items):,}. This protocol keeps duplicates."
            )
        only_class = _warn_if_collapsed(self.scores, names)
        return {"unscored_classes": unscored, "scored_copies": duplicates, "predicts_only": only_class}


def evaluation_summary(classifier: Classifier, evaluation: Evaluation) -> dict[str, Any]:
    """Return what `semalign evaluate --format json` prints. docs/formats.md describes the keys."""
    scores = evaluation.logged_scores()
    names = classifier.class_names
    counts = scores.labels.bincount(minlength=len(names)).tolist()
    summary = {
        "evaluated_on": evaluation.evaluated_on,
        "overlap_unknown": evaluation.images.overlap_unknown,
        "total": len(scores.labels),
        "accuracy": scores.accuracy,
        "interval": scores.interval,
        "balanced_accuracy": scores.balanced_accuracy,
        "per_class_accuracy": scores.per_class(names),
        "per_class_total": {name: count for name, count in zip(names, counts, strict=True) if count},
        "confusions": [
            {"label": names[label], "predicted": names[predicted], "count": count}
            for (label, predicted), count in scores.confusions()[:_MAX_CONFUSIONS]
        ],
    }
    if classifier.ood_detector is None:
        return summary | {"unsure": None, "sure_accuracy": None, "unsure_accuracy": None}
    is_unsure = classifier.ood_detector.is_unsure(scores.features, scores.logits).tolist()
    accuracy_if_unsure = scores.by_group(is_unsure, [False, True])
    return summary | {
        "unsure": sum(is_unsure),
        "sure_accuracy": accuracy_if_unsure.get(False),
        "unsure_accuracy": accuracy_if_unsure.get(True),
    }


def format_summary(summary: dict[str, Any]) -> str:
    """Format an `evaluation_summary` as text: the accuracy, a table of the classes, and the commonest confusions."""
    low, high = summary["interval"]
    lines = [
        f"Evaluated on {escape_for_terminal(summary['evaluated_on'])}: {count_of(summary['total'], 'image')}",
        f"Accuracy: {summary['accuracy']:.1f}% (95% interval: {low:.1f} to {high:.1f})",
        f"Balanced accuracy: {summary['balanced_accuracy']:.1f}%",
    ]
    if summary["sure_accuracy"] is not None:
        sure = count_of(summary["total"] - summary["unsure"], "image")
        lines.append(f"Accuracy on the {sure} that the model is sure of: {summary['sure_accuracy']:.1f}%")
    if summary["unsure"]:
        unsure = count_of(summary["unsure"], "image")
        lines.append(f"Accuracy on the {unsure} that the model is unsure of: {summary['unsure_accuracy']:.1f}%")
    class_rows = [
        (name, f"{summary['per_class_total'][name]:,}", f"{accuracy:.1f}%")
        for name, accuracy in summary["per_class_accuracy"].items()
    ]
    sections = ["\n".join(lines), format_table(["Class", "Images", "Accuracy"], class_rows)]
    if confusions := [(each["label"], each["predicted"], f"{each['count']:,}") for each in summary["confusions"]]:
        sections.append(format_table(["True class", "Predicted as", "Images"], confusions))
    return "\n\n".join(sections)


def _warn_if_collapsed(scores: Scores, class_names: Sequence[str]) -> str | None:
    """Warn if the model predicts a single class for images of several classes, and return that class's name."""
    predicted = scores.logits.argmax(1).unique()
    if len(predicted) > 1 or len(scores.labels.unique()) < 2:
        return None
    name = class_names[predicted[0]]
    logger.warning(f"The model predicts one class, {name!r}, for all {len(scores.labels):,} images.")
    return name


def _sample_with_every_class(items: list[Item]) -> list[Item]:
    one_per_class = {item.label: item for item in items}.values()
    sample = random.Random(0).sample(items, min(_COLLAPSE_CHECK_IMAGES, len(items)))
    return list({*one_per_class, *sample})
