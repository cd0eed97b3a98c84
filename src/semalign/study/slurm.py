"""Running a sweep as one Slurm job array."""

import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from semalign.errors import SemAlignError, first_line
from semalign.log import logger
from semalign.study.sweep import Sweep

DEFAULTS = {"job_name": "semalign", "time": 720, "gpus_per_node": 1, "cpus_per_task": 4, "mem": "16G"}
_MOST_TIMEOUTS = 20


class _Requeued:
    """A run that submitit queues again on pre-emption or timeout. The same arguments resume it."""

    def __init__(self, train: Callable[[Sequence[str]], None]) -> None:
        self.train = train

    def __call__(self, arguments: Sequence[str]) -> str | None:
        try:
            self.train(arguments)
        except SemAlignError as error:
            return " ".join(str(error).splitlines())
        except subprocess.CalledProcessError as error:
            if error.cmd[0] != "scontrol":
                raise
            # Slurm is requeueing the job itself, and its SIGTERM hit submitit's own request. That is no failure.
            sys.exit(1)
        return None

    def checkpoint(self, arguments: Sequence[str]) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, arguments)


def run_on_slurm(
    sweep: Sweep, train: Callable[[Sequence[str]], None], parameters: Mapping[str, Any]
) -> dict[Path, str]:
    """Submit what is unfinished, wait for it, and return why each failure failed."""
    try:
        import submitit
    except ImportError:
        raise SemAlignError("--launcher slurm needs submitit. Install semalign's extra [slurm].") from None
    runs = sweep.unfinished
    try:
        executor = submitit.SlurmExecutor(sweep.folder / "slurm", max_num_timeout=_MOST_TIMEOUTS)
        executor.update_parameters(**{key: value for key, value in (DEFAULTS | dict(parameters)).items() if value})
        jobs = executor.map_array(_Requeued(train), [sweep.arguments(run) for run in runs])
    except (RuntimeError, ValueError) as error:
        raise SemAlignError(f"Slurm did not take the sweep: {first_line(error)}. Check --slurm.") from None
    array = jobs[0].job_id.partition("_")[0]
    logger.info(f"Submitted {len(jobs)} runs. They go on if you stop waiting; `scancel {array}` ends them.")
    failures = {}
    for run, job in zip(runs, jobs, strict=True):
        try:
            reason = job.result()
        except RuntimeError as error:
            reason = f"{first_line(error)}. See {job.paths.stderr}"
        if reason:
            failures[run.folder] = reason
        logger.info(f"{run.folder} {f'FAILED: {reason}' if reason else 'finished'}")
    return failures
