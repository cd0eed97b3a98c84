"""SSDGFolder: the user's own images."""

import shutil
from pathlib import Path

import pytest
from PIL import Image
from support import ENGINES, TINY, make_folder, read, refusal, run, train

from semalign.errors import SemAlignError


def test_clutter_is_ignored(own_images, images):
    for name in [".ipynb_checkpoints/x/0.png", "__MACOSX/a/cat/0.png", "a/.ipynb_checkpoints/0.png", "a/cat/._0.png"]:
        (own_images / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(images / "a/cat/0.png", own_images / name)
    for name in ["a/cat/Thumbs.db", "a/notes.txt", "README.md", ".DS_Store"]:
        (own_images / name).write_text("x")
    assert (read(own_images).class_names, read(own_images).split) == (["cat", "dog", "fox"], read(images).split)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_default_run_uses_every_label_and_reports_on_held_out_images(tmp_path, engine):
    root = make_folder(tmp_path / "images", "ab", each=10, unlabeled=9)
    result = train(root, tmp_path / "run", base=TINY, engine=engine)
    assert (result["split"]["labeled"], result["split"]["unlabeled"]) == (54, 18)
    assert (result["evaluated_on"], result["accuracy"]) == ("held-out source images", result["val_accuracy"])
    assert result["history"][0]["pl_accuracy"] is None


@pytest.mark.parametrize("engine", ENGINES)
def test_without_domains_or_anything_to_hold_out(tmp_path, engine, said):
    root = make_folder(tmp_path / "images", ".", each=3, unlabeled=5)
    assert train(root, tmp_path / "run", base=TINY, engine=engine)["accuracy"] is None
    assert "no class has enough labels to hold out" in said()


def test_a_class_absent_from_one_domain_keeps_its_number(own_images, said):
    shutil.rmtree(own_images / "d/cat")
    dataset = read(own_images, {"DATASET.TARGET_DOMAINS": "d"})
    assert {item.label for item in dataset.test if "/dog/" in item.path} == {1}
    assert "d has no image of class cat" in said()


def test_a_level_too_many_or_too_few(own_images):
    assert "<class>/<image>  Found: images/a/cat/0.png" in refusal(read, own_images.parent)
    assert "Found: 0.png" in refusal(read, own_images / "a/cat")
    shutil.copy(own_images / "a/cat/0.png", own_images / "a/stray.png")
    assert "Found: a/stray.png" in refusal(read, own_images)


def test_one_class_spelt_two_ways_is_refused(own_images):
    (own_images / "b/cat").rename(own_images / "b/Cat")
    assert "'Cat' and 'cat'" in refusal(read, own_images)


def move_into(root, pattern):
    """Lay the shared images out again: `pattern` makes a folder from a domain, a class and a number."""
    for path in sorted(root.glob("?/*/*.png")):
        folder = root / "new" / pattern(path.parts[-3], path.parts[-2], int(path.stem))
        folder.mkdir(parents=True, exist_ok=True)
        path.rename(folder / f"{path.parts[-3]}{path.parts[-2]}{path.name}")
    return root / "new"


@pytest.mark.parametrize(
    "splits", [("train", "valid", "test"), ("Training", "val2017", "Test set"), ("seg_train", "seg_val", "seg_test")]
)
@pytest.mark.parametrize(
    "layout", ["{split}/{name}", "{split}/{domain}/{name}", "{domain}/{split}/{name}", "{name}/{split}"]
)
def test_splits_are_trained_on_held_out_and_scored(own_images, splits, layout):
    root = move_into(own_images, lambda d, name, n: layout.format(domain=d, name=name, split=splits[max(0, n - 3)]))
    dataset = read(root)
    assert dataset.class_names == ["cat", "dog", "fox"]
    for items, split, count in zip([dataset.train, dataset.val, dataset.test], splits, [48, 12, 12], strict=True):
        assert (len(items), all(split in item.path.split("/") for item in items)) == (count, True)


def test_a_test_split_is_named_in_the_result_and_may_be_named_as_the_target(own_images, tmp_path):
    splits = {"a": "valid", "b": "train", "c": "train", "d": "test"}
    root = move_into(own_images, lambda domain, name, _: f"{splits[domain]}/{name}")
    result = train(root, tmp_path / "run", {"DATASET.TARGET_DOMAINS": "test"}, base=TINY)
    assert (result["evaluated_on"], result["scored_on"]["images"]) == ("the test images", 18)
    assert result["split"]["labeled"] == 36
    assert "DATASET.LAYOUT domain/class" in refusal(read, root, {"DATASET.TARGET_DOMAINS": "valid"})


@pytest.mark.parametrize(
    ("pattern", "layout"), [("{name}/{split}", "class/domain"), ("site/{split}/{name}", "any/domain/class")]
)
def test_a_split_named_as_the_target_is_refused_with_a_layout_that_works(own_images, pattern, layout):
    root = move_into(own_images, lambda d, name, _: pattern.format(name=name, split="valid" if d == "a" else "train"))
    target = {"DATASET.TARGET_DOMAINS": "valid"}
    assert f"DATASET.LAYOUT {layout}." in refusal(read, root, target)
    assert read(root, target | {"DATASET.LAYOUT": layout}).targets == ["valid"]


def test_a_test_folder_without_classes_is_not_trained_on(own_images, said):
    dataset = read(move_into(own_images, lambda domain, name, _: f"train/{name}" if domain == "a" else "test"))
    assert (len(dataset.train + dataset.val), dataset.test) == (18, [])
    assert "Ignoring 54 test images without a label" in said()


def test_a_test_folder_among_the_domains_is_not_trained_on_by_default(own_images):
    (own_images / "d").rename(own_images / "test")
    assert "--source-domains" in refusal(read, own_images)
    assert read(own_images, {"DATASET.TARGET_DOMAINS": "test"}).sources == ["a", "b", "c"]


@pytest.mark.parametrize(("pattern", "layout"), [("{name}/{kind}", "class/images"), ("{kind}/{name}", "images/class")])
def test_images_beside_masks_are_refused_with_the_choice(own_images, pattern, layout):
    root = move_into(own_images, lambda d, name, _: pattern.format(name=name, kind="masks" if d == "a" else "images"))
    assert f"DATASET.LAYOUT {layout};" in refusal(read, root)
    dataset = read(root, {"DATASET.LAYOUT": layout})
    assert (dataset.class_names, len(dataset.train + dataset.val)) == (["cat", "dog", "fox"], 54)


@pytest.mark.slow
def test_the_log_begins_with_the_domains_and_classes_of_the_layout(own_images, tmp_path):
    root = move_into(own_images, lambda domain, name, _: f"{name}/day{'abcd'.index(domain) % 2}")
    for layout, domains, classes in [
        ("auto", "cat, dog, fox", "day0, day1"),
        ("class/domain", "day0, day1", "cat, dog, fox"),
        ("class/any", "none", "cat, dog, fox"),
    ]:
        train(root, tmp_path / domains, {"DATASET.LAYOUT": layout, "TRAIN.MAX_STEPS": 1}, base=TINY)
        assert (tmp_path / domains / "log.txt").read_text().startswith(f"Domains: {domains}\nClasses: {classes}\n")


@pytest.mark.parametrize("name", ["_unlabeled", "Unlabeled images", "UNLABELLED", "unlabeled_2", "no label", "-1"])
def test_folders_of_unlabeled_images(own_images, name):
    (own_images / "a/fox").rename(own_images / "a" / name)
    dataset = read(own_images)
    assert (dataset.class_names, len(dataset.split.unlabeled)) == (["cat", "dog", "fox"], 6)


def test_unlabeled_images_beside_one_domain_are_its_own_but_among_several_could_be_the_targets(own_images):
    (own_images / "d/cat").rename(own_images / "unlabeled")
    assert "Found: unlabeled/0.png" in refusal(read, own_images)
    for domain in "bcd":
        shutil.rmtree(own_images / domain)
    assert {item.domain for item in read(own_images).split.unlabeled} == {"a"}


def test_a_folder_that_could_be_a_class_is_refused_with_the_cure(own_images):
    (own_images / "a/fox").rename(own_images / "a/none")
    assert "DATASET.LITERAL_LABELS True" in refusal(read, own_images)
    assert "none" in read(own_images, {"DATASET.LITERAL_LABELS": True}).class_names


@pytest.mark.slow
def test_semalign_output_is_never_data(own_images, monkeypatch, said):
    monkeypatch.chdir(own_images)
    before = read(own_images)
    train(".", Path("output"))
    run("visualize", "output")
    run("visualize", "output", "output")
    run("export", "output", "--output", "model.safetensors")
    said()
    assert read(own_images) == before
    assert "Warning" not in said()


@pytest.mark.slow
def test_files_that_are_not_images_and_broken_links_are_counted_and_named(own_images, tmp_path, said):
    (own_images / "a/cat/0.png").rename(own_images / "a/cat/no_suffix")
    (own_images / "a/owl").mkdir()
    (own_images / "a/owl/drawing.svg").write_text("<svg/>")
    (own_images / "e").symlink_to(tmp_path / "unmounted")
    (own_images / "a/cat/notes.txt").write_text("x")
    result = train(own_images, tmp_path / "run")
    assert (result["passed_over"], result["split"]["unlabeled"]) == (2, 36)
    assert "are broken links: a/owl/drawing.svg, e." in said()
    run("check", "--root", own_images)
    assert "No problems found" not in said()


def test_check_shows_counts_and_prompts(images, said):
    run("check", "--root", images, "--target-domains", "d", "DATASET.NUM_LABELED", 18)
    lines = [line.split() for line in said().splitlines()]
    assert ["a", "cat", "2", "4", "0", "0"] in lines
    assert ["d", "fox", "0", "0", "0", "6"] in lines
    assert ["dog", "itap", "of", "a", "dog."] in lines
    assert lines[-1] == ["No", "problems", "found."]


def test_check_finds_unreadable_files_and_duplicates_in_another_format(own_images, said):
    Image.open(own_images / "a/cat/0.png").save(own_images / "d/cat/copy.bmp")
    (own_images / "b/dog/2.png").write_bytes(b"")
    with pytest.raises(SemAlignError, match=r"1 image cannot be read"):
        run("check", "--root", own_images, "--target-domains", "d")
    lines = [line.split() for line in said().splitlines()]
    assert ["a/cat/0.png", "left", "out:", "duplicate", "of", "d/cat/copy.bmp"] in lines
    assert any(line[:4] == ["b/dog/2.png", "it", "is", "empty,"] for line in lines)
