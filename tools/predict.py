"""Classify images with a trained model. An unreadable file is named at the end, and does not stop the others."""

import json
from collections.abc import Sequence
from pathlib import Path

from semalign import escaping
from semalign.cli import Parser, positive, run_command
from semalign.errors import SemAlignError

_COLUMNS = ("path", "label", "probability")


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("run", type=Path, help="a run folder, or an exported .safetensors file")
    parser.add_argument("images", nargs="+", type=Path, help="files, or folders to search")
    parser.add_argument("--format", choices=["table", "csv", "jsonl"], default="table")
    parser.add_argument("--top-k", type=positive, default=1, help="rows for each image, the likeliest class first")
    args = parser.parse_intermixed_args(argv)
    from semalign.api import load  # torch is slow to import; --help should not wait

    unreadable: list[SemAlignError] = []
    rows = [
        (str(prediction.path), label, round(probability, 6))
        for prediction in load(args.run).stream(args.images, unreadable.append)
        for label, probability in list(prediction.probabilities.items())[: args.top_k]
    ]
    if args.format == "jsonl":
        for row in rows:
            print(json.dumps(dict(zip(_COLUMNS, row, strict=True))))
    elif args.format == "csv":
        print(escaping.as_csv(_COLUMNS, rows))
    elif rows:
        print(escaping.table(_COLUMNS, [(path, label, f"{probability:.3f}") for path, label, probability in rows]))
    if unreadable:
        raise SemAlignError("\n".join(map(str, unreadable)))


if __name__ == "__main__":
    run_command(main)
