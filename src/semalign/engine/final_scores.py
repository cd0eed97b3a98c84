"""The figures that a run ends with."""

import random
from typing import Any

from yacs.config import CfgNode

from semalign.data.dataset import Item
from semalign.data.store import ImageStore
from semalign.engine.evaluation import Scores, find_caveats, only_prediction, reported_images, score
from semalign.engine.pixels import DatasetPixels
from semalign.log import logger
from semalign.models.classifier import Classifier

_PROBED_IMAGES = 256


def final_scores(classifier: Classifier, pixels: DatasetPixels, cfg: CfgNode) -> tuple[Scores | None, dict[str, Any]]:
    """The scores behind the headline accuracy, if there is one, and the result's keys."""

    def scores_of(items: list[Item], store: ImageStore = pixels.evaluation) -> Scores:
        return score(classifier, store, items, cfg.DATALOADER.TEST.BATCH_SIZE)

    dataset, names = pixels.dataset, classifier.class_names
    items, name = reported_images(dataset, cfg)
    logger.info(f"Evaluate on {name}")
    scores = scores_of(items) if items else None
    val_scores = scores
    if items is not dataset.val:
        val_scores = scores_of(dataset.val) if dataset.val else None

    caveats: dict[str, Any] = {"unscored_classes": names, "scored_copies": 0}
    if scores:
        caveats = find_caveats(scores, items, dataset)
    if len({item.label for item in items}) < 2:  # too little to show a model that has one answer
        caveats["predicts_only"] = only_prediction(scores_of(_some_of_each(dataset.split.labeled), pixels.train), names)
    figures = {
        "accuracy": scores.accuracy if scores else None,
        "evaluated_on": name,
        "val_accuracy": val_scores.accuracy if val_scores else None,
        "per_class_accuracy": scores.per_class(names) if scores else {},
    }
    return scores, figures | caveats


def _some_of_each(items: list[Item]) -> list[Item]:
    one_of_each_class = {item.label: item for item in items}.values()
    return list({*one_of_each_class, *random.Random(0).sample(items, min(_PROBED_IMAGES, len(items)))})
