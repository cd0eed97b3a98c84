"""Score a stored model on a labeled folder or table. Images that it was trained on are left out."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

from semalign.cli import Parser, run_command
from semalign.config.config import Settings
from semalign.config.keys import FOLDER
from semalign.errors import SemAlignError
from semalign.utils.log import log_level


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("run", type=Path, help="a run folder, or an exported .safetensors file")
    parser.add_argument("images", type=Path, help="a folder with a level of classes, or a table of path and label")
    parser.add_argument("--table", help="the labels of the folder's images")
    parser.add_argument("--root", help="where a table's paths start; default: its own folder")
    parser.add_argument("--target-domains", nargs="+", help="score only these")
    parser.add_argument("--format", choices=["text", "json"], default="text")
    args, pairs = parser.parse_with_pairs(argv)
    images = args.images.expanduser()
    if not images.exists():
        raise SemAlignError(f"There is no folder or table {images}. Check the path.")
    if args.table if images.is_file() else args.root:
        raise SemAlignError("Give a folder, and perhaps its --table; or a table, and perhaps its --root.")
    root, table = (args.root or images.parent, images) if images.is_file() else (images, args.table)
    flags: Settings = {"DATASET.TABLE": table, "DATASET.TARGET_DOMAINS": args.target_domains}
    given = {"DATASET.NAME": FOLDER, "DATASET.ROOT": root} | {key: value for key, value in flags.items() if value}
    from semalign.evaluation.evaluator import (
        evaluation_summary,  # torch is slow to import; --help should not wait
        format_summary,
    )
    from semalign.evaluation.stored_model import evaluation_of

    with log_level(logging.WARNING):
        card = evaluation_summary(*evaluation_of(args.run, given | pairs))
    print(json.dumps(card, indent=1) if args.format == "json" else format_summary(card))


if __name__ == "__main__":
    run_command(main)
