"""One file for each method. A method knows no loop: it takes a batch and returns named losses."""

from semalign.methods.base import Method
from semalign.methods.lookup import all_methods, find_method
from semalign.methods.step import Batch, PseudoLabels, Step

__all__ = ["Batch", "Method", "PseudoLabels", "Step", "all_methods", "find_method"]
