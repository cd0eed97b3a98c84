"""Conversion of run folders from older formats, as they are opened. No other module knows those formats.

Opening a folder changes no file, so a read-only one opens too. The next command that writes the run stores it in the
current format. docs/formats.md lists the differences between the formats.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from semalign.config.config import Settings
from semalign.config.keys import FIT, FOLDER, SHARED_OPTIONS
from semalign.config.option import is_in_effect
from semalign.data.benchmarks import BENCHMARKS
from semalign.data.dataset import ONE_DOMAIN, Dataset, ExtraLabels, Item
from semalign.data.digests import file_digests
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError, first_line
from semalign.runs.identity import METHOD_CODE, SOURCES, TRAINING_IMAGES, RunRecord
from semalign.runs.manifest import Manifest
from semalign.utils import limits
from semalign.utils.files import json_digest, read_json
from semalign.utils.fingerprints import fingerprint, locate
from semalign.utils.log import log_level, logger

# The file extensions that format 1 took for images.
FORMAT_1_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"),
    *(".heic", ".heif", ".avif", ".dcm"),
)
_FORMAT_1_TRAINERS = ("ERM", "FixMatch", "StyleMatch", "FBCSA", "DGWM", "UPCSC", "SemAlign")
_FORMAT_2_TRAINERS = (*_FORMAT_1_TRAINERS, "FreeMatch", "FullMatch", "UPLM", "Distill", FIT)
_FORMAT_1_FINGERPRINT_BYTES = 64 * limits.MIB  # Format 1 hashed only the start of a weights file.
_TRAINING_IMAGE_NAMES = "the training images' names"  # an identity key: format 1 hashed their names, not their content


def convert_settings(stored: Settings, stored_record: Mapping[str, Any], folder: Path) -> Settings:
    """Convert the settings of an older run, giving newer keys the values that keep its behaviour.

    Args:
        stored: The flat content of its config.yaml.
        stored_record: The content of its run.json.
        folder: The run folder.
    """
    converted = _former_defaults(stored_record) | stored
    if stored["DATASET.NAME"] not in (FOLDER, *BENCHMARKS):  # On Dassl's datasets, these were stored but not applied.
        converted |= {"DATASET.LONG_TAIL": 1.0, "DATASET.WRONG_LABELS": 0.0}
    if stored["DATASET.TABLE"] and stored["TRAINER.NAME"] != FIT:
        converted["DATASET.UNLISTED"] = "ignore"
    # Label tables are stored by absolute path, but those inside the run folder move with it.
    tables = map(Path, stored.get("DATASET.MORE_LABELS", ()))
    moved = [
        folder / table.name if not table.exists() and (folder / table.name).exists() else table for table in tables
    ]
    return converted | {"DATASET.MORE_LABELS": tuple(map(str, moved))}


def convert_record(
    content: Mapping[str, Any], settings: Settings, given: Sequence[Mapping[str, Any]], folder: Path
) -> RunRecord:
    """Convert the run.json of an older run.

    Args:
        content: The content of its run.json.
        settings: Its settings, already converted.
        given: The current command's layers of settings, which may say where the run's files have moved to.
        folder: The run folder.
    """
    former_defaults = _former_defaults(content)
    former_fingerprints = {}
    identity = former_defaults | content["identity"]
    identity |= {key: settings[key] for key in ("DATASET.LONG_TAIL", "DATASET.WRONG_LABELS")}
    if content["format"] == 1:
        identity[_TRAINING_IMAGE_NAMES] = identity.pop(TRAINING_IMAGES)
        if identity["TRAINER.NAME"] in _FORMAT_1_TRAINERS:  # These names always ran the built-in code, never a user's.
            identity[METHOD_CODE] = ""
        for key, value in content["identity"].items():
            if str(value).startswith("sha256:") and (file := _find_format_1_file(key, value, settings, given)):
                identity[key] = fingerprint(file)
                former_fingerprints[identity[key]] = value
    elif not identity.get(METHOD_CODE) and identity["TRAINER.NAME"] not in _FORMAT_2_TRAINERS:
        identity.pop(METHOD_CODE, None)  # Format 2 did not record the code of a user's method inside the package.

    # These formats do not say which keys the user chose. Assume those that define the task, since the log must name
    # them and a refit must keep them.
    task_keys = ["DATASET.TARGET_DOMAINS", "DATASET.NUM_LABELED", "DATASET.TABLE", "INPUT.VALUE_RANGE"]
    if settings["TRAINER.NAME"] == FIT:  # `train` stored the layout that it detected, which was nobody's choice.
        task_keys.append("DATASET.LAYOUT")
    if content.get("names_its_sources", True):
        task_keys.append(SOURCES)
    chosen = [key for key in task_keys if settings[key] != SHARED_OPTIONS[key].default]

    scored_on_file = folder / "scored_on.json"
    scored_on = read_json(scored_on_file, limits.RESULT_BYTES) if scored_on_file.exists() else None
    return RunRecord(identity, chosen, content["format"], former_defaults, former_fingerprints, scored_on)


def manifest_of_format_1(
    split_file: Path, record: RunRecord, old_image_dir: Path, dataset: Dataset, skips_unreadable: bool
) -> Manifest:
    """Build a manifest for a run of format 1, which lists only its training images, and only by path.

    Args:
        split_file: The run's split.json.
        record: The run's converted record.
        old_image_dir: Where its images were when it was last written. Their digests are read there if it still exists.
        dataset: The dataset as it has just been read.
        skips_unreadable: The run's DATASET.SKIP_UNREADABLE.
    """
    content = read_json(split_file, limits.LIST_BYTES)
    labeled = [Item(*row) for row in content["train_x"]]
    unlabeled = [Item(*row) for row in content["train_u"]]
    trained = {item.path for item in labeled + unlabeled}
    # Under a new root, a file of the same name is assumed to be the same image only if the old root is gone.
    digests = file_digests(old_image_dir if old_image_dir.is_dir() else dataset.image_dir, trained)
    skipped = [item for item in dataset.train if skips_unreadable and item.path not in trained]
    names_digest = json_digest([dataset.class_names, labeled, [item.path for item in unlabeled]])
    classes = dataset.class_names if names_digest == record.identity[_TRAINING_IMAGE_NAMES] else []
    return Manifest(classes, labeled, unlabeled, [], [], skipped, dataset.digests | digests)


def manifest_of_format_2(manifest: Manifest, settings: Settings) -> Manifest:
    """Infer `inherited_is_complete` for a manifest of format 2, which does not store it."""
    return replace(manifest, inherited_is_complete=bool(manifest.inherited) or not settings["MODEL.INIT_WEIGHTS"])


def read_extra_labels(request: DataRequest, old_root: Path) -> ExtraLabels:
    """Read the DATASET.MORE_LABELS of a format 2 run from their tables, as that format stores no labels.json.

    The tables name images by their paths under the run's root, so `old_root` is used if it still exists. If they cannot
    be read, this warns and returns no labels.
    """
    from semalign.data.folder.reader import read_folder  # Loading a model must not import the dataset readers.

    try:
        with log_level(logging.ERROR):
            request = replace(request, root=str(old_root) if old_root.is_dir() else request.root)
            return read_folder(request).dataset.extra_labels
    except SemAlignError as error:
        logger.warning(f"The run's extra labels (--labels) cannot be read, so they are not used: {first_line(error)}.")
        return ExtraLabels()


def checkpoint(content: dict[str, Any], run_record: Path) -> dict[str, Any]:
    """Convert a loaded checkpoint to the current format. `run_record` is the path of the run.json beside it.

    Format 1 saved only at the end of an epoch, and did not store the preprocessing with the model.
    """
    if content["format"] > 1:
        return content
    converted = {"step": len(content["step_seconds"]), "epoch_so_far": None, "lacks_epoch_state": True} | content
    if run_record.exists():
        is_folder = read_json(run_record, limits.RESULT_BYTES)["identity"]["DATASET.NAME"] == FOLDER
        converted["model"] = content["model"] | {"preprocessing": {"fit": "whole" if is_folder else "crop"}}
    return converted


def convert_result(content: dict[str, Any], root: str) -> dict[str, Any]:
    """Add the keys that older releases did not write to a result, and drop its overrides that had no effect.

    Args:
        content: The content of result.json. A current result is returned unchanged.
        root: The run's DATASET.ROOT, or "" if it is unknown.
    """
    if "measure" in content:
        return content
    overrides, split = content["departures"], content["split"]
    if content["evaluated_on"] == "held-out source images":
        measure = "held_out"
    else:
        measure = "target" if content["targets"] else "test"
    missing = {
        "measure": measure,
        "all_labels": split["origin"] == "found" and content["dataset"] not in BENCHMARKS,
        "overlap_unknown": "MODEL.INIT_WEIGHTS" in overrides and ".safetensors" in content["weights"],
        "added_labels": max(0, split["labeled"] - content["num_labeled"]),
    }
    if content["dataset"] == FOLDER and root:  # There is no digest of its content, so its root and table identify it.
        table = overrides.get("DATASET.TABLE")
        missing["folder"] = {"name": Path(root).name, "sha256": f"{root}, {table}" if table else root}
    settings = {key: option.default for key, option in SHARED_OPTIONS.items()} | overrides
    unused = {key for key, option in SHARED_OPTIONS.items() if not is_in_effect(key, option, settings)}
    if content["dataset"] not in (FOLDER, *BENCHMARKS):
        unused |= {"DATASET.LONG_TAIL", "DATASET.WRONG_LABELS"}
    corrected = {
        "num_labeled": max(content["num_labeled"], split["labeled"]),
        "departures": {key: value for key, value in overrides.items() if key not in {*unused, "DATASET.TABLE"}},
    }
    return missing | content | corrected


def overrides_as_first_stored(overrides: Settings, record: RunRecord) -> Settings:
    """Restate a run's overrides with the defaults and fingerprints of the release that started it.

    A report then puts a resumed run in the same table as the runs that finished under that release.
    """

    def with_former_fingerprints(value: Any) -> Any:
        for current, former in record.former_fingerprints.items():
            value = value.replace(current, former) if isinstance(value, str) else value
        return value

    defaults = {key: tuple(each) if isinstance(each, list) else each for key, each in record.former_defaults.items()}
    return {key: with_former_fingerprints(value) for key, value in overrides.items() if defaults.get(key) != value}


def _former_defaults(stored_record: Mapping[str, Any]) -> Settings:
    """Return the values that an older run had for the keys that are newer than it, or whose default has changed."""
    identity = stored_record["identity"]
    is_folder = identity["DATASET.NAME"] == FOLDER
    former: Settings = {"INPUT.INTERPOLATION": "bilinear", "DATASET.SEPARATE_COPIES": is_folder}
    if stored_record["format"] == 2:
        if identity["DATASET.PROTOCOL"] == "own" and identity["DATASET.NUM_LABELED"] >= 0:
            # That release looked at the hidden labels to see that the sources have similar class distributions.
            former["DATALOADER.TRAIN_X.SAMPLER"] = "SeqDomainSampler"
        return former
    former |= {
        "DATASET.PROTOCOL": "paper",
        "DATASET.SEPARATE_COPIES": False,
        "DATASET.VAL_EVERY_CLASS": False,
        "DATALOADER.TRAIN_X.BALANCED": False,
        "TRAIN.EPOCH_STEPS": 0,
        "INPUT.VALUE_RANGE": (),
        "INPUT.FIT": "whole" if is_folder else "crop",
    }
    if not is_folder:
        return former
    former["DATASET.LITERAL_LABELS"] = True
    if identity["DATASET.TABLE"]:
        return former | {"DATASET.COLUMNS": ("path", "label", "domain", "none"), "DATASET.GROUP": "none"}
    layout = "class" if identity[SOURCES] == [ONE_DOMAIN] else "domain/class"
    return former | {"DATASET.LAYOUT": layout, "DATASET.SUFFIXES": FORMAT_1_SUFFIXES}


def _find_format_1_file(key: str, digest: str, settings: Settings, given: Sequence[Mapping[str, Any]]) -> str | None:
    """Return the file with this format 1 fingerprint, among those that the run or the command names under `key`."""
    files = (locate(str(layer[key]), settings["DATASET.ROOT"]) for layer in (settings, *given) if key in layer)
    return next((file for file in files if fingerprint(file, _FORMAT_1_FINGERPRINT_BYTES) == digest), None)
