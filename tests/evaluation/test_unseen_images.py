"""Nothing that was trained on is scored as unseen."""

import json
import random
import shutil

import pytest
from support import ENGINES, TINY, copy, evaluate, make_folder, paths, read, refusal, run, train

from semalign.data.dataset import NO_LABEL


def file_contents(dataset, items):
    return {(dataset.image_dir / item.path).read_bytes() for item in items}


def test_target_images_in_a_source_are_left_out_and_counted(own_images, tmp_path, said):
    copy(own_images, "d/cat/0.png", "a/cat/leak.png")
    copy(own_images, "d/dog/0.png", "b/unlabeled/leak.png")
    result = train(own_images, tmp_path / "run")
    assert (result["copies"]["of_target"], result["scored_on"]["images"], result["scored_copies"]) == (2, 18, 0)
    assert "leak" not in (tmp_path / "run/split.json").read_text()
    assert "duplicates of target images: a/cat/leak.png, b/unlabeled/leak.png" in said()
    run("check", "--root", own_images, "--target-domains", "d")
    assert "a/cat/leak.png left out: duplicate of d/cat/0.png" in " ".join(said().split())


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_no_image_is_in_two_splits_wherever_its_duplicates_lie(tmp_path, seed):
    rng, root = random.Random(seed), make_folder(tmp_path, "abd", each=10)
    originals = sorted(path.relative_to(root) for path in root.rglob("*.png"))
    for number, source in enumerate(rng.choices(originals, k=60)):
        folder = rng.choices([source.parent.name, "unlabeled", "cat"], [6, 3, 1])[0]
        copy(root, source, f"{rng.choice('aabbd')}/{folder}/copy ({number}).png")
    changes = {"DATASET.TARGET_DOMAINS": "d", "DATASET.VAL_PERCENT": 0.3, "DATASET.NUM_LABELED": rng.choice([-1, 6])}
    dataset = read(root, changes)
    train_side, held_out, test = (file_contents(dataset, part) for part in (dataset.train, dataset.val, dataset.test))
    assert held_out
    assert not (train_side & held_out or train_side & test or held_out & test)
    assert len(held_out) == len(dataset.val)


def test_one_image_under_two_labels_is_named_and_unlabeled(own_images, said):
    copy(own_images, "a/cat/0.png", "b/dog/twin.png")
    dataset = read(own_images)
    assert paths(item for item in dataset.train if item.label == NO_LABEL) == {"a/cat/0.png", "b/dog/twin.png"}
    assert "a/cat/0.png = b/dog/twin.png" in said()


def test_a_stored_split_keeps_its_labels_but_no_duplicate_of_the_target(own_images, tmp_path):
    changes = {"DATASET.TARGET_DOMAINS": "d", "DATASET.NUM_LABELED": 18, "DATASET.SPLIT_DIR": tmp_path}
    before = read(own_images, changes).split
    copy(own_images, before.labeled[0].path, f"d/{before.labeled[0].path.split('/')[1]}/leak.png")
    assert read(own_images, changes).split.labeled == before.labeled[1:]


@pytest.fixture
def without_target(tmp_path):
    """A run on 60 images, 6 of which it held out."""
    root = make_folder(tmp_path / "images", "ab", each=10)
    train(root, tmp_path / "run", base=TINY)
    return root, tmp_path / "run"


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.slow
def test_eval_only_leaves_out_training_images_whatever_they_are_called(without_target, said, engine):
    root, folder = without_target
    evaluate(folder, "DATASET.VAL_PERCENT", 0.5, engine=engine)
    assert "* total: 6\n" in said()
    evaluate(folder, "--target-domains", "a", engine=engine)
    printed = said()
    assert "Evaluate on a, less 27 that the model trained on" in printed
    assert "* total: 3\n" in printed
    for path in root.rglob("*.png"):
        path.rename(path.with_name(f"renamed {path.name}"))
    (root / "a").rename(root / "z")
    evaluate(folder, engine=engine)
    assert "* total: 6\n" in said()


def test_a_former_source_with_nothing_unseen_is_refused(trained):
    assert "has trained on every image of a" in refusal(evaluate, trained, "--target-domains", "a")


@pytest.mark.slow
def test_a_benchmarks_former_source_is_scored_on_what_was_held_out(miniatures, tmp_path, said):
    train(
        miniatures, tmp_path, {"DATASET.NAME": "SSDGPACS", "DATASET.TARGET_DOMAINS": "photo", "DATASET.NUM_LABELED": 21}
    )
    evaluate(tmp_path, "--target-domains", "sketch")
    assert "sketch, less 14 that the model trained on" in said()


@pytest.mark.parametrize(
    ("domains", "classes", "total"), [("ab", ["cat", "dog", "fox"], 60), (".", ["dog"], 10), ("x", ["cat", "fox"], 20)]
)
@pytest.mark.slow
def test_a_new_labeled_folder_is_scored_whole_and_may_lack_classes(
    without_target, tmp_path, said, domains, classes, total
):
    new = make_folder(tmp_path / "new", domains, classes, each=10, seed=1)
    said()
    evaluate(without_target[1], "--root", new)
    printed = said()
    assert f"Evaluate on the labeled images in {new}\n" in printed
    assert f"* total: {total}\n" in printed


def test_the_classes_of_a_new_folder_go_by_their_names(images, trained, tmp_path, said):
    shutil.copytree(images / "d/fox", tmp_path / "fox")
    evaluate(trained, "--root", tmp_path)
    assert "* total: 6\n* correct: 6\n" in said()
    shutil.copytree(images / "d/cat", tmp_path / "owl")
    assert "also has owl" in refusal(evaluate, trained, "--root", tmp_path)


@pytest.mark.slow
def test_a_run_on_a_table_scores_a_new_folder(own_images, tmp_path, said):
    rows = [f"{path.relative_to(own_images)},{path.parts[-2]},{path.parts[-3]}" for path in own_images.glob("?/*/*")]
    (own_images / "labels.csv").write_text("\n".join(["path,label,domain", *rows]))
    train(own_images, tmp_path / "run", {"DATASET.TABLE": "labels.csv"})
    evaluate(tmp_path / "run", "--root", make_folder(tmp_path / "new", ".", each=5, seed=1))
    assert "* total: 15\n" in said()


@pytest.mark.slow
def test_a_target_image_added_later_that_was_trained_on_is_not_scored(own_images, tmp_path):
    train(own_images, tmp_path / "run")
    split = (tmp_path / "run/split.json").read_text()
    copy(own_images, "a/cat/0.png", "d/cat/late.png")
    result = train(own_images, tmp_path / "run")
    assert (result["scored_on"]["images"], result["copies"]["not_scored"]) == (18, 1)
    assert json.loads((tmp_path / "run/split.json").read_text()) == json.loads(split)


def test_a_target_without_a_readable_image_is_refused(tmp_path):
    root = make_folder(tmp_path / "images", "abcd", each=10)
    for number, path in enumerate(root.glob("d/*/*.png")):
        path.write_text(f"broken {number}")
    assert "no image of d to test on" in refusal(train, root, tmp_path / "run", {"DATASET.SKIP_UNREADABLE": True})
