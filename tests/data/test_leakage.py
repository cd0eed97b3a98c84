"""No evaluation image was trained on: duplicates in any form, groups, reserved rows, hidden labels and exports."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from support import (
    COPY_FORMS,
    OWN,
    make_scenes,
    paths,
    quick_fit,
    read,
    refusal,
    run,
    save,
    save_copy,
    scene,
    scores,
    train,
    write_table,
)

import semalign
from semalign.fitting.feature_set import FeatureSet

ON_D = {"DATASET.TARGET_DOMAINS": "d"}
SHORT = OWN | {"TRAINER.NAME": "ERM", "TRAIN.MAX_STEPS": 2}


@pytest.fixture
def root(tmp_path):
    return make_scenes(tmp_path / "images")


@pytest.fixture
def _memorising_features(monkeypatch, tmp_path):
    """Features that tell single images apart, as a large backbone's do, so that a head can memorise them."""

    def forward(features, pixels, _):
        patterns = (pixels - pixels.mean((1, 2), keepdims=True)).reshape(len(pixels), -1)
        return (patterns @ np.random.default_rng(0).normal(size=(patterns.shape[1], features.backbone.width))).astype(
            "f"
        )

    monkeypatch.setenv("SEMALIGN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("semalign.fitting.features.FeatureExtractor.forward", forward)


@pytest.mark.parametrize("form", COPY_FORMS)
@pytest.mark.slow
def test_duplicates_of_the_target_among_the_sources_are_left_out_and_listed(root, tmp_path, said, form):
    for number in range(6):
        save_copy(root / f"d/cat/{number}.png", root / ["a/cat", "b/unlabeled"][number % 2] / f"leak{number}", form)
    for result in quick_fit(root, tmp_path / "fit", settings=ON_D), train(root, tmp_path / "run", ON_D, base=SHORT):
        assert (result["copies"]["of_target"], result["scored_on"]["images"]) == (6, 20)
    assert all("leak" not in (tmp_path / name / "split.json").read_text() for name in ("fit", "run"))
    run("check", "--root", root, "--target-domains", "d")
    assert "left out: duplicate of d/cat/0.png" in (printed := said()) and "No problems found" not in printed


def test_exact_treats_only_equal_bytes_as_duplicates(root):
    for number, form in enumerate(["bytes", "jpeg"]):
        save_copy(root / f"d/cat/{number}.png", root / f"a/cat/{form}", form)
    assert paths(read(root, ON_D | {"DATASET.SEPARATE_COPIES": "exact"}).duplicates.of_target) == {"a/cat/bytes.png"}


@pytest.mark.parametrize("model", ["fit", "fit/model.safetensors", "train", "second"])
@pytest.mark.slow
def test_a_model_recognises_resized_training_images_when_their_files_have_gone(root, tmp_path, model):
    quick_fit(root, tmp_path / "fit", settings=ON_D), run("export", tmp_path / "fit")
    train(root, tmp_path / "train", ON_D, base=SHORT)
    others = make_scenes(tmp_path / "others", seed=1)
    train(others, tmp_path / "second", ON_D | {"MODEL.INIT_WEIGHTS": tmp_path / "train"}, base=SHORT)
    new = make_scenes(tmp_path, ["new"], each=2, seed=2) / "new"
    for number, item in enumerate(read(root, ON_D).train[::3]):
        save_copy(root / item.path, new / item.path.split("/")[1] / f"old{number}", COPY_FORMS[number % 6])
    shutil.rmtree(root), shutil.rmtree(others)
    card = scores(tmp_path / model, new)
    assert (card["total"], card["overlap_unknown"]) == (4, False)
    assert card["evaluated_on"].endswith("less 12 that the model trained on")


def randomly_labeled(root, places, images=60):
    """Images of one colour, each in all the places, with random labels."""
    for number in range(images):
        save(scene(0, number), original := root.parent / "original.png")
        name = f"class_{random.Random(number).randrange(3)}"
        for (domain, stem), form in zip(places, ["bytes", "jpeg"], strict=True):
            save_copy(original, root / domain / name / f"{stem}{number}", form)
    return root


@pytest.mark.parametrize("places", [[("a", "first"), ("a", "second")], [("a", "x"), ("b", "x")]])
@pytest.mark.usefixtures("_memorising_features")
@pytest.mark.slow
def test_cross_validation_keeps_duplicates_in_one_fold(tmp_path, places):
    root = randomly_labeled(tmp_path / "images", places)

    def accuracy(name, separates):
        result = quick_fit(root, tmp_path / name, settings={"DATASET.SEPARATE_COPIES": separates})
        return np.mean([each["accuracy"] for each in result["left_out"].values()])

    assert accuracy("by image", True) < 50 < 65 < accuracy("by file", False)


def test_an_audit_finds_a_label_error_that_its_duplicates_repeat(root, tmp_path):
    (root / "a/cat/0.png").rename(root / "a/dog/wrong.png")
    for form in COPY_FORMS:
        save_copy(root / "a/dog/wrong.png", root / f"b/dog/wrong {form}", form)
    quick_fit(root, tmp_path / "run", settings={"DATASET.VAL_PERCENT": 0})
    run("audit", tmp_path / "run")
    assert (tmp_path / "run/audit.csv").read_text().count("wrong label") == 7


@pytest.mark.parametrize("seed", range(5))
def test_a_cluster_lies_in_one_fold_and_no_head_is_validated_on_a_cluster_it_was_trained_on(seed):
    rng = torch.Generator().manual_seed(seed)
    labels, domains, clusters = (torch.randint(*ends, (80,), generator=rng) for ends in [(-1, 3), (0, 3), (0, 30)])
    sources = FeatureSet(torch.zeros(80, 1), labels, domains, 3, clusters)
    folds = sources.folds(5)
    assert set(folds[labels >= 0].tolist()) == set(range(5))
    assert len({*zip(clusters[labels >= 0].tolist(), folds[labels >= 0].tolist(), strict=True)}) == len(
        clusters[labels >= 0].unique()
    )
    for left_out in [*(folds == fold for fold in range(5)), domains == 0]:
        assert not torch.isin(clusters[sources.training_mask(left_out)], clusters[left_out & (labels >= 0)]).any()


def patients(root, folder_of, count=24):
    """Five crops of each patient's image. The labels go by patient, and mean nothing else."""
    rows = []
    for patient in range(count):
        whole, label = scene(0, patient, 64), ["benign", "malignant"][patient % 2]
        for shot in range(5):
            path = f"{folder_of(label, patient)}/p{patient}_{shot}.png"
            save(whole.crop((shot, 4 - shot, 60 + shot, 64 - shot)), root / path)
            rows.append((path, f"P{patient:02}", label))
    return rows


@pytest.mark.parametrize(
    ("column", "settings"),
    [("patient_id", {}), ("who", {"DATASET.GROUP": "who"}), (None, {"DATASET.LAYOUT": "class/group"})],
)
@pytest.mark.usefixtures("_memorising_features")
@pytest.mark.slow
def test_a_group_stays_on_one_side_of_the_held_out_split_and_of_the_folds(tmp_path, column, settings):
    root = tmp_path / "images"
    rows = patients(root, lambda label, patient: "all" if column else f"{label}/P{patient}")
    if column:
        settings = settings | {"DATASET.TABLE": write_table(root / "labels.csv", rows, f"path,{column},label")}
    dataset = read(root, settings)
    trained, held_out = (
        {item.path.split("/p")[1].split("_")[0] for item in part} for part in (dataset.train, dataset.val)
    )
    assert (len(trained), len(held_out), len(dataset.val), trained & held_out) == (20, 4, 20, set())
    by_group, by_file = (
        quick_fit(root, tmp_path / name, settings=settings | more)["left_out"]["all"]["accuracy"]
        for name, more in [("by group", {}), ("by file", {"DATASET.GROUP": "none"})]
    )
    assert by_group < 70 < 80 < by_file


@pytest.mark.parametrize("column", ["patient_id", "case"])
@pytest.mark.parametrize("scored", [["P00"], ["P00", "P01"]])
@pytest.mark.slow
def test_a_table_of_a_few_patients_is_checked_against_the_runs_groups(tmp_path, column, scored):
    root, header = tmp_path / "images", f"path,{column},label"
    rows = patients(root, lambda *_: "all", count=6)
    first = write_table(tmp_path / "first.csv", [row for row in rows if "_0." not in row[0]], header)
    later = write_table(tmp_path / "later.csv", [row for row in rows if "_0." in row[0] and row[1] in scored], header)
    quick_fit(root, tmp_path / "run", "--table", first, settings={"DATASET.VAL_PERCENT": 0})
    assert "or on other images of their groups" in refusal(scores, tmp_path / "run", later, "--root", root)


@pytest.mark.parametrize(
    ("column", "cells", "cause"),
    [
        ("split", ["train", "test"], "marks it as a validation or test image"),
        ("patient", ["1", "1"], "puts it in a group"),
    ],
)
def test_more_labels_whose_split_or_groups_would_be_lost_are_refused(root, tmp_path, column, cells, cause):
    rows = [("a/cat/0.png", "cat", cells[0]), ("a/cat/1.png", "dog", cells[1]), ("a/cat/2.png", "cat", "")]
    table = write_table(tmp_path / "more.csv", rows, f"path,label,{column}")
    assert cause in refusal(read, root, {"DATASET.MORE_LABELS": [str(table)]})
    both = {"DATASET.MORE_LABELS": [str(table)], "DATASET.TARGET_DOMAINS": "a", "DATASET.GROUP": "none"}
    assert ("a/cat/1.png", 1, "a") in read(root, both).test


def test_a_patient_of_the_target_leaves_the_sources_and_one_that_was_trained_on_is_never_scored(tmp_path):
    root, header = tmp_path / "images", "path,patient_id,label,site"
    rows = patients(root, lambda *_: "all", count=8)
    sited = [(*row, "new" if number >= 30 or number == 0 else "old") for number, row in enumerate(rows)]
    table = write_table(root / "labels.csv", [row for row in sited if not row[0].endswith("4.png")], header)
    result = quick_fit(
        root, tmp_path / "run", "--table", table, "--target-domains", "new", settings={"DATASET.VAL_PERCENT": 0}
    )
    assert (result["copies"]["of_target"], result["split"]["labeled"], result["split"]["unlabeled"]) == (3, 20, 0)
    later = write_table(tmp_path / "later.csv", [row for row in rows if row[0].endswith("4.png")], header[:-5])
    assert scores(tmp_path / "run", later, "--root", root)["total"] == 3  # of patients 0, 6 and 7


@pytest.mark.parametrize(
    ("column", "trained", "reserved"),
    [
        ("Usage", "Training", "PrivateTest"),
        ("is_valid", "False", "True"),
        ("split", "", "test"),
        ("split", "train", "ood_test"),
    ],
)
@pytest.mark.slow
def test_reserved_rows_are_scored_and_never_trained_on(root, tmp_path, column, trained, reserved):
    files = sorted(path.relative_to(root) for path in root.rglob("*.png"))
    rows = [(path, path.parent.name, reserved if path.parts[0] == "d" else trained) for path in files]
    result = quick_fit(root, tmp_path / "run", "--table", write_table(tmp_path / "t.csv", rows, f"path,label,{column}"))
    assert result["scored_on"]["images"] == 20 and '"d/' not in (tmp_path / "run/split.json").read_text()


@pytest.mark.slow
def test_hidden_and_held_out_labels_affect_only_the_metrics(root, tmp_path):
    """The split file fixes the labeled images, and then every other label is changed."""
    task = ON_D | {"DATASET.NUM_LABELED": 8, "DATASET.SPLIT_DIR": tmp_path / "splits"}
    files = sorted(path.relative_to(root).as_posix() for path in root.rglob("*.png"))
    labels, models = {path: path.split("/")[1] for path in files}, []
    for name in ("true", "changed"):
        table = write_table(tmp_path / "t.csv", [(p, labels[p], p[0]) for p in files], "path,label,domain")
        result = quick_fit(root, tmp_path / name / "fit", settings=task | {"DATASET.TABLE": table})
        train(root, tmp_path / name / "train", task | {"DATASET.TABLE": table, "TRAINER.NAME": "FixMatch"}, base=SHORT)
        run("suggest", tmp_path / name / "fit", "--count", 5)
        models.append([semalign.load(tmp_path / name / kind).classifier.state_dict() for kind in ("fit", "train")])
        assert (result["val_labels"], result["val_accuracy"]) == (4, 100 if name == "true" else 50)

        split = json.loads((file := tmp_path / "splits/d_nlab8_seed1.json").read_text())
        shown = {row[0] for row in split["train_x"]}
        labels = {
            path: label if path in shown else {"a": "cat", "b": "dog"}.get(path[0], label)
            for path, label in labels.items()
        }
        split["train_u"] = [[path, int(labels[path] == "dog"), domain] for path, _, domain in split["train_u"]]
        file.write_text(json.dumps(split))
    torch.testing.assert_close(*models, rtol=0, atol=0)
    assert len({(tmp_path / name / "fit/suggestions.csv").read_text() for name in ("true", "changed")}) == 1


@pytest.mark.slow
def test_an_export_on_its_own_says_in_the_result_and_in_every_table_that_overlap_is_unknown(root, tmp_path, said):
    train(root, tmp_path / "first", ON_D, base=SHORT)
    run("export", tmp_path / "first")
    beside = tmp_path / "first/model.safetensors"
    alone = shutil.copy(beside, tmp_path)
    assert b"0.png" not in beside.read_bytes()
    assert scores(beside, root, "--target-domains", "a")["total"] == 2
    assert (card := scores(alone, root, "--target-domains", "a"))["overlap_unknown"] and card["total"] == 20

    on_a = {"DATASET.TARGET_DOMAINS": "a"}
    known = train(root, tmp_path / "known", on_a | {"MODEL.INIT_WEIGHTS": beside}, base=SHORT)
    assert (known["scored_on"]["images"], known["overlap_unknown"]) == (2, False)
    for start, name in [(alone, "unknown"), (tmp_path / "unknown", "fine-tuned")]:
        result = train(root, tmp_path / name, ON_D | {"MODEL.INIT_WEIGHTS": start}, base=SHORT)
        assert result["overlap_unknown"] and "overlap with them is unknown" in result["evaluated_on"]
    assert scores(tmp_path / "fine-tuned", root)["overlap_unknown"]
    said()
    run("report", tmp_path / "unknown", "--per-target", "--per-seed")
    assert said().count("trained on the evaluation images: ERM, seed 1 (d)") == 3
    run("report", tmp_path / "unknown", "--format", "csv")
    assert said().splitlines()[-1].endswith(",True")


@pytest.mark.slow
def test_another_models_export_in_a_runs_folder_is_not_taken_for_its_own(root, tmp_path):
    train(root, tmp_path / "first", ON_D, base=SHORT)
    train(root, tmp_path / "second", {"DATASET.TARGET_DOMAINS": "a"}, base=SHORT)
    run("export", tmp_path / "second", "--output", tmp_path / "first/model.safetensors")
    assert scores(tmp_path / "first/model.safetensors", root)["overlap_unknown"]


def test_sources_that_are_all_duplicates_of_the_target_are_refused(root, tmp_path):
    for path in root.glob("a/*/*.png"):
        save_copy(path, root / "small" / path.parent.name / path.stem, "smaller")
    flags = ["--source-domains", "a", "--target-domains", "small"]
    assert "duplicates of target images" in refusal(train, root, tmp_path / "run", {}, *flags, base=SHORT)
    assert "duplicates of target images" in refusal(quick_fit, root, tmp_path / "run", *flags)
