"""From a trainer's name to its class, and what tells a user's class from ours and from its own earlier versions.

The user's own modules that a method's file imports. An edit to one of them makes another method.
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
_FROM_A_FILE = "<trainer file>"  # as a module's name
_NOT_CODE = ("__module__", "__doc__", "__firstlineno__", "__static_attributes__", "__annotations__")
# Any other class in this package is a user's, so its code counts as a setting of its runs.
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


def is_shipped(method: type) -> bool:
    return any(f"{method.__module__}.{method.__qualname__}" == f"{_PACKAGE}.{name}" for name in _SHIPPED)


@cache
def shipped_methods() -> dict[str, type[Method]]:
    """Ours, by name. It imports the whole package, which also defines the methods that a user has moved there."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{_PACKAGE}.{module.name}")
    return {method.__name__: method for method in DEFINED if is_shipped(method)}


def all_methods() -> dict[str, type[Method]]:
    """Ours, and any other subclass of Method as soon as it is defined. A name goes to its latest definition.

    A class from a `FILE.py:Name` takes no name of ours, so that both can run in one sweep.
    """
    methods = dict(shipped_methods())
    for method in DEFINED:
        if not is_shipped(method) and not (method.__module__ == _FROM_A_FILE and method.__name__ in shipped_methods()):
            methods[method.__name__] = method
    return methods


def split_reference(trainer: str) -> tuple[str, str]:
    """The file, if there is one, and the name."""
    file, _, name = trainer.rpartition(":")
    return (file, name) if file.endswith(".py") else ("", trainer)


def find_method(trainer: str) -> type[Method]:
    """By its name here or in Dassl's registry, or as `FILE.py:Name`."""
    file, name = split_reference(trainer)
    if file and not Path(file).expanduser().is_file():
        raise SemAlignError(f"There is no file {file}. Check --trainer.")
    methods = _methods_in(Path(file).expanduser().absolute(), fingerprint(file)) if file else all_methods()
    for known, method in methods.items():
        if name in (known, method.dassl_name()):
            return method
    raise unknown_name(f"trainer in {file}" if file else "trainer", name, sorted(methods))


def reference_to(trainer: str) -> str:
    """The one spelling of a trainer that finds the same class from any folder."""
    file, name = split_reference(trainer)
    return f"{Path(file).expanduser().absolute()}:{name}" if file else find_method(trainer).__name__


def title_of(method: Method, trainer: str) -> str:
    """Its row in tables. A user's class never passes for one of ours, whose name or title it may have."""
    kind = type(method)
    if is_shipped(kind):
        return method.title
    if kind.__name__ in shipped_methods():
        return f"{method.title} ({Path(split_reference(trainer)[0]).name or 'own'})"
    titled_by = next(base for base in kind.__mro__ if "title" in vars(base))
    has_our_title = is_shipped(titled_by) and not method.title.startswith(kind.__name__)
    return f"{method.title} ({kind.__name__})" if has_our_title else method.title


def code_digest(trainer: str) -> str:
    """Of a user's method, with the classes that it builds on. Ours have none: the release's version stands for them."""
    file, method = split_reference(trainer)[0], find_method(trainer)
    if is_shipped(method):
        return ""
    own = _users_classes(method)
    if not file:
        return json_digest(sorted({_code_of(base) for base in own}))
    return json_digest(
        sorted({fingerprint(file), *(_code_of(base) for base in own if base.__module__ != _FROM_A_FILE)})
    )


def imports_digest(trainer: str) -> str:
    """Of the user's modules that the method's files import; empty if there are none."""
    names = [split_reference(trainer)[0], *map(_file_of, _users_classes(find_method(trainer)))]
    files = {Path(name).expanduser().absolute() for name in names if name.endswith(".py")}
    imported = sorted(fingerprint(str(file)) for file in local_imports(set(filter(Path.is_file, files))))
    return json_digest(imported) if imported else ""


def _users_classes(method: type[Method]) -> list[type]:
    """The method and its base classes, less ours."""
    return [base for base in method.__mro__ if issubclass(base, Method) and not is_shipped(base)]


def _file_of(kind: type) -> str:
    """Empty for a class of a script, a notebook or a `FILE.py:Name`."""
    module = sys.modules.get(kind.__module__) if kind.__module__ != "__main__" else None
    return getattr(module, "__file__", None) or ""


@cache
def _methods_in(file: Path, content: str) -> dict[str, type[Method]]:
    """`content` has an edited file run again."""
    shipped_methods()
    names = runpy.run_path(str(file), run_name=_FROM_A_FILE)
    return {name: each for name, each in names.items() if isinstance(each, type) and issubclass(each, Method)}


@cache  # as it was when it was first used: the file may be edited under a running program
def _code_of(kind: type) -> str:
    """Its module's file. In a script or a notebook, where all else changes too, the class alone."""
    if file := _file_of(kind):
        return fingerprint(file)
    return json_digest({name: _member_text(member) for name, member in vars(kind).items() if name not in _NOT_CODE})


def _member_text(member: object) -> str:
    member = getattr(member, "fget", None) or getattr(member, "__func__", member)
    if inspect.isfunction(member):
        return _member_text(inspect.unwrap(member).__code__) + _member_text(member.__defaults__)
    if isinstance(member, CodeType):
        try:
            return inspect.getsource(member)
        except OSError:  # typed at a prompt
            return repr([member.co_code, member.co_names, *map(_member_text, member.co_consts)])
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(sorted(member, key=repr) if isinstance(member, set) else member))


def local_imports(files: Collection[Path]) -> set[Path]:
    """The files that these import from their folders or the folders above, directly or through one another."""
    found, waiting = set(files), list(files)
    while waiting:
        imported = {each for each in _possible_imports(waiting.pop()) if each.is_file() and _is_the_users(each)}
        waiting += imported - found
        found |= imported
    return found - set(files)


def _is_the_users(file: Path) -> bool:
    """An upgrade of an installed package, or of this one, must not make a stored run another's."""
    return not (file.is_relative_to(Path(__file__).parents[1]) or {"site-packages", "dist-packages"} & set(file.parts))


def _possible_imports(file: Path) -> Iterator[Path]:
    """It reads the source, because an import inside a function may not have run yet."""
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
