"""A run's model with the images that it is scored on. It needs neither its method, its first weights nor its text."""

from dataclasses import replace
from pathlib import Path

from semalign.config.keys import SHARED_OPTIONS
from semalign.config.option import AUTO
from semalign.config.tree import Settings, frozen
from semalign.data.readers import Reader, read_dataset
from semalign.data.store import Storage
from semalign.devices import choose_device
from semalign.engine.evaluation import Evaluation
from semalign.engine.pixels import DatasetPixels
from semalign.engine.unseen import unseen_images
from semalign.inference.checkpoint import position_of, read_checkpoint, restore_classifier
from semalign.log import logger
from semalign.runs.earlier_run import EarlierRun


class StoredModel:
    """`given` has settings that take the place of the run's, among those that affect scoring."""

    def __init__(self, path: Path, given: Settings, read: Reader = read_dataset, epoch: int | None = None) -> None:
        self.run = EarlierRun(path)
        given = {key: value for key, value in given.items() if value != AUTO or key == "DATASET.LAYOUT"}
        defaults = {key: option.default for key, option in SHARED_OPTIONS.items()}
        self.cfg = cfg = frozen(defaults | self.run.settings_under(given) | given)
        self.checkpoint = read_checkpoint(self.run.folder.path, epoch)
        self.classifier = restore_classifier(self.checkpoint, self.run.folder.path).to(choose_device(cfg.USE_CUDA))
        preprocessing = replace(self.classifier.preprocessing, fit=cfg.INPUT.FIT, value_range=cfg.INPUT.VALUE_RANGE)
        dataset, evaluated_on = unseen_images(self.run, cfg, given, self.classifier.class_names, read)
        storage = Storage(self.classifier.weight.device, cfg.DATASET.CACHE, cfg.DATALOADER.NUM_WORKERS)
        self.pixels = DatasetPixels(
            dataset, preprocessing, storage, skip_unreadable=cfg.DATASET.SKIP_UNREADABLE, for_training=False
        )
        self.dataset = self.pixels.dataset
        batch_size = cfg.DATALOADER.TEST.BATCH_SIZE
        self.evaluation = Evaluation(self.classifier, self.pixels, cfg.TEST.SPLIT, batch_size, evaluated_on)

    def introduce(self) -> None:
        height, width = self.classifier.preprocessing.size
        logger.info(
            f"Model: {self.run.folder.path}, {position_of(self.checkpoint)}: "
            f"{self.classifier.backbone.spec.name} at {height} x {width} px"
        )
