"""Find likely label errors, duplicates and outliers among a fit's images.

It writes a table, in which you can correct labels for `fit --labels`, and a page of thumbnails.
"""

from collections.abc import Sequence

from semalign.cli import Parser, add_review_flags, run_command


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    parser = Parser(__doc__)
    add_review_flags(parser, "audit.csv")
    args = parser.parse_args(argv)
    from semalign.figures import review  # torch is slow to import, and --help should not wait for it.
    from semalign.fitting.storage import StoredFit

    review.write_audit(StoredFit(args.run, args.root), args.output)


if __name__ == "__main__":
    run_command(main)
