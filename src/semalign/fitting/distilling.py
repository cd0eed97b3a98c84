"""Handing a fitted model's probabilities to a small network, which the ordinary engine then trains."""

from pathlib import Path

import numpy as np
from yacs.config import CfgNode

from semalign.config.tree import Settings, flatten
from semalign.engine.configure import run_config
from semalign.errors import SemAlignError
from semalign.files import atomic_file
from semalign.fitting.run import Fit
from semalign.runs.folder import RunFolder

OF_BOTH = ("SEED", "USE_CUDA", "DATASET.", "TRAINER.FIT.", "INPUT.VALUE_RANGE")  # all other keys are the student's

# As many images a step as in the paper. The teacher labels them all, so the labeled ones need not fill half.
_BATCHES = {
    "DATALOADER.TRAIN_X.BATCH_SIZE": 12,
    "DATALOADER.TRAIN_U.BATCH_SIZE": 84,
    "DATALOADER.TRAIN_U.SAME_AS_X": False,
    "DATASET.ALL_AS_UNLABELED": True,
}
_ROUNDING = 0.05  # by which another machine's fit may differ


def student_config(teacher: CfgNode, backbone: str, settings: Settings) -> CfgNode:
    data = {key: value for key, value in flatten(teacher).items() if key.startswith(("SEED", "USE_CUDA", "DATASET."))}
    own = {
        "TRAINER.NAME": "Distill",
        "MODEL.BACKBONE.NAME": backbone,
        "OUTPUT_DIR": Path(teacher.OUTPUT_DIR, "distilled"),
        "TRAINER.DISTILL.PROBABILITIES": Path(teacher.OUTPUT_DIR, "probabilities.npz"),
    }
    return run_config(data | _BATCHES, settings, own)


def hand_over(student: CfgNode, teacher: Fit) -> None:
    """Its probabilities for each training image. A student that has begun keeps those that it began with."""
    file, dataset = Path(student.TRAINER.DISTILL.PROBABILITIES).expanduser(), teacher.dataset
    rows = teacher.classifier.logits_of(teacher.sources.features.to(teacher.device)).softmax(1).cpu().numpy()
    if RunFolder(student.OUTPUT_DIR).record.exists() and file.exists():
        with np.load(file) as stored:
            if stored["rows"].shape == rows.shape and np.allclose(stored["rows"], rows, atol=_ROUNDING):
                return
        raise SemAlignError(f"{student.OUTPUT_DIR} has learnt from an earlier fit. Move it away, to distill this one.")
    with atomic_file(file) as output:
        np.savez(
            output, classes=dataset.class_names, digests=[dataset.digests[i.path] for i in dataset.train], rows=rows
        )
