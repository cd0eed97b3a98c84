"""Train a grid of methods, datasets and seeds, on this machine or with Slurm.

A YAML file lists the runs; docs/reproducing.md describes it. Running the same
command again skips the finished runs and resumes the interrupted ones.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from semalign.cli import STOPS_WITH_STDIN, Parser, add_engine_flag, positive, run_command
from semalign.data.registry import BUILTIN_DATASETS, read_dataset
from semalign.errors import SemAlignError, count_of
from semalign.tools import train
from semalign.tools._plugin import plugin_for
from semalign.utils.files import cache_root, folder_lock
from semalign.utils.log import logger


def main(argv: Sequence[str] | None = None) -> None:
    """Run `semalign sweep` with the given arguments, or with those of the command line."""
    args, pairs = _build_parser().parse_with_pairs(argv)
    if args.slurm and args.launcher != "slurm":
        raise SemAlignError("--slurm has no effect on a local sweep. Add --launcher slurm.")

    # These import torch, which is slow, and --help should not wait for it.
    from semalign.sweeps import local, slurm
    from semalign.sweeps.spec import read_grid
    from semalign.sweeps.sweep import Sweep

    slurm_parameters = slurm.job_parameters(args.slurm)
    grid = read_grid(args.sweep).narrowed(
        trainers=args.trainers,
        datasets=args.datasets,
        labels_per_class=args.labels_per_class,
        targets=args.targets,
        seeds=args.seeds,
    )
    runs = grid.runs(({"DATASET.ROOT": args.root} if args.root else {}) | pairs)
    sweep = Sweep(runs, args.output_dir or Path("output", Path(args.sweep).stem), args.engine)
    total = count_of(len(runs), "run")
    if sweep.cache_bytes:
        size = f"{sweep.cache_bytes / 1e9:,.1f} GB"
        print(f"Decoded images will take {size} in {cache_root()}. Set SEMALIGN_CACHE to move them.", file=sys.stderr)
    if args.dry_run:
        for folder, state in sweep.states.items():
            print(f"{state:8} {folder}")
        print(total)
        return

    plugin = None if sweep.datasets <= set(BUILTIN_DATASETS) else plugin_for(args.engine)
    reader = plugin.read_under_dassl if plugin else read_dataset
    with folder_lock(sweep.folder):
        finished = len(runs) - len(sweep.unfinished)
        logger.info(f"The sweep has {total}, of which {finished:,} {'is' if finished == 1 else 'are'} finished already")
        sweep.check_images(reader)
        if stale := list(sweep.states.values()).count("to score"):
            logger.info(
                f"{count_of(stale, 'finished run')} will be evaluated again, because the evaluation images have "
                "changed or result.json does not record them."
            )
        sweep.fetch_models(reader)
        sweep.record_plan()
        if args.launcher == "slurm" and sweep.unfinished:
            failures = slurm.run_on_slurm(sweep, train.main, slurm_parameters)
        else:
            gpus = local.usable_gpus() if sweep.wants_gpu and sweep.unfinished else []
            slots = [slot | {STOPS_WITH_STDIN: "1"} for slot in local.device_slots(gpus, args.runs_per_device)]
            failures = local.run_locally(sweep, train.COMMAND, slots)
    if failures:
        listing = "".join(f"\n  {folder}: {reason}" for folder, reason in failures.items())
        raise SemAlignError(f"{len(failures):,} of {total} failed. Run the same command again to retry.{listing}")
    logger.info(f"All runs are finished. Next: semalign report {sweep.folder}")


def _build_parser() -> Parser:
    parser = Parser(__doc__)
    parser.add_argument("sweep", metavar="FILE", help="the sweep's YAML file, such as configs/sweeps/table1.yaml")
    parser.add_argument(
        "--root",
        help="the folder that holds the datasets, or your own images (default: DATASET.ROOT in the sweep's settings)",
    )
    parser.add_argument(
        "--output-dir",
        type=Path,
        metavar="FOLDER",
        help="the folder to write the runs to (default: output/<name of the sweep's file>)",
    )
    parser.add_argument(
        "--trainers",
        nargs="+",
        metavar="TRAINER",
        help="run only these of the sweep's trainers; name one that has a label by that label (default: all)",
    )
    parser.add_argument(
        "--datasets", nargs="+", metavar="DATASET", help="run only these of the sweep's datasets (default: all)"
    )
    parser.add_argument(
        "--labels-per-class",
        nargs="+",
        type=int,
        metavar="N",
        help="run only these of the sweep's label budgets (default: all)",
    )
    parser.add_argument("--targets", nargs="+", metavar="DOMAIN", help="run only these target domains (default: all)")
    parser.add_argument(
        "--seeds", nargs="+", type=int, metavar="SEED", help="run only these of the sweep's seeds (default: all)"
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="only list the runs, their states and the size of the image cache; a benchmark's images are not needed",
    )
    parser.add_argument(
        "--launcher",
        choices=["local", "slurm"],
        default="local",
        help="run on this machine, or submit one Slurm job array (default: %(default)s)",
    )
    parser.add_argument(
        "--runs-per-device",
        type=positive,
        default=1,
        metavar="N",
        help="how many local runs train at the same time on each GPU, or on the CPU (default: %(default)s)",
    )
    parser.add_argument(
        "--slurm",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=VALUE",
        help="sbatch flags or submitit parameters for --launcher slurm, such as partition=gpu time=4:00:00 "
        "(default: gpus_per_node=1 cpus_per_task=4 mem=16G time=720)",
    )
    add_engine_flag(parser)
    return parser


if __name__ == "__main__":
    run_command(main)
