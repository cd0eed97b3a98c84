"""Measure `fit` beside a plain probe on folders of <domain>/<class>/, and time it. docs/fit.md has the protocol."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

from semalign.cli import Parser, positive, run_command
from semalign.utils.log import log_level
from semalign.utils.tables import format_table


def folder_and_size(text: str) -> tuple[Path, int]:
    folder, _, size = text.rpartition(":")
    return Path(folder).expanduser(), positive(size)


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("cuts", nargs="*", type=folder_and_size, metavar="FOLDER:N", help="N images of each domain")
    parser.add_argument("--backbone", help="default: fit's")
    parser.add_argument("--seeds", nargs="*", type=int, default=[1, 2, 3], help="each draws labels; default: 1 2 3")
    parser.add_argument("--first-run", action="store_true", help="time the command on each cut, with nothing cached")
    parser.add_argument("--second-run", nargs="+", type=positive, default=[], metavar="IMAGES", help="all cached")
    parser.add_argument("--format", choices=["text", "markdown"], default="text")
    args = parser.parse_args(argv)
    from semalign.benchmarking.fit import Cut, measure_accuracy, time_cold_fit, time_warm_fit
    from semalign.fitting.config import DEFAULT_BACKBONE  # torch is slow to import; --help should not wait

    backbone = args.backbone or DEFAULT_BACKBONE
    with log_level(logging.WARNING):
        cuts = [Cut(folder, size, backbone) for folder, size in args.cuts]
        columns = [measure_accuracy(cut, [other for other in cuts if other is not cut], args.seeds) for cut in cuts]
    if names := list(dict.fromkeys(name for column in columns for name in column)):
        rows = [[name, *(f"{column[name]:.1f}" if name in column else "" for column in columns)] for name in names]
        print(format_table(["Percent", *(str(folder) for folder, _ in args.cuts)], rows, args.format))
    for cut in cuts if args.first_run else []:
        with tempfile.TemporaryDirectory() as scratch:
            images = [Path(item.path) for item in cut.items]
            whole, bare = time_cold_fit(images, cut.dataset.image_dir, backbone, Path(scratch))
        print(f"A first run on {len(images):,} images: {whole:.0f} s, {whole / bare:.2f} times their forward passes")
    for count in args.second_run:
        with tempfile.TemporaryDirectory() as scratch:
            seconds, gigabytes = time_warm_fit(count, Path(scratch))
        print(f"A second run on {count:,} images: {seconds:.0f} s, {gigabytes:.1f} GB")


if __name__ == "__main__":
    run_command(main)
