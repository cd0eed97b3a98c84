"""Draw a run's curves, confusion matrix, t-SNE and Grad-CAM on one page.

With several runs, it also draws their curves and features side by side.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from semalign.cli import Parser, run_command
from semalign.data.registry import BUILTIN_DATASETS, read_dataset
from semalign.errors import escape_for_terminal
from semalign.runs.run import Run
from semalign.tools._plugin import required_plugin


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    parser = Parser(__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="run folders")
    parser.add_argument(
        "--output-dir", type=Path, help="the folder to write to (default: RUN/figures for one run, else figures)"
    )
    parser.add_argument("--root", help="the folder of the images, if they have moved since the run")
    args = parser.parse_args(argv)
    datasets = {Run(path).settings["DATASET.NAME"] for path in args.runs}
    from semalign.figures.plots import StoredRun
    from semalign.figures.run_page import (
        write_comparison,  # torch is slow to import, and --help should not wait for it.
        write_page,
    )

    read = read_dataset if datasets <= set(BUILTIN_DATASETS) else required_plugin().read_under_dassl
    overrides = {"DATASET.ROOT": args.root} if args.root else {}
    runs = [StoredRun(path, overrides, read) for path in args.runs]
    if len(runs) == 1:
        print(f"Wrote {write_page(runs[0], args.output_dir or args.runs[0] / 'figures')}")
        return
    folder, names = args.output_dir or Path("figures"), Counter(run.name for run in runs)
    for number, run in enumerate(runs, start=1):
        if names[run.name] > 1:
            run.name += f" (run {number})"
        print(f"Wrote {write_page(run, folder / f'run{number}')}")
    numbers = write_comparison(runs, folder)
    print(f"Compared them in {folder / 'curves.png'} and {folder / 'tsne.png'}")
    for name, sign in numbers.items():
        print(f"In those figures, {sign} stands for {escape_for_terminal(name)}, which no installed font can draw.")


if __name__ == "__main__":
    run_command(main)
