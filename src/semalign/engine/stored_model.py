"""A stored model with the images that it is scored on. It needs neither its method, its first weights nor its text."""

from dataclasses import replace
from pathlib import Path

from semalign.config.config import Config, Origin
from semalign.config.keys import SHARED_OPTIONS
from semalign.config.option import AUTO
from semalign.config.tree import Settings
from semalign.data.contents import read_contents
from semalign.data.dataset import Dataset
from semalign.data.names import FOLDER
from semalign.data.readers import Reader, read_dataset
from semalign.data.request import DataRequest
from semalign.data.store import Storage
from semalign.devices import choose_device
from semalign.engine.ancestry import seen_by_file
from semalign.engine.configure import over_stored
from semalign.engine.evaluation import Evaluation
from semalign.engine.pixels import DatasetPixels
from semalign.engine.unseen import images_of_run, labeled_folder, without_seen
from semalign.inference.checkpoint import position_of, read_checkpoint, restore_classifier
from semalign.inference.export import read_safetensors
from semalign.inference.loading import is_model_of
from semalign.log import logger
from semalign.models.classifier import Classifier
from semalign.runs.run import Run


class StoredModel:
    """A run's model. `given` has the settings that take the place of the run's, among those that affect scoring."""

    def __init__(self, path: Path, given: Settings, read: Reader = read_dataset, epoch: int | None = None) -> None:
        self.run = Run(path, [given])
        self.cfg = cfg = _scoring_config(given, self.run)
        self.checkpoint = read_checkpoint(self.run.path, epoch)
        self.classifier = restore_classifier(self.checkpoint).to(choose_device(cfg.USE_CUDA))
        dataset = images_of_run(self.run, cfg, self.classifier.class_names, read)
        self.pixels, self.evaluation = _to_score(self.classifier, dataset, cfg)
        self.dataset = self.pixels.dataset

    def introduce(self) -> None:
        height, width = self.classifier.preprocessing.size
        logger.info(
            f"Model: {self.run.path}, {position_of(self.checkpoint)}: "
            f"{self.classifier.backbone.spec.name} at {height} x {width} px"
        )


def evaluation_of_export(path: Path, given: Settings) -> tuple[Classifier, Evaluation]:
    """On a folder of own images. An export that lies beside its run is scored as that run is."""
    classifier, run = read_safetensors(path), Run(path.parent)
    own = {"INPUT.FIT": classifier.preprocessing.fit, "INPUT.VALUE_RANGE": classifier.preprocessing.value_range}
    given = own | {key: value for key, value in given.items() if value != AUTO or key not in own}
    if run.is_begun and is_model_of(run, classifier):
        model = StoredModel(run.path, given)
        return model.classifier, model.evaluation
    cfg = _scoring_config(given, None)
    request = DataRequest.from_config(cfg)
    contents = read_contents(replace(request, unlisted="ignore"))
    dataset = labeled_folder(contents, cfg, classifier.class_names, [], [])
    dataset = without_seen(dataset, seen_by_file(path, dataset, request), cfg)
    return classifier, _to_score(classifier.to(choose_device(cfg.USE_CUDA)), dataset, cfg)[1]


def _scoring_config(given: Settings, run: Run | None) -> Config:
    """The run's config, with the given settings over it. The model's own range stands for `auto`."""
    stored = run.settings_for(None) if run else {}
    given = over_stored(
        {key: value for key, value in given.items() if (key, value) != ("INPUT.VALUE_RANGE", AUTO)}, stored
    )
    defaults = {key: option.default for key, option in SHARED_OPTIONS.items()}
    defaults["DATASET.SEPARATE_COPIES"] = (stored | given).get("DATASET.NAME") == FOLDER
    origins = dict.fromkeys(stored, Origin.STORED) | dict.fromkeys(given, Origin.GIVEN)
    cfg = Config(defaults | stored | given, SHARED_OPTIONS, origins)
    return replace(cfg, first_format=run.record.first_format) if run else cfg


def _to_score(classifier: Classifier, dataset: Dataset, cfg: Config) -> tuple[DatasetPixels, Evaluation]:
    preprocessing = replace(classifier.preprocessing, fit=cfg.INPUT.FIT, value_range=cfg.INPUT.VALUE_RANGE)
    storage = Storage(classifier.weight.device, cfg.DATASET.CACHE, cfg.DATALOADER.NUM_WORKERS)
    skips = cfg.DATASET.SKIP_UNREADABLE
    pixels = DatasetPixels(dataset, preprocessing, storage, skip_unreadable=skips, for_training=False)
    return pixels, Evaluation.of_pixels(classifier, pixels, cfg.TEST.SPLIT, cfg.DATALOADER.TEST.BATCH_SIZE)
