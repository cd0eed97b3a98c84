"""SSDGFolder: the user's own images."""

import shutil
import unicodedata

import pytest
from PIL import Image
from support import ENGINES, TINY, config, make_folder, refusal, run, train

from semalign.data.dataset import NO_LABEL
from semalign.data.readers import read_dataset
from semalign.errors import SemAlignError


def read(root, changes=None):
    return read_dataset(config(root, changes, base=TINY))


def test_clutter_is_ignored(own_images, images):
    for name in [".ipynb_checkpoints/x/0.png", "__MACOSX/a/cat/0.png", "a/.ipynb_checkpoints/0.png", "a/cat/._0.png"]:
        (own_images / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(images / "a/cat/0.png", own_images / name)
    for name in ["a/cat/Thumbs.db", "a/notes.txt", "README.md", ".DS_Store"]:
        (own_images / name).write_text("x")
    assert (read(own_images).class_names, read(own_images).split) == (["cat", "dog", "fox"], read(images).split)


@pytest.mark.parametrize("engine", ENGINES)
def test_real_work_uses_every_label_and_reports_on_held_out_images(tmp_path, engine):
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


TABLE = "path,label,domain\na/cat/0.png,café,x\na/dog/é 1.png,dog,x\nb/cat/0.png,,y\nb/dog/0.png,dog,y\n"


@pytest.fixture
def with_table(own_images):
    (own_images / "a/dog/1.png").rename(own_images / "a/dog/é 1.png")

    def read_table(content):
        (own_images / "labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(own_images, {"DATASET.TABLE": "labels.csv"})

    return read_table


@pytest.mark.parametrize(
    "content",
    [
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace(",", ";"),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", " , ").replace("\n", "\n\n,,\n"),
        TABLE.replace("/", "\\"),
        TABLE.replace("path,label,domain", '"Path","Label","Domain",notes'),
        unicodedata.normalize("NFD", TABLE),
    ],
)
def test_a_table_as_people_save_it(with_table, content):
    clean = with_table(TABLE)
    assert clean.class_names == ["café", "dog"]
    assert [(item.path, item.label) for item in clean.split.unlabeled] == [("b/cat/0.png", NO_LABEL)]
    assert with_table(content) == clean


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TABLE.encode("cp1252"), "Save it as UTF-8"),
        (TABLE.encode("utf-16"), "Save it as UTF-8"),
        (TABLE.partition("\n")[2], "must name the columns"),
        (TABLE + "a/cat/0.png,dog,x\n", "line 6 lists a/cat/0.png again"),
        (TABLE + "a/cat/1.png,N/A,x\n", "is 'N/A' a class?"),
        (TABLE + "a/cat/1.png,big,cat,x\n", "more cells than the header"),
        (TABLE + 'a/cat/1.png,"cat,x\n', "not valid CSV"),
        ("", "must name the columns"),
        (TABLE.partition("\n")[0], "no rows below its header"),
        (TABLE + "a/cat/1.png,cat\0,x\n", "line 6 has a control character"),
    ],
)
def test_a_doubtful_table_is_refused(with_table, content, cause):
    assert cause in refusal(with_table, content)


def test_check_shows_counts_and_prompts(images, said):
    run("check", "--root", images, "--target-domains", "d", "DATASET.NUM_LABELED", 18)
    lines = [line.split() for line in said().splitlines()]
    assert ["a", "cat", "2", "4", "0", "0"] in lines
    assert ["d", "fox", "0", "0", "0", "6"] in lines
    assert ["dog", "itap", "of", "a", "dog."] in lines
    assert lines[-1] == ["No", "faults."]


def test_check_finds_unreadable_files_and_copies_in_another_format(own_images, said):
    Image.open(own_images / "a/cat/0.png").save(own_images / "d/cat/copy.bmp")
    (own_images / "b/dog/2.png").write_bytes(b"")
    with pytest.raises(SemAlignError, match=r"Unreadable images: 1\. .* too: 1\."):
        run("check", "--root", own_images, "--target-domains", "d")
    lines = [line.split() for line in said().splitlines()]
    assert ["a/cat/0.png", "d/cat/copy.bmp"] in lines
    assert any(line[:2] == ["b/dog/2.png", "empty,"] for line in lines)
