"""Importing from the official repositories that are built on Dassl."""

import importlib
import sys
from types import ModuleType
from unittest import mock


def import_from(folder, module):
    """Import a module from a repository's trainers/ or datasets/, and leave no trace of it.

    The repositories use the same names for their packages and for the classes that they register with Dassl.
    """
    from dassl.data.datasets import DATASET_REGISTRY
    from dassl.engine import TRAINER_REGISTRY

    package = ModuleType("checked_out")
    package.__path__ = [str(folder)]
    with (
        mock.patch.dict(sys.modules, checked_out=package),
        mock.patch.object(TRAINER_REGISTRY, "_obj_map", {}),
        mock.patch.object(DATASET_REGISTRY, "_obj_map", {}),
    ):
        return importlib.import_module(f"checked_out.{module}")
