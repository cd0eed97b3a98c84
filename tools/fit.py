"""Fit a model to your images in minutes, on a frozen backbone. After new labels or images, run it again."""

from collections.abc import Sequence

from semalign.cli import Parser, positive, run_command


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("root", help="the folder of your images")
    parser.add_argument("--output-dir", required=True, help="the run folder")
    parser.add_argument("--table", help="a table of path, label and domain, in place of the folders")
    parser.add_argument(
        "--labels", nargs="+", metavar="TABLE", help="more labels, as from `suggest` or `audit`; or a run folder"
    )
    parser.add_argument("--classes", nargs="+", help="names, a .txt file of them, or a YAML file of descriptions")
    parser.add_argument("--source-domains", nargs="+", help="default: all but the target")
    parser.add_argument("--target-domains", nargs="+", help="the unseen domain to test on")
    parser.add_argument("--labels-per-class", type=positive, help="in each source; the other labels are hidden")
    parser.add_argument("--seed", type=int, help="draws those labels; default: 1")
    parser.add_argument("--backbone", help="a timm name, or a Hugging Face id or folder; default: SigLIP B/16")
    parser.add_argument("--distill", metavar="BACKBONE", help="then train this one to agree, in RUN/distilled")
    parser.add_argument("--dataset", default="folder", help="a benchmark under ROOT, such as pacs, or a config file")
    args, pairs = parser.parse_with_pairs(argv)
    from semalign import api  # torch is slow to import; --help should not wait

    api.fit(**vars(args), settings=pairs)


if __name__ == "__main__":
    run_command(main)
