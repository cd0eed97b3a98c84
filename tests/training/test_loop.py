"""Learning rates, checkpoints and random generators are functions of the step."""

import math
import os
import signal
import subprocess
import time

import pytest
import torch
from support import (
    COMMAND,
    ENGINES,
    OWN,
    TRAINERS,
    config,
    read,
    refusal,
    run,
    same_weights,
    signal_in_step,
    train,
    train_arguments,
)

import semalign
from semalign.inference.checkpoint import read_checkpoint
from semalign.training.optim import Schedule, Timeline
from semalign.training.trainer import Trainer

PAPER = {"DATASET.PROTOCOL": "paper"}


def learning_rates(settings, timeline):
    schedule = Schedule.from_node(config("", PAPER | {"OPTIM.LR": 1} | settings).OPTIM)
    return [schedule.learning_rate(step, timeline) for step in range(timeline.steps)]


def test_a_warm_up_comes_before_the_whole_schedule():
    by_epoch = learning_rates({"OPTIM.MAX_EPOCH": 6, "OPTIM.WARMUP_EPOCH": 2}, Timeline(2, 12))
    assert by_epoch[::2] == by_epoch[1::2] == pytest.approx([1e-5, 0.5, 1, (2 + 3**0.5) / 4, 0.75, 0.5])
    by_step = learning_rates({"OPTIM.LR_SCHEDULER": "cosine_steps", "OPTIM.WARMUP_EPOCH": 1}, Timeline(4, 7))
    assert by_step == pytest.approx([1e-5, 0.25, 0.5, 0.75, 1, 0.75, 0.25])


def test_cosine_steps_is_torchs_cosine_over_the_steps():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs, expected = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 23), []
    for _ in range(23):
        expected += theirs.get_last_lr()
        optimizer.step(), theirs.step()
    assert learning_rates({"OPTIM.LR_SCHEDULER": "cosine_steps"}, Timeline(10, 23)) == pytest.approx(expected)


@pytest.mark.parametrize("head_schedule", [None, "cosine"])
@pytest.mark.slow
def test_every_learning_rate_decays_over_max_steps_unless_its_node_has_its_own_schedule(
    images, tmp_path, head_schedule
):
    changes = PAPER | {"TRAINER.NAME": "UPCSC", "OPTIM.LR_SCHEDULER": "cosine_steps", "TRAIN.MAX_STEPS": 2}
    train(images, tmp_path, changes | ({"TRAINER.UPCSC.C_OPTIM.LR_SCHEDULER": head_schedule} if head_schedule else {}))
    optimizers = read_checkpoint(tmp_path)["optimizers"]
    last = [optimizers[node]["param_groups"][0]["lr"] for node in ("OPTIM", "C_OPTIM", "P_OPTIM")]
    assert last == pytest.approx([0.0015, 0.01 if head_schedule else 0.005, 0.00025])


def test_the_default_schedule_is_per_step_for_own_images_and_per_epoch_for_benchmarks():
    for changes, expected in [({}, "cosine_steps"), (PAPER, "cosine"), ({"DATASET.NAME": "SSDGPACS"}, "cosine")]:
        cfg = config("", changes)
        assert cfg.OPTIM.LR_SCHEDULER == cfg.TRAINER.SEMALIGN.C_OPTIM.LR_SCHEDULER == expected


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.slow
def test_ctrl_c_within_an_epoch_loses_no_step(images, tmp_path, trainer, engine):
    changes, broken = {"TRAINER.NAME": trainer}, tmp_path / "broken"
    whole = train(images, tmp_path / "whole", changes, engine=engine)
    for step in (0, 4):
        with signal_in_step(step), pytest.raises(KeyboardInterrupt):
            train(images, broken, changes, engine=engine)
        assert read_checkpoint(broken)["step"] == step + 1
    resumed = train(images, broken, changes, engine=engine)
    assert same_weights(tmp_path / "whole", broken)
    assert [each | {"seconds": 0} for each in resumed["history"]] == [
        each | {"seconds": 0} for each in whole["history"]
    ]
    assert "Resuming from epoch 1 and 2 more steps" in (broken / "log.txt").read_text()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.slow
def test_a_run_goes_on_if_the_programs_own_handler_lets_it(images, tmp_path, engine):
    seen = []
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(read_checkpoint(tmp_path / "run")["step"]))
    try:
        with signal_in_step(1, signal.SIGTERM):
            train(images, tmp_path / "run", engine=engine)
    finally:
        signal.signal(signal.SIGTERM, before)
    train(images, tmp_path / "whole")
    assert seen == [2]
    assert same_weights(tmp_path / "whole", tmp_path / "run")


@pytest.mark.slow
def test_sigterm_to_the_command_saves_a_checkpoint(images, tmp_path):
    arguments = train_arguments(images, tmp_path, {"TRAIN.EPOCH_STEPS": 10**6, "TRAIN.PRINT_FREQ": 1})
    with subprocess.Popen([*COMMAND, "train", *arguments], stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if "batch [2/" in line)
        os.kill(process.pid, signal.SIGTERM)
        process.stdout.read()
    assert process.returncode == 128 + signal.SIGTERM
    assert read_checkpoint(tmp_path)["step"] >= 2


@pytest.mark.slow
def test_checkpoints_are_saved_every_checkpoint_seconds(images, tmp_path, monkeypatch):
    saved, save = [], Trainer.save
    monkeypatch.setattr(Trainer, "save", lambda self: (saved.append(self.loop.step), save(self)))
    for seconds, expected in [(300, [3, 6]), (0, [3, 6]), (time.get_clock_info("monotonic").resolution, range(1, 7))]:
        saved.clear()
        train(images, tmp_path / str(seconds), {"TRAIN.CHECKPOINT_SECONDS": seconds, "TRAIN.CHECKPOINT_FREQ": 1})
        assert saved == list(expected)
        assert read_checkpoint(tmp_path / str(seconds), epoch=1)["step"] == 3
        assert same_weights(tmp_path / "300", tmp_path / str(seconds))


@pytest.mark.slow
def test_a_run_stopped_in_its_first_epoch_can_be_used(images, tmp_path):
    with signal_in_step(1), pytest.raises(KeyboardInterrupt):
        train(images, tmp_path)
    assert len(semalign.load(tmp_path).predict(images / "d")) == 18
    assert "no checkpoint of epoch 0, only of epoch 0 and 2 more steps" in refusal(semalign.load, tmp_path, epoch=0)
    run("visualize", tmp_path)
    assert (tmp_path / "figures/index.html").exists()


@pytest.mark.slow
def test_the_split_seed_draws_the_labels_and_the_seed_all_else(images, tmp_path):
    cases = {"default": {"SEED": 2}, "spelt": {"SEED": 2, "DATASET.SPLIT_SEED": 2}}
    cases |= {
        "other batches": {"SEED": 3, "DATASET.SPLIT_SEED": 2},
        "other labels": {"SEED": 2, "DATASET.SPLIT_SEED": 3},
    }
    results = [train(images, tmp_path / name, changes | {"TRAIN.MAX_STEPS": 1}) for name, changes in cases.items()]
    assert [each["split"]["sha256"] == results[0]["split"]["sha256"] for each in results] == [True, True, True, False]
    assert [(each["seed"], each["split_seed"]) for each in results] == [(2, 2), (2, 2), (3, 2), (2, 3)]
    assert [same_weights(tmp_path / "default", tmp_path / name) for name in cases] == [True, True, False, False]


@pytest.mark.slow
def test_balanced_accuracy_and_each_sources_are_those_of_the_predictions(own_images, tmp_path):
    from sklearn.metrics import balanced_accuracy_score

    for path in sorted(own_images.glob("d/cat/*"))[:4]:
        path.unlink()
    for number, path in enumerate(sorted(own_images.glob("d/dog/*"))[:2] + sorted(own_images.glob("b/dog/*"))):
        path.rename(path.parent.parent / f"fox/moved{number}.png")
    changes = {"DATASET.TARGET_DOMAINS": "d", "DATASET.VAL_PERCENT": 0.5}
    result, model = train(own_images, tmp_path / "run", changes, base=OWN), semalign.load(tmp_path / "run")
    pairs = [(each.path.parent.name, each.label) for each in model.predict(own_images / "d")]
    assert result["balanced_accuracy"] == pytest.approx(100 * balanced_accuracy_score(*zip(*pairs, strict=True)))
    assert not math.isclose(result["balanced_accuracy"], result["accuracy"])
    expected = {}
    for source in "abc":
        held_out = [own_images / item.path for item in read(own_images, changes).val if item.domain == source]
        expected[source] = (
            100 * sum(each.label == each.path.parent.name for each in model.predict(held_out)) / len(held_out)
        )
    assert result["val_accuracy_by_source"] == pytest.approx(expected)
    assert len(set(expected.values())) > 1
