"""Writing down what a run is, before its first step."""

from pathlib import Path

from yacs.config import CfgNode

from semalign.data.dataset import Dataset
from semalign.data.splits import write_split
from semalign.engine.earlier_run import TRAINING_IMAGES, EarlierRun
from semalign.engine.identity import located, settings_identity
from semalign.engine.manifest import training_digest, write_manifest
from semalign.engine.run_folder import RunFolder


def record_run(folder: RunFolder, cfg: CfgNode, dataset: Dataset) -> None:
    """Call it under the folder's lock: another process may have begun a run there since the first check."""
    earlier = EarlierRun(folder.path) if folder.record.exists() else None
    if earlier:
        earlier.check_settings(cfg)
        earlier.check_digest(dataset)
    else:
        images = {"DATASET.SOURCE_DOMAINS": dataset.sources, TRAINING_IMAGES: training_digest(dataset)}
        folder.claim(settings_identity(cfg) | images, names_its_sources=bool(cfg.DATASET.SOURCE_DOMAINS))
    write_split(folder.split, dataset.split)
    if not (folder.manifest.exists() or (earlier and earlier.is_format_1)):
        write_manifest(folder.manifest, dataset)

    settings = located(cfg) | {"DATASET.ROOT": _absolute(cfg.DATASET.ROOT)}
    if cfg.DATASET.SPLIT_DIR:
        settings["DATASET.SPLIT_DIR"] = _absolute(cfg.DATASET.SPLIT_DIR)
    if dataset.targets:
        settings["DATASET.SOURCE_DOMAINS"] = dataset.sources
    folder.write_settings(settings)


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())
