"""Running a sweep: dry runs, validation, resuming, and the local and Slurm launchers."""

import json
import signal
import subprocess
from dataclasses import replace
from unittest import mock

import pytest
import torch
import yaml
from filelock import FileLock
from support import (
    COMMAND,
    OWN,
    QUICK_FIT,
    TINY,
    make_folder,
    pairs,
    refusal,
    run,
    same_weights,
    snapshot,
    spawn,
    train,
)

from semalign.data.benchmarks import BENCHMARKS
from semalign.reports import paper
from semalign.setup.resolve import build_config
from semalign.sweeps.local import device_slots, usable_gpus
from semalign.sweeps.slurm import _ResumableJob
from semalign.sweeps.spec import read_grid
from semalign.sweeps.sweep import Sweep

pytestmark = pytest.mark.slow


def dry_run(said, *arguments):
    run("sweep", "--dry-run", *arguments)
    return [line for line in said().splitlines() if not line.startswith("Decoded images")]


RUNS = {
    "table1": 800,
    "table2": 180,
    "table3": 12,
    "pacs": 60,
    "small": 40,
    "digits": 132,
    "small_choices": 48,
    "backbones": 14,
}


@pytest.mark.parametrize(("name", "count"), RUNS.items())
def test_the_shipped_sweeps(said, tmp_path, name, count):
    lines = dry_run(said, f"configs/sweeps/{name}.yaml", "--output-dir", tmp_path / "out")
    assert (lines[-1], len(set(lines))) == (f"{count} runs", count + 1)
    assert not (tmp_path / "out").exists()


def test_the_shipped_sweeps_have_the_papers_budgets_and_rows():
    runs = read_grid("configs/sweeps/table1.yaml").runs({})
    assert {(run.settings["DATASET.NAME"], run.settings["DATASET.NUM_LABELED"]) for run in runs} == {
        key[1:] for key in paper.ACCURACY
    }
    rows = read_grid("configs/sweeps/table2.yaml").trainers
    assert all((row.label or row.trainer, "SSDGPACS", 210) in paper.ACCURACY for row in rows)


def test_flags_narrow_the_grid_and_pairs_reach_every_run(said):
    flags = ["--trainers", "FixMatch", "DGWM", "--datasets", "pacs", "officehome", "--targets", "art", "--seeds", 2]
    lines = dry_run(said, "configs/sweeps/table1.yaml", *flags, "DATASET.NUM_LABELED", 195)
    assert lines == [f"new      officehome/nlab195/{name}/art/seed2" for name in ("FixMatch", "DGWM")] + ["2 runs"]
    runs = read_grid("configs/sweeps/table3.yaml").runs({"OPTIM.MAX_EPOCH": "7"})
    assert {build_config(run.settings).OPTIM.MAX_EPOCH for run in runs} == {7}


@pytest.mark.parametrize(
    ("text", "words", "cause"),
    [
        ("seed: [1]", [], "Did you mean 'seeds'?"),
        ("seeds: []", [], "`seeds` needs at least one entry"),
        ("seeds: 1, 2", [], "seeds must be a list"),
        ("seeds: [1, 1]", [], "twice"),
        ("targets: [foto]", [], "Did you mean 'photo'?"),
        ("grid: {OPTIM.LRR: [1, 2]}", [], "Did you mean 'OPTIM.LR'?"),
        (f"grid: {{OPTIM.LR: {[*range(999)]}, OPTIM.GAMMA: {[*range(999)]}}}", [], "from 1 to 100,000"),
        ("", ["--trainers", "DGWM"], "Choose from: ERM"),
        ("", ["SEED", 3], "Use --seeds"),
    ],
    ids=range(9),
)
def test_a_typo_is_refused_before_any_run(tmp_path, text, words, cause):
    (tmp_path / "sweep.yaml").write_text(f"trainers: [ERM]\ndatasets: [pacs]\n{text}")
    assert cause in refusal(run, "sweep", tmp_path / "sweep.yaml", "--output-dir", tmp_path / "out", *words)
    assert not (tmp_path / "out").exists()


def test_a_sweep_is_interrupted_resumes_carries_on_past_a_failure_and_skips_what_is_done(images, tmp_path, said):
    settings = TINY | {"DATASET.NUM_LABELED": 18, "OPTIM.MAX_EPOCH": 12}
    too_few_for_each_source = {"DATALOADER.TRAIN_X.BATCH_SIZE": 2, "DATALOADER.TRAIN_X.SAMPLER": "SeqDomainSampler"}
    broken = {"trainer": "ERM", "label": "=broken <b>", "settings": too_few_for_each_source}
    grid = {"trainers": ["FixMatch", broken, "ERM"], "datasets": ["folder"], "targets": ["d"], "settings": settings}
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(grid))
    arguments = [tmp_path / "sweep.yaml", "--root", images, "--output-dir", tmp_path, "--engine", "builtin"]
    first = tmp_path / "folder/nlab18/FixMatch/d/seed1"

    with subprocess.Popen([*COMMAND, "sweep", *arguments], stderr=subprocess.PIPE, text=True) as process:
        while not (first / "checkpoint.pt").exists():
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.01)
        process.send_signal(signal.SIGTERM)
        assert "Run the same command again" in process.communicate()[1]
    assert dry_run(said, *arguments)[0].split()[0] == "started"

    ended = spawn("sweep", *arguments, "--runs-per-device", 2)
    assert ended.returncode == 1
    assert "1 of 3 runs failed" in ended.stderr
    assert "broken_b/d/seed1: A batch of 2 images is too small" in ended.stderr
    assert "Resuming from epoch" in (first / "log.txt").read_text()
    train(images, tmp_path.parent / "unbroken", {"TRAINER.NAME": "FixMatch", "OPTIM.MAX_EPOCH": 12})
    assert same_weights(first, tmp_path.parent / "unbroken")

    before = snapshot(tmp_path)
    run("sweep", *arguments, "--trainers", "FixMatch", "ERM")
    assert snapshot(tmp_path) == before
    assert "OPTIM.LR was 0.003" in refusal(run, "sweep", *arguments, "OPTIM.LR", 1)
    run("report", tmp_path)
    assert f"FixMatch {json.loads((first / 'result.json').read_text())['accuracy']:.1f}" in " ".join(said().split())


@pytest.mark.parametrize(
    ("trainer", "setting", "cause"),
    [
        ("ERM", {"OPTIM.LR": 0.1}, "OPTIM.LR was 0.1, now 0.003"),
        ("ERM", {"TRAIN.EPOCH_STEPS": 2}, "TRAIN.EPOCH_STEPS was 2, now auto"),
        ("ERM", {"DATASET.GROUP": "none"}, "DATASET.GROUP was none, now auto"),
        ("fit", {"INPUT.INTERPOLATION": "bicubic"}, "INPUT.INTERPOLATION was bicubic, now bilinear"),
        ("ERM", {"OPTIM.LR": 0.003, "TRAIN.PRECISION": "fp32", "TRAIN.PRINT_FREQ": 3}, ""),
    ],
)
def test_deleting_a_setting_from_the_sweep_counts_as_changing_it(images, tmp_path, said, trainer, setting, cause):
    def sweep_of(settings):
        grid = {"trainers": [trainer], "datasets": ["folder"], "targets": ["d"], "settings": settings}
        (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(grid))
        return [tmp_path / "sweep.yaml", "--root", images, "--output-dir", tmp_path / "out"]

    base = QUICK_FIT if trainer == "fit" else OWN | {"TRAIN.MAX_STEPS": 1}
    arguments = sweep_of(base | setting)
    sweep = Sweep(read_grid(arguments[0]).runs({"DATASET.ROOT": images}), tmp_path / "out", "builtin")
    run("train", *sweep.arguments(sweep.runs[0]))
    said()
    assert dry_run(said, *arguments)[0].startswith("finished")
    if cause:
        assert f"other settings: {cause}" in refusal(run, "sweep", *sweep_of(base))
    else:
        assert dry_run(said, *sweep_of(base))[0].startswith("finished")


def test_the_runs_of_a_killed_sweep_save_and_end(images, tmp_path):
    settings = TINY | {"TRAIN.EPOCH_STEPS": 10**6}
    grid = {"trainers": ["ERM"], "datasets": ["folder"], "targets": ["d"], "settings": settings}
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(grid))
    arguments = [tmp_path / "sweep.yaml", "--root", images, "--output-dir", tmp_path, "--engine", "builtin"]
    with subprocess.Popen([*COMMAND, "sweep", *arguments]) as process:
        while not any("batch [" in log.read_text() for log in tmp_path.rglob("log.txt")):
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.05)
        process.kill()
    (log,) = tmp_path.rglob("log.txt")
    with FileLock(log.with_name(".lock"), timeout=60):
        assert log.with_name("checkpoint.pt").exists()


def test_each_visible_gpu_gets_its_runs(monkeypatch):
    gpus = [torch.device("cuda", index) for index in range(2)]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in device_slots(gpus, 1)] == ["0", "1"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in device_slots(gpus, 2)] == ["3", "5", "3", "5"]
    assert [list(slot) for slot in device_slots([torch.device("mps", 0)], 1)] == [["OMP_NUM_THREADS"]]


def test_the_subprocess_that_checks_the_gpus_runs(monkeypatch):
    gpus = [torch.device("cuda", 0)]
    monkeypatch.setattr("semalign.sweeps.local.available_gpus", lambda: gpus)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # the subprocess then has no GPU to find fault with
    assert usable_gpus() == gpus


def test_a_dry_run_gives_the_size_of_the_cache(said, tmp_path, monkeypatch):
    monkeypatch.setenv("SEMALIGN_CACHE", str(tmp_path / "cache"))
    run("sweep", "configs/sweeps/table1.yaml", "--dry-run", "--trainers", "FixMatch", "--seeds", 1)
    assert f"57.1 GB in {tmp_path / 'cache'}" in said()
    assert not (tmp_path / "cache").exists()
    run("sweep", "configs/sweeps/pacs.yaml", "--dry-run", "DATASET.CACHE", False)
    assert "GB" not in said()


def test_the_predicted_cache_size_is_exact(miniatures, tmp_path, monkeypatch):
    monkeypatch.setenv("SEMALIGN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(BENCHMARKS, "SSDGPACS", replace(BENCHMARKS["SSDGPACS"], domain_sizes=(21,) * 4))
    grid = read_grid("configs/sweeps/pacs.yaml").narrowed(trainers=["FixMatch"], targets=["photo", "sketch"])
    settings = {key: value for key, value in TINY.items() if key != "DATASET.NAME"}
    sweep = Sweep(grid.runs(settings | {"DATASET.ROOT": miniatures, "DATASET.NUM_LABELED": 21}), tmp_path, "builtin")
    for each in sweep.runs:
        run("train", "--no-train", *sweep.arguments(each), "DATASET.SPLIT_DIR", tmp_path / "splits")
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.u8")) == sweep.cache_bytes


class QueuedJob:
    """Waits for one poll, runs for another, and then does its work in this process."""

    job_id = "7_0"

    def __init__(self, function, arguments):
        self.states, self.result = iter(["PENDING", "RUNNING", "COMPLETED"]), lambda: function(arguments)

    def done(self):
        self.state = next(self.states)
        return self.state == "COMPLETED"


def test_a_slurm_sweep_waits_for_its_jobs_and_names_those_that_fail(miniatures, tmp_path, monkeypatch, said):
    monkeypatch.setattr("semalign.sweeps.slurm._POLL_SECONDS", 0)
    monkeypatch.setattr("semalign.sweeps.progress._LOG_SECONDS", -1)
    broken = {"trainer": "ERM", "label": "Diverges", "settings": {"OPTIM.LR": 1e30}}
    (tmp_path / "sweep.yaml").write_text(json.dumps({"trainers": ["ERM", broken], "datasets": ["pacs"]}))
    flags = ["--launcher", "slurm", "--engine", "builtin", "--targets", "photo", "--root", miniatures]
    settings = pairs({key: TINY[key] for key in TINY if key != "DATASET.NAME"} | {"DATASET.NUM_LABELED": 21})
    with mock.patch("submitit.SlurmExecutor") as executor:
        executor().map_array = lambda function, lists: [QueuedJob(function, each) for each in lists]
        why = refusal(run, "sweep", tmp_path / "sweep.yaml", *flags, "--output-dir", tmp_path / "runs", *settings)
    text = said()
    assert "Diverges" in why and "scancel 7" in text
    assert text.index("0 of 2 done, 2 running") < text.index("1 of 2 done, 0 running, 1 failed")
    assert [file.parts[-4] for file in tmp_path.rglob("result.json")] == ["ERM"]


@pytest.mark.parametrize(("name", "count"), [("digits_selection", 12), ("digits_labels", 6)])
def test_the_shipped_sweeps_of_a_folder_take_each_domain_in_turn(said, tmp_path, name, count):
    root = make_folder(tmp_path / "images", each=12)
    assert dry_run(said, f"configs/sweeps/{name}.yaml", "--root", root)[-1] == f"{4 * count} runs"


def test_a_preempted_slurm_job_is_queued_again_with_the_same_arguments():
    received = []
    again = _ResumableJob(received.append).checkpoint(["--output-dir", "run"])
    again.result()
    assert received == [["--output-dir", "run"]]


def test_a_job_that_slurm_requeues_before_submitit_can_leaves_no_failure():
    def preempted(_):
        raise subprocess.CalledProcessError(-signal.SIGTERM, ["scontrol", "requeue", "1_0"])

    with pytest.raises(SystemExit):  # submitit stores any Exception as the job's result
        _ResumableJob(preempted)([])
