"""One file for each method. A method knows no loop: it takes a batch and returns named losses."""

import importlib
import pkgutil
import runpy
from functools import cache
from pathlib import Path

from semalign.errors import SemAlignError, unknown
from semalign.methods.base import REGISTRY, Method
from semalign.methods.step import Batch, PseudoLabels, Step

__all__ = ["Batch", "Method", "PseudoLabels", "Step", "all_methods", "find_method"]


@cache
def all_methods() -> dict[str, type[Method]]:
    """The methods in this folder, and any other subclass of Method as soon as it is defined."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return REGISTRY


def find_method(name: str) -> type[Method]:
    """By its name here or in Dassl's registry, or as `FILE.py:Name`."""
    methods = all_methods()
    file, _, class_name = name.rpartition(":")
    if file.endswith(".py"):
        if not Path(file).is_file():
            raise SemAlignError(f"There is no file {file}. Check --trainer.")
        if class_name not in methods:
            runpy.run_path(file)
        name = class_name
    for method in methods.values():
        if name in (method.__name__, method.dassl_name()):
            return method
    raise unknown("trainer", name, sorted(methods))
