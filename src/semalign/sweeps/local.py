"""Running a sweep on this machine, one process for each run."""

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
_VERBS = {"new": "Starting", "started": "Resuming", "to score": "Scoring again"}
_TRY_GPUS = """
from semalign import cli, devices
cli.run_command(lambda: [devices.require_working(gpu) for gpu in devices.gpus()])
"""


def usable_gpus() -> list[torch.device]:
    """Refuses one that no run could use. Another process tries them, as this one would then hold on to them."""
    if not (found := available_gpus()):
        warn_if_gpu_unusable()
    elif (trial := subprocess.run([sys.executable, "-c", _TRY_GPUS], capture_output=True, text=True)).returncode:
        raise SemAlignError(_reason(trial.stderr, trial.returncode))
    return found


def device_slots(found: Sequence[torch.device], runs_per_device: int) -> list[dict[str, str]]:
    """The environment of each run that may go on at once. GPUs of other makes count as one device."""
    numbers = [str(gpu.index) for gpu in found if gpu.type == "cuda"]
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        numbers = visible.split(",")[: len(numbers)]
    devices = [{"CUDA_VISIBLE_DEVICES": number.strip()} for number in numbers] or [{}]
    threads = max(1, torch.get_num_threads() // (len(devices) * runs_per_device))
    return [device | {"OMP_NUM_THREADS": str(threads)} for device in devices] * runs_per_device


def run_locally(sweep: Sweep, train_command: Sequence[str], slots: Sequence[dict[str, str]]) -> dict[Path, str]:
    """Run what is unfinished, and return why each failure failed."""
    waiting, progress = sweep.unfinished, SweepProgress(sweep)
    running: dict[int, tuple[SweepRun, subprocess.Popen[bytes]]] = {}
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
                    said = _console(sweep, run).read_text(encoding="utf-8", errors="replace")
                    progress.end(run.folder, _reason(said, process.returncode) if process.returncode else None)
    finally:
        progress.close()
        for _, process in running.values():
            process.terminate()
        for _, process in running.values():
            process.communicate()
    return progress.failures


def _console(sweep: Sweep, run: SweepRun) -> Path:
    return sweep.folder / run.folder / "console.txt"


def _start(sweep: Sweep, run: SweepRun, command: Sequence[str], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    logger.info(f"{_VERBS[sweep.states[run.folder]]} {run.folder}")
    (sweep.folder / run.folder).mkdir(parents=True, exist_ok=True)
    with _console(sweep, run).open("wb") as console:
        return subprocess.Popen(
            [*command, *sweep.arguments(run)],
            env=os.environ | environment,
            stdin=subprocess.PIPE,
            stdout=console,
            stderr=subprocess.STDOUT,
        )


def _reason(said: str, status: int) -> str:
    if status < 0:
        return f"killed by signal {-status}"
    lines = said.strip().splitlines() or [f"exit status {status}"]
    start = next((number for number, line in enumerate(lines) if line.startswith("Error: ")), -1)
    return " ".join(lines[start:]).removeprefix("Error: ")
