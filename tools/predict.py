"""Classify images with a stored model.

An unreadable file does not stop the others, and is listed at the end.
"""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from semalign.cli import Parser, positive, run_command
from semalign.errors import SemAlignError, join_names
from semalign.utils.tables import column_width, table_lines

_HEADER = ("path", "label", "probability", "unsure")
_UNSURE_AS_TEXT = {True: "true", False: "false", None: ""}


def main(argv: Sequence[str] | None = None) -> None:
    """Run `semalign predict`, printing each row as soon as its image has been classified."""
    parser = Parser(__doc__)
    parser.add_argument("run", type=Path, help="a run folder, or an exported .safetensors file")
    parser.add_argument("images", nargs="+", type=Path, help="image files, or folders to search for images")
    parser.add_argument("--format", choices=["table", "csv", "jsonl"], default="table", help="the output format")
    parser.add_argument("--top-k", type=positive, default=1, help="how many classes to list per image, likeliest first")
    args = parser.parse_intermixed_args(argv)
    inputs = [path.expanduser() for path in args.images]
    if missing := [path for path in inputs if not os.path.lexists(path)]:
        raise SemAlignError(f"There is no file or folder {join_names(missing)}. Check the path.")
    # torch is slow to import, and --help should not wait for it.
    from semalign.inference.predictor import list_images, load

    # Each folder is checked for domain shift on its own. Files that are named one after another count as one set.
    image_sets = []
    for is_folder, group in itertools.groupby(inputs, Path.is_dir):
        if is_folder:
            image_sets += [(f"The images in {join_names([folder])}", list_images(folder)) for folder in group]
        else:
            image_sets.append(("The named images", list(group)))
    model = load(args.run)
    style = "text" if args.format == "table" else args.format
    unreadable: list[SemAlignError] = []

    def rows() -> Iterator[Sequence[object]]:
        for name, paths in image_sets:
            for prediction in model.stream(iter(paths), unreadable.append, name):
                for label, probability in list(prediction.probabilities.items())[: args.top_k]:
                    yield _cells(style, str(prediction.path), label, round(probability, 6), prediction.unsure)

    # Every path and class name is known in advance, so a text table need not wait for its last row.
    all_paths = [str(path) for _, paths in image_sets for path in paths]
    columns = [["path", *all_paths], ["label", *model.class_names], ["probability"], ["unsure"]]
    widths = [column_width(column) for column in columns] if style == "text" else []
    for line in table_lines(_HEADER, rows(), style, widths):
        print(line, flush=True)
    if unreadable:
        raise SemAlignError("\n".join(map(str, unreadable)))


def _cells(style: str, path: str, label: str, probability: float, unsure: bool | None) -> Sequence[object]:
    if style == "jsonl":
        return path, label, probability, unsure
    return path, label, f"{probability:.3f}" if style == "text" else probability, _UNSURE_AS_TEXT[unsure]


if __name__ == "__main__":
    run_command(main)
