"""Pick the images of a fit that are most worth labeling next: a table to fill in, and a page of them."""

from collections.abc import Sequence

from semalign.cli import Parser, add_review_flags, positive, run_command


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    add_review_flags(parser, "suggestions.csv")
    parser.add_argument("--count", type=positive, default=30, help="default: 30")
    args = parser.parse_args(argv)
    from semalign.figures import review  # torch is slow to import; --help should not wait
    from semalign.fitting.storage import StoredFit

    review.write_suggestions(StoredFit(args.run, args.root), args.count, args.output)


if __name__ == "__main__":
    run_command(main)
