"""The host that needs no Dassl."""

from collections.abc import Callable
from pathlib import Path

from yacs.config import CfgNode

from semalign.config.tree import flatten, frozen
from semalign.data.dataset import Dataset
from semalign.data.readers import read_dataset
from semalign.engine.checkpoint import load_classifier
from semalign.engine.evaluation import Scores, log_scores, reported_images, score
from semalign.engine.identity import settings_identity
from semalign.engine.pixels import DatasetPixels
from semalign.engine.run_folder import RunFolder
from semalign.engine.runtime import choose_device
from semalign.engine.training import Training
from semalign.errors import SemAlignError, some
from semalign.log import logger, transcript
from semalign.models.classifier import Classifier


def train(cfg: CfgNode, *, only_build: bool = False) -> None:
    with transcript():
        RunFolder(cfg.OUTPUT_DIR).check_same_run(settings_identity(cfg))  # before any split is drawn
        run = Training(cfg, read_dataset(cfg), "builtin")
        if only_build:
            return
        with run.opened():
            for epoch in range(len(run.history), run.epochs):
                run.run_epoch(epoch)
                run.save()
            run.finish(lambda scores: log_scores(scores, run.dataset.class_names, cfg.TEST.PER_CLASS_RESULT))


def pixels_for(classifier: Classifier, dataset: Dataset, cfg: CfgNode) -> DatasetPixels:
    """The evaluation images, at the size that the model was trained at."""
    if classifier.class_names != dataset.class_names:
        raise SemAlignError(
            f"The model knows {some(classifier.class_names)}, but the dataset has {some(dataset.class_names)}."
        )
    cfg = frozen(flatten(cfg) | {"INPUT.SIZE": tuple(classifier.backbone.spec.size)})
    return DatasetPixels(dataset, cfg, classifier.weight.device, for_training=False)


def evaluate(cfg: CfgNode, run: Path, epoch: int | None, read: Callable[[CfgNode], Dataset] = read_dataset) -> Scores:
    """Score a stored model. It needs neither its method, nor its first weights, nor its text encoder."""
    classifier = load_classifier(run, epoch).to(choose_device(cfg.USE_CUDA))
    pixels = pixels_for(classifier, read(cfg), cfg)
    items, name = reported_images(pixels.dataset, cfg)
    if not items:
        raise SemAlignError(f"Can evaluate on {name}. Name --target-domains.")
    logger.info(f"Evaluate on {name}")
    scores = score(classifier, pixels.evaluation, items, cfg.DATALOADER.TEST.BATCH_SIZE)
    log_scores(scores, classifier.class_names, cfg.TEST.PER_CLASS_RESULT)
    return scores
