"""Download the benchmarks, their published splits and StyleMatch's weights.

A file that you put in ROOT/downloads by hand is used in place of a download.
"""

from collections.abc import Sequence
from pathlib import Path

from semalign.cli import Parser, run_command
from semalign.data.download.install import download
from semalign.data.download.urls import DOWNLOADS
from semalign.errors import SemAlignError


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    parser = Parser(__doc__)
    parser.add_argument("names", nargs="+", type=str.lower, choices=["all", *DOWNLOADS], help="what to download")
    parser.add_argument("--root", type=Path, default=Path("data"), help="the folder to download to (default: data)")
    parser.add_argument("--mirror", default="", metavar="URL", help="download the same file names from this server")
    args = parser.parse_args(argv)
    failures = []
    for name in DOWNLOADS if "all" in args.names else args.names:
        try:
            download(name, args.root.expanduser(), args.mirror)
        except SemAlignError as error:  # Google Drive may refuse one file for a day, and still serve the others.
            failures.append(str(error))
    if failures:
        raise SemAlignError("\n".join(failures))


if __name__ == "__main__":
    run_command(main)
