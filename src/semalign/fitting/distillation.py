"""Handing a fitted model's probabilities to a small network, which the ordinary engine then trains."""

import json
from pathlib import Path

import numpy as np
from torch import Tensor

from semalign.config.config import Config, Settings
from semalign.config.keys import FIT_OPTIONS, SHARED_OPTIONS
from semalign.config.option import Scope, in_scope
from semalign.data.dataset import Dataset
from semalign.runs.result import Result
from semalign.runs.run import STUDENT, Run
from semalign.setup.build import build_backbone
from semalign.setup.resolve import run_config
from semalign.training.trainer import check_settings
from semalign.utils.files import atomic_file

_OF_BOTH = in_scope(SHARED_OPTIONS, Scope.DATA)

# As many images a step as in the paper. The teacher labels them all, so the labeled ones need not fill half.
_BATCHES = {
    "DATALOADER.TRAIN_X.BATCH_SIZE": 12,
    "DATALOADER.TRAIN_U.BATCH_SIZE": 84,
    "DATALOADER.TRAIN_U.SAME_AS_X": False,
    "DATASET.ALL_AS_UNLABELED": True,
}


def teacher_settings(settings: Settings) -> Settings:
    """Of a command's pairs, those that go to the fit. The student takes its data from the fit, and all other pairs."""
    return {key: value for key, value in settings.items() if key in _OF_BOTH or key in FIT_OPTIONS}


class Student:
    """Building one refuses what can be refused without the teacher, so that a slip costs no fit."""

    def __init__(self, teacher: Config, backbone: str, settings: Settings) -> None:
        self.folder, self._probabilities = (Path(teacher.OUTPUT_DIR, name).expanduser() for name in STUDENT)
        earlier = Run(self.folder)
        # They are kept here, since a new teacher moves the earlier student aside.
        kept = {key: earlier.settings[key] for key in earlier.record.chosen} if earlier.is_started else {}
        self._own = {key: value for key, value in (kept | settings).items() if key not in _OF_BOTH | FIT_OPTIONS}
        self._own |= {"TRAINER.NAME": "Distill", "MODEL.BACKBONE.NAME": backbone, "OUTPUT_DIR": self.folder}
        self._own["TRAINER.DISTILL.PROBABILITIES"] = self._probabilities
        cfg = self.config(teacher)
        check_settings(cfg)
        build_backbone(cfg)

    def config(self, teacher: Config) -> Config:
        data = {key: teacher[key] for key in _OF_BOTH}
        return run_config(data, self._own, defaults=_BATCHES)

    def hand_over(self, dataset: Dataset, logits: Tensor, teacher: Result) -> None:
        """Write the probabilities of each training image. A student that has begun keeps those that it has."""
        if Run(self.folder).is_started and self._probabilities.exists():
            return
        digests = [dataset.digests[item.path] for item in dataset.train]
        rows, description = logits.softmax(1).cpu().numpy(), json.dumps(teacher.as_teacher())
        with atomic_file(self._probabilities) as output:
            np.savez(output, classes=dataset.class_names, digests=digests, rows=rows, teacher=description)
