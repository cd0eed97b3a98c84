"""Measure the time and memory of a training step.

Each combination of trainer, image size and precision is timed, data loading
included, in alternating repeats. --other times any other Dassl program too.
For SemAlign's trainers, the table also counts the operations and the
CPU-to-GPU copies that a step would launch on a GPU.
"""

import argparse
import itertools
import shlex
import sys
import tempfile
from collections.abc import Sequence

from semalign.benchmarking.step_time import SUMMARY_HEADER, Timing, summary_rows, time_command
from semalign.cli import Parser, add_engine_flag, arguments_from_flags, positive, run_command
from semalign.config.config import Settings
from semalign.errors import SemAlignError
from semalign.tools import train
from semalign.utils.tables import format_csv, format_table


def main(argv: Sequence[str] | None = None) -> None:
    """Run `semalign benchmark` with the given arguments, or with those of the command line."""
    args, pairs = _build_parser().parse_with_pairs(argv)
    if sys.platform == "win32":
        raise SemAlignError("The benchmark needs a POSIX system, such as WSL.")
    commands, train_arguments = _commands(args, pairs)

    timings: dict[str, list[Timing]] = {name: [] for name in commands}
    for repeat, (name, command) in itertools.product(range(args.repeats), commands.items()):
        with tempfile.TemporaryDirectory() as output:
            timing = time_command(command.replace("{output}", shlex.quote(output)), args.warmup, args.steps)
        timings[name].append(timing)
        print(f"[{repeat + 1}/{args.repeats}] {name}: {timing.seconds_per_step:#.3g} s per step", file=sys.stderr)

    # This imports torch, so it must follow all timing: a child process's peak memory starts from its parent's.
    from semalign.benchmarking.gpu_launches import LAUNCH_HEADER, launch_cells

    counts = {
        name: launch_cells(name, arguments_from_flags(*train.parse(words)).train_layers())
        for name, words in train_arguments.items()
    }
    header = [*SUMMARY_HEADER, *LAUNCH_HEADER]
    rows = [row + counts.get(row[0], [""] * len(LAUNCH_HEADER)) for row in summary_rows(timings)]
    print(format_csv(header, rows) if args.format == "csv" else format_table(header, rows, args.format))


def _commands(args: argparse.Namespace, pairs: Settings) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Return, by row name, every shell command to time, and the arguments of those that are `semalign train`."""
    targets = args.target_domains
    if not targets and args.dataset_config_file.endswith("ssdg_pacs.yaml"):
        targets = ["art_painting"]
    flags = ["--root", args.root, "--engine", args.engine, "--dataset-config-file", args.dataset_config_file]
    if targets:
        flags += ["--target-domains", *targets]
    shared = {"TRAIN.PRINT_FREQ": str(args.warmup), "TEST.NO_TEST": "True"} | pairs
    commands: dict[str, str] = {}
    train_arguments: dict[str, list[str]] = {}
    for size in args.sizes:
        commands |= {f"{name}, {size} px": command.replace("{size}", str(size)) for name, command in args.other}
        for precision, trainer in itertools.product(args.precisions, args.trainers):
            settings = {"INPUT.SIZE": str(size), "TRAIN.PRECISION": precision} | shared
            name = f"{trainer}, {settings['INPUT.SIZE']} px, {settings['TRAIN.PRECISION']}"
            train_arguments[name] = [*flags, "--trainer", trainer, *itertools.chain(*settings.items())]
            commands[name] = f"{shlex.join([*train.COMMAND, *train_arguments[name]])} OUTPUT_DIR {{output}}"
    return commands, train_arguments


def _build_parser() -> Parser:
    parser = Parser(__doc__)
    parser.add_argument("--root", required=True, help="the folder that holds the datasets (required)")
    parser.add_argument(
        "--dataset-config-file",
        default="configs/datasets/ssdg_pacs.yaml",
        metavar="FILE",
        help="the config file of the dataset to train on (default: %(default)s)",
    )
    parser.add_argument(
        "--target-domains",
        nargs="+",
        metavar="DOMAIN",
        help="the domains to leave out of training (default: art_painting on PACS, otherwise none)",
    )
    parser.add_argument(
        "--trainers",
        nargs="+",
        default=["FixMatch", "SemAlign"],
        metavar="TRAINER",
        help="the trainers to time, each a name or FILE.py:Name (default: FixMatch SemAlign)",
    )
    parser.add_argument(
        "--sizes",
        nargs="+",
        type=positive,
        default=[224],
        metavar="PIXELS",
        help="the image sizes to time (default: 224)",
    )
    parser.add_argument(
        "--precisions",
        nargs="+",
        choices=["fp32", "bf16", "fp16"],
        default=["fp32"],
        help="the floating-point precisions to time (default: fp32)",
    )
    parser.add_argument(
        "--repeats",
        type=positive,
        default=3,
        metavar="N",
        help="how many times each program is run; the table shows the median (default: %(default)s)",
    )
    parser.add_argument(
        "--warmup",
        type=positive,
        default=4,
        metavar="N",
        help="the number of initial steps that are not timed (default: %(default)s)",
    )
    parser.add_argument(
        "--steps",
        type=positive,
        default=12,
        metavar="N",
        help="the number of steps to time after the warm-up (default: %(default)s)",
    )
    parser.add_argument(
        "--other",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "COMMAND"),
        help="also time a shell command that logs its steps as Dassl does; {size} in it becomes the image size, and "
        "{output} a temporary folder; may be repeated (default: none)",
    )
    parser.add_argument(
        "--format",
        choices=["text", "markdown", "csv"],
        default="text",
        help="the format of the table (default: %(default)s)",
    )
    add_engine_flag(parser)
    return parser


if __name__ == "__main__":
    run_command(main)
