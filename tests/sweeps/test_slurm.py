"""What --slurm asks of Slurm, read from the sbatch script that the real submitit writes."""

import json
import os

import pytest
from support import TINY, pairs, refusal, run

from semalign.sweeps.slurm import job_parameters

RESOURCES = {"--gpus-per-node=1", "--cpus-per-task=4", "--mem=16G"}


@pytest.fixture
def script_for(images, tmp_path, monkeypatch):
    """A function that submits a sweep to a fake sbatch, which rejects it, and returns the lines of the script."""
    tools = tmp_path / "bin"
    tools.mkdir()
    for name in ("srun", "sbatch"):
        (tools / name).write_text(f'#!/bin/sh\ncp "$1" "{tmp_path}/script"\necho "sbatch: error: no" >&2\nexit 1\n')
        (tools / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools}{os.pathsep}{os.environ['PATH']}")
    (tmp_path / "sweep.yaml").write_text(
        json.dumps({"trainers": ["ERM"], "datasets": ["folder"], "targets": ["c", "d"]})
    )
    flags = ["--launcher", "slurm", "--engine", "builtin", "--root", images, "--output-dir", tmp_path / "runs"]

    def submit(*words):
        message = refusal(run, "sweep", tmp_path / "sweep.yaml", *flags, "--slurm", *words, *pairs(TINY))
        assert "Slurm did not accept the sweep: sbatch: error: no" in message
        return [line.removeprefix("#SBATCH ") for line in (tmp_path / "script").read_text().splitlines()]

    return submit


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("word", "added", "dropped"),
    [
        ("partition=gpu", ["--partition=gpu"], []),
        ("gres=gpu:a100:1", ["--gres=gpu:a100:1"], ["--gpus-per-node=1"]),
        ("gres=tmpdisk:10G", ["--gres=tmpdisk:10G"], []),
        ("gpus=1", ["--gpus=1"], ["--gpus-per-node=1"]),
        ("gpus-per-task=1", ["--gpus-per-task=1", "--ntasks=1"], ["--gpus-per-node=1"]),
        ("gpus_per_node=a100:2", ["--gpus-per-node=a100:2"], ["--gpus-per-node=1"]),
        ("gpus_per_node=0", [], ["--gpus-per-node=1"]),
        ("cpus_per_gpu=8", ["--cpus-per-gpu=8"], ["--cpus-per-task=4"]),
        ("tres_per_task=cpu=2", ["--tres-per-task=cpu=2", "--ntasks=1"], ["--cpus-per-task=4"]),
        ("mem_per_gpu=8G", ["--mem-per-gpu=8G"], ["--mem=16G"]),
        ("mem_per_cpu=4G", ["--mem-per-cpu=4G"], ["--mem=16G"]),
        ("mem=0", ["--mem=0"], ["--mem=16G"]),  # to Slurm, all of the node's memory
        ("exclusive=True", ["--exclusive"], []),
        ("exclusive=user", ["--exclusive=user"], []),
        ("exclusive=False", [], []),
        ("reservation=ours", ["--reservation=ours"], []),
        ("requeue", ["--requeue"], []),
    ],
)
@pytest.mark.slow
def test_a_flag_reaches_sbatch_and_replaces_only_the_default_that_it_excludes(script_for, word, added, dropped):
    always = (
        "--array=0-1%2",
        "--error",
        "--job-name",
        "--nodes",
        "--open",
        "--output",
        "--signal",
        "--time",
        "--wckey",
    )
    flags = {line for line in script_for(word) if line.startswith("--") and not line.startswith(always)}
    assert flags == RESOURCES.difference(dropped).union(added)


def test_submitits_own_parameters_get_their_types(script_for):
    lines = script_for("setup=module load cuda", "setup=ulimit -n 4096", "--slurm", "array_parallelism=1", "time=1-12")
    assert lines[lines.index("# setup") + 1 :][:2] == ["module load cuda", "ulimit -n 4096"]
    assert {"--array=0-1%1", "--time=2160"} <= set(lines)
    (command,) = [line for line in script_for("srun_args=--cpu-bind none") if line.startswith("srun ")]
    assert " --cpu-bind none " in command
    lines = script_for("use_srun=False", "stderr_to_stdout=true")
    assert not [line for line in lines if line.startswith(("srun", "--error"))]


@pytest.mark.parametrize(
    ("time", "minutes"),
    [(240, 240), ("90:30", 91), ("12:00:00", 720), ("1-12", 2160), ("2-00:30", 2910), (0, 0), ("UNLIMITED", 0)],
)
def test_slurm_time_limits_are_converted_to_minutes(time, minutes):
    assert job_parameters([f"time={time}"])["time"] == minutes


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("time=12h", "is not a valid time limit"),
        ("use_srun=no", "needs True or False"),
        ("nodes=1-2", "needs a whole number"),
        ("array=0-3", "array_parallelism"),
        ("srun_args='open", "Check its quotes"),
        ("cuda/12.1", "takes NAME=VALUE"),
    ],
)
def test_an_invalid_parameter_is_refused(word, cause):
    assert cause in refusal(job_parameters, [word])
