"""One file for each method. A method knows no loop: it takes a batch and returns named losses."""

from semalign.methods.base import Method
from semalign.methods.ema import Teacher
from semalign.methods.registry import all_methods, find_method
from semalign.methods.step import Batch, PseudoLabels, RunSize, Step
from semalign.models.backbone import Backbone

__all__ = ["Backbone", "Batch", "Method", "PseudoLabels", "RunSize", "Step", "Teacher", "all_methods", "find_method"]
