"""Import the Dassl plugin on demand, so that the commands also run where Dassl is not installed."""

import importlib
from types import ModuleType

from semalign.errors import SemAlignError, first_line
from semalign.utils.log import logger


def required_plugin() -> ModuleType:
    """Return the plugin's `launch` module, or raise a `SemAlignError` if Dassl cannot be imported."""
    try:
        importlib.import_module("dassl.engine")
    except ImportError as error:
        raise SemAlignError(
            f"Dassl does not import: {first_line(error)}. See docs/dassl.md, or use --engine builtin."
        ) from None
    return importlib.import_module("semalign.trainers.launch")


def plugin_for(engine: str) -> ModuleType | None:
    """Return the plugin's `launch` module for this --engine, or None if the built-in engine is to run."""
    if engine == "builtin":
        return None
    if engine == "auto" and not _dassl_imports():
        return None
    return required_plugin()


def _dassl_imports() -> bool:
    try:
        importlib.import_module("dassl.engine")
    except ImportError as error:
        if error.name != "dassl":
            logger.warning(
                f"Dassl is installed but does not import: {first_line(error)}. Install semalign's extra [dassl]."
            )
        return False
    return True
