"""Pick the unlabeled images that are most worth labeling (active learning).

It writes a table to fill in for `fit --labels`, and a page of thumbnails.
"""

from collections.abc import Sequence

from semalign.cli import Parser, add_review_flags, positive, run_command


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    parser = Parser(__doc__)
    add_review_flags(parser, "suggestions.csv")
    parser.add_argument("--count", type=positive, default=30, help="how many images to pick (default: 30)")
    args = parser.parse_args(argv)
    from semalign.figures import review  # torch is slow to import, and --help should not wait for it.
    from semalign.fitting.storage import StoredFit

    review.write_suggestions(StoredFit(args.run, args.root), args.count, args.output)


if __name__ == "__main__":
    run_command(main)
