"""The one way from a model to its figures. Both hosts, a fit, `evaluate`, `--eval-only` and the page take it.

What `semalign evaluate` says of a model. Accuracies are in percent.
"""

import random
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from semalign.data.dataset import Dataset, Item
from semalign.data.leakage import kept_duplicates, scorable
from semalign.data.loading.store import DatasetImages
from semalign.errors import SemAlignError, escape_for_terminal, join_names
from semalign.evaluation.metrics import Scores, score_images
from semalign.models.classifier import Classifier
from semalign.utils.log import logger
from semalign.utils.tables import format_table

_PROBED_IMAGES = 256

_CONFUSIONS = 10


class Evaluation:
    """`images` are all that may be scored, `items` those behind the headline accuracy, `evaluated_on` their name."""

    def __init__(self, dataset: Dataset, score: Callable[[Sequence[Item]], Scores], test_split: str) -> None:
        self._dataset, self._score = dataset, score
        self.images = scorable(dataset, test_split)
        self.items, self.evaluated_on = self.images.reported, self.images.name

    @classmethod
    def of_pixels(cls, classifier: Classifier, pixels: DatasetImages, test_split: str, batch_size: int) -> "Evaluation":
        def from_their_store(items: Sequence[Item]) -> Scores:
            return score_images(
                classifier, pixels.evaluation if items[0] in pixels.evaluation else pixels.train, items, batch_size
            )

        return cls(pixels.dataset, from_their_store, test_split)

    @cached_property
    def scores(self) -> Scores:
        if not self.items:
            raise SemAlignError(f"Can evaluate on {self.evaluated_on}. Name --target-domains, or another --root.")
        return self._score(self.items)

    @cached_property
    def held_out_scores(self) -> Scores:
        if not self.images.val:
            raise SemAlignError("There are no held-out source images to evaluate on. Raise DATASET.VAL_PERCENT.")
        if self.items is self.images.val:
            return self.scores
        return self._score(self.images.val)

    def logged_scores(self) -> Scores:
        """The scores, once the log has said what they are of and what they hide."""
        logger.info(f"Evaluate on {self.evaluated_on}")
        self._caveats()
        return self.scores

    def metrics(self) -> dict[str, Any]:
        """The fields of a result that the scores give. A run may have nothing to be scored on."""
        logger.info(f"Evaluate on {self.evaluated_on}")
        names = self._dataset.class_names
        figures: dict[str, Any] = {
            "accuracy": self.scores.accuracy if self.items else None,
            "balanced_accuracy": self.scores.balanced_accuracy if self.items else None,
            "val_accuracy": self.held_out_scores.accuracy if self.images.val else None,
            "val_accuracy_by_source": self._held_out_by_source(),
            "val_labels": len(self.images.val),
            "per_class_accuracy": self.scores.per_class(names) if self.items else {},
        }
        figures |= (
            self._caveats() if self.items else {"unscored_classes": names, "scored_copies": 0, "predicts_only": None}
        )
        if len({item.label for item in self.items}) < 2:  # too little to show a model that has one answer
            probed = _some_of_each(self._dataset.split.labeled)
            figures["predicts_only"] = _only_prediction(self._score(probed), names) if probed else None
        return figures

    def _held_out_by_source(self) -> dict[str, float]:
        domains = [item.domain for item in self.images.val]
        return self.held_out_scores.by_group(domains, self._dataset.sources) if domains else {}

    def _caveats(self) -> dict[str, Any]:
        """What an accuracy alone would hide. Each is logged too."""
        dataset, items = self._dataset, self.items
        names, present = dataset.class_names, set(self.scores.labels.tolist())
        if unscored := [name for label, name in enumerate(names) if label not in present]:
            logger.warning(f"The score has no image of class {join_names(unscored, 20)}.")
        if copies := len(kept_duplicates(items, dataset)):
            say = logger.info if dataset.is_benchmark else logger.warning
            share = f"{copies:,} of the {len(items):,} scored images"
            say(f"{share} are copies of training images, which this protocol keeps.")
        only = _only_prediction(self.scores, names)
        return {"unscored_classes": unscored, "scored_copies": copies, "predicts_only": only}


def _only_prediction(scores: Scores, class_names: Sequence[str]) -> str | None:
    """The one class that the model gives to images of several classes, if it has come to that."""
    guesses = scores.logits.argmax(1).unique()
    if len(guesses) > 1 or len(scores.labels.unique()) < 2:
        return None
    logger.warning(f"The model predicts one class, {class_names[guesses[0]]!r}, for all {len(scores.labels):,} images.")
    return class_names[guesses[0]]


def _some_of_each(items: list[Item]) -> list[Item]:
    one_of_each_class = {item.label: item for item in items}.values()
    return list({*one_of_each_class, *random.Random(0).sample(items, min(_PROBED_IMAGES, len(items)))})


def evaluation_summary(classifier: Classifier, evaluation: Evaluation) -> dict[str, Any]:
    scores, names = evaluation.logged_scores(), classifier.class_names
    counts = scores.labels.bincount(minlength=len(names)).tolist()
    card = {
        "evaluated_on": evaluation.evaluated_on,
        "overlap_unknown": evaluation.images.overlap_unknown,
        "total": len(scores.labels),
        "accuracy": scores.accuracy,
        "interval": scores.interval,
        "balanced_accuracy": scores.balanced_accuracy,
        "per_class_accuracy": scores.per_class(names),
        "per_class_total": {name: count for name, count in zip(names, counts, strict=True) if count},
        "confusions": [
            {"label": names[label], "predicted": names[guess], "count": count}
            for (label, guess), count in scores.confusions()[:_CONFUSIONS]
        ],
    }
    if classifier.ood_detector is None:
        return card | {"unsure": None, "sure_accuracy": None, "unsure_accuracy": None}
    is_unsure = classifier.ood_detector.is_unsure(scores.features, scores.logits).tolist()
    right = scores.by_group(is_unsure, [False, True])
    return card | {"unsure": sum(is_unsure), "sure_accuracy": right.get(False), "unsure_accuracy": right.get(True)}


def format_summary(card: dict[str, Any]) -> str:
    (low, high), totals = card["interval"], card["per_class_total"]
    lines = [
        f"Evaluated on {escape_for_terminal(card['evaluated_on'])}: {card['total']:,} images",
        f"Accuracy: {card['accuracy']:.1f}% (95% interval: {low:.1f} to {high:.1f})",
        f"Balanced accuracy: {card['balanced_accuracy']:.1f}%",
    ]
    if card["sure_accuracy"] is not None:
        lines.append(f"Sure of {card['total'] - card['unsure']:,}, of which {card['sure_accuracy']:.1f}% are right")
    if card["unsure"]:
        lines.append(f"Unsure of {card['unsure']:,}, of which {card['unsure_accuracy']:.1f}% are right")
    by_class = [(name, f"{totals[name]:,}", f"{right:.1f}%") for name, right in card["per_class_accuracy"].items()]
    parts = ["\n".join(lines), format_table(["Class", "Images", "Right"], by_class)]
    if confusions := [(each["label"], each["predicted"], f"{each['count']:,}") for each in card["confusions"]]:
        parts.append(format_table(["Class", "Taken for", "Images"], confusions))
    return "\n\n".join(parts)
