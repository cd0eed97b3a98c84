"""Semi-supervised domain generalization: SemAlign and its baselines.

`train` trains a whole network, `fit` fits a classifier on a frozen one, and `load` opens the model of either.
"""

import importlib
from typing import TYPE_CHECKING, Any

from semalign.errors import SemAlignError

if TYPE_CHECKING:
    from semalign.api import fit, train
    from semalign.inference.predictor import load

__all__ = ["SemAlignError", "fit", "load", "train"]

# Each is imported on first use. torch takes seconds to import, and `load` needs none of the training code.
_MODULE_OF = {"fit": "semalign.api", "train": "semalign.api", "load": "semalign.inference.predictor"}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'semalign' has no attribute '{name}'")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)
