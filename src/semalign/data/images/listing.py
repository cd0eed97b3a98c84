"""Find the image files in a folder, skipping system files, notes and SemAlign's own output."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from semalign.data.images.decode import is_image
from semalign.errors import count_of, join_names
from semalign.utils.log import logger

# DICOM is not supported. Its suffix is listed so that such a file gives an error instead of being skipped.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"),
    *(".heic", ".heif", ".avif", ".jp2", ".dcm"),
)
_OS_FILES = (
    "__MACOSX",
    "__pycache__",
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
    "Icon\r",
)
# Documents, metadata, code and weights, which are skipped without a warning.
_NOTES = re.compile(
    r"^(readme|licen[cs]e|copying|notes?|events\.out\.tfevents\..*)$|^~\$|"
    r"\.(txt|md|rst|rtf|docx?|odt|csv|tsv|xls[xm]?|ods|jsonl?|ya?ml|toml|xml|xmp|html?|log|ini|db|aae|lnk|url|"
    r"py|ipynb|sh|pt|pth|safetensors|onnx|u8|lock)$",
    re.IGNORECASE,
)
# The figures that SemAlign writes, which must not be mistaken for data.
_FIGURE_FILES = {f"{name}.png" for name in ("curves", "confusion", "tsne", "prototypes", "gradcam", "augmentations")}


class Listing(NamedTuple):
    """The files under a folder, as sorted paths relative to it.

    Attributes:
        images: The image files.
        non_images: The broken links, and the files that are neither images nor known kinds of notes and metadata.
    """

    images: list[str]
    non_images: list[str]


def list_folder(folder: Path, suffixes: Collection[str] = ()) -> Listing:
    """List the images under a folder, recursively and following links.

    Args:
        folder: The folder to search.
        suffixes: If given, only files with these suffixes are listed. By default, a file is an image if it has one of
            `IMAGE_SUFFIXES` or starts with an image header.
    """
    images: list[str] = []
    non_images: list[str] = []
    image_suffixes = tuple(suffix.lower() for suffix in suffixes) or IMAGE_SUFFIXES

    def visit(current: Path, prefix: str, ancestors: frozenset[Path]) -> None:
        if (real := current.resolve()) in ancestors:  # a link back to a parent
            return
        entries = {entry.name: entry for entry in os.scandir(current) if not is_system_file(entry.name)}
        is_sweep_or_run = "sweep.json" in entries or {"run.json", "config.yaml"} <= entries.keys()
        if prefix and is_sweep_or_run:
            return
        has_figures = "curves.png" in entries and ("index.html" in entries or "run1" in entries)
        for name, entry in entries.items():
            if entry.is_dir():
                visit(Path(entry.path), f"{prefix}{name}/", ancestors | {real})
            elif has_figures and name in _FIGURE_FILES:
                continue
            elif name.lower().endswith(image_suffixes):
                images.append(prefix + name)
            elif not suffixes and not _NOTES.search(name):
                if entry.is_file() and is_image(Path(entry.path)):
                    images.append(prefix + name)
                else:
                    non_images.append(prefix + name)

    visit(folder, "", frozenset())
    return Listing(sorted(images), sorted(non_images))


def find_images(folder: Path) -> list[str]:
    """Return the sorted relative paths of the files under a folder that have an image suffix. No file is opened."""
    return list_folder(folder, IMAGE_SUFFIXES).images


def subfolders(folder: Path) -> list[str]:
    """Return the sorted names of a folder's direct subfolders, without hidden and system folders."""
    return sorted(entry.name for entry in os.scandir(folder) if entry.is_dir() and not is_system_file(entry.name))


def is_system_file(name: str) -> bool:
    """Return whether a file or folder is hidden or was made by the system, such as .DS_Store or __MACOSX."""
    return name.startswith(".") or name in _OS_FILES


def warn_about_non_images(folder: Path, paths: list[str]) -> None:
    """Log a warning that counts and names the skipped files, if there are any."""
    if paths:
        reason = "is not an image or is a broken link" if len(paths) == 1 else "are not images or are broken links"
        logger.warning(f"Skipped {count_of(len(paths), 'file')} in {folder} that {reason}: {join_names(paths)}.")


def clean_path(text: str) -> str:
    """Normalise a path from a list or table: forward slashes, no surrounding spaces and no leading "./"."""
    return text.strip().replace("\\", "/").removeprefix("./")
