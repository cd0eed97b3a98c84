"""Run a sweep as one Slurm job array, through submitit."""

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

from semalign.errors import SemAlignError, count_of, first_line
from semalign.sweeps.progress import SweepProgress
from semalign.sweeps.sweep import Sweep
from semalign.utils.allocator import allow_tuning
from semalign.utils.log import logger

_DEFAULTS = {"job_name": "semalign", "time": 720, "gpus_per_node": 1, "cpus_per_task": 4, "mem": "16G"}
# Other ways to ask for the same resource as a default. Slurm cannot combine the two, so the default is dropped.
_ALTERNATIVES = {
    "gpus_per_node": ("gpus", "gpus_per_task", "gpus_per_socket"),
    "cpus_per_task": ("cpus_per_gpu",),
    "mem": ("mem_per_cpu", "mem_per_gpu"),
}
# For these, a value of 0 leaves the flag out.
_RESOURCE_COUNTS = ("gpus_per_node", *_ALTERNATIVES["gpus_per_node"], "cpus_per_task", "cpus_per_gpu")

# The parameters that submitit reads itself, by type. It passes any other on to sbatch as a flag.
_SHELL_LINE_PARAMETERS = ("setup", "teardown")
_BOOLEAN_PARAMETERS = ("use_srun", "stderr_to_stdout")
_INTEGER_PARAMETERS = ("nodes", "ntasks_per_node", "array_parallelism", "signal_delay_s")
_SUBMITIT_PARAMETERS = (
    *_SHELL_LINE_PARAMETERS,
    *_BOOLEAN_PARAMETERS,
    *_INTEGER_PARAMETERS,
    "srun_args",
    "job_name",
    "time",
)

_BOOLEANS = {"true": True, "false": False}
_POLL_SECONDS = 5
_MAX_TIMEOUTS = 20  # how often a job that runs out of time is requeued


def run_on_slurm(
    sweep: Sweep, train: Callable[[Sequence[str]], None], parameters: Mapping[str, Any]
) -> dict[Path, str]:
    """Submit the unfinished runs of a sweep as one job array, and wait for them.

    A job that is pre-empted or runs out of time is requeued, and resumes from its last checkpoint.

    Args:
        sweep: The sweep to run. It must have at least one unfinished run.
        train: The `main` of `semalign train`. Each job calls it with one run's arguments.
        parameters: submitit's parameters, from `job_parameters`.

    Returns:
        The reason for each failure, by the run's relative folder.

    Raises:
        SemAlignError: If submitit is not installed, or Slurm rejects the job array.
    """
    try:
        import submitit
    except ImportError:
        raise SemAlignError("--launcher slurm needs submitit. Install it with `pip install submitit`.") from None
    runs = sweep.unfinished
    try:
        executor = submitit.SlurmExecutor(sweep.folder / "slurm", max_num_timeout=_MAX_TIMEOUTS)
        executor.update_parameters(**parameters)
        jobs = executor.map_array(_ResumableJob(train), [sweep.arguments(run) for run in runs])
    except (RuntimeError, ValueError) as error:
        raise SemAlignError(f"Slurm did not accept the sweep: {first_line(error)}. Check --slurm.") from None
    array_id = jobs[0].job_id.partition("_")[0]
    logger.info(
        f"Submitted {count_of(len(jobs), 'run')}. The job array keeps running if you stop this command; "
        f"`scancel {array_id}` cancels it."
    )
    pending = {run.folder: job for run, job in zip(runs, jobs, strict=True)}
    with closing(SweepProgress(sweep)) as progress:
        while pending:
            for folder, job in list(pending.items()):
                if job.done():
                    progress.end(folder, _failure_reason(pending.pop(folder)))
                elif job.state == "RUNNING":
                    progress.start(folder)
            progress.show()
            time.sleep(_POLL_SECONDS if pending else 0)
    return progress.failures


def job_parameters(words: Sequence[str]) -> dict[str, Any]:
    """Convert the values of `--slurm` to submitit's parameters, adding the defaults that do not conflict with them.

    Args:
        words: NAME=VALUE words. A bare NAME means NAME=True. `setup`, `teardown` and `srun_args` may be repeated.

    Returns:
        Keyword arguments for `submitit.SlurmExecutor.update_parameters`.

    Raises:
        SemAlignError: If a word is malformed, or its value has the wrong type.
    """
    given = _parse_words(words)
    settings = _compatible_defaults(given) | given
    settings["time"] = _parse_minutes(str(settings["time"]))  # submitit needs a number to requeue a job
    parameters, sbatch_flags = {}, {}
    for name, value in settings.items():
        is_off = value in ("", False) or (name in _RESOURCE_COUNTS and value == "0")
        if name in _SUBMITIT_PARAMETERS:
            parameters[name] = value
        elif not is_off:
            sbatch_flags[name] = value
    return parameters | {"additional_parameters": sbatch_flags}


class _ResumableJob:
    """A job that submitit requeues on pre-emption or timeout. Calling `train` with the same arguments resumes it."""

    def __init__(self, train: Callable[[Sequence[str]], None]) -> None:
        self.train = train

    def __call__(self, arguments: Sequence[str]) -> str | None:
        """Train one run. Return the message of the `SemAlignError` that stopped it, or None if it succeeded."""
        allow_tuning()  # tuning the memory allocator is safe, as the job's process runs nothing else
        try:
            self.train(arguments)
        except SemAlignError as error:
            return " ".join(str(error).splitlines())
        except subprocess.CalledProcessError as error:
            if error.cmd[0] != "scontrol":
                raise
            # Slurm is requeueing the job itself, and its SIGTERM killed submitit's own `scontrol requeue`. The run has
            # not failed, so exit without an exception, which submitit would store as the job's result.
            sys.exit(1)
        return None

    def checkpoint(self, arguments: Sequence[str]) -> Any:
        """Return the job to requeue. submitit calls this on pre-emption or timeout."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, arguments)


def _failure_reason(job: Any) -> str | None:
    try:
        return job.result()
    except RuntimeError as error:
        return f"{first_line(error)}. See {job.paths.stderr}"


def _parse_words(words: Sequence[str]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for word in words:
        name, has_value, text = word.partition("=")
        name = name.replace("-", "_")
        value = _BOOLEANS.get(text.lower(), text) if has_value else True
        if not name.isidentifier():
            raise SemAlignError(f"--slurm takes NAME=VALUE, not '{word}'. Quote a value that has spaces.")
        if name in ("array", "wrap"):
            raise SemAlignError(
                f"The sweep sets sbatch's --{name} itself. To run at most N jobs at once, use array_parallelism=N."
            )
        if name in _BOOLEAN_PARAMETERS and not isinstance(value, bool):
            raise SemAlignError(f"--slurm {name} needs True or False, not '{text}'.")
        if name in _INTEGER_PARAMETERS and not text.isdecimal():
            raise SemAlignError(f"--slurm {name} needs a whole number, not '{text}'.")
        if name in _SHELL_LINE_PARAMETERS:
            given.setdefault(name, []).append(text)
        elif name == "srun_args":
            given.setdefault(name, []).extend(_split_srun_args(text))
        else:
            given[name] = int(text) if name in _INTEGER_PARAMETERS else value
    return given


def _split_srun_args(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise SemAlignError(f"Cannot read --slurm srun_args={text}: {first_line(error)}. Check its quotes.") from None


def _compatible_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the default parameters, without those for a resource that the user asks for in another way."""
    replaced = {name for name, alternatives in _ALTERNATIVES.items() if given.keys() & alternatives}
    resources = f"{given.get('gres')},{given.get('tres_per_task')}"  # these may also ask for other things, such as disk
    if re.search(r"\b(gpu|mps|shard)\b", resources):
        replaced.add("gpus_per_node")
    if re.search(r"\bcpu\b", resources):
        replaced.add("cpus_per_task")
    defaults: dict[str, Any] = {name: value for name, value in _DEFAULTS.items() if name not in replaced}
    if given.keys() & {"gpus_per_task", "tres_per_task"} and not given.keys() & {"gpus", "ntasks_per_node"}:
        defaults["ntasks"] = 1  # Slurm accepts a per-task resource only together with a number of tasks
    return defaults


def _parse_minutes(limit: str) -> int:
    """Convert a Slurm time limit (M, M:S, H:M:S, D-H, D-H:M or D-H:M:S) to whole minutes. 0 means no limit."""
    if limit.upper() in ("UNLIMITED", "INFINITE"):
        return 0
    if not re.fullmatch(r"(\d{1,4}-)?\d{1,9}(:\d{1,2}){0,2}", limit):
        raise SemAlignError(
            f"--slurm time={limit} is not a valid time limit. Give minutes, or a time such as 12:00:00 or 2-00:00."
        )
    days, _, clock = limit.rpartition("-")
    fields = [int(field) for field in clock.split(":")]
    if not days and len(fields) < 3:
        fields.insert(0, 0)  # M and M:S have no hours
    hours, minutes, seconds = [*fields, 0, 0][:3]
    return (int(days or 0) * 24 + hours) * 60 + minutes + math.ceil(seconds / 60)
