"""Which images the other tables near a label table list, such as a `test.csv` or a `sample_submission.csv`."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from semalign.data.answer_tables import header_of
from semalign.data.listing import IMAGE_SUFFIXES, is_clutter, subfolders
from semalign.data.names import caseless, says_reserved, says_unlabeled
from semalign.data.table_rows import all_text
from semalign.data.workbook import WORKBOOK_SUFFIXES
from semalign.errors import SemAlignError

Steps = tuple[str, ...]  # a path's folders and its file name, without the ending and in lower case

_TABLE_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES)
_LIST_SUFFIXES = (".txt", ".lst", ".json", ".jsonl")  # read only under a name like `test`: each image may have one
_CELL = re.compile(r'[^,;|"\t\r\n]+')
_UP_TO_IMAGE_SUFFIX = re.compile(rf"(.+)({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b")


def listed_in_other_tables(
    root: Path, table_folder: Path, images: list[str], exempt: Collection[Path]
) -> dict[str, str]:
    """For each of these images that a nearby table lists, by path, file name or bare id, a reason that names it."""
    found: dict[str, str] = {}
    if not images:
        return found
    steps_of = {image: _steps(os.path.splitext(caseless(image))[0]) for image in images}  # noqa: PTH122
    for table in _nearby_tables(root, table_folder, images, exempt):
        try:
            listed = _listed_in(table)
        except SemAlignError:
            return dict.fromkeys(images, f"{table.name} cannot be read, and may list them") | found
        endings = {ending for steps in listed for ending in _endings(steps)}
        for image, steps in steps_of.items():
            if steps in endings or not listed.isdisjoint(_endings(steps)):
                found.setdefault(image, f"{table.name} lists them")
    return found


def _nearby_tables(root: Path, table_folder: Path, images: list[str], exempt: Collection[Path]) -> Iterator[Path]:
    """Those beside the table, in the root and its subfolders, and in the folders that lead to the images."""
    image_folders = {Path(folder) for folder in {image.rpartition("/")[0] for image in images}}
    below_root = {*map(Path, subfolders(root)), *image_folders, *(up for each in image_folders for up in each.parents)}
    seen = {path.resolve() for path in exempt}
    for folder in sorted({table_folder, root, *(root / each for each in below_root)}):
        for path in sorted(folder / entry.name for entry in os.scandir(folder) if _could_reserve_images(entry.name)):
            if path.is_file() and path.resolve() not in seen and not _is_our_output(path):
                seen.add(path.resolve())
                yield path


def _could_reserve_images(file_name: str) -> bool:
    stem, name = file_name.rpartition(".")[0], file_name.lower()
    is_table = name.endswith(_TABLE_SUFFIXES) or (name.endswith(_LIST_SUFFIXES) and says_reserved(stem))
    return is_table and not (is_clutter(name) or name.startswith("~$") or says_unlabeled(stem))


def _is_our_output(table: Path) -> bool:
    """`suggest`, `audit` and `predict` list unlabeled images, which reserves none of them."""
    header = set(header_of(table))
    return "probability" in header and bool(header & {"guess", "unsure"})


def _listed_in(table: Path) -> set[Steps]:
    cells = {cell.strip(" '") for cell in set(_CELL.findall(caseless(all_text(table))))}
    paths = {match[1] for cell in cells if (match := _UP_TO_IMAGE_SUFFIX.match(cell))}
    # In a table without file names, any cell may be an id, and so may the first word of a line.
    return set(map(_steps, paths or cells | {cell.partition(" ")[0] for cell in cells}))


def _steps(path: str) -> Steps:
    return tuple(step for step in path.replace("\\", "/").split("/") if step not in ("", ".", ".."))


def _endings(steps: Steps) -> Iterator[Steps]:
    return (steps[start:] for start in range(len(steps)))
