"""Time training steps, data included, in alternating repeats. Other Dassl programs can run beside ours.

For ours, it also counts the operations and the copies from the host that a step would send to a GPU.
"""

import itertools
import logging
import shlex
import statistics
import sys
import tempfile
from collections.abc import Sequence

from semalign.benchmarking.step_time import Timing, time_command
from semalign.cli import Parser, add_engine_flag, config_layers, positive, run_command
from semalign.errors import SemAlignError, first_line
from semalign.tools import train
from semalign.utils.log import log_level
from semalign.utils.tables import format_csv, format_table

_UNCOUNTED = ["", ""]


def launch_cells(name: str, train_arguments: Sequence[str]) -> list[str]:
    """Only after all timing: a program's peak memory starts from its parent's, and this imports torch."""
    from semalign.benchmarking.gpu_launches import count_launches
    from semalign.data.registry import read_dataset
    from semalign.setup.resolve import run_config

    try:
        with log_level(logging.ERROR), tempfile.TemporaryDirectory() as output:
            cfg = run_config(*config_layers(*train.parse(train_arguments)), {"OUTPUT_DIR": output})
            return [str(count) for count in count_launches(cfg, read_dataset(cfg))]
    except (SemAlignError, RuntimeError) as error:  # the second, where torch itself needs a value
        print(f"{name} is not counted: {first_line(error)}.", file=sys.stderr)
        return _UNCOUNTED


def summary_rows(timings: dict[str, list[Timing]]) -> list[list[str]]:
    rows = []
    medians = {name: Timing(*map(statistics.median, zip(*each, strict=True))) for name, each in timings.items()}
    reference = next(iter(medians.values())).seconds_per_step
    for name, (seconds, data_share, first_step, peak) in medians.items():
        repeats = sorted(timing.seconds_per_step for timing in timings[name])
        speed = [f"{seconds:#.3g}", f"{repeats[0]:#.3g} to {repeats[-1]:#.3g}", f"{reference / seconds:.2f}x"]
        rows.append([name, *speed, f"{data_share:.0%}", f"{peak / 1e9:.1f}", f"{first_step:.1f}"])
    return rows


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("--root", required=True, help="folder of the datasets")
    parser.add_argument("--dataset-config-file", default="configs/datasets/ssdg_pacs.yaml", help="default: PACS")
    parser.add_argument("--target-domains", nargs="+", help="default on PACS: art_painting")
    parser.add_argument("--trainers", nargs="+", default=["FixMatch", "SemAlign"])
    parser.add_argument("--sizes", nargs="+", type=positive, default=[224], help="in pixels")
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "bf16", "fp16"], default=["fp32"])
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--warmup", type=positive, default=4, help="steps that are not counted")
    parser.add_argument("--steps", type=positive, default=12, help="steps that are")
    parser.add_argument(
        "--other",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "COMMAND"),
        help="a shell command to time from its log; {size} and {output}, a fresh folder, are filled in",
    )
    parser.add_argument("--format", choices=["text", "markdown", "csv"], default="text")
    add_engine_flag(parser)
    args, pairs = parser.parse_with_pairs(argv)
    if sys.platform == "win32":
        raise SemAlignError("The benchmark needs a POSIX system, such as WSL.")

    targets = args.target_domains
    if not targets and args.dataset_config_file.endswith("ssdg_pacs.yaml"):
        targets = ["art_painting"]
    flags = ["--root", args.root, "--engine", args.engine, "--dataset-config-file", args.dataset_config_file]
    flags += ["--target-domains", *targets] if targets else []
    settings = {"TRAIN.PRINT_FREQ": str(args.warmup), "TEST.NO_TEST": "True"} | pairs
    commands: dict[str, str] = {}
    ours: dict[str, list[str]] = {}  # the arguments of `train`
    for size in args.sizes:
        commands |= {f"{name}, {size} px": command.replace("{size}", str(size)) for name, command in args.other}
        for precision, trainer in itertools.product(args.precisions, args.trainers):
            varied = {"INPUT.SIZE": str(size), "TRAIN.PRECISION": precision} | settings
            name = f"{trainer}, {varied['INPUT.SIZE']} px, {varied['TRAIN.PRECISION']}"
            ours[name] = [*flags, "--trainer", trainer, *itertools.chain(*varied.items())]
            commands[name] = f"{shlex.join([*train.COMMAND, *ours[name]])} OUTPUT_DIR {{output}}"

    timings: dict[str, list[Timing]] = {name: [] for name in commands}
    for repeat, (name, command) in itertools.product(range(args.repeats), commands.items()):
        with tempfile.TemporaryDirectory() as output:
            timing = time_command(command.replace("{output}", shlex.quote(output)), args.warmup, args.steps)
        timings[name].append(timing)
        print(f"[{repeat + 1}/{args.repeats}] {name}: {timing.seconds_per_step:#.3g} s a step", file=sys.stderr)
    header = ["Run", "Seconds a step", "Range", "Speed", "Waiting for data", "Peak GB", "Seconds to first step"]
    header += ["GPU operations", "Host copies"]
    counts = {name: launch_cells(name, arguments) for name, arguments in ours.items()}
    rows = [row + counts.get(row[0], _UNCOUNTED) for row in summary_rows(timings)]
    print(format_csv(header, rows) if args.format == "csv" else format_table(header, rows, args.format))


if __name__ == "__main__":
    run_command(main)
