"""The user's own modules that a method's file imports. An edit to one of them makes another method."""

import ast
from collections.abc import Collection, Iterator
from pathlib import Path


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
