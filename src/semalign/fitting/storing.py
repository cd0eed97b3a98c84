"""A fit's run folder. A new fit takes the place of the one before it."""

import tempfile
from typing import Any

from yacs.config import CfgNode

from semalign.data.copies import pictures_in
from semalign.data.dataset import Dataset
from semalign.files import write_json
from semalign.fitting.config import earlier_fit, refuse_another_experiment
from semalign.inference.checkpoint import write_checkpoint
from semalign.log import logger
from semalign.models.classifier import Classifier
from semalign.runs.folder import RunFolder
from semalign.runs.identity import Setup
from semalign.runs.recording import record_run

_NO_TRAINING: dict[str, Any] = {"epoch": 0, "step": 0, "history": [], "method": {}}


def check_folder(cfg: CfgNode, dataset: Dataset) -> None:
    refuse_another_experiment(cfg)
    if not (earlier := earlier_fit(cfg.OUTPUT_DIR)):
        RunFolder(cfg.OUTPUT_DIR).refuse_strays()
    elif earlier.folder.manifest.exists() and not earlier.manifest.trained_pictures & pictures_in(
        dataset.train, dataset.digests
    ):
        raise earlier.refusal(f"none of the source images of {dataset.image_dir}")


def store_fit(setup: Setup, dataset: Dataset, classifier: Classifier, result: dict[str, Any]) -> None:
    """It is written aside, so that a full disk leaves the earlier fit whole."""
    folder = RunFolder(setup.settings["OUTPUT_DIR"])
    with folder.locked(), tempfile.TemporaryDirectory(prefix=".", dir=folder.path) as aside:
        earlier_fit(setup.settings["OUTPUT_DIR"])  # another process may have begun to train there
        new = RunFolder(aside)
        record_run(new, setup, dataset)
        write_checkpoint([new.checkpoint()], classifier, _NO_TRAINING)
        write_json(new.result, result)
        # These go first and come last: no model is ever beside another's list of images.
        folder.result.unlink(missing_ok=True)
        folder.checkpoint().unlink(missing_ok=True)
        for file in (new.record, new.config, new.split, new.manifest, new.checkpoint(), new.result):
            file.replace(folder.path / file.name)
    for export in sorted(folder.path.glob("model.*")):
        logger.warning(f"{export} is of an earlier fit. Export it again.")
