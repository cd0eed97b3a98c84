"""A run's identity: which changes leave it the same run, which are evaluated again, and which are refused."""

import json
import os
import shutil
import time

import pytest
import torch
import yaml
from PIL import Image
from support import ENGINES, STUDY, TINY, copy, make_folder, refusal, run, same_weights, snapshot, train

import semalign
from semalign.data import digests
from semalign.data.digests import _read, file_digests
from semalign.methods.base import DEFINED_METHODS
from semalign.utils import limits
from semalign.utils.fingerprints import fingerprint

pytestmark = pytest.mark.slow


def repaint(path, colour="white"):
    Image.new("RGB", (20, 20), colour).save(path)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_changed_target_is_scored_again(own_images, tmp_path, said, engine):
    folder, changes = tmp_path / "run", {"OPTIM.MAX_EPOCH": 6}
    first = train(own_images, folder, changes, engine=engine)
    weights = (folder / "checkpoint.pt").read_bytes()
    for before, after in [("cat", "x"), ("dog", "cat"), ("x", "dog")]:
        (own_images / "d" / before).rename(own_images / "d" / after)
    said()
    swapped = train(own_images, folder, changes, engine=engine)
    assert "already complete" not in said()
    assert (first["accuracy"], swapped["accuracy"]) == (100, pytest.approx(100 / 3))
    repaint(own_images / "d/fox/0.png")
    assert train(own_images, folder, changes, engine=engine)["scored_on"] != swapped["scored_on"]
    train(own_images, folder, changes, engine=engine)
    assert "already complete" in said()
    assert (folder / "checkpoint.pt").read_bytes() == weights


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda root: repaint(root / "b/dog/3.png"), "1 changed (b/dog/3.png)"),
        (lambda root: repaint(root / "b/dog/new.png"), "1 new (b/dog/new.png)"),
        (lambda root: (root / "b/dog/3.png").rename(root / "b/cat/x.png"), "another label or domain (b/dog/3.png)"),
        (lambda root: make_folder(root, seed=1), "54 changed (a/cat/0.png"),
        (lambda root: make_folder(root, "e", seed=1), "SOURCE_DOMAINS was ['a', 'b', 'c'], now ['a', 'b', 'c', 'e']"),
    ],
)
def test_changed_training_images_are_refused_by_name(own_images, tmp_path, change, named):
    train(own_images, tmp_path / "run")
    before = snapshot(tmp_path / "run")
    change(own_images)
    assert named in refusal(train, own_images, tmp_path / "run")
    assert snapshot(tmp_path / "run") == before


def test_moved_and_renamed_but_equal_images_are_the_same_run(tmp_path, said):
    root = make_folder(tmp_path / "images", each=10)
    result = train(root, tmp_path / "run")
    moved = shutil.copytree(root, tmp_path / "elsewhere")
    for path in moved.rglob("*.png"):
        path.rename(path.with_stem(f"{9 - int(path.stem)}b"))
    assert train(moved, tmp_path / "run") == result
    assert "already complete" in said()


def test_an_edited_table_under_the_root(own_images, tmp_path):
    rows = [f"{path.relative_to(own_images)},{path.parts[-2]},{path.parts[-3]}" for path in own_images.glob("?/*/*")]
    text, changes = "\n".join(["path,label,domain", *rows]), {"DATASET.TABLE": "labels.csv"}
    (own_images / "labels.csv").write_text(text)
    first = train(own_images, tmp_path / "run", changes)
    (own_images / "labels.csv").write_text(text.replace("d/cat/0.png,cat", "d/cat/0.png,dog"))
    assert train(own_images, tmp_path / "run", changes)["scored_on"] != first["scored_on"]
    (own_images / "labels.csv").write_text(text.replace("a/cat/0.png,cat", "a/cat/0.png,dog"))
    assert "labels.csv: 1 under another label or domain (a/cat/0.png)" in refusal(
        train, own_images, tmp_path / "run", changes
    )


def test_another_split_file_is_refused(images, tmp_path):
    changes = {"DATASET.SPLIT_DIR": tmp_path}
    train(images, tmp_path / "run", changes)
    file = tmp_path / "d_nlab18_seed1.json"
    split = json.loads(file.read_text())
    split["train_x"][0], split["train_u"][0] = split["train_u"][0], split["train_x"][0]
    file.write_text(json.dumps(split))
    assert "the split file labels other images" in refusal(train, images, tmp_path / "run", changes)


def test_a_run_that_skipped_an_image_is_complete_until_that_is_repaired(own_images, tmp_path, said):
    changes = {"DATASET.SKIP_UNREADABLE": True}
    (own_images / "a/cat/0.png").write_text("broken")
    (own_images / "d/cat/0.png").write_text("")
    first = train(own_images, tmp_path / "run", changes)
    assert train(own_images, tmp_path / "run", changes) == first
    assert "already complete" in said()
    repaint(own_images / "a/cat/0.png")
    assert "1 new (a/cat/0.png)" in refusal(train, own_images, tmp_path / "run", changes)


@pytest.mark.parametrize("engine", ENGINES)
def test_keys_that_are_not_given_take_their_stored_values(images, tmp_path, said, engine):
    changes = {"TRAINER.NAME": "FixMatch", "OPTIM.LR": 0.01, "DATASET.SOURCE_DOMAINS": ["a", "b"], "TEST.NO_TEST": True}
    assert train(images, tmp_path, changes, engine=engine) is None
    run("train", "--engine", engine, "--dataset-config-file", "configs/datasets/folder.yaml", "--output-dir", tmp_path)
    assert json.loads((tmp_path / "result.json").read_text())["sources"] == ["a", "b"]
    assert "Resuming from epoch 2" in said()


def test_a_file_is_read_again_only_when_it_may_have_changed(own_images, monkeypatch):
    read, names = [], ["a/cat/0.png", "a/cat/1.png"]
    monkeypatch.setattr(digests, "_SETTLED_NS", 0)
    monkeypatch.setattr(digests, "_read", lambda path, real=_read: read.append(path.name) or real(path))
    first = file_digests(own_images, names)
    stamp = (own_images / names[0]).stat()
    time.sleep(0.02)  # a tick of the file system's clock
    (own_images / names[0]).write_bytes(bytes(stamp.st_size))
    os.utime(own_images / names[0], ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    second = file_digests(own_images, names)
    assert read == ["0.png", "1.png", "0.png"]
    assert [first[name] == second[name] for name in names] == [False, True]


def test_a_finished_sweep_is_checked_against_its_images(own_images, tmp_path, said):
    settings = TINY | {"DATASET.NUM_LABELED": 18}
    grid = {"trainers": ["ERM"], "datasets": ["folder"], "targets": ["d"], "settings": settings}
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(grid))
    result = tmp_path / "out/folder/nlab18/ERM/d/seed1/result.json"

    def sweep(root, *more):
        run(
            "sweep",
            tmp_path / "sweep.yaml",
            "--root",
            root,
            "--output-dir",
            tmp_path / "out",
            "--engine",
            "builtin",
            *more,
        )

    sweep(own_images)
    assert "54 changed" in refusal(sweep, make_folder(tmp_path / "other", seed=1))
    assert "is not a folder" in refusal(sweep, tmp_path / "missing")
    assert "SOURCE_DOMAINS was" in refusal(sweep, own_images, "DATASET.SOURCE_DOMAINS", "[a,b]")
    said()
    sweep(shutil.copytree(own_images, tmp_path / "moved"))
    assert "again" not in said()
    copy(tmp_path / "other", "d/cat/0.png", own_images / "d/cat/more.png")
    sweep(own_images)
    assert json.loads(result.read_text())["scored_on"]["images"] == 19
    result.with_name("checkpoint.pt").unlink()
    sweep(own_images)
    assert "no checkpoint to score again" in refusal(sweep, tmp_path / "moved")


def test_a_result_without_a_checkpoint_is_computed_again(images, tmp_path):
    first = train(images, tmp_path)
    (tmp_path / "checkpoint.pt").unlink()
    (tmp_path / "result.json").write_text(json.dumps(first | {"accuracy": -1}))
    assert train(images, tmp_path)["accuracy"] == first["accuracy"]


MINE = """
from semalign.methods import Method, Step


class FixMatch(Method):
    def step(self, batch):
        return Step({"mine": 1.0 * self.supervised_loss(batch, self.features(batch.labeled(batch.weak)))})
"""


@pytest.fixture
def _own_classes_forgotten():
    yield
    DEFINED_METHODS[:] = [method for method in DEFINED_METHODS if method.__module__.startswith("semalign.")]


@pytest.mark.usefixtures("_own_classes_forgotten")
@pytest.mark.parametrize("engine", ENGINES)
def test_a_users_class_with_a_built_in_name_trains_under_its_own_label_and_counts_as_a_setting(
    images, tmp_path, engine
):
    (tmp_path / "mine.py").write_text(MINE)
    mine, built_in = ({"TRAINER.NAME": name} for name in (f"{tmp_path}/mine.py:FixMatch", "FixMatch"))
    result = train(images, tmp_path / "mine", mine, engine=engine)
    assert (result["label"], "loss_mine" in result["history"][0]) == ("FixMatch (mine.py)", True)
    assert train(images, tmp_path / "built_in", built_in, engine=engine)["label"] == "FixMatch"
    assert "the method's code was built in" in refusal(train, images, tmp_path / "built_in", mine, engine=engine)
    assert "Add --trainer" in refusal(train, images, tmp_path / "mine", engine=engine)
    (tmp_path / "mine.py").write_text(MINE.replace("1.0", "2.0"))
    assert "the method's code was" in refusal(train, images, tmp_path / "mine", mine, engine=engine)


@pytest.mark.usefixtures("_own_classes_forgotten")
def test_an_edit_to_a_module_that_a_users_method_imports_is_another_setting(images, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "mine.py").write_text(f"from my_losses import WEIGHT\n{MINE}")
    (tmp_path / "my_losses.py").write_text("import my_weights\nWEIGHT = my_weights.WEIGHT")
    (tmp_path / "my_weights.py").write_text("WEIGHT = 1")
    mine = {"TRAINER.NAME": f"{tmp_path}/mine.py:FixMatch", "TRAIN.MAX_STEPS": 1}
    result = train(images, tmp_path / "run", mine)
    (tmp_path / "unrelated.py").touch()
    assert train(images, tmp_path / "run", mine) == result
    (tmp_path / "my_weights.py").write_text("WEIGHT = 0.0")
    before = result["method_files"]["imports"]
    assert f"the method imports was {before}, now" in refusal(train, images, tmp_path / "run", mine)


@pytest.mark.usefixtures("_own_classes_forgotten")
def test_a_class_defined_again_in_a_notebook(images, tmp_path):
    def trained(cell, folder):
        exec(cell, {"__name__": "__main__"})
        return semalign.train(images, tmp_path / folder, trainer="FixMatch", settings=STUDY).result

    first, again = trained(MINE, "first"), trained(MINE, "first")
    second = trained(MINE.replace("1.0", "0.0"), "second")
    assert (first["label"], again, second["history"][0]["loss"]) == ("FixMatch (own)", first, 0)
    assert "the method's code was" in refusal(trained, MINE.replace("1.0", "0.0"), "first")


@pytest.mark.usefixtures("_own_classes_forgotten")
def test_a_subclass_does_not_take_its_parents_title(images, tmp_path):
    (tmp_path / "mine.py").write_text("from semalign.methods.fbcsa import FBCSA\nclass Mine(FBCSA): pass")
    assert train(images, tmp_path / "run", {"TRAINER.NAME": f"{tmp_path}/mine.py:Mine"})["label"] == "FBC-SA (Mine)"


def test_files_that_differ_only_past_64_mib_are_told_apart(tmp_path):
    for name in "ab":
        with (tmp_path / name).open("wb") as file:
            file.seek(64 * limits.MIB)
            file.write(name.encode())
    assert fingerprint(str(tmp_path / "a")) != fingerprint(str(tmp_path / "b"))


def test_other_adain_weights_are_other_settings(own_images, tmp_path, adain_weights):
    (own_images / "weights").unlink()
    shutil.copytree(adain_weights, own_images / "weights")
    changes = {"TRAINER.NAME": "StyleMatch", "TRAIN.MAX_STEPS": 1}
    train(own_images, tmp_path / "run", changes)
    decoder = own_images / "weights/decoder.pth"
    torch.save({name: -tensor for name, tensor in torch.load(decoder).items()}, decoder)
    assert "ADAIN_DECODER was sha256" in refusal(train, own_images, tmp_path / "run", changes)


@pytest.mark.parametrize("name", ["checkpoint.pt", "model.safetensors"])
def test_a_model_with_zeroed_bytes_is_refused_as_damaged(trained, tmp_path, name):
    folder = shutil.copytree(trained, tmp_path / "run")
    run("export", folder)
    with (folder / name).open("r+b") as file:
        file.seek((folder / name).stat().st_size // 3)
        file.write(bytes(4096))
    assert "is damaged" in refusal(semalign.load, folder if name == "checkpoint.pt" else folder / name)


def test_truncated_cache_indexes_are_rebuilt(images, tmp_path, monkeypatch):
    monkeypatch.setenv("SEMALIGN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(digests, "_SETTLED_NS", 0)
    train(images, tmp_path / "first")
    indexes = {path: path.read_bytes() for path in (tmp_path / "cache").rglob("*.json")}
    (ranges,) = (tmp_path / "cache").glob("ranges*/*.sqlite")
    assert len({path.parent for path in indexes}) == 3
    for path, content in (indexes | {ranges: (whole := ranges.read_bytes())}).items():
        path.write_bytes(content[: len(content) // 2])
    train(images, tmp_path / "second")
    assert same_weights(tmp_path / "first", tmp_path / "second")
    assert all(json.loads(path.read_bytes()) == json.loads(content) for path, content in indexes.items())
    assert ranges.stat().st_size == len(whole)
