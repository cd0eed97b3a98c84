"""Find a method's class by its trainer name, among the shipped methods and those that a user has defined."""

import importlib
import pkgutil
import runpy
from functools import cache
from pathlib import Path

from semalign.errors import SemAlignError, unknown_name
from semalign.methods.base import DEFINED_METHODS, Method
from semalign.utils.fingerprints import fingerprint

_PACKAGE = "semalign.methods"
TRAINER_FILE_MODULE = "<trainer file>"  # the `__module__` of a class that is loaded as FILE.py:Name
# Any other class in this folder was put there by a user, so its code counts as a setting of its runs.
_SHIPPED = (
    "base.Method",
    "dgwm.DGWM",
    "distill.Distill",
    "erm.ERM",
    "fbcsa.FBCSA",
    "fixmatch.FixMatch",
    "freematch.FreeMatch",
    "fullmatch.FullMatch",
    "semalign.method.SemAlign",
    "stylematch.StyleMatch",
    "upcsc.UPCSC",
    "uplm.UPLM",
)


def find_method(trainer: str) -> type[Method]:
    """Return the method class that a trainer name refers to.

    Args:
        trainer: The name of the class, its name in Dassl's registry, or `FILE.py:Name`, which runs that file.

    Raises:
        SemAlignError: There is no such file or method.
    """
    file, name = split_reference(trainer)
    if file and not Path(file).expanduser().is_file():
        raise SemAlignError(f"There is no file {file}. Check --trainer.")
    methods = _methods_in(Path(file).expanduser().absolute(), fingerprint(file)) if file else all_methods()
    for known, method in methods.items():
        if name in (known, method.dassl_name()):
            return method
    raise unknown_name(f"trainer in {file}" if file else "trainer", name, sorted(methods))


def all_methods() -> dict[str, type[Method]]:
    """Return the shipped methods and every other subclass of `Method` that has been defined, by class name.

    If two classes have the same name, the later definition wins. But a class that is loaded as `FILE.py:Name` never
    replaces a shipped one, so that both can run in one sweep.
    """
    methods = dict(shipped_methods())
    for method in DEFINED_METHODS:
        would_hide_shipped = method.__module__ == TRAINER_FILE_MODULE and method.__name__ in shipped_methods()
        if not is_shipped(method) and not would_hide_shipped:
            methods[method.__name__] = method
    return methods


@cache
def shipped_methods() -> dict[str, type[Method]]:
    """Return the methods that come with SemAlign, by class name.

    This imports every module of `semalign.methods`, which also defines any methods that a user has moved there.
    """
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{_PACKAGE}.{module.name}")
    return {method.__name__: method for method in DEFINED_METHODS if is_shipped(method)}


def is_shipped(method: type) -> bool:
    """Return whether a class is one of the methods that come with SemAlign."""
    return any(f"{method.__module__}.{method.__qualname__}" == f"{_PACKAGE}.{name}" for name in _SHIPPED)


def split_reference(trainer: str) -> tuple[str, str]:
    """Split `FILE.py:Name` into the file and the class name. For a plain name, the file is empty."""
    file, _, name = trainer.rpartition(":")
    return (file, name) if file.endswith(".py") else ("", trainer)


def canonical_trainer_name(trainer: str) -> str:
    """Return the canonical form of a trainer name, which finds the same class from any working directory."""
    file, name = split_reference(trainer)
    return f"{Path(file).expanduser().absolute()}:{name}" if file else find_method(trainer).__name__


def title_of(method: Method, trainer: str) -> str:
    """Return a method's name in result tables.

    A user's class may have the name of a shipped method or inherit its title. It then gets a suffix, as in
    "FixMatch (mine.py)", so that it is not mistaken for the shipped one.
    """
    cls = type(method)
    if is_shipped(cls):
        return method.title
    if cls.__name__ in shipped_methods():
        return f"{method.title} ({Path(split_reference(trainer)[0]).name or 'own'})"
    titled_by = next(base for base in cls.__mro__ if "title" in vars(base))
    has_shipped_title = is_shipped(titled_by) and not method.title.startswith(cls.__name__)
    return f"{method.title} ({cls.__name__})" if has_shipped_title else method.title


@cache
def _methods_in(file: Path, content: str) -> dict[str, type[Method]]:
    """Run a file and return the methods in it. `content` is only a cache key, so that an edited file is run again."""
    shipped_methods()
    names = runpy.run_path(str(file), run_name=TRAINER_FILE_MODULE)
    return {name: each for name, each in names.items() if isinstance(each, type) and issubclass(each, Method)}
