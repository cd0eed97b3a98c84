"""Classify images with a trained model. An unreadable file is named at the end, and does not stop the others."""

import itertools
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from semalign.cli import Parser, positive, run_command
from semalign.errors import SemAlignError, escape_for_terminal, join_names
from semalign.utils.tables import format_csv, format_csv_row

_COLUMNS = ("path", "label", "probability", "unsure")
_AS_TEXT = {True: "true", False: "false", None: ""}


def start_output(
    style: str, paths: Sequence[Path], labels: Sequence[str]
) -> Callable[[str, str, float, bool | None], str]:
    """Print the header, and return what makes a row. A table's widths are known before any row is."""
    if style == "jsonl":
        return lambda *row: json.dumps(dict(zip(_COLUMNS, row, strict=True)))
    if style == "csv":
        print(format_csv(_COLUMNS, []))
        return lambda *row: format_csv_row([*row[:-1], _AS_TEXT[row[-1]]])
    texts = [["path", *map(str, paths)], ["label", *labels], ["probability"], ["unsure"]]
    widths = [max(len(escape_for_terminal(text)) for text in column) for column in texts]

    def line(*cells: str) -> str:
        padded = (escape_for_terminal(cell).ljust(width) for cell, width in zip(cells, widths, strict=True))
        return "  ".join(padded).rstrip()

    print(line(*_COLUMNS), line(*("-" * width for width in widths)), sep="\n")
    return lambda path, label, probability, unsure: line(path, label, f"{probability:.3f}", _AS_TEXT[unsure])


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("run", type=Path, help="a run folder, or an exported .safetensors file")
    parser.add_argument("images", nargs="+", type=Path, help="files, or folders to search")
    parser.add_argument("--format", choices=["table", "csv", "jsonl"], default="table")
    parser.add_argument("--top-k", type=positive, default=1, help="rows for each image, the likeliest class first")
    args = parser.parse_intermixed_args(argv)
    places = [path.expanduser() for path in args.images]
    if missing := [path for path in places if not os.path.lexists(path)]:
        raise SemAlignError(f"There is no file or folder {join_names(missing)}. Check the path.")
    from semalign.inference.predictor import (
        images_at,
        load,  # torch is slow to import; --help should not wait
    )

    # Each folder may have shifted on its own; files that were named one by one count as one set.
    sets = []
    for is_folder, group in itertools.groupby(places, Path.is_dir):
        if is_folder:
            sets += [(f"The images in {join_names([place])}", images_at(place)) for place in group]
        else:
            sets.append(("The named images", list(group)))
    model = load(args.run)
    row = start_output(args.format, [path for _, paths in sets for path in paths], model.class_names)
    unreadable: list[SemAlignError] = []
    for name, paths in sets:
        for prediction in model.stream(iter(paths), unreadable.append, name):
            for label, probability in list(prediction.probabilities.items())[: args.top_k]:
                print(row(str(prediction.path), label, round(probability, 6), prediction.unsure), flush=True)
    if unreadable:
        raise SemAlignError("\n".join(map(str, unreadable)))


if __name__ == "__main__":
    run_command(main)
