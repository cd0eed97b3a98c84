"""Finding images: in folders, past the clutter that systems leave there, and in lists."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from semalign import limits
from semalign.data.images import is_image
from semalign.errors import SemAlignError, some
from semalign.files import read_text
from semalign.log import logger

# DICOM is not read. It is listed so that it is refused, and not just passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"),
    *(".heic", ".heif", ".avif", ".jp2", ".dcm"),
)
_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found", "Icon\r")
_NOTES = re.compile(
    r"^(readme|licen[cs]e|copying|notes?|events\.out\.tfevents\..*)$|^~\$|"
    r"\.(txt|md|rst|rtf|docx?|odt|csv|tsv|xls[xm]?|ods|jsonl?|ya?ml|toml|xml|xmp|html?|log|ini|db|aae|lnk|url|"
    r"py|ipynb|sh|pt|pth|safetensors|onnx|u8|lock)$",
    re.IGNORECASE,
)
_OUR_FIGURES = {f"{name}.png" for name in ("curves", "confusion", "tsne", "prototypes", "gradcam", "augmentations")}
_LIST_ROW = re.compile(r"(?P<path>.+)[\s;,](?P<label>\d{1,9})")


class Listing(NamedTuple):
    """Sorted paths, from the folder that was searched."""

    images: list[str]
    passed_over: list[str]  # neither images nor notes


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def subfolders(folder: Path) -> list[str]:
    return sorted(entry.name for entry in os.scandir(folder) if entry.is_dir() and not is_clutter(entry.name))


def list_folder(folder: Path, suffixes: Collection[str] = ()) -> Listing:
    """The images below a folder, known by their ending or else their content; or only the files with these endings."""
    listing = Listing([], [])
    endings = tuple(suffix.lower() for suffix in suffixes) or IMAGE_SUFFIXES

    def visit(current: Path, prefix: str, above: frozenset[Path]) -> None:
        if (real := current.resolve()) in above:  # a link back to a parent
            return
        entries = {entry.name: entry for entry in os.scandir(current) if not is_clutter(entry.name)}
        if prefix and ("sweep.json" in entries or {"run.json", "config.yaml"} <= entries.keys()):  # our own output
            return
        has_our_figures = "curves.png" in entries and ("index.html" in entries or "run1" in entries)
        for name, entry in entries.items():
            if entry.is_dir():
                visit(Path(entry.path), f"{prefix}{name}/", above | {real})
            elif has_our_figures and name in _OUR_FIGURES:
                continue
            elif name.lower().endswith(endings):
                listing.images.append(prefix + name)
            elif not suffixes and not _NOTES.search(name):
                is_taken = entry.is_file() and is_image(Path(entry.path))
                (listing.images if is_taken else listing.passed_over).append(prefix + name)

    visit(folder, "", frozenset())
    return Listing(*map(sorted, listing))


def find_images(folder: Path) -> list[str]:
    """By their endings alone, as the benchmarks' files are."""
    return list_folder(folder, IMAGE_SUFFIXES).images


def report_passed_over(folder: Path, paths: list[str]) -> None:
    if paths:
        logger.warning(f"Passed over in {folder}, as no images or as dangling links: {len(paths):,} ({some(paths)}).")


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
