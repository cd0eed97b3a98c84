"""Find a fit's labels that are probably wrong, its copies and its outliers: a table, and a page of them."""

from collections.abc import Sequence

from semalign.cli import Parser, add_review_flags, run_command


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    add_review_flags(parser, "audit.csv")
    args = parser.parse_args(argv)
    from semalign.figures import review  # torch is slow to import; --help should not wait
    from semalign.fitting.storage import StoredFit

    review.write_audit(StoredFit(args.run, args.root), args.output)


if __name__ == "__main__":
    run_command(main)
