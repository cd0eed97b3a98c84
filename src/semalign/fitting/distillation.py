"""Knowledge distillation, for `semalign fit --distill`: the fit is the teacher of a small student network.

This module prepares the student's config and the teacher's probabilities. The student is then trained as an ordinary
run of the trainer `Distill`.
"""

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

_DATA_OPTIONS = in_scope(SHARED_OPTIONS, Scope.DATA)  # the student copies these from the teacher
_TEACHER_OPTIONS = _DATA_OPTIONS | FIT_OPTIONS

# A step has as many images as in the paper. The teacher labels all of them, so the labeled ones need not fill half.
_STUDENT_DEFAULTS = {
    "DATALOADER.TRAIN_X.BATCH_SIZE": 12,
    "DATALOADER.TRAIN_U.BATCH_SIZE": 84,
    "DATALOADER.TRAIN_U.SAME_AS_X": False,
    "DATASET.ALL_AS_UNLABELED": True,
}


def teacher_settings(settings: Settings) -> Settings:
    """Return those of a command's `KEY VALUE` pairs that go to the fit: the data keys and TRAINER.FIT.*.

    All other pairs go to the student, which takes its data settings from the fit.
    """
    return {key: value for key, value in settings.items() if key in _TEACHER_OPTIONS}


class Student:
    """The student run of a fit, before it is trained.

    Create it before fitting: the constructor checks the student's settings and backbone, so a typo wastes no fit.

    Args:
        teacher: The fit's config.
        backbone: The name of the student's backbone.
        settings: The command's `KEY VALUE` pairs. Those that go to the teacher are ignored.

    Attributes:
        folder: The student's run folder, inside the fit's.
    """

    def __init__(self, teacher: Config, backbone: str, settings: Settings) -> None:
        self.folder, self._probabilities_file = (Path(teacher.OUTPUT_DIR, name).expanduser() for name in STUDENT)
        # Read the earlier student's settings first, because storing a new teacher moves that student to outdated/.
        earlier = Run(self.folder)
        stored = {key: earlier.settings[key] for key in earlier.record.chosen} if earlier.is_started else {}
        self._settings = {key: value for key, value in (stored | settings).items() if key not in _TEACHER_OPTIONS}
        self._settings |= {
            "TRAINER.NAME": "Distill",
            "MODEL.BACKBONE.NAME": backbone,
            "OUTPUT_DIR": self.folder,
            "TRAINER.DISTILL.PROBABILITIES": self._probabilities_file,
        }
        cfg = self.config(teacher)
        check_settings(cfg)
        build_backbone(cfg)

    def config(self, teacher: Config) -> Config:
        """Build the student's training config from its own settings and the teacher's data settings."""
        data_settings = {key: teacher[key] for key in _DATA_OPTIONS}
        return run_config(data_settings, self._settings, defaults=_STUDENT_DEFAULTS)

    def write_probabilities(self, dataset: Dataset, logits: Tensor, teacher: Result) -> None:
        """Write the teacher's probabilities for the student to train on. A started student keeps those that it has.

        Args:
            dataset: The fit's dataset.
            logits: The teacher's logits for `dataset.train`, of shape (images, classes).
            teacher: The fit's result, from which the student's result describes its teacher.
        """
        if Run(self.folder).is_started and self._probabilities_file.exists():
            return
        digests = [dataset.digests[item.path] for item in dataset.train]
        probabilities = logits.softmax(1).cpu().numpy()
        description = json.dumps(teacher.as_teacher())
        with atomic_file(self._probabilities_file) as output:
            np.savez(output, classes=dataset.class_names, digests=digests, rows=probabilities, teacher=description)
