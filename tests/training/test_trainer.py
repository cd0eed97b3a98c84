"""A run's folder and result, and every way in which a run can be interrupted."""

import json
import resource
import signal
import subprocess

import pytest
import torch
from support import COMMAND, ENGINES, TRAINERS, refusal, run, same_weights, snapshot, spawn, train, train_arguments
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import semalign
from semalign.inference.checkpoint import read_checkpoint
from semalign.runs.run import Run
from semalign.training.trainer import Trainer

pytestmark = pytest.mark.slow


def test_the_run_folder(trained):
    result, log = json.loads((trained / "result.json").read_text()), (trained / "log.txt").read_text()
    assert [result[key] for key in ("format", "trainer", "engine", "accuracy")] == [1, "SemAlign", "builtin", 100]
    assert (result["split"]["labeled"], result["split"]["unlabeled"], result["steps"]) == (18, 36, 18)
    assert [epoch["epoch"] for epoch in result["history"]] == [1, 2, 3, 4, 5, 6]
    assert {"loss", "keep_rate", "pl_accuracy", "edu", "seconds", "k"} <= result["history"][0].keys()
    assert log.index("Finish training") < log.index("* accuracy: 100.0%")
    assert sorted(path.name for path in trained.glob("*.pt")) == ["checkpoint-3.pt", "checkpoint-6.pt", "checkpoint.pt"]
    assert EventAccumulator(str(trained / "tensorboard")).Reload().Scalars("test/accuracy")[0].value == 100


def test_the_stored_config_repeats_the_run(trained, tmp_path):
    run("train", "--engine", "builtin", "--config-file", trained / "config.yaml", "--output-dir", tmp_path)
    assert same_weights(trained, tmp_path)


def interrupt_in_epoch_two(monkeypatch, *arguments, **options):
    save = Trainer.save

    def save_only_the_first(self):
        if len(self.loop.history) == 2:
            raise KeyboardInterrupt
        save(self)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "save", save_only_the_first)
        train(*arguments, **options)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_resumed_run_ends_as_an_uninterrupted_one(images, tmp_path, monkeypatch, trainer, engine):
    changes, broken = {"TRAINER.NAME": trainer}, tmp_path / "broken"
    whole = train(images, tmp_path / "whole", changes, engine=engine)
    interrupt_in_epoch_two(monkeypatch, images, broken, changes, engine=engine)
    assert not (broken / "result.json").exists()
    resumed = train(images, broken, changes | {"DATALOADER.NUM_WORKERS": 1, "TRAIN.PRINT_FREQ": 1}, engine=engine)
    assert same_weights(tmp_path / "whole", broken)
    assert [epoch["loss"] for epoch in resumed["history"]] == [epoch["loss"] for epoch in whole["history"]]
    log = (broken / "log.txt").read_text()
    assert log.index("epoch [1/2]") < log.index("Resuming from epoch 1")


def test_resuming_into_another_folder(images, tmp_path, monkeypatch):
    train(images, tmp_path / "whole")
    interrupt_in_epoch_two(monkeypatch, images, tmp_path / "broken")
    before = snapshot(tmp_path / "broken")
    train(images, tmp_path / "new", {}, "--resume", tmp_path / "broken")
    assert same_weights(tmp_path / "whole", tmp_path / "new")
    assert snapshot(tmp_path / "broken") == before


@pytest.mark.parametrize("engine", ENGINES)
def test_other_settings_or_images_are_refused_and_the_old_run_is_untouched(own_images, tmp_path, engine):
    folder = tmp_path / "run"
    train(own_images, folder, engine=engine)
    before = snapshot(folder)
    message = refusal(train, own_images, folder, {"OPTIM.LR": 0.1, "SEED": 2}, engine=engine)
    assert "OPTIM.LR was 0.003, now 0.1" in message
    assert "SEED was 1, now 2" in message
    (own_images / "a/cat/0.png").unlink()
    assert "1 missing (a/cat/0.png)" in refusal(train, own_images, folder, engine=engine)
    assert snapshot(folder) == before


def test_a_folder_with_other_files_is_not_overwritten(images, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    assert "is not from a SemAlign run" in refusal(train, images, tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "mine"


@pytest.mark.parametrize("engine", ENGINES)
def test_two_runs_cannot_write_one_folder(images, tmp_path, engine):
    with Run(tmp_path).locked():
        assert "Another process is writing" in refusal(train, images, tmp_path, engine=engine)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_loss_that_is_not_finite_fails_the_run_and_keeps_the_last_checkpoint(images, tmp_path, engine):
    changes = {
        "TRAINER.NAME": "FixMatch",
        "OPTIM.LR_SCHEDULER": "single_step",
        "OPTIM.STEPSIZE": 1,
        "OPTIM.GAMMA": 1e38,
    }
    assert "no longer finite" in refusal(train, images, tmp_path, changes, engine=engine)
    assert read_checkpoint(tmp_path)["epoch"] == 1
    assert not (tmp_path / "result.json").exists()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("trainer", ["SemAlign", "DGWM"])
def test_eval_only_gives_the_accuracy_of_training(images, tmp_path, said, trainer, engine):
    result = train(images, tmp_path, {"TRAINER.NAME": trainer, "TRAIN.MAX_STEPS": 1}, engine=engine)
    before = snapshot(tmp_path)
    for flags in ([], ["--load-epoch", 1]):
        said()
        run("train", "--engine", engine, "--eval-only", "--model-dir", tmp_path, *flags)
        assert f"* accuracy: {result['accuracy']:.1f}%" in said()
    assert "no checkpoint of epoch 5, only of epoch 1" in refusal(
        run, "train", "--eval-only", "--model-dir", tmp_path, "--load-epoch", 5
    )
    assert snapshot(tmp_path) == before


def test_no_train_writes_nothing(images, tmp_path):
    train(images, tmp_path / "run", {}, "--no-train")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("engine", "stop"), [("builtin", signal.SIGINT), ("auto", signal.SIGTERM)])
def test_ctrl_c_and_sigterm_end_cleanly(images, tmp_path, engine, stop):
    command = [*COMMAND, "train", *train_arguments(images, tmp_path, {"OPTIM.MAX_EPOCH": 200}, engine=engine)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell's background job, which pytest may be, ignores Ctrl-C and passes that on.
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **pipes) as process:
        next(line for line in process.stdout if line.startswith("epoch [3/"))
        process.send_signal(stop)
        errors = process.communicate()[1]
    assert (process.returncode, errors) == (128 + stop, "Stopped. Run the same command again to carry on.\n")
    assert read_checkpoint(tmp_path)["epoch"] >= 2


def test_a_full_disk_loses_no_checkpoint(images, tmp_path, monkeypatch):
    folder = tmp_path / "run"
    interrupt_in_epoch_two(monkeypatch, images, folder)
    before = (folder / "checkpoint.pt").read_bytes()

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2,) * 2)

    ended = spawn("train", *train_arguments(images, folder), preexec_fn=limit_files)
    assert (ended.returncode, "Traceback" in ended.stderr) == (1, False)
    assert "checkpoint.pt: File too large" in ended.stderr
    assert (folder / "checkpoint.pt").read_bytes() == before
    train(images, folder), train(images, tmp_path / "whole")
    assert same_weights(folder, tmp_path / "whole")


def test_an_untrusted_checkpoint_runs_no_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save({"format": 1, "weights": Touch()}, tmp_path / "checkpoint.pt")
    assert "holds code" in refusal(semalign.load, tmp_path)
    assert not (tmp_path / "touched").exists()
