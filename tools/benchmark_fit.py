"""Measure the accuracy and time of `fit`, beside a linear probe.

It takes folders of <domain>/<class>/. docs/fit.md has the protocol.
"""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

from semalign.cli import Parser, positive, run_command
from semalign.utils.log import log_level
from semalign.utils.tables import format_table


def folder_and_size(text: str) -> tuple[Path, int]:
    """Parse a FOLDER:N argument into the folder and the number of images to take from each of its domains."""
    folder, _, size = text.rpartition(":")
    return Path(folder).expanduser(), positive(size)


def main(argv: Sequence[str] | None = None) -> None:
    """Run `semalign benchmark_fit` with these arguments, by default those of the command line."""
    parser = Parser(__doc__)
    parser.add_argument(
        "folders", nargs="*", type=folder_and_size, metavar="FOLDER:N", help="use N images of each domain of FOLDER"
    )
    parser.add_argument("--backbone", help="the frozen backbone; default: the same as for `fit`")
    parser.add_argument(
        "--seeds", nargs="*", type=int, default=[1, 2, 3], help="each seed draws other labels; default: 1 2 3"
    )
    parser.add_argument("--first-run", action="store_true", help="time `fit` on each FOLDER:N, with nothing cached")
    parser.add_argument(
        "--second-run",
        nargs="+",
        type=positive,
        default=[],
        metavar="IMAGES",
        help="time `fit` on this many synthetic images, with every feature cached",
    )
    parser.add_argument("--format", choices=["text", "markdown"], default="text", help="of the table; default: text")
    args = parser.parse_args(argv)
    # torch is slow to import; --help should not wait.
    from semalign.benchmarking.fit import Subset, measure_accuracy, time_cold_fit, time_warm_fit
    from semalign.fitting.config import DEFAULT_BACKBONE

    backbone = args.backbone or DEFAULT_BACKBONE
    with log_level(logging.WARNING):
        subsets = [Subset(folder, size, backbone) for folder, size in args.folders]
        columns = [
            measure_accuracy(subset, [other for other in subsets if other is not subset], args.seeds)
            for subset in subsets
        ]
    if titles := list(dict.fromkeys(title for column in columns for title in column)):
        rows = [[title, *(f"{column[title]:.1f}" if title in column else "" for column in columns)] for title in titles]
        print(format_table(["Metric (%)", *(str(folder) for folder, _ in args.folders)], rows, args.format))
    if args.first_run:
        for subset in subsets:
            images = [Path(item.path) for item in subset.items]
            with tempfile.TemporaryDirectory() as scratch:
                seconds, forward_seconds = time_cold_fit(images, subset.dataset.image_dir, backbone, Path(scratch))
            print(
                f"A first run on {len(images):,} images: {seconds:.0f} s, "
                f"{seconds / forward_seconds:.2f} times as long as their forward passes"
            )
    for num_images in args.second_run:
        with tempfile.TemporaryDirectory() as scratch:
            seconds, gigabytes = time_warm_fit(num_images, Path(scratch))
        print(f"A second run on {num_images:,} images: {seconds:.0f} s, {gigabytes:.1f} GB of memory at its peak")


if __name__ == "__main__":
    run_command(main)
