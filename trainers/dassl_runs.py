"""Guarding the output folder of one of Dassl's own trainers.

Dassl resumes from any checkpoint that it finds there. So dassl_run.json records the settings and images of the run
that wrote it, and a different run is refused.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from semalign.config.config import Settings
from semalign.config.keys import SHARED_OPTIONS
from semalign.config.option import Option
from semalign.data.dataset import Dataset
from semalign.errors import SemAlignError, join_names
from semalign.runs.identity import SOURCES, TRAINING_IMAGES
from semalign.runs.manifest import training_digest
from semalign.runs.run import DASSL_RECORD
from semalign.utils import limits
from semalign.utils.files import read_json, write_json

# The prefixes of the keys that a resumed run may change. Dassl trains on if it is given more epochs.
_MAY_CHANGE = ("OPTIM.MAX_EPOCH", "TEST.", "VERBOSE")


def make_record(settings: Settings, options: Mapping[str, Option], dataset: Dataset) -> Settings:
    """Return what a run's checkpoints depend on, as JSON values: its settings, source domains and training images."""
    declared = {key: SHARED_OPTIONS.get(key, option) for key, option in options.items()}
    record = {
        key: settings[key]
        for key, option in declared.items()
        if option.changes_result and not option.is_location and not key.startswith(_MAY_CHANGE)
    }
    record |= {SOURCES: dataset.sources, TRAINING_IMAGES: training_digest(dataset.split, dataset.digests)}
    return json.loads(json.dumps(record))


def claim_folder(folder: Path, resume_from: str, record: Settings, *, only_check: bool) -> None:
    """Check that Dassl would not resume from another run's checkpoints, and write this run's record.

    Args:
        folder: The output folder.
        resume_from: The RESUME folder, or "".
        record: This run's record, from `make_record`.
        only_check: Whether to write nothing.

    Raises:
        SemAlignError: If either folder has checkpoints whose record differs from this one.
    """
    folders = [folder, Path(resume_from)] if resume_from else [folder]
    for each in folders:
        stored = _read_record(each) if any(each.glob("*/checkpoint")) else {}
        if changed := [key for key, value in record.items() if stored.get(key, value) != value]:
            raise SemAlignError(
                f"{each} holds a run that differs in {join_names(changed)}.\nChoose another --output-dir."
            )
    if not only_check:
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / DASSL_RECORD, record)


def refuse_trained_target(folder: Path, record: Settings, targets: Sequence[str]) -> None:
    """Refuse to evaluate the model in `folder` on a target domain that was one of its source domains."""
    stored = _read_record(folder)
    if stored.get("DATASET.NAME") == record["DATASET.NAME"] and (seen := set(stored[SOURCES]) & set(targets)):
        raise SemAlignError(
            f"The model in {folder} has trained on {join_names(sorted(seen))}. Name other --target-domains."
        )


def _read_record(folder: Path) -> Settings:
    return read_json(folder / DASSL_RECORD, limits.RESULT_BYTES) if (folder / DASSL_RECORD).exists() else {}
