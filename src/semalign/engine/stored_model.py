"""A run's model with the images that it is scored on. It needs neither its method, its first weights nor its text."""

from dataclasses import replace
from pathlib import Path

from yacs.config import CfgNode

from semalign.config.keys import SHARED_OPTIONS
from semalign.config.option import AUTO
from semalign.config.tree import Settings, frozen
from semalign.data.contents import read_contents
from semalign.data.dataset import Dataset
from semalign.data.readers import Reader, read_dataset
from semalign.data.request import DataRequest
from semalign.data.store import Storage
from semalign.devices import choose_device
from semalign.engine.evaluation import Evaluation
from semalign.engine.pixels import DatasetPixels
from semalign.engine.unseen import labeled_folder, unseen_images
from semalign.inference.checkpoint import position_of, read_checkpoint, restore_classifier
from semalign.inference.export import read_safetensors
from semalign.log import logger
from semalign.models.classifier import Classifier
from semalign.runs.earlier_run import EarlierRun

_DEFAULTS = {key: option.default for key, option in SHARED_OPTIONS.items()}


class StoredModel:
    """`given` has settings that take the place of the run's, among those that affect scoring."""

    def __init__(self, path: Path, given: Settings, read: Reader = read_dataset, epoch: int | None = None) -> None:
        self.run = EarlierRun(path)
        given = {key: value for key, value in given.items() if value != AUTO or key == "DATASET.LAYOUT"}
        self.cfg = cfg = frozen(_DEFAULTS | self.run.settings_under(given) | given)
        self.checkpoint = read_checkpoint(self.run.folder.path, epoch)
        self.classifier = restore_classifier(self.checkpoint, self.run.folder.path).to(choose_device(cfg.USE_CUDA))
        dataset, evaluated_on = unseen_images(self.run, cfg, given, self.classifier.class_names, read)
        self.pixels, self.evaluation = _to_score(self.classifier, dataset, cfg, evaluated_on)
        self.dataset = self.pixels.dataset

    def introduce(self) -> None:
        height, width = self.classifier.preprocessing.size
        logger.info(
            f"Model: {self.run.folder.path}, {position_of(self.checkpoint)}: "
            f"{self.classifier.backbone.spec.name} at {height} x {width} px"
        )


def evaluation_of_export(path: Path, given: Settings) -> tuple[Classifier, Evaluation]:
    """On a folder of own images."""
    classifier = read_safetensors(path)
    own = {"INPUT.FIT": classifier.preprocessing.fit, "INPUT.VALUE_RANGE": classifier.preprocessing.value_range}
    cfg = frozen(_DEFAULTS | own | {key: value for key, value in given.items() if value != AUTO})
    contents = read_contents(DataRequest.from_config(cfg))
    dataset, name = labeled_folder(contents, classifier.class_names, given, cfg.TEST.SPLIT, [], [])
    name += ", which may include training images: an export does not know them"
    return classifier, _to_score(classifier.to(choose_device(cfg.USE_CUDA)), dataset, cfg, name)[1]


def _to_score(classifier: Classifier, dataset: Dataset, cfg: CfgNode, name: str) -> tuple[DatasetPixels, Evaluation]:
    preprocessing = replace(classifier.preprocessing, fit=cfg.INPUT.FIT, value_range=cfg.INPUT.VALUE_RANGE)
    storage = Storage(classifier.weight.device, cfg.DATASET.CACHE, cfg.DATALOADER.NUM_WORKERS)
    skips = cfg.DATASET.SKIP_UNREADABLE
    pixels = DatasetPixels(dataset, preprocessing, storage, skip_unreadable=skips, for_training=False)
    return pixels, Evaluation.of_pixels(classifier, pixels, cfg.TEST.SPLIT, cfg.DATALOADER.TEST.BATCH_SIZE, name)
