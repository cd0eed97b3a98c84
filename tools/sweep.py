"""Run a grid of trainings. The same command skips the finished runs and resumes the broken ones."""

import sys
from collections.abc import Sequence
from pathlib import Path

from semalign.cli import STOPS_WITH_STDIN, Parser, add_engine_flag, positive, run_command
from semalign.data.registry import BUILTIN_DATASETS, read_dataset
from semalign.errors import SemAlignError
from semalign.tools import train
from semalign.tools._plugin import plugin_for
from semalign.utils.files import cache_root, folder_lock
from semalign.utils.log import logger

_AXES = ("trainers", "datasets", "labels_per_class", "targets", "seeds")


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("sweep", help="such as configs/sweeps/table1.yaml")
    parser.add_argument("--root", help="folder of the datasets")
    parser.add_argument("--output-dir", type=Path, help="default: output/<the sweep's name>")
    for axis in _AXES:
        kind = int if axis in ("labels_per_class", "seeds") else str
        parser.add_argument(f"--{axis.replace('_', '-')}", nargs="+", type=kind, help="run only these")
    parser.add_argument("--dry-run", action="store_true", help="list the runs and their cache's size; needs no images")
    parser.add_argument("--launcher", choices=["local", "slurm"], default="local")
    parser.add_argument("--runs-per-device", type=positive, default=1, help="at once on each GPU, or on the CPU")
    parser.add_argument(
        "--slurm", nargs="+", action="extend", default=[], metavar="NAME=VALUE", help="for sbatch or submitit"
    )
    add_engine_flag(parser)
    args, pairs = parser.parse_with_pairs(argv)
    if args.slurm and args.launcher != "slurm":
        raise SemAlignError("--slurm goes with --launcher slurm.")

    from semalign.sweeps import (
        local,  # torch is slow to import; --help should not wait
        slurm,
    )
    from semalign.sweeps.spec import read_grid
    from semalign.sweeps.sweep import Sweep

    slurm_parameters = slurm.job_parameters(args.slurm)
    grid = read_grid(args.sweep).narrowed(**{axis: getattr(args, axis) for axis in _AXES})
    runs = grid.runs(({"DATASET.ROOT": args.root} if args.root else {}) | pairs)
    sweep = Sweep(runs, args.output_dir or Path("output", Path(args.sweep).stem), args.engine)
    if sweep.cache_bytes:
        where = f"{cache_root()}; SEMALIGN_CACHE moves them"
        print(f"Decoded images will take {sweep.cache_bytes / 1e9:,.1f} GB in {where}.", file=sys.stderr)
    if args.dry_run:
        print(*(f"{state:8} {folder}" for folder, state in sweep.states.items()), f"{len(runs)} runs", sep="\n")
        return
    plugin = None if sweep.datasets <= set(BUILTIN_DATASETS) else plugin_for(args.engine)
    read = plugin.read_under_dassl if plugin else read_dataset
    with folder_lock(sweep.folder):
        logger.info(f"{len(runs)} runs, of which {len(runs) - len(sweep.unfinished)} are finished already")
        sweep.check_images(read)
        if stale := list(sweep.states.values()).count("to score"):
            logger.info(
                f"{stale} of those are scored again: their images have changed, or the result does not name them."
            )
        sweep.fetch_models(read)
        sweep.record_plan()
        if args.launcher == "slurm" and sweep.unfinished:
            failures = slurm.run_on_slurm(sweep, train.main, slurm_parameters)
        else:
            gpus = local.usable_gpus() if sweep.wants_gpu and sweep.unfinished else []
            slots = [slot | {STOPS_WITH_STDIN: "1"} for slot in local.device_slots(gpus, args.runs_per_device)]
            failures = local.run_locally(sweep, train.COMMAND, slots)
    if failures:
        listing = "".join(f"\n  {folder}: {reason}" for folder, reason in failures.items())
        raise SemAlignError(f"{len(failures)} of {len(runs)} runs failed; the same command tries them again.{listing}")
    logger.info(f"All runs are finished. Next: semalign report {sweep.folder}")


if __name__ == "__main__":
    run_command(main)
