"""Writing down what a run is, before its first step."""

from pathlib import Path

from semalign.data.dataset import Dataset
from semalign.data.splits import write_split
from semalign.fingerprints import locate
from semalign.runs.earlier_run import TRAINING_IMAGES, EarlierRun
from semalign.runs.folder import RunFolder
from semalign.runs.identity import Setup
from semalign.runs.manifest import training_digest, write_manifest


def record_run(folder: RunFolder, setup: Setup, dataset: Dataset) -> None:
    """Call it under the folder's lock: another process may have begun a run there since the first check."""
    earlier = EarlierRun(folder.path) if folder.record.exists() else None
    if earlier:
        earlier.check_settings(setup)
        earlier.check_digest(dataset)
    else:
        images = {"DATASET.SOURCE_DOMAINS": dataset.sources, TRAINING_IMAGES: training_digest(dataset)}
        folder.claim(setup.identity() | images, names_its_sources=bool(setup.settings["DATASET.SOURCE_DOMAINS"]))
    write_split(folder.split, dataset.split)
    if not (folder.manifest.exists() or (earlier and earlier.is_format_1)):
        write_manifest(folder.manifest, dataset)

    settings = setup.located()
    settings["DATASET.ROOT"] = _absolute(settings["DATASET.ROOT"])
    if settings["DATASET.SPLIT_DIR"]:
        settings["DATASET.SPLIT_DIR"] = _absolute(settings["DATASET.SPLIT_DIR"])
    settings["DATASET.MORE_LABELS"] = [
        locate(table, settings["DATASET.ROOT"]) for table in settings["DATASET.MORE_LABELS"]
    ]
    if dataset.targets:
        settings["DATASET.SOURCE_DOMAINS"] = dataset.sources
    folder.write_settings(settings)


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())
