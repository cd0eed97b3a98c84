"""Folder layouts, above all those with patients or other groups."""

import re

import pytest
from support import OWN, config, refusal

from semalign.data.folder.contents import read_contents
from semalign.data.request import DataRequest


@pytest.fixture
def contents_of(tmp_path):
    """Read these folders, with one file in each. Reading a layout decodes none."""

    def contents(folders, **keys):
        for folder in folders.split():
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / "0.png").write_text(folder)
        changes = {f"DATASET.{key}": value for key, value in keys.items()}
        return read_contents(DataRequest.from_config(config(tmp_path, changes, base=OWN)))

    return contents


def numbered(pattern, count):
    return " ".join(pattern.format(number) for number in range(1, count + 1))


@pytest.mark.parametrize(
    ("layout", "groups"),
    [
        ("class/group", {"cat/P1": "p1", "dog/p01": "p1", "unlabeled/p2": "p2", "unlabeled": "", "cat/unlabeled": ""}),
        ("group/class", {"p1/cat": "p1", "p2/unlabeled": "p2", "unlabeled/p3": "p3", "unlabeled": ""}),
        ("domain/class/group", {"a/cat/p1": "p1", "b/dog/p2": "p2", "a/unlabeled/p3": "p3", "unlabeled/b/p4": "p4"}),
        ("domain/group/class", {"a/p1/cat": "p1", "a/p2/unlabeled": "p2", "a/unlabeled/p3": "p3", "a/unlabeled": ""}),
        ("split/class/group", {"train/cat/p1": "p1", "test/dog/p2": "p2", "unlabeled/p3": "p3"}),
        ("class/group/any", {"cat/p1/left": "p1", "dog/p2": "p2", "unlabeled/p3/left": "p3"}),
    ],
)
def test_a_level_of_groups(contents_of, said, layout, groups):
    entries = contents_of(" ".join(groups), LAYOUT=layout).entries
    assert {entry.path.removesuffix("/0.png"): entry.group for entry in entries} == groups
    assert all(("unlabeled" in entry.path) == (not entry.class_name) for entry in entries)
    assert re.search(f"Found {len(set(groups.values()) - {''})} groups? in .* layout {layout}", said())
    assert {entry.group for entry in contents_of("", LAYOUT=layout, GROUP="none").entries} == {""}


@pytest.mark.parametrize("keys", [{"GROUP": "patient"}, {"UNLISTED": "unlabeled"}])
def test_a_setting_for_tables_is_refused_without_one(contents_of, keys):
    assert "there is no table" in refusal(contents_of, "cat dog", **keys)


@pytest.mark.parametrize(
    ("folders", "layout"),
    [
        ("benign/anna benign/bob malignant/carl", "class/group"),
        ("benign/patient1 malignant/patient2", "class/group"),
        (numbered("benign/Case_{0} malignant/Case_{0}", 2), "class/group"),
        (numbered("benign/10{0} malignant/20{0}", 9) + " malignant/101", "class/group"),
        ("train/benign/p01 train/malignant/p02 test/benign/p03", "split/class/group"),
        (numbered("patient00{0}/benign patient00{0}/malignant", 6), "group/class"),
        ("patient1/benign patient2/malignant patient3/benign", "group/class"),
        (numbered("102{0}/benign 102{0}/malignant", 25), "group/class"),
        ("north/benign/patient1 north/malignant/patient2 south/benign/patient3", "domain/class/group"),
        ("north/patient1/benign north/patient2/malignant south/patient3/benign", "domain/group/class"),
    ],
)
def test_groups_are_not_taken_for_classes_or_domains(contents_of, folders, layout):
    choices = re.findall(r"(?:LAYOUT|;) (\S+)", refusal(contents_of, folders))
    readings = [contents_of("", LAYOUT=choice) for choice in choices]
    assert (choices[0], [each.layout for each in readings]) == (layout, choices)
    assert {entry.class_name for entry in readings[0].entries} == {"benign", "malignant"}
    assert all(entry.group for entry in readings[0].entries)


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ("domain/domain/class", "more than one 'domain' level"),
        ("class/group/group", "more than one 'group' level"),
        ("domain/any", "no 'class' level"),
    ],
)
def test_an_invalid_layout_is_refused_with_its_own_cause(contents_of, layout, cause):
    assert cause in refusal(contents_of, "a/cat", LAYOUT=layout)


@pytest.mark.parametrize("layout", ["auto", "class"])
def test_a_folder_without_images_is_refused(contents_of, layout):
    assert "Found no images" in refusal(contents_of, "", LAYOUT=layout)


def test_patients_alone_are_classes_only_on_request(contents_of):
    assert "DATASET.LAYOUT class if" in refusal(contents_of, "patient1 patient2")
    assert [entry.class_name for entry in contents_of("", LAYOUT="class").entries] == ["patient1", "patient2"]


@pytest.mark.parametrize(
    "folders",
    [
        "a/cat a/dog",
        "a/cat a/dog b/unlabeled c/-1",
        "a/cat b/dog",
        "a/cat a/dog b/dog b/fox",
        numbered("a/class{0} b/class{0}", 3),
        numbered("a/{0} b/{0}", 9),
        numbered("a/P{0} b/P{0}", 3),
        "a/case a/slide b/case b/slide",
        numbered("subject{0}/cat subject{0}/dog", 3),
        numbered("camera{0}/cat camera{0}/dog", 25),
    ],
)
def test_ordinary_folders_are_not_refused(contents_of, folders):
    assert contents_of(folders).layout == "domain/class"


def test_subjects_are_domains_once_one_is_the_target(contents_of):
    assert len(contents_of(numbered("subject{0}/cat subject{0}/dog", 8), TARGET_DOMAINS="subject8").domains) == 8
