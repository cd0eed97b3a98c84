"""Score a stored model on a labeled folder or table.

Images that it was trained on are left out.
"""

import argparse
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
    """Run `semalign evaluate` with these arguments, or with those of the command line."""
    parser = Parser(__doc__)
    parser.add_argument("run", type=Path, help="a run folder, or an exported .safetensors file")
    parser.add_argument("images", type=Path, help="a folder with a subfolder per class, or a table of paths and labels")
    parser.add_argument("--table", help="with a folder: a table that gives the labels of its images")
    parser.add_argument("--root", help="with a table: the folder that its paths start from; default: the table's")
    parser.add_argument("--target-domains", nargs="+", help="score only these domains")
    parser.add_argument("--format", choices=["text", "json"], default="text", help="default: text")
    args, pairs = parser.parse_with_pairs(argv)
    settings = _data_settings(args) | pairs

    # torch is slow to import, and --help should not wait for it.
    from semalign.evaluation.evaluator import evaluation_summary, format_summary
    from semalign.evaluation.stored_model import StoredModel, parse_scoring_settings

    with log_level(logging.WARNING):
        model = StoredModel(args.run, parse_scoring_settings(settings))
        summary = evaluation_summary(model.classifier, model.evaluation)
    print(json.dumps(summary, indent=1) if args.format == "json" else format_summary(summary))


def _data_settings(args: argparse.Namespace) -> Settings:
    """Return the config keys that name the images to score."""
    images = args.images.expanduser()
    if not images.exists():
        raise SemAlignError(f"There is no folder or table {images}. Check the path.")
    if images.is_file():
        if args.table:
            raise SemAlignError(f"{images} is already a table. Leave out --table, or name a folder of images instead.")
        root, table = args.root or images.parent, images
    else:
        if args.root:
            raise SemAlignError(f"--root goes with a table, but {images} is a folder. Leave out --root.")
        root, table = images, args.table
    optional = {"DATASET.TABLE": table, "DATASET.TARGET_DOMAINS": args.target_domains}
    return {"DATASET.NAME": FOLDER, "DATASET.ROOT": root} | {key: value for key, value in optional.items() if value}


if __name__ == "__main__":
    run_command(main)
