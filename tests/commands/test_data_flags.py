"""`train`, `fit` and `check` name their images and labels with the same flags, and see the same data."""

import json
import re
import shutil

import pytest
from support import (
    ENGINES,
    QUICK_FIT,
    TINY,
    make_folder,
    needs_dassl,
    pairs,
    refusal,
    run,
    same_weights,
    snapshot,
    write_table,
)

import semalign
from semalign.reports.columns import read_report
from semalign.reports.plot import curves
from semalign.runs.run import Run

pytestmark = pytest.mark.slow

SHORT = {key: value for key, value in TINY.items() if key != "DATASET.NAME"} | {"TRAIN.MAX_STEPS": 1}
SETTINGS = {"train": SHORT, "fit": QUICK_FIT}
both_commands = pytest.mark.parametrize("command", ["train", "fit"])


def result_of(command, output, *flags, settings=None):
    run(command, *flags, "--output-dir", output, *pairs(SETTINGS[command] | (settings or {})))
    return json.loads((output / "result.json").read_text())


def checked_counts(said, command, *flags):
    """The numbers of labeled, unlabeled, held-out and test images that `check` prints."""
    said()
    run("check", command, *flags, *pairs(SETTINGS[command]))
    rows = re.findall(r" (\d+) +(\d+) +(\d+) +(\d+) *$", said(), re.MULTILINE)
    return [sum(map(int, column)) for column in zip(*rows, strict=True)]


def table_of(root, file):
    """A table that puts the domains a and b in one, and leaves every third image unlabeled."""
    images = sorted(path.relative_to(root) for path in root.glob("[abd]/*/*.png"))
    rows = [
        (path, path.parts[1] if number % 3 or path.parts[0] == "d" else "", "new" if path.parts[0] == "d" else "old")
        for number, path in enumerate(images)
    ]
    return write_table(file, rows, "path,label,domain")


@pytest.mark.parametrize("engine", ENGINES)
def test_train_on_a_folder_needs_no_config_file(images, tmp_path, engine):
    result_of("train", tmp_path / "short", images, "--engine", engine)
    dassl_flags = ["--root", images, "--dataset-config-file", "configs/datasets/folder.yaml", "--engine", engine]
    result_of("train", tmp_path / "long", *dassl_flags)
    assert same_weights(tmp_path / "short", tmp_path / "long")


@pytest.mark.parametrize("case", ["folder", "table", "benchmark"])
def test_train_fit_and_check_draw_the_same_split_from_the_same_flags(images, miniatures, tmp_path, said, case):
    flags, labeled = {
        "folder": ([images, "--target-domains", "d"], 9),
        "table": ([images, "--table", table_of(images, tmp_path / "labels.csv"), "--target-domains", "new"], 3),
        "benchmark": ([miniatures, "--dataset", "pacs", "--target-domains", "photo"], 21),
    }[case]
    flags += ["--labels-per-class", 1, "--seed", 2]
    trained, fitted = (result_of(command, tmp_path / command, *flags) for command in ("train", "fit"))
    assert trained["split"]["sha256"] == fitted["split"]["sha256"]
    assert trained["split"]["labeled"] == labeled
    for command, result in [("train", trained), ("fit", fitted)]:
        seen = [labeled, result["split"]["unlabeled"], result["val_labels"], result["scored_on"]["images"]]
        assert checked_counts(said, command, *flags) == seen


@both_commands
def test_dassls_spellings_name_the_same_data(miniatures, tmp_path, command):
    flags = ["--target-domains", "photo", "--labels-per-class", 1]
    short = result_of(command, tmp_path / "short", miniatures, "--dataset", "pacs", *flags)
    dassl_flags = ["--root", miniatures, "--dataset-config-file", "configs/datasets/ssdg_pacs.yaml"]
    long = result_of(command, tmp_path / "long", *dassl_flags, *flags)
    assert (short["split"], short["accuracy"]) == (long["split"], long["accuracy"])


@both_commands
def test_a_stored_run_keeps_its_dataset_and_its_images(miniatures, tmp_path, command):
    flags = [miniatures, "--dataset", "pacs", "--target-domains", "photo", "--labels-per-class", 1]
    first = result_of(command, tmp_path / "run", *flags)
    for again in ([], [miniatures], ["--labels-per-class", 1]):
        assert result_of(command, tmp_path / "run", *again)["split"] == first["split"]
    assert "NUM_LABELED" in refusal(result_of, command, tmp_path / "run", "--labels-per-class", 2)


def test_a_fit_with_fewer_labels_than_were_asked_for_is_reported_with_those_that_it_had(tmp_path, said):
    root = make_folder(tmp_path / "images", "abd", each=3)
    flags = [root, "--target-domains", "d", "--labels-per-class"]
    result_of("fit", tmp_path / "runs/2", *flags, 2)
    run("report", tmp_path / "runs")
    assert "(%), 2 labels a class" in (printed := said()) and "asked for" not in printed
    run("check", "fit", *flags, 50, *pairs(QUICK_FIT))
    assert "50 labels were asked for" in said()
    result_of("fit", tmp_path / "runs/50", *flags, 50)
    assert "the split has 18 in all" in said()
    run("report", tmp_path / "runs")
    assert "up to 50 labels a class" in (printed := said()) and "18 of 300" in printed
    (panel,) = curves(read_report([tmp_path / "runs"]).columns, "labels").values()
    assert [list(curve) for curve in panel.values()] == [[2, 3]]


def test_train_takes_extra_labels_and_classes(tmp_path):
    root = make_folder(tmp_path / "images", "ab", unlabeled=3)
    answers = write_table(tmp_path / "answers.csv", [("a/unlabeled/0.png", "owl")])
    result = result_of("train", tmp_path / "run", root, "--labels", answers, "--classes", "cat", "dog", "fox", "owl")
    assert result["classes"] == ["cat", "dog", "fox", "owl"]
    assert ("a/unlabeled/0.png", 3, "a") in Run(tmp_path / "run").manifest().labeled


@pytest.mark.parametrize("case", ["folder", "benchmark"])
def test_a_file_of_descriptions_gives_the_prompts_of_either_command(
    images, miniatures, tiny_clip, tmp_path, said, case
):
    (tmp_path / "classes.yaml").write_text("dog: a barking animal")
    data = [images] if case == "folder" else [miniatures, "--dataset", "pacs", "--target-domains", "photo"]
    flags = [*data, "--labels-per-class", 1, "--classes", tmp_path / "classes.yaml"]
    for command in (["train"], ["fit", "--backbone", tiny_clip[0]]):
        run("check", *command, *flags)
        assert re.search(r"^dog +a barking animal$", said(), re.MULTILINE)
    run("check", "train", "--trainer", "FixMatch", *flags)
    assert "FixMatch reads no text" in said()


def test_check_follows_the_command_that_is_named(tiny_clip, tmp_path, said):
    """A fit can start from class names alone, and training cannot."""
    root = make_folder(tmp_path / "images", "a", each=0, unlabeled=4) / "a"
    run("check", "fit", root, "--classes", "cat", "dog", "--backbone", tiny_clip[0])
    assert "art of the cat." in (printed := said()) and "No problems found" in printed
    of_training = refusal(result_of, "train", tmp_path / "run", root, "--classes", "cat", "dog")
    assert refusal(run, "check", "train", root, "--classes", "cat", "dog") == of_training
    of_fit = refusal(result_of, "fit", tmp_path / "run", root, "--classes", "cat", "dog")
    assert refusal(run, "check", "fit", root, "--classes", "cat", "dog", *pairs(QUICK_FIT)) == of_fit


@both_commands
def test_check_reads_a_stored_run_and_changes_nothing(own_images, tmp_path, said, command):
    output = tmp_path / "run"
    result = result_of(command, output, own_images, "--target-domains", "d")
    before = snapshot(output)
    assert checked_counts(said, command, "--output-dir", output)[3] == result["scored_on"]["images"]
    shutil.rmtree(own_images / "a")
    assert refusal(checked_counts, said, command, "--output-dir", output) == refusal(result_of, command, output)
    assert snapshot(output) == before


@pytest.mark.parametrize("command", [["train"], ["fit"], ["check"], ["check", "fit"]])
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "No images are named"),
        (["ROOT", "--root", "other"], "Give one of them"),
        (["ROOT", "--dataset", "pacs", "--dataset-config-file", "configs/datasets/folder.yaml"], "Give one of them"),
        (["ROOT", "--dataset", "pasc"], "Did you mean 'pacs'"),
        (["ROOT", "--labels-per-class", 1, "DATASET.NUM_LABELED", 24], "makes 12 labels in all"),
        (["ROOT", "--labels-per-class", 1, "DATASET.NAME", "VLCS"], "cannot count the classes of VLCS"),
    ],
)
def test_flags_that_contradict_each_other_are_refused(images, tmp_path, command, flags, cause):
    flags = [images if word == "ROOT" else word for word in flags]
    settings = pairs(SETTINGS["fit" if "fit" in command else "train"])
    assert cause in refusal(run, *command, "--output-dir", tmp_path / "run", *flags, *settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("flag", ["--labels", "--classes", "--target-domains", "--table", "--config-file"])
def test_a_second_list_or_file_does_not_silently_replace_the_first(images, capsys, flag):
    with pytest.raises(SystemExit):
        run("check", images, flag, "a", flag, "b")
    assert f"{flag} is given twice" in capsys.readouterr().err


def test_a_root_after_the_classes_does_not_become_a_class(images, tmp_path):
    result_of("fit", tmp_path / "run", images)
    assert "read as a class" in refusal(result_of, "fit", tmp_path / "run", "--classes", "cat", "dog", "fox", images)


def test_check_train_looks_at_the_default_output_folder_and_at_resume(images, tmp_path, monkeypatch, said):
    monkeypatch.chdir(tmp_path)
    result_of("train", tmp_path / "output", images)
    for flags, cure in [([], "another --output-dir"), (["--output-dir", "new", "--resume", "output"], "out --resume")]:
        command = ["train", images, "--seed", 5, *flags, *pairs(SHORT)]
        assert cure in (message := refusal(run, *command)) and refusal(run, "check", *command) == message
    assert "is not a run folder" in refusal(run, "check", "train", images, "--output-dir", "new", "--resume", "gone")
    run("check", images, "--seed", 5)
    assert "No problems found" in said()


@both_commands
def test_a_folder_of_the_datasets_images_cannot_become_the_run_folder(own_images, command):
    before = snapshot(own_images)
    for folder in (own_images / "a", own_images):
        message = refusal(result_of, command, folder, own_images)
        assert "holds images of the dataset" in message
        assert refusal(run, "check", command, own_images, "--output-dir", folder) == message
    assert {path: content for path, content in snapshot(own_images).items() if ".lock" not in str(path)} == before
    assert result_of(command, own_images / "run", own_images)["classes"] == ["cat", "dog", "fox"]


def test_a_table_for_a_run_that_read_folders_needs_another_output_folder(images, tmp_path):
    result_of("train", tmp_path / "run", images)
    message = refusal(result_of, "train", tmp_path / "run", "--table", table_of(images, tmp_path / "labels.csv"))
    assert "Choose another --output-dir" in message


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"classes": {"cat": "a small pet"}}, "in a YAML file"),
        ({"labels_per_class": 1.5}, "whole number"),
        ({"labels_per_class": "2"}, "whole number"),
        ({"table": ""}, "is empty"),
    ],
)
def test_a_python_argument_of_the_wrong_kind_is_refused(images, tmp_path, arguments, cause):
    assert cause in refusal(semalign.fit, images, tmp_path / "run", **arguments)


def test_a_folder_may_be_named_like_a_command_or_a_key(images, tmp_path, monkeypatch, said):
    monkeypatch.chdir(tmp_path)
    for name in ("train", "PACS.v2"):
        (tmp_path / name).symlink_to(images)
    assert "write ./train" in refusal(run, "check", "train", "--target-domains", "d")
    for words in (["./train"], ["train", "train"], ["PACS.v2"]):
        run("check", *words)
        assert "No problems found" in said()


def test_eval_only_takes_a_root_and_a_table(images, trained, tmp_path, said):
    other = make_folder(tmp_path / "other", "e", each=2, seed=5)
    table = write_table(tmp_path / "labels.csv", [(f"e/{name}/0.png", name) for name in ("cat", "dog", "fox")])
    run("train", other, "--table", table, "--eval-only", "--model-dir", trained, "--engine", "builtin")
    assert "* total: 3\n" in said()
    assert "no effect" in refusal(run, "train", other, "--eval-only", "--model-dir", trained, "--labels-per-class", 1)


def test_train_in_python_takes_the_commands_arguments(images, tmp_path):
    table = table_of(images, tmp_path / "labels.csv")
    result_of("train", tmp_path / "command", images, "--table", table, "--labels-per-class", 2, "--engine", "builtin")
    semalign.train(images, tmp_path / "python", table=table, labels_per_class=2, settings=SHORT)
    assert same_weights(tmp_path / "command", tmp_path / "python")


@needs_dassl
def test_one_of_dassls_trainers_takes_the_label_budget(images, said):
    flags = ["--trainer", "dassl:Vanilla", images, "--target-domains", "d", "--labels-per-class", 2]
    assert checked_counts(said, "train", *flags)[0] == 18
