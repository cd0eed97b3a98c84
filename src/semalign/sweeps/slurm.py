"""Running a sweep as one Slurm job array."""

import math
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from semalign.errors import SemAlignError, first_line
from semalign.sweeps.progress import SweepProgress
from semalign.sweeps.sweep import Sweep
from semalign.utils.allocator import allow_tuning
from semalign.utils.log import logger

DEFAULTS = {"job_name": "semalign", "time": 720, "gpus_per_node": 1, "cpus_per_task": 4, "mem": "16G"}
# Each of these asks for the same resource as the default does, in a way that Slurm does not combine with it.
_REPLACE_THE_DEFAULT = {
    "gpus_per_node": ("gpus", "gpus_per_task", "gpus_per_socket"),
    "cpus_per_task": ("cpus_per_gpu",),
    "mem": ("mem_per_cpu", "mem_per_gpu"),
}
_COUNTS = ("gpus_per_node", *_REPLACE_THE_DEFAULT["gpus_per_node"], "cpus_per_task", "cpus_per_gpu")  # 0 asks for none
# The parameters that submitit reads itself, by their types. Any other is a flag that it passes on to sbatch.
_SHELL_LINES = ("setup", "teardown")
_SWITCHES = ("use_srun", "stderr_to_stdout")
_NUMBERS = ("nodes", "ntasks_per_node", "array_parallelism", "signal_delay_s")
_SUBMITITS_OWN = (*_SHELL_LINES, *_SWITCHES, *_NUMBERS, "srun_args", "job_name", "time")
_BOOLEANS = {"true": True, "false": False}
_POLL_SECONDS = 5
_MOST_TIMEOUTS = 20


class _Requeued:
    """A run that submitit queues again on pre-emption or timeout. The same arguments resume it."""

    def __init__(self, train: Callable[[Sequence[str]], None]) -> None:
        self.train = train

    def __call__(self, arguments: Sequence[str]) -> str | None:
        allow_tuning()  # the job's process runs nothing else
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


def job_parameters(words: Sequence[str]) -> dict[str, Any]:
    """submitit's parameters, from the NAME=VALUE words of --slurm and those of our defaults that go with them."""
    given = _parsed(words)
    settings = _defaults_beside(given) | given
    settings["time"] = _minutes(str(settings["time"]))  # submitit computes with it when it requeues
    own = {name: value for name, value in settings.items() if name in _SUBMITITS_OWN}
    flags = {
        name: value
        for name, value in settings.items()
        if name not in own and value not in ("", False) and not (name in _COUNTS and value == "0")
    }
    return own | {"additional_parameters": flags}


def _parsed(words: Sequence[str]) -> dict[str, Any]:
    """A bare NAME means NAME=True. `setup`, `teardown` and `srun_args` may be given several times."""
    given: dict[str, Any] = {}
    for word in words:
        name, has_value, text = word.partition("=")
        name, value = name.replace("-", "_"), _BOOLEANS.get(text.lower(), text) if has_value else True
        if not name.isidentifier():
            raise SemAlignError(f"--slurm takes NAME=VALUE, not '{word}'. Quote a value that has spaces.")
        if name in ("array", "wrap"):
            raise SemAlignError(f"The sweep sets sbatch's --{name} itself. array_parallelism=N runs at most N at once.")
        if name in _SWITCHES and not isinstance(value, bool):
            raise SemAlignError(f"--slurm {name} needs True or False, not '{text}'.")
        if name in _NUMBERS and not text.isdecimal():
            raise SemAlignError(f"--slurm {name} needs a whole number, not '{text}'.")
        if name in _SHELL_LINES:
            given.setdefault(name, []).append(text)
        elif name == "srun_args":
            given.setdefault(name, []).extend(_shell_words(text))
        else:
            given[name] = int(text) if name in _NUMBERS else value
    return given


def _shell_words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise SemAlignError(f"Cannot read --slurm srun_args={text}: {first_line(error)}. Check its quotes.") from None


def _defaults_beside(given: Mapping[str, Any]) -> dict[str, Any]:
    replaced = {name for name, others in _REPLACE_THE_DEFAULT.items() if given.keys() & others}
    resources = f"{given.get('gres')},{given.get('tres_per_task')}"  # these may also ask for other things, such as disk
    if re.search(r"\b(gpu|mps|shard)\b", resources):
        replaced.add("gpus_per_node")
    if re.search(r"\bcpu\b", resources):
        replaced.add("cpus_per_task")
    defaults: dict[str, Any] = {name: value for name, value in DEFAULTS.items() if name not in replaced}
    if given.keys() & {"gpus_per_task", "tres_per_task"} and not given.keys() & {"gpus", "ntasks_per_node"}:
        defaults["ntasks"] = 1  # Slurm takes these two flags only with a number of tasks
    return defaults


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
    """Submit what is unfinished, wait for it, and return why each failure failed. See `job_parameters`."""
    try:
        import submitit
    except ImportError:
        raise SemAlignError("--launcher slurm needs submitit. Install semalign's extra [slurm].") from None
    runs = sweep.unfinished
    try:
        executor = submitit.SlurmExecutor(sweep.folder / "slurm", max_num_timeout=_MOST_TIMEOUTS)
        executor.update_parameters(**parameters)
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
