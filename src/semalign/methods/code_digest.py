"""Hash the code of a user's method.

That code counts as a setting of its runs: an edit to the method, or to a local module that it imports, changes its
digest, so runs of the two versions are kept apart. Runs store the digest, so an upgrade must never change it.
"""

import ast
import inspect
import json
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from pathlib import Path
from types import CodeType

from semalign.config.option import Option
from semalign.methods.base import Method
from semalign.methods.registry import TRAINER_FILE_MODULE, find_method, is_shipped, shipped_methods, split_reference
from semalign.utils.files import json_digest
from semalign.utils.fingerprints import fingerprint

_IGNORED_MEMBERS = ("__module__", "__doc__", "__firstlineno__", "__static_attributes__", "__annotations__")
_DIGESTED_FIELDS = (
    "default",
    "help",
    "choices",
    "minimum",
    "maximum",
    "item",
    "changes_result",
    "is_location",
    "under_root",
)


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
    from_other_files = {_class_digest(base) for base in classes if base.__module__ != TRAINER_FILE_MODULE}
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


@cache  # Keep the digest from the first use: the file may be edited while the program runs.
def _class_digest(cls: type) -> str:
    """Hash the file that defines a class. In a script or a notebook, where all else changes too, hash the class."""
    if file := _file_of(cls):
        return fingerprint(file)
    members = {name: member for name, member in vars(cls).items() if name not in _IGNORED_MEMBERS}
    return json_digest(
        {name: _options_text(member) if name == "options" else _member_text(member) for name, member in members.items()}
    )


def _options_text(options: Mapping[str, Option]) -> str:
    """Return a class's `options` as a text that no upgrade of SemAlign changes.

    They include the shipped options that the class builds on, whose help may be reworded. So those stand as the fixed
    texts of digested_options.json, which must never be edited, and any that are newer than that file are left out.
    """
    fixed = json.loads(Path(__file__).with_name("digested_options.json").read_bytes())
    shipped = {"Method": Method} | shipped_methods()
    texts = {}
    for key, option in options.items():
        if owner := next((name for name, method in shipped.items() if method.options.get(key) is option), None):
            texts[key] = fixed.get(owner, {}).get(key)
        else:
            fields = ", ".join(f"{name}={getattr(option, name)!r}" for name in _DIGESTED_FIELDS)
            texts[key] = f"Option({fields}, only_if={option.only_if or ''!r}, follows_data={option.depends_on_data})"
    return "{" + ", ".join(f"{key!r}: {text}" for key, text in texts.items() if text) + "}"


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
