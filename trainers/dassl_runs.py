"""The folder of one of Dassl's own trainers. Dassl resumes any checkpoint there, so we record whose it is."""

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
from semalign.utils import limits
from semalign.utils.files import read_json, write_json

_RECORD = "dassl_run.json"
_MAY_CHANGE = ("OPTIM.MAX_EPOCH", "TEST.", "VERBOSE")  # Dassl goes on for more epochs


def record_of(settings: Settings, options: Mapping[str, Option], dataset: Dataset) -> Settings:
    """What the checkpoints depend on."""
    declared = {key: SHARED_OPTIONS.get(key, option) for key, option in options.items()}
    record = {
        key: settings[key]
        for key, option in declared.items()
        if option.changes_result and not option.is_location and not key.startswith(_MAY_CHANGE)
    }
    record |= {SOURCES: dataset.sources, TRAINING_IMAGES: training_digest(dataset.split, dataset.digests)}
    return json.loads(json.dumps(record))


def claim(folder: Path, resumed: str, record: Settings, *, only_check: bool) -> None:
    """Refuse to go on from another run's checkpoints."""
    for each in [folder, *([Path(resumed)] if resumed else [])]:
        stored = _stored(each) if any(each.glob("*/checkpoint")) else {}
        if changed := [key for key, value in record.items() if stored.get(key, value) != value]:
            raise SemAlignError(
                f"{each} holds a run that differs in {join_names(changed)}.\nChoose another --output-dir."
            )
    if not only_check:
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / _RECORD, record)


def refuse_trained_target(folder: Path, record: Settings, targets: Sequence[str]) -> None:
    stored = _stored(folder)
    if stored.get("DATASET.NAME") == record["DATASET.NAME"] and (seen := set(stored[SOURCES]) & set(targets)):
        raise SemAlignError(
            f"The model in {folder} has trained on {join_names(sorted(seen))}. Name other --target-domains."
        )


def _stored(folder: Path) -> Settings:
    return read_json(folder / _RECORD, limits.RESULT_BYTES) if (folder / _RECORD).exists() else {}
