"""The training methods, each in its own file or folder, and the types that a new method is written with.

A method holds no training loop: its `step` takes a `Batch` and returns named losses. Start at `Method`, or at
docs/adding-a-method.md.
"""

from semalign.methods.base import Method
from semalign.methods.ema import Teacher
from semalign.methods.registry import all_methods, find_method
from semalign.methods.step import Batch, PseudoLabels, RunSize, Step
from semalign.models.backbone import Backbone

__all__ = ["Backbone", "Batch", "Method", "PseudoLabels", "RunSize", "Step", "Teacher", "all_methods", "find_method"]
