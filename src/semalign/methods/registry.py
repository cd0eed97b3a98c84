"""Find a method's class by its trainer name, and hash the code of user-defined methods.

A method is either shipped with SemAlign or defined by a user. A user's code counts as a setting of its runs: an edit to
the method, or to a local module that it imports, changes its digest, so runs of the two versions are kept apart.
"""

import ast
import importlib
import inspect
import pkgutil
import re
import runpy
import sys
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from types import CodeType

from semalign.errors import SemAlignError, unknown_name
from semalign.methods.base import DEFINED, Method
from semalign.utils.files import json_digest
from semalign.utils.fingerprints import fingerprint

_PACKAGE = "semalign.methods"
_TRAINER_FILE_MODULE = "<trainer file>"  # the `__module__` of a class that is loaded as FILE.py:Name
_IGNORED_MEMBERS = ("__module__", "__doc__", "__firstlineno__", "__static_attributes__", "__annotations__")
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
    for method in DEFINED:
        would_hide_shipped = method.__module__ == _TRAINER_FILE_MODULE and method.__name__ in shipped_methods()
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
    return {method.__name__: method for method in DEFINED if is_shipped(method)}


def is_shipped(method: type) -> bool:
    """Return whether a class is one of the methods that come with SemAlign."""
    return any(f"{method.__module__}.{method.__qualname__}" == f"{_PACKAGE}.{name}" for name in _SHIPPED)


def split_reference(trainer: str) -> tuple[str, str]:
    """Split `FILE.py:Name` into the file and the class name. For a plain name, the file is empty."""
    file, _, name = trainer.rpartition(":")
    return (file, name) if file.endswith(".py") else ("", trainer)


def reference_to(trainer: str) -> str:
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


def code_digest(trainer: str) -> str:
    """Return a digest of the code of a user's method and of its user-defined base classes.

    For a shipped method it is empty, because SemAlign's version identifies that code.
    """
    file, method = split_reference(trainer)[0], find_method(trainer)
    if is_shipped(method):
        return ""
    classes = _user_classes(method)
    if not file:
        return json_digest(sorted({_class_digest(base) for base in classes}))
    from_other_files = {_class_digest(base) for base in classes if base.__module__ != _TRAINER_FILE_MODULE}
    return json_digest(sorted({fingerprint(file), *from_other_files}))


def imports_digest(trainer: str) -> str:
    """Return a digest of the local modules that a user's method imports, or "" if there are none."""
    names = [split_reference(trainer)[0], *map(_file_of, _user_classes(find_method(trainer)))]
    files = {Path(name).expanduser().absolute() for name in names if name.endswith(".py")}
    imported = sorted(fingerprint(str(file)) for file in local_imports(set(filter(Path.is_file, files))))
    return json_digest(imported) if imported else ""


def local_imports(files: Collection[Path]) -> set[Path]:
    """Return the files that `files` import, directly or indirectly, from their own folders or the folders above."""
    found, waiting = set(files), list(files)
    while waiting:
        imported = {each for each in _possible_imports(waiting.pop()) if each.is_file() and _is_user_file(each)}
        waiting += imported - found
        found |= imported
    return found - set(files)


def _user_classes(method: type[Method]) -> list[type]:
    """Return the method and its base classes, without the shipped ones."""
    return [base for base in method.__mro__ if issubclass(base, Method) and not is_shipped(base)]


def _file_of(cls: type) -> str:
    """Return the file of a class's module, or "" for a class from a script, a notebook or `FILE.py:Name`."""
    module = sys.modules.get(cls.__module__) if cls.__module__ != "__main__" else None
    return getattr(module, "__file__", None) or ""


@cache
def _methods_in(file: Path, content: str) -> dict[str, type[Method]]:
    """Run a file and return the methods in it. `content` is only a cache key, so that an edited file is run again."""
    shipped_methods()
    names = runpy.run_path(str(file), run_name=_TRAINER_FILE_MODULE)
    return {name: each for name, each in names.items() if isinstance(each, type) and issubclass(each, Method)}


@cache  # Keep the digest from the first use: the file may be edited while the program runs.
def _class_digest(cls: type) -> str:
    """Hash the file that defines a class. In a script or a notebook, where all else changes too, hash the class."""
    if file := _file_of(cls):
        return fingerprint(file)
    return json_digest(
        {name: _member_text(member) for name, member in vars(cls).items() if name not in _IGNORED_MEMBERS}
    )


def _member_text(member: object) -> str:
    """Return the source of a class member, or else its repr, in a form that is the same in every process."""
    member = getattr(member, "fget", None) or getattr(member, "__func__", member)
    if inspect.isfunction(member):
        return _member_text(inspect.unwrap(member).__code__) + _member_text(member.__defaults__)
    if isinstance(member, CodeType):
        try:
            return inspect.getsource(member)
        except OSError:  # there is no source for code that was typed at a prompt
            return repr([member.co_code, member.co_names, *map(_member_text, member.co_consts)])
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(sorted(member, key=repr) if isinstance(member, set) else member))


def _is_user_file(file: Path) -> bool:
    """Return False for installed packages and SemAlign itself, whose upgrades must not change a stored run's digest."""
    return not (file.is_relative_to(Path(__file__).parents[1]) or {"site-packages", "dist-packages"} & set(file.parts))


def _possible_imports(file: Path) -> Iterator[Path]:
    """Yield the paths that a file's imports could refer to.

    This parses the source, because an import inside a function may not have run yet.
    """
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError:  # Python reports it, if the module is ever imported
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}" for alias in node.names] + [node.module or ""]
        else:
            continue
        for folder in (file.parent, file.parent.parent):
            for module in (folder.joinpath(*name.split(".")) for name in names):
                yield from (Path(f"{module}.py"), module / "__init__.py")
