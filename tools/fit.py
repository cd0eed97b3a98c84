"""Fit a classifier on a frozen backbone, in minutes on a CPU.

    semalign fit images --output-dir output/run

The features are cached, so run it again whenever you have new labels or images.
"""

import argparse
from collections.abc import Sequence

from semalign.cli import Parser, add_data_flags, arguments_from_flags, run_command
from semalign.config.config import Settings


def parse(argv: Sequence[str] | None, *, needs_output_dir: bool = True) -> tuple[argparse.Namespace, Settings]:
    """Return the command's flags and its `KEY VALUE` pairs."""
    parser = Parser(__doc__)
    parser.add_argument(
        "--output-dir", metavar="RUN", required=needs_output_dir, help="the folder for the model and its result"
    )
    add_data_flags(parser)
    model = parser.add_argument_group("model")
    model.add_argument("--backbone", help="a timm name, or a Hugging Face id or folder (default: SigLIP B/16)")
    model.add_argument(
        "--distill",
        metavar="BACKBONE",
        help="afterwards, train this smaller network on the fit's predictions, in RUN/distilled",
    )
    return parser.parse_with_pairs(argv)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    args, pairs = parse(argv)
    arguments = arguments_from_flags(args, pairs)
    from semalign.fitting.fit import run_fit  # torch is slow to import, and --help should not wait for it.

    run_fit(arguments.fit_layers(args.distill), args.distill, arguments.student_settings)


if __name__ == "__main__":
    run_command(main)
