"""Run folders of earlier formats, converted as they are opened. Nothing else in the package knows those formats.

Opening changes no file, so a folder that is read-only opens too. The next command that writes the run stores it in
today's format.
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
from semalign.data.folder.reader import read_folder
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError, first_line
from semalign.runs.identity import METHOD_CODE, SOURCES, TRAINING_IMAGES, RunRecord
from semalign.runs.manifest import Manifest
from semalign.utils import limits
from semalign.utils.files import json_digest, read_json
from semalign.utils.fingerprints import fingerprint, locate
from semalign.utils.log import log_level, logger

FORMAT_1_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"),
    *(".heic", ".heif", ".avif", ".dcm"),
)
_FORMAT_1_TRAINERS = ("ERM", "FixMatch", "StyleMatch", "FBCSA", "DGWM", "UPCSC", "SemAlign")
_FORMAT_2_TRAINERS = (*_FORMAT_1_TRAINERS, "FreeMatch", "FullMatch", "UPLM", "Distill", FIT)
_FORMAT_1_FINGERPRINT_BYTES = 64 * limits.MIB  # of a weights file, from its start
_NAMED_IMAGES = "the training images' names"  # what format 1 has in the place of a digest of their content


def settings(stored: Settings, record: Mapping[str, Any], folder: Path) -> Settings:
    """The content of config.yaml, with the later keys at the values that keep the run as it was."""
    converted = _former_defaults(record) | stored
    if stored["DATASET.NAME"] not in (FOLDER, *BENCHMARKS):  # they were recorded, but never applied
        converted |= {"DATASET.LONG_TAIL": 1.0, "DATASET.WRONG_LABELS": 0.0}
    if stored["DATASET.TABLE"] and stored["TRAINER.NAME"] != FIT:
        converted["DATASET.UNLISTED"] = "ignore"
    # It names its tables of labels by their absolute paths. Those that lay in the run folder have moved with it.
    tables = map(Path, stored.get("DATASET.MORE_LABELS", ()))
    moved = [
        folder / table.name if not table.exists() and (folder / table.name).exists() else table for table in tables
    ]
    return converted | {"DATASET.MORE_LABELS": tuple(map(str, moved))}


def record(content: Mapping[str, Any], now: Settings, given: Sequence[Mapping[str, Any]], folder: Path) -> RunRecord:
    """`now` has the run's converted settings, and `given` the command's, which may say where its files have gone."""
    former = _former_defaults(content)
    identity, fingerprints = former | content["identity"], {}
    identity |= {key: now[key] for key in ("DATASET.LONG_TAIL", "DATASET.WRONG_LABELS")}
    if content["format"] == 1:
        identity[_NAMED_IMAGES] = identity.pop(TRAINING_IMAGES)
        if identity["TRAINER.NAME"] in _FORMAT_1_TRAINERS:  # under such a name it ran our code, never a user's
            identity[METHOD_CODE] = ""
        for key, short in content["identity"].items():
            if str(short).startswith("sha256:"):
                files = (locate(str(layer[key]), now["DATASET.ROOT"]) for layer in (now, *given) if key in layer)
                if file := next((f for f in files if fingerprint(f, _FORMAT_1_FINGERPRINT_BYTES) == short), None):
                    identity[key] = fingerprint(file)
                    fingerprints[identity[key]] = short
    elif not identity.get(METHOD_CODE) and identity["TRAINER.NAME"] not in _FORMAT_2_TRAINERS:
        identity.pop(METHOD_CODE, None)  # a user's method inside the package, whose code that release did not record
    # These formats do not say what the user chose. The task is what a log must name, and what a refit must keep.
    task = ["DATASET.TARGET_DOMAINS", "DATASET.NUM_LABELED", "DATASET.TABLE", "INPUT.VALUE_RANGE"]
    task += ["DATASET.LAYOUT"] if now["TRAINER.NAME"] == FIT else []  # `train` stores the one that it has found
    task += [SOURCES] if content.get("names_its_sources", True) else []
    chosen = [key for key in task if now[key] != SHARED_OPTIONS[key].default]
    confirmed = folder / "scored_on.json"
    scored_on = read_json(confirmed, limits.RESULT_BYTES) if confirmed.exists() else None
    return RunRecord(identity, chosen, content["format"], former, fingerprints, scored_on)


def _former_defaults(record: Mapping[str, Any]) -> Settings:
    """The keys whose default has changed or that have been added since, at the values that the run had."""
    identity = record["identity"]
    is_folder = identity["DATASET.NAME"] == FOLDER
    former: Settings = {"INPUT.INTERPOLATION": "bilinear", "DATASET.SEPARATE_COPIES": is_folder}
    if record["format"] == 2:
        if identity["DATASET.PROTOCOL"] == "own" and identity["DATASET.NUM_LABELED"] >= 0:
            former["DATALOADER.TRAIN_X.SAMPLER"] = "SeqDomainSampler"  # hidden labels showed that the sources are alike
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


def manifest_of_format_1(split_file: Path, record: RunRecord, then: Path, today: Dataset, skips: bool) -> Manifest:
    """That format knows its images by name. Their content is read where they were `then`, or else among today's.

    It lists no held-out images, and none that it left out as unreadable.
    """
    content = read_json(split_file, limits.LIST_BYTES)
    labeled, unlabeled = ([Item(*row) for row in content[part]] for part in ("train_x", "train_u"))
    trained = {item.path for item in labeled + unlabeled}
    # Under another root, a file of the same name is the same image only if the old root has gone.
    digests = file_digests(then if then.is_dir() else today.image_dir, trained)
    skipped = [item for item in today.train if skips and item.path not in trained]
    names = json_digest([today.class_names, labeled, [item.path for item in unlabeled]])
    classes = today.class_names if names == record.identity[_NAMED_IMAGES] else []
    return Manifest(classes, labeled, unlabeled, [], [], skipped, today.digests | digests)


def manifest_of_format_2(manifest: Manifest, settings: Settings) -> Manifest:
    """That format does not say whether it knew all that its first weights had learnt from."""
    return replace(manifest, inherited_is_complete=bool(manifest.inherited) or not settings["MODEL.INIT_WEIGHTS"])


def labels_by_content(request: DataRequest, then: Path) -> ExtraLabels:
    """Format 2 keeps no labels. Its tables name images by their paths under the run's root, which may have moved."""
    try:
        with log_level(logging.ERROR):
            request = replace(request, root=str(then) if then.is_dir() else request.root)
            return read_folder(request).dataset.extra_labels
    except SemAlignError as error:
        logger.warning(f"The labels that the run was given are not used, as they cannot be read: {first_line(error)}.")
        return ExtraLabels()


def checkpoint(content: dict[str, Any], run_record: Path) -> dict[str, Any]:
    """Format 1 saved at an epoch's end alone, and left the preprocessing to its run."""
    if content["format"] > 1:
        return content
    converted = {"step": len(content["step_seconds"]), "epoch_so_far": None, "lacks_epoch_state": True} | content
    if run_record.exists():
        is_folder = read_json(run_record, limits.RESULT_BYTES)["identity"]["DATASET.NAME"] == FOLDER
        converted["model"] = content["model"] | {"preprocessing": {"fit": "whole" if is_folder else "crop"}}
    return converted


def result(content: dict[str, Any], root: str) -> dict[str, Any]:
    """With the keys that earlier releases did not write. `root` is that of its run, if that is known."""
    if "measure" in content:
        return content
    departures, split = content["departures"], content["split"]
    is_held_out = content["evaluated_on"] == "held-out source images"
    missing = {
        "measure": "held_out" if is_held_out else "target" if content["targets"] else "test",
        "all_labels": split["origin"] == "found" and content["dataset"] not in BENCHMARKS,
        "overlap_unknown": "MODEL.INIT_WEIGHTS" in departures and ".safetensors" in content["weights"],
        "added_labels": max(0, split["labeled"] - content["num_labeled"]),
    }
    if content["dataset"] == FOLDER and root:  # such a folder goes by its root and its table, not by its content
        table = departures.get("DATASET.TABLE")
        missing["folder"] = {"name": Path(root).name, "sha256": f"{root}, {table}" if table else root}
    settings = {key: option.default for key, option in SHARED_OPTIONS.items()} | departures
    unused = {key for key, option in SHARED_OPTIONS.items() if not is_in_effect(key, option, settings)}
    if content["dataset"] not in (FOLDER, *BENCHMARKS):
        unused |= {"DATASET.LONG_TAIL", "DATASET.WRONG_LABELS"}
    corrected = {
        "num_labeled": max(content["num_labeled"], split["labeled"]),
        "departures": {key: value for key, value in departures.items() if key not in {*unused, "DATASET.TABLE"}},
    }
    return missing | content | corrected


def overrides_as_first_stored(departures: Settings, record: RunRecord) -> Settings:
    """In the terms of the release that began the run, so that it shares a table with the runs beside it."""

    def as_begun(value: Any) -> Any:
        for whole, short in record.former_fingerprints.items():
            value = value.replace(whole, short) if isinstance(value, str) else value
        return value

    former = {key: tuple(value) if isinstance(value, list) else value for key, value in record.former_defaults.items()}
    return {key: as_begun(value) for key, value in departures.items() if former.get(key) != value}
