"""Finding images: in folders, past the clutter that systems leave there, and in lists."""

import os
import re
from pathlib import Path

from semalign import limits
from semalign.errors import SemAlignError
from semalign.files import read_text

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
_UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".avif", ".dcm")
_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
_LIST_ROW = re.compile(r"(?P<path>.+)[\s;,](?P<label>\d{1,9})")


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def subfolders(folder: Path) -> list[str]:
    return sorted(entry.name for entry in os.scandir(folder) if entry.is_dir() and not is_clutter(entry.name))


def find_images(folder: Path) -> list[str]:
    """Every image below the folder, as sorted relative paths.

    Formats that we cannot read are listed too, so that they are reported and not silently left out.
    """
    found = []

    def visit(current: Path, prefix: str, above: frozenset[Path]) -> None:
        if (real := current.resolve()) in above:  # a link back to a parent
            return
        for entry in os.scandir(current):
            if is_clutter(entry.name):
                continue
            if entry.is_dir():
                visit(Path(entry.path), f"{prefix}{entry.name}/", above | {real})
            elif entry.name.lower().endswith(IMAGE_SUFFIXES + _UNSUPPORTED_SUFFIXES):
                found.append(prefix + entry.name)

    visit(folder, "", frozenset())
    return sorted(found)


def clean_path(text: str) -> str:
    return text.strip().replace("\\", "/").removeprefix("./")


def read_list(path: Path) -> list[tuple[str, int]]:
    """The `path label` lines of a list."""
    rows = []
    for number, line in enumerate(read_text(path, limits.LIST_BYTES).split("\n"), start=1):
        if not line.strip():
            continue
        if not (row := _LIST_ROW.fullmatch(line.strip())):
            raise SemAlignError(f"{path}, line {number}: expected `path label`, found {line[:80]!r}.")
        rows.append((clean_path(row["path"].rstrip(" ;,")), int(row["label"])))
    if not rows:
        raise SemAlignError(f"The list {path} is empty. Get a fresh copy.")
    return rows


def wrong_layout(folder: Path, expected: str, cure: str) -> SemAlignError:
    images = find_images(folder)
    found = images[0] if images else "no images"
    return SemAlignError(f"Unexpected layout in {folder}. Expected: {expected}  Found: {found}\n{cure}")
