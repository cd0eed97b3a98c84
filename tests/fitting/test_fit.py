"""`fit`, `evaluate`, `suggest` and `audit`, from folders to files."""

import csv
import hashlib
import json
import re
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from support import (
    OWN,
    TINY,
    copy,
    make_folder,
    pairs,
    picture,
    refusal,
    run,
    save,
    share_right,
    snapshot,
    train,
    write_table,
)

import semalign
from semalign.fitting.config import DEFAULT_BACKBONE, fit_config
from semalign.fitting.features import FeatureExtractor
from semalign.fitting.zero_shot import embed_class_names

pytestmark = pytest.mark.slow

STUDENT = {"MODEL.BACKBONE.PRETRAINED": False, "INPUT.SIZE": 16, "INPUT.CUTOUT_LEN": 4, "TRAIN.MAX_STEPS": 40}


@pytest.fixture
def fit(tiny_clip, tmp_path):
    """A function that runs the command with a tiny CLIP, and returns the result."""

    def fitted(root, *flags, output=tmp_path / "run"):
        run("fit", root, "--output-dir", output, "--backbone", tiny_clip[0], *flags, "TRAIN.PRECISION", "fp32")
        return json.loads((output / "result.json").read_text())

    return fitted


@pytest.fixture(scope="module")
def fitted(tiny_clip, tmp_path_factory):
    """The images and the run folder of a fit with a target and unlabeled images. Tests must not change them."""
    folder = tmp_path_factory.mktemp("fitted")
    root = make_folder(folder / "images", each=10, unlabeled=6, seed=5)
    semalign.fit(root, folder / "run", backbone=tiny_clip[0], target_domains=["d"])
    return root, folder / "run"


@pytest.fixture
def passes():
    """A function that returns how many images have gone through the backbone since it was last called."""
    with mock.patch.object(FeatureExtractor, "forward", autospec=True, side_effect=FeatureExtractor.forward) as forward:

        def count():
            images = sum(len(call.args[1]) for call in forward.call_args_list)
            forward.reset_mock()
            return images

        yield count


def rows_of(table):
    return list(csv.DictReader(table.read_text("utf-8-sig").splitlines()))


def scorecard(said, *arguments):
    said()
    run("evaluate", *arguments, "--format", "json")
    text = said()
    return json.JSONDecoder().raw_decode(text)[0]


def test_a_fit_serves_predict_export_visualize_and_report(fitted, tmp_path, said):
    import onnxruntime

    root, folder = fitted
    model = semalign.load(folder)
    assert model.result["accuracy"] == share_right(model, [root / "d" / name for name in model.class_names]) > 95
    assert set(model.result["left_out"]) == set("abc") and model.result["calibrated"]
    save(Image.new("RGB", (20, 20), "grey"), grey := tmp_path / "grey.png")
    said()
    run("predict", folder, root / "d/cat/0.png", grey, "--format", "csv")
    assert [row["unsure"] for row in csv.DictReader(said().splitlines())] == ["false", "true"]

    for ending in ("safetensors", "onnx"):
        run("export", folder, "--output", tmp_path / f"model.{ending}")
    images = [root / "d/cat/0.png", grey]
    assert semalign.load(tmp_path / "model.safetensors").predict(images) == model.predict(images)
    pixels = np.stack([model.classifier.preprocessing.load_pixels(path)[0] for path in images]).transpose(0, 3, 1, 2)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    probabilities, unsure = session.run(["probabilities", "unsure"], {"images": pixels.astype("float32") / 255})
    assert probabilities.max(1) == pytest.approx([each.probability for each in model.predict(images)], abs=1e-4)
    assert unsure.tolist() == [False, True]

    run("visualize", folder, "--output-dir", tmp_path / "figures")
    assert "Cross-validated accuracy on a" in (tmp_path / "figures/index.html").read_text()
    run("report", folder)
    assert "images, frozen clip" in said()


def test_a_fit_draws_the_same_split_as_train_and_the_target_plays_no_part(fit, tmp_path):
    root = make_folder(tmp_path / "images", each=10)
    result = fit(root, "--target-domains", "d", "--labels-per-class", 2, "--seed", 3)
    changes = {"DATASET.TARGET_DOMAINS": "d", "DATASET.NUM_LABELED": 18, "SEED": 3, "TRAIN.MAX_STEPS": 1}
    assert result["split"] == train(root, tmp_path / "trained", changes, base=OWN)["split"]

    before = semalign.load(tmp_path / "run").classifier.state_dict()
    make_folder(root, "d", each=20, seed=9)
    assert fit(root)["scored_on"]["images"] == 60
    after = semalign.load(tmp_path / "run").classifier.state_dict()
    assert all(torch.equal(before[key], after[key]) for key in before)


def test_hidden_labels_play_no_part(fit, tmp_path):
    """The first fit writes a split file, which pins the labeled images while every hidden label changes."""
    classes = ["cat", "dog", "fox"]
    root = make_folder(tmp_path / "images", "abc", classes)
    labels = {path.relative_to(root).as_posix(): path.parent.name for path in sorted(root.rglob("*.png"))}

    def fit_with_labels(name):
        rows = [(path, label, path[0]) for path, label in labels.items()]
        table = write_table(tmp_path / "labels.csv", rows, "path,label,domain")
        settings = {"DATASET.SPLIT_DIR": tmp_path / "splits", "DATASET.VAL_PERCENT": 0}
        fit(root, "--table", table, "--labels-per-class", 2, *pairs(settings), output=tmp_path / name)
        return json.loads((tmp_path / name / "images.json").read_text()), semalign.load(tmp_path / name)

    images_before, model_before = fit_with_labels("true")
    (split_file,) = (tmp_path / "splits").glob("*.json")
    split = json.loads(split_file.read_text())
    split["train_u"] = [[path, (label + 1) % 3, domain] for path, label, domain in split["train_u"]]
    split_file.write_text(json.dumps(split))
    labels |= {path: classes[label] for path, label, _ in split["train_u"]}
    images_after, model_after = fit_with_labels("changed")

    assert images_after["labeled"] == images_before["labeled"]
    hidden = zip(images_before["unlabeled"], images_after["unlabeled"], strict=True)
    assert [(old[0] == new[0], old[1] != new[1]) for old, new in hidden] == [(True, True)] * 36
    torch.testing.assert_close(
        model_after.classifier.state_dict(), model_before.classifier.state_dict(), rtol=0, atol=0
    )
    assert all(model_after.result[key] == model_before.result[key] for key in ("shares", "left_out"))


def test_features_are_computed_once_for_each_image(fit, tmp_path, passes):
    root = make_folder(tmp_path / "images", "ab", unlabeled=2, seed=77)
    fit(root)
    assert passes() == 40
    (root / "a/unlabeled/0.png").rename(root / "a/cat/new.png")
    save(picture(1, np.random.default_rng(78)), root / "b/dog/0.png")
    assert fit(shutil.move(root, tmp_path / "moved"))["split"]["labeled"] == 34
    assert passes() == 1


def test_another_experiment_or_a_trained_run_is_never_replaced(fit, own_images, trained, tmp_path):
    fit(own_images, "--target-domains", "d")
    before = snapshot(tmp_path / "run")
    assert "TARGET_DOMAINS was ['d']" in refusal(fit, own_images, "--target-domains", "c")
    assert "SEED was 1" in refusal(fit, own_images, "--seed", 2)
    assert "none of the source images" in refusal(fit, make_folder(tmp_path / "others", seed=8))
    assert "holds a model of `semalign fit`" in refusal(train, own_images, tmp_path / "run")
    with mock.patch("torch.save", side_effect=OSError), pytest.raises(OSError):
        fit(own_images)
    assert snapshot(tmp_path / "run") == before
    assert "holds a run of SemAlign" in refusal(fit, own_images, output=trained)


def test_the_text_embeddings_rank_classes_as_clip_does(tiny_clip):
    folder, model, tokenizer = tiny_clip
    cfg = fit_config({"MODEL.BACKBONE.NAME": str(folder), "TRAINER.FIT.TEMPLATES": ["a {}."]})
    pixels = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        theirs = model(**tokenizer(["a cat.", "a dog."], return_tensors="pt"), pixel_values=pixels).logits_per_image
        ours = model.vision_model(pixels).pooler_output @ embed_class_names(cfg, ["cat", "dog"], []).T
    ratios = ours / theirs
    torch.testing.assert_close(ratios[:, 0], ratios[:, 1], rtol=1e-3, atol=0)


@pytest.mark.parametrize("place", ["", "unlabeled", "site/unlabeled", "site"])
def test_a_zero_shot_fit_needs_only_class_names(fit, fitted, tmp_path, said, place):
    root, rng = tmp_path / "images", np.random.default_rng(0)
    for number in range(12):
        save(picture(number, rng), root / place / f"{number}.png")
    flags = ["--classes", "cat", "dog", "fox"]
    if place == "site":
        assert "DATASET.LAYOUT domain" in refusal(fit, root, *flags)
        flags += ["DATASET.LAYOUT", "domain"]
    else:
        assert "name them in --classes" in refusal(fit, root)
        assert "differ only in their numbers" in refusal(fit, root, "--classes", "class_01,class_02")
    assert "--distill needs labels" in refusal(fit, root, "--distill", "test_resnet", *flags, *pairs(STUDENT))
    assert not (tmp_path / "run").exists()
    # A random text encoder knows no class names, so a fitted head's weights stand in for real text embeddings.
    with mock.patch("semalign.fitting.fit.embed_class_names", return_value=semalign.load(fitted[1]).classifier.weight):
        assert not fit(root, *flags)["calibrated"]
    assert [
        each.label for each in semalign.load(tmp_path / "run").predict(root / place / f"{n}.png" for n in range(3))
    ] == ["cat", "dog", "fox"]
    run("visualize", tmp_path / "run")
    run("suggest", tmp_path / "run", "--count", 3)
    assert {row["guess"] for row in rows_of(tmp_path / "run/suggestions.csv")} == {"cat", "dog", "fox"}


def test_descriptions_name_the_classes_and_a_misspelt_class_is_refused(fit, own_images, tmp_path):
    (tmp_path / "classes.yaml").write_text("cat: a red thing\ndog:\n")
    assert "TRAINER.FIT.DESCRIPTIONS" in fit(own_images, "--classes", tmp_path / "classes.yaml")["departures"]
    assert "Only in --classes: dogs" in refusal(fit, own_images, "--classes", "cat", "dogs", "fox")


def test_one_class_one_domain_and_a_damaged_file(fit, tmp_path, said):
    assert "only the class cat" in refusal(fit, make_folder(tmp_path / "one", "a", ["cat"]))
    root = make_folder(tmp_path / "images", "a") / "a"
    (root / "dog/0.png").write_bytes(b"not a picture")
    copy(root, "dog/0.png", "dog/again.png")
    assert "dog/0.png" in refusal(fit, root) and not (tmp_path / "run").exists()
    result = fit(root, "DATASET.SKIP_UNREADABLE", True)
    assert result["skipped"] == ["dog/0.png", "dog/again.png"] and result["trial"] == "images"
    assert result["left_out"]["all"]["accuracy"] == 100 and "say little about a new domain" in said()


def test_a_class_with_no_labels_and_no_usable_name_gets_a_warning(fit, tmp_path, said):
    classes = ["class_1", "class_2", "class_3"]
    assert (
        fit(make_folder(tmp_path / "images", "ab", classes[:2]), "--classes", *classes)["unknown_classes"]
        == classes[2:]
    )
    assert "will never predict 1 class with no labels and no usable name: class_3." in said()


def test_in_bf16_the_scored_images_are_still_read_in_fp32(tiny_clip, tmp_path, said):
    root, settings = make_folder(tmp_path / "images", seed=11), {"TRAIN.PRECISION": "bf16"}
    model = semalign.fit(root, tmp_path / "run", backbone=tiny_clip[0], target_domains=["d"], settings=settings)
    assert model.result["accuracy"] == share_right(model, root / "d") == 100
    assert "54 images, in bf16\nComputing the features of 18 images, in fp32" in said()


def test_the_near_chance_warning_gives_its_numbers_and_points_to_train(fit, tmp_path, said):
    rng = np.random.default_rng(0)
    for number in range(90):
        save(picture(0, rng), tmp_path / "images" / "ab"[number % 2] / f"class_{number % 3}/{number}.png")
    result = fit(tmp_path / "images", "DATASET.VAL_PERCENT", 0)
    warning = re.search(r"accuracy is only (\d+)% \(chance is 33%\)\. .*`semalign train`", said())
    # The classes and the sources are all of one size, so the balanced accuracy is the mean over the sources.
    accuracy = np.mean([domain["accuracy"] for domain in result["left_out"].values()])
    assert result["features_failed"] and int(warning[1]) == round(accuracy)
    run("audit", tmp_path / "run")
    assert "nearer to chance" in said() and "nearer to chance" in (tmp_path / "run/audit.html").read_text("utf-8")


@pytest.mark.parametrize(("flag", "separator"), [("--labels", ","), ("--table", ";")])
def test_suggestions_are_read_back_round_after_round(fit, tmp_path, flag, separator):
    root, folder = make_folder(tmp_path / "images", "=-", each=2, unlabeled=12), tmp_path / "run"
    copy(root, "=/cat/0.png", "=/unlabeled/copy.png")
    fit(root)
    for round_number, name in enumerate(["suggestions.csv", "suggestions-2.csv"], start=1):
        run("suggest", folder, "--count", 99)
        everything = rows_of(folder / name)
        assert len(everything) == 24 - 5 * (round_number - 1) and "copy" not in str(everything)
        run("suggest", folder, "--count", 6)
        rows = rows_of(folder / name)
        assert sorted(row["domain"] for row in rows) == ["'-"] * 3 + ["'="] * 3
        for row in rows[:5]:
            row["label"] = ["Cat ", "dog", "FOX"][int(row["path"].rpartition("/")[2][:-4]) % 3]
        lines = [separator.join(cells) for cells in [rows[0], *(row.values() for row in rows)]]
        (folder / name).write_text("\r\n".join(lines))
        result = fit(root, flag, folder / name)
        assert result["split"]["labeled"] == 12 + 5 * round_number and result["left_out"]["="]["accuracy"] == 100
    assert "may hold your own work" in refusal(run, "suggest", folder, "--output", folder / name)
    changes = {"DATASET.MORE_LABELS": str(folder / name), "TRAIN.MAX_STEPS": 1}
    assert train(root, tmp_path / "trained", changes, base=OWN)["split"]["labeled"] == 17


@pytest.mark.parametrize("command", ["suggest", "audit"])
def test_a_review_replaces_its_own_page_and_no_other(fitted, tmp_path, command):
    (tmp_path / "notes.html").write_text("mine")
    assert "notes.html would overwrite" in refusal(run, command, fitted[1], "--output", tmp_path / "notes.csv")
    assert "must be a .csv file" in refusal(run, command, fitted[1], "--output", tmp_path / "notes.txt")
    assert (tmp_path / "notes.html").read_text() == "mine" and not (tmp_path / "notes.csv").exists()
    for _ in range(2):
        run(command, fitted[1], "--output", tmp_path / "review.csv")
    assert "review.csv" in (tmp_path / "review.html").read_text("utf-8")


@pytest.mark.parametrize("command", ["suggest", "audit"])
def test_a_review_page_has_the_seal_by_which_stored_pages_are_recognised(fitted, tmp_path, command):
    table, page = tmp_path / "review.csv", tmp_path / "review.html"
    run(command, fitted[1], "--output", table)
    content = table.read_bytes()
    seal = f"<!-- table sha256:{hashlib.sha256(content + str(len(content)).encode()).hexdigest()[:16]} -->"
    assert seal in page.read_text("utf-8").splitlines()
    page.write_text(f"<p>A page with another layout.</p>{seal}")
    run(command, fitted[1], "--output", table)
    assert "another layout" not in page.read_text("utf-8")


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("a/cat/0.png,cta", "Did you mean 'cat'"),
        ("a/gone.png,cat", "not among the dataset's images"),
        ("a/cat/0.png,cat\na/cat/0.png,dog", "two labels"),
    ],
)
def test_a_mistake_in_more_labels_is_named(fit, images, tmp_path, rows, cause):
    (tmp_path / "more.csv").write_text(f"path,label\n{rows}\n")
    assert cause in refusal(fit, images, "--labels", tmp_path / "more.csv")


def test_more_labels_add_to_a_draw_and_leave_it_as_it_was(fit, fitted, tmp_path):
    root, flags = fitted[0], ["--labels-per-class", 1]
    fit(root, *flags)
    before = json.loads((tmp_path / "run/images.json").read_text())
    hidden = next(row for row in before["unlabeled"] if row[1] == 0)
    (tmp_path / "more.csv").write_text(f"path,label\n{hidden[0]},cat\n")
    fit(root, "--labels", tmp_path / "more.csv")
    after = json.loads((tmp_path / "run/images.json").read_text())
    assert (after["labeled"], after["held_out"]) == ([*before["labeled"], hidden], before["held_out"])


def test_an_audit_finds_a_label_error_duplicates_and_an_outlier(fit, tmp_path):
    name = "<b>fox"
    root, folder = make_folder(tmp_path / "images", "ab", ["cat", "dog", name], each=9), tmp_path / "run"
    (root / "a/cat/0.png").rename(root / f"a/{name}/wrong.png")
    copy(root, "a/dog/1.png", "b/unlabeled/same.png")
    Image.open(root / "b/dog/2.png").save(root / "b/unlabeled/resaved.bmp")
    save(Image.new("RGB", (20, 20), "grey"), root / "a/unlabeled/grey.png")
    fit(root, "DATASET.VAL_PERCENT", 0)
    run("audit", folder)
    rows = rows_of(folder / "audit.csv")
    assert [(row["problem"], row["path"], row["same_as"] or row["given"]) for row in rows] == [
        ("wrong label", f"a/{name}/wrong.png", name),
        ("copy", "b/unlabeled/resaved.bmp", "b/dog/2.png"),
        ("copy", "b/unlabeled/same.png", "a/dog/1.png"),
        ("outlier", "a/unlabeled/grey.png", ""),
    ]
    page = (folder / "audit.html").read_text()
    assert rows[0]["guess"] == "cat" and name not in page and page.count("<img") == 6
    (folder / "audit.csv").write_text((folder / "audit.csv").read_text().replace("wrong.png,", "wrong.png,cat"))
    fit(root, "--labels", folder / "audit.csv")
    run("audit", folder)
    assert "wrong label" not in (folder / "audit-2.csv").read_text()


def test_evaluate_scores_any_model_on_a_folder_or_a_table(fitted, trained, tmp_path, said):
    folder = make_folder(tmp_path, ["new"], each=4, seed=3) / "new"
    (folder / "cat/0.png").rename(folder / "dog/mistaken.png")
    (folder / "labels.csv").write_text("path,label\ncat/1.png,cat\ndog/1.png,fox\n")
    run("export", fitted[1], "--output", tmp_path / "model.safetensors")
    for model in (fitted[1], trained, tmp_path / "model.safetensors"):
        card = scorecard(said, model, folder)
        assert (card["total"], card["per_class_accuracy"]) == (12, {"cat": 100, "dog": 80, "fox": 100})
        assert [card["accuracy"], card["balanced_accuracy"]] == pytest.approx([1100 / 12, 280 / 3])
        assert card["interval"] == pytest.approx([64.61, 98.51], abs=0.01)
        assert card["confusions"] == [{"label": "dog", "predicted": "cat", "count": 1}]
        assert (card["unsure"] is None) == (model == trained)
        assert scorecard(said, model, folder / "labels.csv")["accuracy"] == 50
    run("evaluate", fitted[1], folder)
    assert "91.7% (95% interval: 64.6 to 98.5)" in said()
    assert "no bearing" in refusal(run, "evaluate", trained, folder, "OPTIM.LR", 1)


def test_evaluate_agrees_with_the_result_and_leaves_out_what_was_fitted_on(fitted, said):
    root, folder = fitted
    card, result = scorecard(said, folder, root), semalign.load(folder).result
    assert (card["accuracy"], card["total"]) == (result["accuracy"], result["scored_on"]["images"])
    assert scorecard(said, folder, root / "a")["total"] == 3


def test_a_sweep_names_it_as_a_trainer_and_it_has_a_column_of_its_own(tiny_clip, miniatures, tmp_path, said):
    row = {"trainer": "fit", "settings": {"MODEL.BACKBONE": {"NAME": str(tiny_clip[0]), "PRETRAINED": True}}}
    settings = {key: value for key, value in TINY.items() if key != "DATASET.NAME"}
    sweep = {"trainers": ["ERM", row], "datasets": ["pacs"], "labels_per_class": [1], "targets": ["photo"]}
    (tmp_path / "sweep.yaml").write_text(json.dumps(sweep | {"settings": settings}))
    for _ in range(2):
        run(
            "sweep",
            tmp_path / "sweep.yaml",
            "--root",
            miniatures,
            "--output-dir",
            tmp_path / "runs",
            "--engine",
            "builtin",
        )
    assert "2 runs, of which 2 are finished already" in said()
    assert len({json.loads(file.read_text())["split"]["sha256"] for file in tmp_path.rglob("result.json")}) == 1
    run("report", tmp_path / "runs", "--format", "csv")
    columns = {row["method"]: row["column"] for row in csv.DictReader(said().splitlines())}
    assert columns == {"ERM": "PACS", "fit": f"PACS, frozen {tiny_clip[0].name}"}


@pytest.mark.parametrize(
    ("file", "backbone"), [("configs/datasets/ssdg_pacs.yaml", DEFAULT_BACKBONE), ("mine.yaml", "resnet18")]
)
def test_only_a_shipped_datasets_file_has_its_backbone_ignored(tmp_path, monkeypatch, file, backbone):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text("MODEL: {BACKBONE: {NAME: resnet18}}")
    with mock.patch("semalign.fitting.fit.run_fit") as fit:
        run("train", ".", "--trainer", "fit", "--dataset-config-file", file, "MODEL.BACKBONE.PRETRAINED", False)
    assert backbone == fit_config(*fit.call_args.args[0]).MODEL.BACKBONE.NAME


def test_a_student_is_trained_on_its_own_fit_and_on_no_other(fit, tmp_path, said):
    root = make_folder(tmp_path / "images", each=1, unlabeled=12)
    flags = ["--target-domains", "d", "--distill", "test_resnet", *pairs(STUDENT)]
    fit(root, *flags)
    model = semalign.load(tmp_path / "run/distilled")
    assert model.result["accuracy"] == 100 and model.classifier.backbone.spec.name == "test_resnet"
    fit(root, *flags)
    assert "already complete" in said()
    teacher = {"TRAINER.NAME": "Distill", "TRAINER.DISTILL.PROBABILITIES": tmp_path / "run/probabilities.npz"}
    assert "is for other images" in refusal(
        train, root, tmp_path / "leak", teacher | {"DATASET.TARGET_DOMAINS": "a"}, base=OWN
    )
    (root / "a/unlabeled/0.png").unlink()
    before = snapshot(tmp_path / "run")
    assert "TRAIN.MAX_STEPS was 40" in refusal(fit, root, *flags, "TRAIN.MAX_STEPS", 1)
    assert snapshot(tmp_path / "run") == before
    fit(root, "--distill", "test_resnet")  # the new student keeps the settings that the earlier one was given
    results = [semalign.load(tmp_path / "run" / name).result for name in ("outdated/1/distilled", "distilled")]
    assert [(each["split"]["unlabeled"], each["steps"]) for each in results] == [(36, 40), (35, 40)]


def test_the_benchmark_measures_and_times_it(tiny_clip, fitted, said):
    flags = ["--backbone", tiny_clip[0], "--seeds", 1, "--second-run", 200]
    run("benchmark_fit", f"{fitted[0]}:30", *flags)
    text = " ".join(said().split())
    assert "5 labels: fit without class names 100.0" in text and "label errors in the top 10% 100.0" in text
    assert "A second run on 200 images" in text
