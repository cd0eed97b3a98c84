"""The benchmark reads training logs correctly. No test asserts a speed."""

import csv
import shlex

import pytest
from support import TINY, pairs, refusal, run

from semalign.benchmarking.step_time import read_steps, time_command

pytestmark = pytest.mark.slow

LOG = """\
epoch [1/2] batch [2/4] time 1.000 (5.000) data 0.000 (1.000) loss 1.0
epoch [1/2] batch [4/4] time 1.000 (3.500) data 0.000 (0.750) loss 1.0
Checkpoint saved
epoch [2/2] batch [2/4] time 9.000 (4.000) data 0.100 (1.000) loss 1.0
"""


def test_totals_come_from_the_running_means_across_epochs():
    assert list(read_steps(LOG.splitlines())) == [(2, 10, 2), (4, 14, 3), (6, 22, 5)]


def test_a_program_that_keeps_running_is_stopped_and_one_that_ends_early_is_quoted():
    timing = time_command(f"printf {shlex.quote(LOG)}; sleep 600", warmup=2, steps=4)
    assert (timing.seconds_per_step, timing.data_fraction) == pytest.approx((3, 0.25))
    assert "Its last output was: no such dataset" in refusal(time_command, "echo no such dataset", 1, 1)


def test_a_trainer_is_timed_next_to_another_program(images, capsys):
    flags = ["--root", images, "--dataset-config-file", "configs/datasets/folder.yaml", "--trainers", "ERM"]
    flags += ["--repeats", 1, "--warmup", 2, "--steps", 4, "--format", "csv", "--engine", "builtin", "--sizes", 16]
    run("benchmark", *flags, "--other", "theirs", f"test -d {{output}} && printf {shlex.quote(LOG)}", *pairs(TINY))
    theirs, ours = csv.DictReader(capsys.readouterr().out.splitlines())
    assert (theirs["Run"], theirs["Seconds a step"], theirs["Waiting for data"]) == ("theirs, 16 px", "3.00", "25%")
    assert ours["Run"] == "ERM, 16 px, fp32"
    assert float(ours["Peak GB"]) > 0.1
    assert int(ours["GPU operations"]) > int(ours["Host copies"]) > 0
    assert theirs["GPU operations"] == theirs["Host copies"] == ""
