"""What a sweep can vary (hyperparameters, labels, sources, imbalance, label noise), its references and its progress."""

import json
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import TINY, config, make_folder, refusal, run, train

from semalign.data.registry import read_dataset
from semalign.sweeps.progress import SweepProgress
from semalign.sweeps.spec import read_grid
from semalign.training.trainer import Trainer


@pytest.fixture
def runs_of(tmp_path):
    def runs(text, **overrides):
        (tmp_path / "sweep.yaml").write_text(text)
        return read_grid(tmp_path / "sweep.yaml").runs(overrides)

    return runs


RANDOM = """
trainers: [FixMatch, UPLM]
datasets: [pacs]
targets: [photo]
random:
  points: {}
  OPTIM.LR: {{log_uniform: [1e-4, 1e-1]}}
  OPTIM: {{MOMENTUM: {{uniform: [0.5, 0.9]}}, NAME: [sgd, adam]}}
  INPUT.RANDAUGMENT_N: {{integer: [1, 3]}}
"""


def test_random_points_cover_their_ranges_and_depend_on_neither_the_method_nor_their_number(runs_of):
    def points(count, trainer):
        keys = ("OPTIM.LR", "OPTIM.MOMENTUM", "OPTIM.NAME", "INPUT.RANDAUGMENT_N")
        runs = [each for each in runs_of(RANDOM.format(count)) if each.settings["TRAINER.NAME"] == trainer]
        return [[each.settings[key] for key in keys] for each in runs]

    many = points(300, "FixMatch")
    assert many == points(300, "UPLM") and many[:5] == points(5, "UPLM")
    learning_rates, momenta, names, counts = zip(*many, strict=True)
    assert [sum(low <= lr < 10 * low for lr in learning_rates) for low in (1e-4, 1e-3, 1e-2)] == pytest.approx(
        [100] * 3, abs=25
    )
    assert 0.5 <= min(momenta) < 0.52 < 0.88 < max(momenta) <= 0.9
    assert (set(names), set(counts)) == ({"sgd", "adam"}, {1, 2, 3})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("random: {OPTIM.LR: [1, 2]}", "a number of `points`"),
        ("random: {points: 2, OPTIM.LR: {log_uniform: [0, 1]}}", "above 0"),
        ("random: {points: 2, OPTIM.LR: {loguniform: [1, 2]}}", "one of uniform, log_uniform"),
        ("random: {points: 2, OPTIM.LR: [1]}\ngrid: {OPTIM.LR: [1]}", "both"),
        ("sources: [4]", "has only 3"),
        ("sources: [photo, sketch]", "[[photo]"),
        ("sources: [[foto]]", "Did you mean 'photo'"),
        ("references: [oracle]", "every_label, probe"),
    ],
)
def test_an_invalid_entry_is_explained(runs_of, text, cause):
    assert cause in refusal(runs_of, f"trainers: [ERM]\ndatasets: [pacs]\n{text}")


def test_varying_a_methods_own_key_adds_runs_only_for_that_method(runs_of):
    runs = runs_of(
        "trainers: [ERM, UPLM]\ndatasets: [pacs]\ntargets: [photo]\ngrid: {TRAINER.UPLM.CERTAINTY: [0.2, 0.5]}"
    )
    assert [each.folder.parts[2] for each in runs] == ["ERM", "UPLM,CERTAINTY=0.2", "UPLM,CERTAINTY=0.5"]


def test_any_folder_is_a_benchmark_with_labels_and_sources_to_vary(runs_of, images):
    def tasks(text):
        runs = runs_of(f"trainers: [ERM]\ndatasets: [folder_paper]\n{text}", **{"DATASET.ROOT": str(images)})
        return [f"{each.folder.parts[1]} {each.folder.parts[3]}" for each in runs]

    assert tasks("labels_per_class: [1, 2]") == [f"nlab{labels} {target}" for labels in (9, 18) for target in "abcd"]
    assert tasks("labels_per_class: [2]\ntargets: [d]\nsources: [1, 3, [b, a], [a, d]]") == [
        *(f"nlab6 d_from_{source}" for source in "abc"),
        *("nlab18 d", "nlab12 d_from_a+b"),
    ]


def test_imbalance_and_label_noise_change_only_the_training_data_and_are_nested(tmp_path):
    root = make_folder(tmp_path, "abd", each=40)

    def read(**changes):
        settings = {f"DATASET.{key}": value for key, value in changes.items()}
        return read_dataset(config(root, {"DATASET.NUM_LABELED": 96} | settings))

    plain, tailed, noisy, noisier = read(), read(LONG_TAIL=16), read(WRONG_LABELS=0.25), read(WRONG_LABELS=0.5)
    assert all((each.val, each.test) == (plain.val, plain.test) for each in (tailed, noisy))
    sizes = [
        Counter(item.label for item in part).most_common() for part in (tailed.split.labeled, tailed.split.unlabeled)
    ]
    assert [[count for _, count in each] for each in sizes] == [[32, 8, 2], [40, 10, 4]]
    assert [label for label, _ in sizes[0]] == [label for label, _ in sizes[1]]
    assert set(tailed.train) < set(read(LONG_TAIL=4).train) < set(plain.train)
    wrong, more_wrong = (set(each.split.labeled) - set(plain.split.labeled) for each in (noisy, noisier))
    assert (len(wrong), len(more_wrong), wrong < more_wrong) == (24, 48, True)
    assert (noisy.split.digest, noisy.split.unlabeled) == (plain.split.digest, plain.split.unlabeled)


@pytest.mark.slow
def test_a_run_trains_on_its_noisy_labels_and_is_recognised_as_complete(images, tmp_path, said):
    changes = {"TRAINER.NAME": "ERM", "DATASET.WRONG_LABELS": 1, "OPTIM.MAX_EPOCH": 10}
    assert train(images, tmp_path, changes)["accuracy"] < 10
    train(images, tmp_path, changes)
    assert "already complete" in said()


def test_every_label_keeps_the_split_and_schedule_but_samples_all_images(images):
    def built(is_on):
        cfg = config(images, {"TRAINER.NAME": "ERM", "DATALOADER.TRAIN_X.EVERY_LABEL": is_on})
        return Trainer(cfg, read_dataset(cfg), "builtin")

    few, every = built(False), built(True)
    assert (few.dataset.split, few.loop.timeline) == (every.dataset.split, every.loop.timeline)
    assert [sum(map(len, each.loop.batches.labeled.domains)) for each in (few, every)] == [18, 54]


@pytest.mark.slow
def test_model_selection_on_a_sweep_with_references_and_a_failed_run(images, tmp_path, said):
    sweep = {
        "trainers": ["FullMatch"],
        "references": ["probe"],
        "datasets": ["folder_paper"],
        "labels_per_class": [2],
        "targets": ["d"],
        "settings": TINY | {"DATASET.VAL_PERCENT": 0.2},
        "grid": {"TRAINER.FULLMATCH.C_OPTIM.LR": [0.01, 1e30]},
    }
    (tmp_path / "sweep.yaml").write_text(json.dumps(sweep))
    flags = ["--root", images, "--output-dir", tmp_path, "--engine", "builtin", "--runs-per-device", 2]
    assert "1 of 3 runs failed" in refusal(run, "sweep", tmp_path / "sweep.yaml", *flags)
    assert "0 of 3 done, 2 running, 0 failed" in said()
    run("report", tmp_path, "--select", "val")
    text = " ".join(said().split())
    assert "could not be selected: folder_paper/nlab18/FullMatch,LR=1e+30/d/seed1." in text
    assert "on 9 held-out labels" in text and "FullMatch d 1 C_OPTIM.LR 0.01 1" in text and "--- Frozen probe" in text


def test_the_time_left_comes_from_the_logs_and_then_from_finished_runs(tmp_path, monkeypatch):
    now, names = [0], [Path(name) for name in "abcde"]
    monkeypatch.setattr("semalign.sweeps.progress.time", SimpleNamespace(monotonic=lambda: now[0]))
    sweep = SimpleNamespace(runs=names, unfinished=names[1:], folder=tmp_path, states=dict.fromkeys(names, "new"))
    progress = SweepProgress(sweep)
    progress.start(names[1])
    assert progress.status() == "1 of 5 done, 1 running, 0 failed"
    (tmp_path / "b").mkdir()
    (tmp_path / "b/log.txt").write_text("epoch [1/2] batch [1/9] loss 1 eta 1:00:00\n")
    now[0] = 600
    assert progress.status().endswith("about 4:30:00 left")  # an hour, and three runs of 70 minutes
    progress.end(names[1], None), progress.end(names[2], "a reason"), progress.start(names[3])
    now[0] = 660
    assert progress.status() == "2 of 5 done, 1 running, 1 failed; about 19:00 left"
