"""A stored model with the images that it is scored on. It needs neither its method, its first weights nor its text.

`evaluate` and `train --eval-only`: each setting is honoured, agrees with the stored model, or is refused.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from semalign.config.config import Config, Origin, Settings
from semalign.config.keys import FOLDER, SHARED_OPTIONS
from semalign.config.merging import last_given, merge_layers
from semalign.config.option import AUTO, Option, Scope, in_scope
from semalign.data.dataset import Dataset
from semalign.data.folder.contents import read_contents
from semalign.data.loading.store import DatasetImages, StorageOptions
from semalign.data.registry import Reader, read_dataset
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError
from semalign.evaluation.evaluator import Evaluation
from semalign.evaluation.metrics import log_scores
from semalign.evaluation.unseen_images import images_of_run, labeled_folder, seen_by_file, without_seen
from semalign.inference.checkpoint import describe_position, is_export, is_model_of, read_checkpoint, restore_classifier
from semalign.inference.export import read_safetensors
from semalign.methods import find_method
from semalign.methods.registry import shipped_methods
from semalign.models.classifier import Classifier
from semalign.runs.run import Run
from semalign.setup.resolve import over_stored, parse_layers, translator_for
from semalign.utils.devices import choose_device
from semalign.utils.fingerprints import fingerprint
from semalign.utils.log import capture_log, logger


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
            f"Model: {self.run.path}, {describe_position(self.checkpoint)}: "
            f"{self.classifier.backbone.spec.name} at {height} x {width} px"
        )


def evaluation_of_export(path: Path, given: Settings) -> tuple[Classifier, Evaluation]:
    """On a folder of own images. An export that lies beside its run is scored as that run is."""
    classifier, run = read_safetensors(path), Run(path.parent)
    own = {"INPUT.FIT": classifier.preprocessing.fit, "INPUT.VALUE_RANGE": classifier.preprocessing.value_range}
    given = own | {key: value for key, value in given.items() if value != AUTO or key not in own}
    if run.is_started and is_model_of(run, classifier):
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


def _to_score(classifier: Classifier, dataset: Dataset, cfg: Config) -> tuple[DatasetImages, Evaluation]:
    preprocessing = replace(classifier.preprocessing, fit=cfg.INPUT.FIT, value_range=cfg.INPUT.VALUE_RANGE)
    storage = StorageOptions(classifier.weight.device, cfg.DATASET.CACHE, cfg.DATALOADER.NUM_WORKERS)
    skips = cfg.DATASET.SKIP_UNREADABLE
    pixels = DatasetImages(dataset, preprocessing, storage, skip_unreadable=skips, for_training=False)
    return pixels, Evaluation.of_pixels(classifier, pixels, cfg.TEST.SPLIT, cfg.DATALOADER.TEST.BATCH_SIZE)


def eval_only(
    model_dir: str,
    epoch: int | None,
    layers: Sequence[Settings],
    read: Reader = read_dataset,
    more_options: Mapping[str, Option] | None = None,
) -> None:
    """`--eval-only`, with the command's layers of settings."""
    with capture_log() as log:
        model = StoredModel(Path(model_dir), _honoured(Run(model_dir, layers), layers, more_options), read, epoch)
        model.introduce()
        log_scores(model.evaluation.logged_scores(), model.classifier.class_names, model.cfg.TEST.PER_CLASS_RESULT)
        # Never into a run's own log, where it would pass for that run's accuracy.
        output = Run(last_given(layers, "OUTPUT_DIR"))
        if any("OUTPUT_DIR" in layer for layer in layers) and not output.is_started:
            output.path.mkdir(parents=True, exist_ok=True)
            log.flush_to(output.log)


def evaluation_of(model: Path, typed: Settings) -> tuple[Classifier, Evaluation]:
    """Of a run folder's model or of an export, on the images that the settings name."""
    options = in_scope(SHARED_OPTIONS, Scope.EVALUATE)
    if unheeded := [key for key in typed if key in SHARED_OPTIONS and key not in options]:
        raise SemAlignError(f"{unheeded[0]} has no bearing on a stored model's score. Leave it out.")
    given = merge_layers([typed], options, {})
    if is_export(model):
        return evaluation_of_export(model.expanduser(), given)
    stored = StoredModel(model, given)
    return stored.classifier, stored.evaluation


def _honoured(run: Run, layers: Sequence[Settings], more_options: Mapping[str, Option] | None) -> Settings:
    """The given settings that choose what is scored and how. Any other must be the model's own."""
    trained_by = run.record.identity["TRAINER.NAME"]
    start = {"TRAINER.NAME": trained_by} if trained_by in shipped_methods() else {}  # a user's code is not needed
    method = find_method(last_given([start, *layers], "TRAINER.NAME"))
    translator = translator_for(method, more_options)
    given, options = parse_layers(layers, translator), translator.options
    stored = run.settings | {"TRAINER.NAME": trained_by}
    for key, value in given.items():
        if Scope.EVALUATE in options[key].scope or not options[key].changes_result or key not in stored:
            continue
        value = method.__name__ if key == "TRAINER.NAME" else value
        follows = value == AUTO or (key.endswith("_OPTIM.MAX_EPOCH") and not value)
        if not (follows or (_same_file(value, key, run) if options[key].is_location else value == stored[key])):
            raise SemAlignError(
                f"The model in {run.path} was trained with {key} {stored[key]}, so --eval-only cannot honour "
                f"{value}. Leave it out, or train another."
            )
    return {key: value for key, value in given.items() if Scope.EVALUATE in options[key].scope}


def _same_file(name: str, key: str, run: Run) -> bool:
    """By its name, for it may have gone since, or else by its content."""
    return Path(name).name == Path(run.settings[key]).name or fingerprint(name) == run.record.identity.get(key)
