"""Finding images: in folders, past the clutter that systems leave there, and in lists."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from semalign.data.images.decode import is_image
from semalign.errors import join_names
from semalign.utils.log import logger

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


class Listing(NamedTuple):
    """Sorted paths, from the folder that was searched."""

    images: list[str]
    non_images: list[str]  # neither images nor notes


def is_system_file(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def subfolders(folder: Path) -> list[str]:
    return sorted(entry.name for entry in os.scandir(folder) if entry.is_dir() and not is_system_file(entry.name))


def list_folder(folder: Path, suffixes: Collection[str] = ()) -> Listing:
    """The images below a folder, known by their ending or else their content; or only the files with these endings."""
    listing = Listing([], [])
    endings = tuple(suffix.lower() for suffix in suffixes) or IMAGE_SUFFIXES

    def visit(current: Path, prefix: str, above: frozenset[Path]) -> None:
        if (real := current.resolve()) in above:  # a link back to a parent
            return
        entries = {entry.name: entry for entry in os.scandir(current) if not is_system_file(entry.name)}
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
                (listing.images if is_taken else listing.non_images).append(prefix + name)

    visit(folder, "", frozenset())
    return Listing(*map(sorted, listing))


def find_images(folder: Path) -> list[str]:
    """By their endings alone, as the benchmarks' files are."""
    return list_folder(folder, IMAGE_SUFFIXES).images


def warn_about_non_images(folder: Path, paths: list[str]) -> None:
    if paths:
        logger.warning(
            f"Passed over in {folder}, as no images or as dangling links: {len(paths):,} ({join_names(paths)})."
        )


def clean_path(text: str) -> str:
    return text.strip().replace("\\", "/").removeprefix("./")
