"""Run folders: stored labels, refits, locks and interrupted writes. No command may lose the user's work."""

import errno
import itertools
import json
import shutil
import subprocess
import sys
from unittest import mock

import pytest
from filelock import FileLock
from support import (
    OWN,
    killed_at,
    make_scenes,
    quick_fit,
    read,
    refusal,
    run,
    save,
    save_copy,
    scene,
    scores,
    signal_in_step,
    snapshot,
    train,
    write_table,
)

import semalign
from semalign.utils.files import file_lock, folder_lock

pytestmark = pytest.mark.slow

ON_D = ["--target-domains", "d"]
SHORT = OWN | {"TRAINER.NAME": "ERM", "TRAIN.MAX_STEPS": 4, "DATASET.TARGET_DOMAINS": "d"}


@pytest.fixture
def root(tmp_path):
    """Four of the target's 20 images are cats among the dogs."""
    root = make_scenes(tmp_path / "images")
    for number in range(4):
        (root / f"d/cat/{number}.png").rename(root / f"d/dog/cat{number}.png")
    return root


@pytest.fixture
def corrected(root, tmp_path):
    """A fit that was then given the correct labels of those four, in fix.csv."""
    assert quick_fit(root, tmp_path / "run", *ON_D)["accuracy"] == 80
    fix = write_table(tmp_path / "fix.csv", [(f"d/dog/cat{number}.png", "cat") for number in range(4)])
    assert quick_fit(root, tmp_path / "run", "--labels", fix)["accuracy"] == 100
    return tmp_path / "run"


CHANGES = {
    "a new source image": lambda root: save(scene(0, 99), root / "a/cat/new.png"),
    "the table renamed": lambda root: (root.parent / "fix.csv").rename(root.parent / "done.csv"),
    "the table used for other labels": lambda root: write_table(root.parent / "fix.csv", [("a/cat/0.png", "cat")]),
    "an image renamed": lambda root: (root / "d/dog/cat0.png").rename(root / "d/dog/renamed.png"),
    "an image saved again": lambda root: save_copy(root / "d/dog/cat0.png", root / "d/dog/cat0", "larger"),
    "another image under its name": lambda root: save(scene(1, 99), root / "d/dog/cat0.png"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_run_keeps_its_labels_by_the_images_content(root, corrected, change):
    CHANGES[change](root)
    assert scores(corrected, root)["accuracy"] == quick_fit(root, corrected)["accuracy"] == 100


def test_stored_labels_survive_a_move_of_the_run_and_of_the_images_with_their_table(root, tmp_path):
    files = sorted(path.relative_to(root) for path in root.rglob("*.png"))
    write_table(root / "all.csv", [(path, path.parent.name, path.parts[0]) for path in files], "path,label,domain")
    write_table(root / "fix.csv", [(f"d/dog/cat{number}.png", "cat") for number in range(3)])
    assert quick_fit(root, tmp_path / "run", *ON_D, "--table", "all.csv", "--labels", "fix.csv")["accuracy"] == 95
    root, folder = root.rename(tmp_path / "moved"), (tmp_path / "run").rename(tmp_path / "elsewhere")
    assert scores(folder, root)["accuracy"] == 95
    with (root / "fix.csv").open("a") as table:  # a table that is still there is read again
        table.write("d/dog/cat3.png,cat\n")
    assert quick_fit(root, folder)["accuracy"] == 100


def test_the_most_recently_given_label_wins(root, tmp_path):
    def accuracy(label, *flags):
        files = sorted(path.relative_to(root) for path in root.rglob("*.png"))
        rows = [(path, label if path.name == "cat0.png" else path.parent.name, path.parts[0]) for path in files]
        table = write_table(tmp_path / "all.csv", rows, "path,label,domain")
        return quick_fit(root, tmp_path / "run", *ON_D, "--table", table, *flags)["accuracy"]

    wrong = ["--labels", write_table(tmp_path / "fix.csv", [("d/dog/cat0.png", "dog")])]
    assert [accuracy("", *wrong), accuracy(""), accuracy("cat"), accuracy("dog"), accuracy("cat", *wrong)] == [
        80,
        80,
        85,
        80,
        80,
    ]
    assert accuracy("cat", "DATASET.MORE_LABELS", "[]") == accuracy("cat") == 85


def test_a_trained_run_keeps_its_labels_too(root, tmp_path):
    fix = write_table(tmp_path / "fix.csv", [("d/dog/cat0.png", "cat"), ("a/cat/0.png", "unlabeled")])
    result = train(root, tmp_path / "run", {"DATASET.MORE_LABELS": [str(fix)]}, base=SHORT)
    fix.unlink()
    assert train(root, tmp_path / "run", base=SHORT) == result
    assert scores(tmp_path / "run", root)["per_class_total"] == {"cat": 7, "dog": 13}


def delete_most_dogs(root):
    for path in sorted(root.glob("[ab]/dog/*.png"))[2:]:
        path.unlink()


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        (None, ["--labels-per-class", 1], "NUM_LABELED was -1, now 4"),
        (None, ["--source-domains", "a"], "the source b too"),
        (None, ["DATASET.WRONG_LABELS", 0.5], "WRONG_LABELS was 0.0"),
        (None, ["DATASET.TARGET_DOMAINS", "[]"], "TARGET_DOMAINS was ['d'], now []"),
        (None, ["--distill", "no_such_network"], "Unknown backbone"),
        (lambda root: shutil.rmtree(root / "b"), [], "the source b too"),
        (delete_most_dogs, [], "20 labels of class dog, where this one would have 2"),
    ],
)
def test_a_refit_that_is_another_experiment_or_has_lost_its_data_is_refused(root, corrected, change, flags, cause):
    before = snapshot(corrected)
    if change:
        change(root)
    assert cause in refusal(quick_fit, root, corrected, *flags)
    assert snapshot(corrected) == before


def test_the_log_names_a_target_that_stays_out_and_the_way_to_use_it_works(root, corrected, tmp_path, said):
    said()
    assert quick_fit(root, corrected)["targets"] == ["d"]
    printed = said()
    assert "DATASET.TARGET_DOMAINS ['d']" in printed and f"another --output-dir; --labels {corrected} brings" in printed
    (tmp_path / "fix.csv").unlink()
    result = quick_fit(root, tmp_path / "all", "--labels", corrected)
    assert (result["sources"], result["left_out"]["d"]["accuracy"]) == (["a", "b", "d"], 100)


def test_output_derived_from_an_earlier_fit_is_moved_aside_and_not_reported(root, tmp_path, said):
    folder, student = tmp_path / "run", ["--distill", "test_resnet", "TRAIN.MAX_STEPS", 1]

    def fit(*flags):
        run("fit", root, "--output-dir", folder, *ON_D, *flags)

    quick_fit(root, folder, *ON_D)
    fit(*student, "MODEL.BACKBONE.PRETRAINED", False, "INPUT.SIZE", 16)
    run("export", folder), run("visualize", folder)
    made = ["distilled", "figures", "model.safetensors", "probabilities.npz"]
    fit()
    assert all((folder / name).exists() for name in made)
    save(scene(0, 99), root / "d/cat/new.png")
    fit()
    assert [path.name for path in folder.glob("outdated/*/*")] == ["figures"]
    save(scene(0, 98), root / "a/unlabeled/new.png")
    fit()
    assert sorted(path.name for path in folder.glob("outdated/*/*")) == made
    assert not any((folder / name).exists() for name in made)
    said()
    run("report", folder)
    assert "Distill" not in said()


def test_an_export_of_an_unfinished_run_is_moved_aside_when_the_run_finishes(root, tmp_path):
    with signal_in_step(1), pytest.raises(KeyboardInterrupt):
        train(root, tmp_path / "run", base=SHORT)
    run("export", tmp_path / "run")
    train(root, tmp_path / "run", base=SHORT)
    assert [path.parent.name for path in tmp_path.rglob("model.safetensors")] == ["1"]


def test_a_kill_at_any_moment_of_a_refit_leaves_the_old_fit_or_the_new(root, corrected, tmp_path, said):
    save(scene(0, 99), root / "a/unlabeled/new.png")
    outcomes = []
    for operation in itertools.count():
        folder = shutil.copytree(corrected, tmp_path / str(operation))
        if not killed_at(operation, lambda folder=folder: quick_fit(root, folder)):
            break
        result = semalign.load(folder).result
        outcomes.append(result["split"]["unlabeled"])
        assert scores(folder, root)["accuracy"] == result["accuracy"] == 100
        run("report", folder), run("audit", folder)
        assert quick_fit(root, folder)["split"]["unlabeled"] == 1
        assert [path.name for path in folder.glob(".*")] == [".lock"]
    assert outcomes == sorted(outcomes) and outcomes.count(0) > 5 and outcomes.count(1) > 5


def test_a_hidden_folder_that_a_killed_write_has_left_is_not_reported(corrected, said):
    shutil.copytree(corrected, corrected.parent / "copy").rename(corrected / ".left")
    run("report", corrected)
    assert "100.0" in said()


def test_a_second_fit_is_refused_while_the_first_still_computes(root, tmp_path):
    from semalign.fitting import fit

    refusals = []

    def fit_after_a_second_fit(*arguments, fit_ensemble=fit.fit_ensemble):
        refusals.append(refusal(quick_fit, root, tmp_path / "run"))
        return fit_ensemble(*arguments)

    with mock.patch.object(fit, "fit_ensemble", fit_after_a_second_fit):
        assert quick_fit(root, tmp_path / "run", *ON_D)["accuracy"] == 80
    assert "Another process is writing" in refusals[0]


def test_opening_a_run_imports_nothing_that_only_training_or_reporting_needs():
    script = "import sys, semalign.runs.run, semalign.utils.tables; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"tabulate", "python_calamine", "scipy", "sklearn", "bs4", "semalign.data.folder"} & set(imported)


def test_a_second_sweep_is_refused(root, tmp_path):
    sweep = {"trainers": ["ERM"], "datasets": ["folder"], "settings": OWN}
    (tmp_path / "sweep.yaml").write_text(json.dumps(sweep))
    with folder_lock(tmp_path / "out"):
        why = refusal(run, "sweep", tmp_path / "sweep.yaml", "--root", root, "--output-dir", tmp_path / "out")
    assert "Another process is writing" in why


@pytest.mark.filterwarnings("ignore:.*flock")
def test_without_flock_the_refusal_says_how_to_free_the_lock_of_a_run_killed_elsewhere(root, tmp_path, monkeypatch):
    monkeypatch.setenv("SEMALIGN_CACHE", str(tmp_path / "cache"))
    lock = tmp_path / "run/.lock"
    lock.parent.mkdir()
    lock.write_text("4242\nanother-node\n")
    with mock.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "not implemented")):
        assert f"delete {lock}" in refusal(train, root, tmp_path / "run", base=SHORT)
        lock.unlink()
        assert train(root, tmp_path / "run", base=SHORT)["steps"] == 4


def test_a_long_wait_for_a_caches_lock_names_it(tmp_path, monkeypatch, said):
    monkeypatch.setattr("semalign.utils.files._QUIET_WAIT_SECONDS", 0)
    (held := FileLock(tmp_path / "lock", thread_local=False)).acquire()
    monkeypatch.setattr("semalign.utils.files.logger.warning", lambda message: (print(message), held.release()))
    with file_lock(tmp_path / "lock"):
        assert f"release {tmp_path / 'lock'}. If none is running" in said()


def test_an_answer_goes_to_the_image_that_was_shown(root, tmp_path):
    cat, dog, table = root / "a/unlabeled/0.png", root / "a/unlabeled/1.png", tmp_path / "run/suggestions.csv"
    save(scene(0, 98), cat), save(scene(1, 99), dog)
    quick_fit(root, tmp_path / "run")
    run("suggest", tmp_path / "run")
    answers = table.read_text().replace("0.png,,", "0.png,cat,").replace("1.png,,", "1.png,dog,")

    def labels(text):
        table.write_text(text)
        given = read(root, {"DATASET.MORE_LABELS": [str(table)]}).extra_labels.labels
        return {each.path.removeprefix("a/unlabeled/"): each.label for each in given}

    dog.rename(dog.with_stem("2")), cat.rename(dog)
    assert labels(answers) == {"1.png": "cat", "2.png": "dog"}
    save(scene(1, 97), dog.with_stem("3"))
    assert labels(answers.replace("1.png,dog", "3.png,dog")) == {"1.png": "cat", "3.png": "dog"}  # as it was typed
    save(scene(1, 96), dog), save(scene(1, 95), cat)
    assert "may be meant for another image" in refusal(labels, answers)


@pytest.mark.parametrize("command", ["suggest", "audit"])
def test_a_table_with_any_edit_is_never_overwritten(root, tmp_path, command):
    save(scene(0, 99), root / "a/unlabeled/new.png")
    quick_fit(root, tmp_path / "run")
    run(command, tmp_path / "run"), run(command, tmp_path / "run")
    (table,) = (tmp_path / "run").glob("*.csv")
    table.write_bytes(edited := table.read_bytes().replace(b",cat,", b",dog,", 1))
    run(command, tmp_path / "run")
    assert table.read_bytes() == edited and table.with_stem(f"{table.stem}-2").read_bytes() != edited
