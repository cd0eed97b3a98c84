"""Scoring a stored model: a run folder or an export. It needs no method code, pretrained weights or text encoder.

`StoredModel` does the work for `semalign evaluate`, `train --eval-only`, `visualize` and Dassl's `load_model`. The two
commands differ only in which settings they accept and in what they print.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from semalign.config.config import Config, Origin, Settings
from semalign.config.keys import FOLDER, SHARED_OPTIONS
from semalign.config.merging import last_given, merge_layers
from semalign.config.option import AUTO, Option, Scope, in_scope
from semalign.data.dataset import Dataset
from semalign.data.loading.store import DatasetImages, StorageOptions
from semalign.data.registry import Reader, read_dataset
from semalign.errors import SemAlignError
from semalign.evaluation.evaluator import Evaluation
from semalign.evaluation.metrics import log_scores
from semalign.evaluation.unseen_images import dataset_for_export, dataset_for_run
from semalign.inference.checkpoint import (
    describe_position,
    is_export,
    is_latest_model,
    load_export,
    read_checkpoint,
    restore_classifier,
)
from semalign.methods import find_method
from semalign.methods.registry import shipped_methods
from semalign.models.classifier import Classifier
from semalign.runs.run import Run
from semalign.setup.resolve import parse_layers, reconcile_with_stored, translator_for
from semalign.utils.devices import choose_device
from semalign.utils.fingerprints import fingerprint
from semalign.utils.log import capture_log, logger


class StoredModel:
    """A model opened from a run folder or an export, with the images to score it on and its evaluation.

    An export that lies in its run's folder is scored exactly as that run is. Any other export is standalone: it has
    no stored settings, and is scored on a folder or table of the user's own images.

    Args:
        path: A run folder, or an exported `.safetensors` file.
        given: Parsed settings of `Scope.EVALUATE`, which override the run's. See `parse_scoring_settings`.
        read: The function that reads a run's dataset. The Dassl plugin passes one that also knows Dassl's datasets.
        epoch: The epoch whose checkpoint to load, or None for the latest.

    Attributes:
        run: The run folder. For a standalone export, this is the folder that it lies in, which need not hold a run.
        checkpoint: The content of the run's checkpoint. It is empty for a standalone export.
        cfg: The settings in effect: the defaults, then the run's, then `given`.
        classifier: The model, on the device that USE_CUDA chooses.
        dataset: The dataset, numbered by the model's classes, in which the images that it was trained on are marked.
        pixels: The decoded images.
        evaluation: The model's evaluation on the images that it was not trained on.

    Raises:
        SemAlignError: If the model or the images cannot be read, if the images have a class that the model does not
            know, or if it was trained on all of them.
    """

    def __init__(self, path: Path, given: Settings, read: Reader = read_dataset, epoch: int | None = None) -> None:
        path = path.expanduser()
        exported = load_export(path, epoch) if is_export(path) else None
        if exported is not None:
            given = _with_preprocessing_of(exported, given)
        self.run = Run(path if exported is None else path.parent, [given])

        if exported is None or is_latest_model(self.run, exported):
            self.cfg = _scoring_config(given, self.run)
            self.checkpoint = read_checkpoint(self.run.path, epoch)
            self.classifier = restore_classifier(self.checkpoint).to(choose_device(self.cfg.USE_CUDA))
            dataset = dataset_for_run(self.run, self.cfg, self.classifier.class_names, read)
        else:
            self.cfg = _scoring_config(given, None)
            self.checkpoint = {}
            self.classifier = exported.to(choose_device(self.cfg.USE_CUDA))
            dataset = dataset_for_export(path, self.cfg, self.classifier.class_names)

        self.pixels = self._decode(dataset)
        self.dataset = self.pixels.dataset
        self.evaluation = Evaluation.from_pixels(
            self.classifier, self.pixels, self.cfg.TEST.SPLIT, self.cfg.DATALOADER.TEST.BATCH_SIZE
        )

    def log_description(self) -> None:
        """Log which model is being scored: its folder, its epoch, its backbone and its input size."""
        position = describe_position(self.checkpoint) if self.checkpoint else "an export"
        height, width = self.classifier.preprocessing.size
        logger.info(
            f"Model: {self.run.path}, {position}: {self.classifier.backbone.spec.name} at {height} x {width} px"
        )

    def _decode(self, dataset: Dataset) -> DatasetImages:
        cfg = self.cfg
        preprocessing = replace(self.classifier.preprocessing, fit=cfg.INPUT.FIT, value_range=cfg.INPUT.VALUE_RANGE)
        storage = StorageOptions(self.classifier.weight.device, cfg.DATASET.CACHE, cfg.DATALOADER.NUM_WORKERS)
        return DatasetImages(
            dataset, preprocessing, storage, skip_unreadable=cfg.DATASET.SKIP_UNREADABLE, for_training=False
        )


def parse_scoring_settings(settings: Settings) -> Settings:
    """Parse the settings of `semalign evaluate` for `StoredModel`, refusing any key that does not affect a score."""
    options = in_scope(SHARED_OPTIONS, Scope.EVALUATE)
    if irrelevant := [key for key in settings if key in SHARED_OPTIONS and key not in options]:
        raise SemAlignError(f"{irrelevant[0]} has no bearing on a stored model's score. Leave it out.")
    return merge_layers([settings], options, {})


def eval_only(
    model_dir: str,
    epoch: int | None,
    layers: Sequence[Settings],
    read: Reader = read_dataset,
    more_options: Mapping[str, Option] | None = None,
) -> None:
    """Run `train --eval-only`: score a run's model as `semalign evaluate` does, and log the result in Dassl's form.

    A Dassl user repeats the whole training command, so training settings are accepted if they match the run's.

    Args:
        model_dir: The run folder.
        epoch: The epoch whose checkpoint to score, or None for the latest.
        layers: The command's settings, from its config files, flags and KEY VALUE pairs. Later layers win.
        read: The function that reads the dataset.
        more_options: Further config keys to accept, such as those of Dassl's own datasets.

    Raises:
        SemAlignError: If a training setting differs from the run's, or for any reason that `StoredModel` gives.
    """
    with capture_log() as log:
        given = _parse_training_command(Run(model_dir, layers), layers, more_options)
        model = StoredModel(Path(model_dir), given, read, epoch)
        model.log_description()
        log_scores(model.evaluation.logged_scores(), model.classifier.class_names, model.cfg.TEST.PER_CLASS_RESULT)
        # Never write into a run's own log, where this accuracy would be mistaken for that run's.
        output = Run(last_given(layers, "OUTPUT_DIR"))
        if any("OUTPUT_DIR" in layer for layer in layers) and not output.is_started:
            output.path.mkdir(parents=True, exist_ok=True)
            log.flush_to(output.log)


def _with_preprocessing_of(exported: Classifier, given: Settings) -> Settings:
    """Add the export's own resize mode and value range, where `given` has none or has `auto`."""
    own = {"INPUT.FIT": exported.preprocessing.fit, "INPUT.VALUE_RANGE": exported.preprocessing.value_range}
    return given | {key: value for key, value in own.items() if given.get(key, AUTO) == AUTO}


def _scoring_config(given: Settings, run: Run | None) -> Config:
    """Merge the defaults, the run's settings and the given ones. INPUT.VALUE_RANGE `auto` means the model's own."""
    stored = run.settings_for(None) if run else {}
    given = {key: value for key, value in given.items() if (key, value) != ("INPUT.VALUE_RANGE", AUTO)}
    given = reconcile_with_stored(given, stored)
    defaults = {key: option.default for key, option in SHARED_OPTIONS.items()}
    defaults["DATASET.SEPARATE_COPIES"] = (stored | given).get("DATASET.NAME") == FOLDER
    origins = dict.fromkeys(stored, Origin.STORED) | dict.fromkeys(given, Origin.GIVEN)
    cfg = Config(defaults | stored | given, SHARED_OPTIONS, origins)
    return replace(cfg, first_format=run.record.first_format) if run else cfg


def _parse_training_command(
    run: Run, layers: Sequence[Settings], more_options: Mapping[str, Option] | None
) -> Settings:
    """Return the settings that affect scoring. Refuse any other that changes a result and differs from the run's."""
    trained_by = run.record.identity["TRAINER.NAME"]
    # A user's own method is loaded only if the command names it, since scoring does not need its code.
    default_trainer = {"TRAINER.NAME": trained_by} if trained_by in shipped_methods() else {}
    method = find_method(last_given([default_trainer, *layers], "TRAINER.NAME"))
    translator = translator_for(method, more_options)
    stored = run.settings | {"TRAINER.NAME": trained_by}

    for_scoring = {}
    for key, value in parse_layers(layers, translator).items():
        option = translator.options[key]
        if Scope.EVALUATE in option.scope:
            for_scoring[key] = value
        elif option.changes_result and key in stored:
            value = method.__name__ if key == "TRAINER.NAME" else value
            if not _matches_run(key, value, option, stored[key], run):
                raise SemAlignError(
                    f"The model in {run.path} was trained with {key} {stored[key]}, so --eval-only cannot honour "
                    f"{value}. Leave that setting out, or train another model."
                )
    return for_scoring


def _matches_run(key: str, value: object, option: Option, stored_value: object, run: Run) -> bool:
    """Return whether a given training setting agrees with the value that the run was trained with."""
    if value == AUTO or (key.endswith("_OPTIM.MAX_EPOCH") and not value):  # both leave the value to the run
        return True
    if option.is_location:  # Compare file names first, as the file may have been deleted since; then contents.
        has_same_name = Path(str(value)).name == Path(str(stored_value)).name
        return has_same_name or fingerprint(str(value)) == run.record.identity.get(key)
    return value == stored_value
