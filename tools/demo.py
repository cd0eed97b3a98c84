"""Train SemAlign on digits in three styles, and test it on a fourth.

It runs on a CPU, downloads ResNet-18 and a small text encoder, and ends by writing a page of figures.
"""

from collections.abc import Sequence
from pathlib import Path

from semalign.cli import Parser, run_command


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    parser = Parser(__doc__)
    parser.add_argument(
        "--output-dir",
        type=Path,
        default=Path("output/demo"),
        help="the folder for the images and the run (default: output/demo)",
    )
    args, pairs = parser.parse_with_pairs(argv)
    from semalign import api  # torch is slow to import, and --help should not wait for it.
    from semalign.data.download.demo_digits import write_demo_digits
    from semalign.tools import visualize

    images, run = args.output_dir / "images", args.output_dir / "run"
    write_demo_digits(images)
    model = api.train(images, run, dataset="configs/datasets/demo.yaml", settings=pairs)
    visualize.main([str(run)])
    if model.result:
        print(
            f"Accuracy on {model.result['evaluated_on']}, a domain it has never seen: {model.result['accuracy']:.1f}%"
        )


if __name__ == "__main__":
    run_command(main)
