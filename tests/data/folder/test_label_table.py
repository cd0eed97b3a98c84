"""Label tables, as people save and type them."""

import csv
import io
import re
import unicodedata
import zipfile

import openpyxl
import pytest
from support import OWN, config, paths, read, refusal, run, train

from semalign.data.folder.contents import read_contents
from semalign.data.folder.label_table import is_review_table, read_labeled_rows
from semalign.data.request import DataRequest

TABLE = """path,label,domain
a/cat/0.png,éléphant,x
a/dog/é 1.png,dog,x
b/cat/0.png,,y
b/dog/0.png,dog,y
"""


@pytest.fixture
def with_table(own_images):
    (own_images / "a/dog/1.png").rename(own_images / "a/dog/é 1.png")

    def read_table(content, changes=None, name="labels.csv"):
        (own_images / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(own_images, {"DATASET.TABLE": name, "DATASET.UNLISTED": "ignore"} | (changes or {}))

    return read_table


def labeled_as(*labels):
    return "path,label\n" + "".join(f'a/cat/{number}.png,"{label}"\n' for number, label in enumerate(labels))


def with_column(name, *cells):
    return "".join(f"{line},{cell}\n" for line, cell in zip(TABLE.splitlines(), [name, *cells], strict=True))


@pytest.mark.parametrize(
    "content",
    [
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace("\n", "\r"),
        TABLE.encode("cp1252"),
        TABLE.replace(",", "\t").encode("utf-16"),
        TABLE.replace(",", ";"),
        "sep=;\n" + TABLE.replace(",", ";"),
        "Labels, March,\n,,\n" + TABLE,
        TABLE + TABLE,
        TABLE.replace(",", " , ").replace("\n", "\n\n,,\n"),
        TABLE.replace("/", "\\"),
        TABLE.replace("path,label,domain", '"Path","Label","Domain",notes'),
        TABLE.replace("path,label,domain", "filename,class,site"),
        TABLE.replace("path,label,domain", "imagePath,Class Name,hospital"),
        with_column("class_id", 0, 1, "", 1),
        with_column("y", 3, 1, 4, 1),
        unicodedata.normalize("NFD", TABLE),
        *(TABLE.replace(",,", f",{word},") for word in ["-1", "-1.0", "Unlabeled", "n/a", "#N/A", "<NA>", "NaN", "?"]),
    ],
    ids=lambda _: "",
)
def test_a_table_as_people_save_it(with_table, content):
    clean = with_table(TABLE)
    assert (clean.class_names, clean.sources) == (["dog", "éléphant"], ["x", "y"])
    assert (paths(clean.split.unlabeled), len(clean.split.labeled)) == ({"b/cat/0.png"}, 3)
    assert with_table(content) == clean


def opendocument(*sheets, rows_spanned=1):
    spaces = " ".join(f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table", "text"))
    attributes = f'office:value-type="string" table:number-rows-spanned="{rows_spanned}"'
    cell = f"<table:table-cell {attributes}><text:p>{{}}</text:p></table:table-cell>"
    tables = "".join(
        f'<table:table table:name="{number}">'
        + "".join(f"<table:table-row>{''.join(map(cell.format, row))}</table:table-row>" for row in rows)
        + "</table:table>"
        for number, rows in enumerate(sheets)
    )
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr("content.xml", f"<office:document-content {spaces}>{tables}</office:document-content>")
    return buffer.getvalue()


def test_a_workbook_with_notes_on_its_first_sheet(with_table):
    content = opendocument([["Read me"]], csv.reader(TABLE.splitlines()))
    assert with_table(content, name="labels.ods") == with_table(TABLE)
    assert "not a workbook" in refusal(with_table, TABLE, name="labels.xlsx")


def test_a_cell_merged_over_rows_counts_for_each(with_table, tmp_path):
    rows = [
        ["My labels"],
        ["path", "label", "domain"],
        ["a/cat/0.png", "cat", "x"],
        [],
        ["a/cat/1.png"],
        ["a/dog/0.png", "dog"],
        ["a/dog/2.png"],
    ]
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for cells in "A1:C1", "B3:B5", "C3:C9", "H3:H4", "A20:A30":
        workbook.active.merge_cells(cells)
    workbook.save(tmp_path / "merged.xlsx")
    clean = "path,label,domain\na/cat/0.png,cat,x\na/cat/1.png,cat,x\na/dog/0.png,dog,x\na/dog/2.png,,x\n"
    assert with_table((tmp_path / "merged.xlsx").read_bytes(), name="labels.xlsx") == with_table(clean)
    assert "merged over rows" in refusal(with_table, opendocument(rows, rows_spanned=2), name="labels.ods")


def test_the_sample_tables_give_the_clean_ones_result(real_data):
    tables = sorted((real_data / "cases/tables").iterdir())
    assert len(tables) > 1
    for table in tables:
        dataset = read(real_data / "pacs/images", {"DATASET.TABLE": table, "DATASET.UNLISTED": "ignore"})
        assert (len(dataset.class_names), len(dataset.split.labeled), len(dataset.split.unlabeled)) == (2, 8, 4)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["0", "1", "0.0", "1,0", "1.00e+00", "-1"], ["0", "1"]),
        (["1.0", "1.5", "007"], ["007", "1.0", "1.5"]),
        (["tench, Tinca tinca", "hot dog", "dog"], ["dog", "hot dog", "tench, Tinca tinca"]),
        (["قط", "猫"], ["قط", "猫"]),
        (["Na+", "K+", "other"], ["K+", "Na+", "other"]),
    ],
)
@pytest.mark.slow
def test_what_is_a_class(with_table, labels, classes):
    assert with_table(labeled_as(*labels)).class_names == classes


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (labeled_as("1", "-1"), "'-1' could be a class"),
        (labeled_as("-2", "-1", "0", "1"), "'-1' could be a class"),
        (labeled_as("cat", "dog", "None"), "'None' could be a class"),
        (labeled_as("+", "-", "++"), "'-' could be a class"),
        (labeled_as("EU", "AS", "NA"), "'NA' could be a class"),
        (labeled_as("cat", "dog", "#REF!"), "'#REF!' could be a class"),
        *((labeled_as("dog", "house", both), "several labels") for both in ["dog;house", "house, dog", "dog house"]),
        (labeled_as("dog", "cat", "dog|house"), "several labels"),
        (labeled_as("['dog']", "['dog', 'house']"), "several labels"),
        (labeled_as("dog", "dog.", "cat"), "Spell them alike"),
        (with_column("category", "big", "big", "big", "small"), "'label' or 'category' could be the label"),
        ("path,label\n" + "a/cat/0.png,кошка\na/dog/0.png,собака\n" * 3, "Save it as UTF-8"),
        (TABLE.partition("\n")[2], "has no header"),
        (TABLE + "a/cat/0.png,dog,x\n", "line 6 lists a/cat/0.png again"),
        (TABLE + "a/cat/1.png,big,cat,x\n", "more cells than the header"),
        (TABLE + 'a/cat/1.png,"cat,x\n', "not valid CSV"),
        ("", "It is empty"),
        (TABLE.partition("\n")[0], "no rows below its header"),
        (TABLE + "a/cat/1.png,cat\0,x\n", "line 6 has a control character"),
    ],
    ids=lambda _: "",
)
def test_an_ambiguous_table_is_refused(with_table, content, cause):
    assert cause in refusal(with_table, content.encode("cp1251") if "кошка" in content else content)


def test_the_cures_of_an_ambiguous_table(with_table):
    assert with_table(labeled_as("1", "-1"), {"DATASET.LITERAL_LABELS": True}).class_names == ["-1", "1"]
    two = with_column("category", "big", "big", "big", "small")
    assert with_table(two, {"DATASET.COLUMNS": "[path,category]"}).class_names == ["big", "small"]


@pytest.mark.parametrize(
    ("header", "named"),
    [("split", "[]"), ("split", "[path,label]"), ("set", "[path,label,domain]"), ("fold", "[path,label,none,fold]")],
)
def test_a_split_column(with_table, header, named):
    dataset = with_table(with_column(header, "train", "train", "train", "test"), {"DATASET.COLUMNS": named})
    assert (paths(dataset.test), len(dataset.train)) == ({"b/dog/0.png"}, 3)


@pytest.mark.parametrize("named", ["[path,label,domain,none]", "[path,label,split]"])
def test_a_split_column_is_ignored_only_on_request(with_table, named):
    table = with_column("split", "train", "train", "train", "test")
    assert len(with_table(table, {"DATASET.COLUMNS": named}).train) == 4
    assert "has no header" in refusal(with_table, table, {"DATASET.COLUMNS": "[path,label,domain,slpit]"})


@pytest.mark.parametrize("found", [0, 2])
def test_thousands_of_missing_images_are_a_few_examples_and_a_count(own_images, tmp_path, found):
    rows = [f"gone/{number}.png,{number % 2}" for number in range(3000)] + ["a/cat/0.png,0", "a/dog/0.png,1"][:found]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label", *rows]))
    changes = {"DATASET.TABLE": tmp_path / "labels.csv", "DATASET.TARGET_DOMAINS": [], "DATASET.NUM_LABELED": -1}
    message = refusal(train, own_images, tmp_path / "run", changes)
    assert ("3,000" in message, "gone/0.png" in message, len(message) < 800) == (True, True, True)


@pytest.mark.slow
def test_a_relative_table_is_found_from_another_folder(own_images, tmp_path, monkeypatch):
    rows = [f"{path.relative_to(own_images)},{path.parts[-2]},{path.parts[-3]}" for path in own_images.glob("?/*/*")]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,domain", *rows]))
    monkeypatch.chdir(tmp_path)
    train("images", tmp_path / "run", {"DATASET.TABLE": "labels.csv"})
    monkeypatch.chdir(own_images / "a")
    run("visualize", tmp_path / "run")
    assert (tmp_path / "run/figures/confusion.png").exists()


def put(root, *names):
    """Create files that are named like images. Reading a table decodes none."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def contents_of(root):
    def contents(text, **keys):
        (root / "labels.csv").write_text(text)
        changes = {f"DATASET.{key}": value for key, value in ({"TABLE": "labels.csv"} | keys).items()}
        return read_contents(DataRequest.from_config(config(root, changes, base=OWN)))

    return contents


@pytest.fixture
def entries_of(root, contents_of):
    """Read a table of alternating cats and dogs with these extra columns. Bars separate a column's cells."""

    def entries(columns, **keys):
        rows = list(zip(*(cells.split("|") for cells in columns.values()), strict=True))
        put(root, *(f"{number}.png" for number in range(len(rows))))
        lines = [",".join([f"{number}.png", ["cat", "dog"][number % 2], *row]) for number, row in enumerate(rows)]
        return contents_of("\n".join([",".join(["path", "label", *columns]), *lines]), **keys).entries

    return entries


def groups_of(entries):
    """Return a letter for each row: the same for one group, and a dash for none."""
    groups = list(dict.fromkeys(entry.group for entry in entries if entry.group))
    return "".join("abcdefgh"[groups.index(entry.group)] if entry.group else "-" for entry in entries)


def splits_of(entries):
    return " ".join(entry.split_name or "-" for entry in entries)


def offered_columns(message):
    return re.search(r'DATASET\.COLUMNS "(.*?)"', message)[1]


@pytest.mark.parametrize(
    "name", ["patient_id", "PatientID", "Patient No.", "subject", "case", "StudyInstanceUID", "lesion_id", "video"]
)
@pytest.mark.parametrize("named", ["[]", "[path,label]", "[path,label,none,none]"])
def test_a_group_column_is_found(entries_of, said, name, named):
    assert groups_of(entries_of({name: "1|1|2|2|3|3"}, COLUMNS=named)) == "aabbcc"
    assert f"Found 3 groups in the column '{name}'." in said()


@pytest.mark.parametrize(
    ("columns", "groups"),
    [
        ({"patient": "7|7.0| 007 |P1|p01|8"}, "aaabbc"),
        ({"patient": "1|1|2||n/a|unknown"}, "aab---"),
        ({"patient": "P1|Ｐ１|P2|P2.|-1|NaN"}, "aabb--"),
        ({"slide": "s1|s2|s3|s4|s5|s6", "patient": "1|1|2|2|3|3"}, "aabbcc"),
        ({"slide": "s1|s2|s2|s3|s4|s5", "patient": "1|1|2|2|3|3"}, "aaaabb"),
        ({"patient": "1|1|2|||", "slide": "5|6|7|7|1|1"}, "aabbcc"),
        ({"patient": "1|1|2|2|3|3", "slide": "1|2|2|1|1|2"}, "aabbcc"),
        ({"patient": "1|2|3|4|5|6", "study": "x|x|y|y|z|z"}, "aabbcc"),
        ({"patient": "1|2|1|2|1|2"}, "ababab"),
        ({"patient": "1|1||||"}, "aa----"),
        ({"group": "x|y|x|y|x|y"}, "------"),
        ({"study": "x|x|x|x|x|x"}, "------"),
        ({"study": "x|x|x|y|y|y", "site": "n|n|n|s|s|s"}, "------"),
        ({"group": "train|train|train|train|test|test"}, "------"),
        ({"patient_age": "1|1|2|2|3|3", "age_group": "1|1|2|2|3|3"}, "------"),
    ],
)
def test_what_is_one_group(entries_of, columns, groups):
    assert groups_of(entries_of(columns)) == groups


def test_patients_are_groups_even_with_one_label_a_class(root, contents_of):
    put(root, "0.png")
    assert groups_of(contents_of("path,label,patient\n0.png,cat,1\n1.png,dog,2\n2.png,,3\n3.png,,3").entries) == "abcc"


def test_an_image_in_two_groups_joins_them(root, contents_of):
    put(root, "0.png")
    table = "path,label,lesion\n0.png,cat,1\n0.png,cat,2\n1.png,dog,2\n2.png,dog,3"
    assert groups_of(contents_of(table).entries) == "aab"


def test_the_group_column_is_named_or_turned_off(entries_of):
    columns = {"patient": "1|1|2|2", "Farm Name": "x|y|y|y"}
    assert groups_of(entries_of(columns, GROUP="farm_name")) == "abbb"
    assert groups_of(entries_of(columns, GROUP="none")) == "----"
    assert "Choose from path, label, patient, Farm Name" in refusal(entries_of, columns, GROUP="barn")


@pytest.mark.parametrize(
    ("columns", "splits"),
    [
        ({"Usage": "Training|PublicTest|PrivateTest"}, "train test test"),
        ({"split": "|n/a|test"}, "train train test"),
        ({"split": "train|id_val|ood_test"}, "train val test"),
        ({"data_split": "trainval|testA|held-out"}, "train test test"),
        ({"split": "test|Test|TEST"}, "test test test"),
        ({"dataset": "coco_train|coco_train|coco_val"}, "train train val"),
        ({"anything": "train|val|test"}, "train val test"),
        ({"dataset": "train|train|train", "split": "train|val|val"}, "train val val"),
        ({"source": "train|train|test", "is_val": "0|1|0"}, "train val test"),
        ({"is_valid": "False|FALSE|True"}, "train train val"),
        ({"isTest": "0.0||1.0"}, "train train test"),
        ({"is_training_image": "yes|Y|no"}, "train train test"),
        ({"holdout": "||x"}, "train train test"),
        ({"holdout": "||holdout"}, "train train test"),
        ({"is_train": "1|0|0", "is_valid": "0|1|0"}, "train val test"),
        ({"split": "train|train|train"}, "- - -"),
        ({"dataset": "isic|ham|mnist_test", "part": "valve|test tube|arm", "phase": "pre-test|post-test|2"}, "- - -"),
        ({"usage": "Casual|Sports|", "mode": "train|bus|car", "fold": "0|1|2", "invalid": "0|0|1"}, "- - -"),
        ({"test": "PCR|PCR|swab", "val": "0|1|2.5", "status": "valid|valid|invalid"}, "- - -"),
    ],
)
def test_val_and_test_rows_are_detected(entries_of, columns, splits):
    assert splits_of(entries_of(columns)) == splits


@pytest.mark.parametrize(
    "columns",
    [
        {"split": "0|1|2"},
        {"partition": "0|0|1"},
        {"set": "1|2|3"},
        {"split": "train|train|query"},
        {"split": "train|not_test|test"},
        {"split": "train||test"},
        {"split": "True|True|False"},
        {"dataset": "train|extra|test"},
        {"is_test": "0|1|2"},
        {"test": "no|yes|maybe"},
    ],
)
def test_a_split_that_is_not_understood_is_refused_with_a_cure_that_works(entries_of, columns):
    columns = columns | {"site": "n|n|s"}
    entries = entries_of(columns, COLUMNS=offered_columns(refusal(entries_of, columns)))
    assert (splits_of(entries), [entry.domain for entry in entries]) == ("- - -", ["n", "n", "s"])


@pytest.mark.parametrize(
    ("columns", "splits"),
    [
        ({"split1": "train|test", "split2": "test|train"}, "train test"),
        ({"is_valid": "0|1|1|1|1|1"}, "train val val val val val"),
    ],
)
def test_an_ambiguous_split_column_is_read_once_it_is_named(entries_of, columns, splits):
    assert splits_of(entries_of(columns, COLUMNS=offered_columns(refusal(entries_of, columns)))) == splits


def test_a_split_named_as_the_target_is_refused_with_a_cure_that_works(with_table):
    table, target = with_column("split", "train", "train", "train", "val"), {"DATASET.TARGET_DOMAINS": "val"}
    assert "third in DATASET.COLUMNS" in refusal(with_table, table, target)
    assert with_table(table, target | {"DATASET.COLUMNS": "[path,label,split]"}).targets == ["val"]


def test_a_split_called_unlabeled_has_no_labels(entries_of):
    entries = entries_of({"split": "labeled|labeled|unlabeled|test"})
    assert [entry.class_name for entry in entries] == ["cat", "dog", "", "dog"]
    assert splits_of(entries) == "train train - test"


def test_the_log_names_the_columns_that_are_ignored(entries_of, said):
    entries_of({"age": "1|2", "split": "train|test", "notes": "|"})
    assert said().splitlines() == [
        "Read the splits from the column 'split': 1 train, 1 test.",
        "Ignored the columns 'age', 'notes' of labels.csv.",
    ]


LISTED = "path,label\nx/0.png,cat\nx/1.png,dog\n"


def omitted_and_used(contents):
    """Return the paths of the omitted images that are used, for a table with two rows."""
    return [entry.path for entry in contents.entries[2:]]


@pytest.fixture
def skipped(monkeypatch):
    """The omitted images that were skipped, by reason."""
    reasons = {}
    monkeypatch.setattr("semalign.data.folder.contents.log_unlisted", lambda _, found: reasons.update(found.skipped))
    return reasons


def test_omitted_images_serve_as_unlabeled(root, contents_of, said, monkeypatch):
    put(root, "x/0.png", "x/1.png", "x/2.png", "more/3.png", "test/4.png")
    contents = contents_of(LISTED)
    assert [entry[:2] for entry in contents.entries[2:]] == [("more/3.png", ""), ("x/2.png", "")]
    assert all(contents.digests[entry.path] for entry in contents.entries)
    assert re.search(r"Found 3 images .*\n  Using 2 images .*\n  Skipped 1 image \(test/4.png\) because", said())
    assert omitted_and_used(contents_of(LISTED, UNLISTED="unlabeled")) == ["more/3.png", "test/4.png", "x/2.png"]
    monkeypatch.delattr("semalign.data.folder.unlisted.list_folder")
    assert len(contents_of(LISTED, UNLISTED="ignore").entries) == 2


@pytest.mark.parametrize(
    ("table", "omitted", "reason"),
    [
        (LISTED, "val2017/y/2.png", "folder name suggests validation or test"),
        (LISTED, "testA/2.png", "folder name suggests validation or test"),
        (LISTED, "x/test_2.png", "file name suggests validation or test"),
        (LISTED, "x/masks/0.png", "masks"),
        (LISTED, "x/0_mask.png", "masks"),
        (LISTED, "x/0.jpg", "another extension"),
        (LISTED, "x/2.dcm", "DICOM"),
        ("path,label,split\nx/0.png,cat,train\nx/1.png,dog,val", "x/2.png", "holds validation or test"),
        ("path,label,split\nx/0.png,cat,train\ny/cat/1.png,dog,test", "y/dog/2.png", "holds validation or test"),
        ("path,label,split\nx/0.png,cat,test\nx/1.png,dog,test", "y/2.png", "only validation or test"),
        ("path,label,site\nx/0.png,cat,far\ny/1.png,dog,near", "x/2.png", "target"),
        ("path,label,site\nx/0.png,cat,north\nx/1.png,dog,south", "x/2.png", "domain"),
        ("path,label,site\nx/0.png,cat,north\nx/1.png,dog,north", "y/2.png", "domain"),
        ("path,label,case\nx/0.png,cat,1\nx/1.png,cat,2", "x/2.png", "groups"),
    ],
)
def test_an_omitted_image_that_may_be_test_data_is_skipped(root, contents_of, skipped, table, omitted, reason):
    put(root, omitted, *(line.partition(",")[0] for line in table.splitlines()[1:]))
    contents = contents_of(table, TARGET_DOMAINS="far")
    ((given_reason, paths),) = skipped.items()
    assert (len(contents.entries), paths, reason in given_reason) == (2, [omitted], True)
    assert contents_of(table, UNLISTED="unlabeled").entries[2].path == omitted


def test_an_omitted_image_has_the_domain_of_its_folder(root, contents_of):
    put(root, "x/0.png", "y/1.png", "y/2.png", "z/3.png")
    table = "path,label,site,split\nx/0.png,cat,north,test\ny/1.png,dog,south,train"
    assert contents_of(table).entries[2:] == [("y/2.png", "", "south", "train", "", ())]
    assert [entry.domain for entry in contents_of(table, UNLISTED="unlabeled").entries[2:]] == ["south", "unlisted"]


@pytest.mark.parametrize(
    ("name", "text", "used"),
    [
        ("test.csv", "path,label\nx/2.png,3", ["x/3.png"]),
        ("sample_submission.csv", "id,label\n2,cat", ["x/3.png"]),
        ("x/metadata.tsv", "file\n2.PNG", ["x/3.png"]),
        ("lists/val.txt", "/data/x/2.png 0", ["x/3.png"]),
        ("test.json", '[{"file": "x\\\\2.png"}]', ["x/3.png"]),
        ("test.xlsx", "not a workbook", []),
        ("test.csv", "path\ny/2.png", ["x/2.png", "x/3.png"]),
        ("predicted.csv", "path,label,probability,unsure\nx/2.png,cat,1,False", ["x/2.png", "x/3.png"]),
        ("unlabeled.csv", "path\nx/2.png", ["x/2.png", "x/3.png"]),
        ("suggestions.csv", "number,path,label,guess,probability\n1,x/2.png,,cat,1", ["x/2.png", "x/3.png"]),
    ],
)
def test_an_image_that_another_table_lists_is_skipped(root, contents_of, name, text, used):
    put(root, "x/0.png", "x/1.png", "x/2.png", "x/3.png", name)
    (root / name).write_text(text)
    assert omitted_and_used(contents_of(LISTED)) == used
    assert omitted_and_used(contents_of(LISTED, MORE_LABELS=[name])) == ["x/2.png", "x/3.png"]


@pytest.mark.parametrize(
    "spelling", ["././x/1.png", "X/1.PNG", "{root}/x/1.png", "../root/x/1.png", "x//1.png", "link/1.png", "alias.png"]
)
def test_a_listed_image_does_not_come_back_under_another_spelling(root, contents_of, skipped, spelling):
    put(root, "y/0.png", "x/1.png", "x/2.png")
    (root / "link").symlink_to("x")
    (root / "alias.png").symlink_to("x/1.png")
    if spelling == "X/1.PNG":  # where case counts, no link leads to this spelling
        (root / "alias.png").unlink()
    contents = contents_of(f"path,label,split\ny/0.png,cat,train\n{spelling.format(root=root)},dog,test")
    assert omitted_and_used(contents) == []
    assert skipped == {"the folder also holds validation or test images": ["link/2.png"]}


def test_a_table_with_columns_of_its_own(tmp_path):
    own, review = tmp_path / "own.csv", tmp_path / "review.csv"
    own.write_text('"scan","finding"\n"0.png","cat"\n"1.png",""\n')
    review.write_text("number,path,label,domain,guess,probability\n1,0.png,dog,all,cat,0.5\n")
    assert (is_review_table(own), is_review_table(review)) == (False, True)
    assert read_labeled_rows(own, ["scan", "finding", "site"]) == [("0.png", "cat", "")]
    assert read_labeled_rows(review, ["scan", "finding"]) == [("0.png", "dog", "")]
    assert "has no header" in refusal(read_labeled_rows, own)
