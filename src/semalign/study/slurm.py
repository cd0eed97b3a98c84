"""Running a sweep as one Slurm job array."""

import math
import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from semalign.errors import SemAlignError, first_line
from semalign.log import logger
from semalign.study.progress import SweepProgress
from semalign.study.sweep import Sweep

DEFAULTS = {"job_name": "semalign", "time": 720, "gpus_per_node": 1, "cpus_per_task": 4, "mem": "16G"}
_POLL_SECONDS = 5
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


def job_parameters(given: Mapping[str, Any]) -> dict[str, Any]:
    """submitit's, with our defaults where they do not contradict the user's."""
    parameters = DEFAULTS | dict(given)
    if given.keys() & {"mem_per_cpu", "mem_per_gpu"} and "mem" not in given:
        del parameters["mem"]
    minutes = _minutes(str(parameters["time"]))  # submitit computes with it when it requeues
    return {key: value for key, value in parameters.items() if value} | {"time": minutes}


def _minutes(limit: str) -> int:
    """Slurm's M, M:S and H:M:S; after a number of days, H, H:M and H:M:S. Zero is no limit."""
    if limit.upper() in ("UNLIMITED", "INFINITE"):
        return 0
    if not re.fullmatch(r"(\d{1,4}-)?\d{1,9}(:\d{1,2}){0,2}", limit):
        raise SemAlignError(f"--slurm time={limit} is no time. Give minutes, or as in 12:00:00 or 2-00:00.")
    days, _, clock = limit.rpartition("-")
    parts = list(map(int, clock.split(":")))
    hours, minutes, seconds, *_ = [*parts, 0, 0] if days or len(parts) == 3 else [0, *parts, 0]
    return (int(days or 0) * 24 + hours) * 60 + minutes + math.ceil(seconds / 60)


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
        executor.update_parameters(**job_parameters(parameters))
        jobs = executor.map_array(_Requeued(train), [sweep.arguments(run) for run in runs])
    except (RuntimeError, ValueError) as error:
        raise SemAlignError(f"Slurm did not take the sweep: {first_line(error)}. Check --slurm.") from None
    array = jobs[0].job_id.partition("_")[0]
    logger.info(f"Submitted {len(jobs)} runs. They go on if you stop waiting; `scancel {array}` ends them.")
    waiting, progress = {run.folder: job for run, job in zip(runs, jobs, strict=True)}, SweepProgress(sweep)
    with closing(progress):
        while waiting:
            for folder, job in list(waiting.items()):
                if job.done():
                    progress.end(folder, _failure_of(waiting.pop(folder)))
                elif job.state == "RUNNING":
                    progress.start(folder)
            progress.show()
            time.sleep(_POLL_SECONDS if waiting else 0)
    return progress.failures


def _failure_of(job: Any) -> str | None:
    try:
        return job.result()
    except RuntimeError as error:
        return f"{first_line(error)}. See {job.paths.stderr}"
