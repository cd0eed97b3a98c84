"""Run a sweep on this machine, with one `semalign train` process for each run."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from semalign.errors import SemAlignError
from semalign.sweeps.grid import SweepRun
from semalign.sweeps.progress import SweepProgress
from semalign.sweeps.sweep import Sweep
from semalign.utils.devices import available_gpus, warn_if_gpu_unusable
from semalign.utils.log import logger

_POLL_SECONDS = 0.2
_VERB_BY_STATE = {"new": "Starting", "started": "Resuming", "to score": "Scoring again"}
_CHECK_GPUS_SCRIPT = """
from semalign.cli import run_command
from semalign.utils.devices import available_gpus, check_gpu_works
run_command(lambda: [check_gpu_works(gpu) for gpu in available_gpus()])
"""


def run_locally(sweep: Sweep, train_command: Sequence[str], slots: Sequence[dict[str, str]]) -> dict[Path, str]:
    """Run the unfinished runs of a sweep, and wait for them. A run that fails does not stop the others.

    Each run's output goes to console.txt in its folder. If the sweep is interrupted, its processes are terminated.

    Args:
        sweep: The sweep to run.
        train_command: The command that starts `semalign train`, without its arguments.
        slots: The environment variables of each process that may run at the same time. See `device_slots`.

    Returns:
        The reason for each failure, by the run's relative folder.
    """
    waiting = sweep.unfinished
    running: dict[int, tuple[SweepRun, subprocess.Popen[bytes]]] = {}  # by slot
    progress = SweepProgress(sweep)
    try:
        while waiting or running:
            for slot, environment in enumerate(slots):
                if slot not in running and waiting:
                    run = waiting.pop(0)
                    running[slot] = run, _start(sweep, run, train_command, environment)
                    progress.start(run.folder)
            progress.show()
            time.sleep(_POLL_SECONDS)
            for slot, (run, process) in list(running.items()):
                if process.poll() is not None:
                    del running[slot]
                    process.communicate()  # closes its stdin
                    output = _console_file(sweep, run).read_text(encoding="utf-8", errors="replace")
                    failure = _failure_reason(output, process.returncode) if process.returncode else None
                    progress.end(run.folder, failure)
    finally:
        progress.close()
        for _, process in running.values():
            process.terminate()
        for _, process in running.values():
            process.communicate()
    return progress.failures


def usable_gpus() -> list[torch.device]:
    """Return the GPUs that torch sees, after checking that each of them works.

    The check runs in a subprocess. In this process, it would hold on to every GPU for as long as the sweep lasts.

    Raises:
        SemAlignError: If torch sees a GPU that it cannot use.
    """
    gpus = available_gpus()
    if not gpus:
        warn_if_gpu_unusable()
        return gpus
    check = subprocess.run([sys.executable, "-c", _CHECK_GPUS_SCRIPT], capture_output=True, text=True)
    if check.returncode:
        raise SemAlignError(_failure_reason(check.stderr, check.returncode))
    return gpus


def device_slots(gpus: Sequence[torch.device], runs_per_device: int) -> list[dict[str, str]]:
    """Divide the GPUs and the CPU threads among the runs that may run at the same time.

    Args:
        gpus: The usable GPUs, or none to run on the CPU. GPUs that are not CUDA devices together count as one device.
        runs_per_device: How many runs each device takes at the same time.

    Returns:
        The environment variables of each concurrent run: OMP_NUM_THREADS, and CUDA_VISIBLE_DEVICES for a CUDA device.
    """
    cuda_ids = [str(gpu.index) for gpu in gpus if gpu.type == "cuda"]
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        cuda_ids = visible.split(",")[: len(cuda_ids)]
    devices = [{"CUDA_VISIBLE_DEVICES": cuda_id.strip()} for cuda_id in cuda_ids] or [{}]
    threads = max(1, torch.get_num_threads() // (len(devices) * runs_per_device))
    return [device | {"OMP_NUM_THREADS": str(threads)} for device in devices] * runs_per_device


def _console_file(sweep: Sweep, run: SweepRun) -> Path:
    return sweep.folder / run.folder / "console.txt"


def _start(sweep: Sweep, run: SweepRun, command: Sequence[str], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    logger.info(f"{_VERB_BY_STATE[sweep.states[run.folder]]} {run.folder}")
    (sweep.folder / run.folder).mkdir(parents=True, exist_ok=True)
    with _console_file(sweep, run).open("wb") as console:
        return subprocess.Popen(
            [*command, *sweep.arguments(run)],
            env=os.environ | environment,
            stdin=subprocess.PIPE,
            stdout=console,
            stderr=subprocess.STDOUT,
        )


def _failure_reason(output: str, exit_status: int) -> str:
    """Return why a process failed, on one line: its "Error: " message if it printed one, or else its last line."""
    if exit_status < 0:
        return f"killed by signal {-exit_status}"
    lines = output.strip().splitlines() or [f"exit status {exit_status}"]
    start = next((number for number, line in enumerate(lines) if line.startswith("Error: ")), -1)
    return " ".join(lines[start:]).removeprefix("Error: ")
