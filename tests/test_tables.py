"""Label tables, as people save and type them."""

import csv
import io
import unicodedata
import zipfile

import openpyxl
import pytest
from support import paths, read, refusal, run, train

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
        return read(own_images, {"DATASET.TABLE": name} | (changes or {}))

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
        dataset = read(real_data / "pacs/images", {"DATASET.TABLE": table})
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
def test_what_is_a_class(with_table, labels, classes):
    assert with_table(labeled_as(*labels)).class_names == classes


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (labeled_as("1", "-1"), "is '-1' a class?"),
        (labeled_as("-2", "-1", "0", "1"), "is '-1' a class?"),
        (labeled_as("cat", "dog", "None"), "is 'None' a class?"),
        (labeled_as("+", "-", "++"), "is '-' a class?"),
        (labeled_as("EU", "AS", "NA"), "is 'NA' a class?"),
        (labeled_as("cat", "dog", "#REF!"), "is '#REF!' a class?"),
        *((labeled_as("dog", "house", both), "several labels") for both in ["dog;house", "house, dog", "dog house"]),
        (labeled_as("dog", "cat", "dog|house"), "several labels"),
        (labeled_as("['dog']", "['dog', 'house']"), "several labels"),
        (labeled_as("dog", "dog.", "cat"), "Spell them alike"),
        (with_column("category", "big", "big", "big", "small"), "'label' or 'category' could be the label"),
        ("path,label\n" + "a/cat/0.png,кошка\na/dog/0.png,собака\n" * 3, "Save it as UTF-8"),
        (TABLE.partition("\n")[2], "must name the columns"),
        (TABLE + "a/cat/0.png,dog,x\n", "line 6 lists a/cat/0.png again"),
        (TABLE + "a/cat/1.png,big,cat,x\n", "more cells than the header"),
        (TABLE + 'a/cat/1.png,"cat,x\n', "not valid CSV"),
        ("", "must name the columns"),
        (TABLE.partition("\n")[0], "no rows below its header"),
        (TABLE + "a/cat/1.png,cat\0,x\n", "line 6 has a control character"),
    ],
    ids=lambda _: "",
)
def test_a_doubtful_table_is_refused(with_table, content, cause):
    assert cause in refusal(with_table, content.encode("cp1251") if "кошка" in content else content)


def test_the_cures_of_a_doubtful_table(with_table):
    assert with_table(labeled_as("1", "-1"), {"DATASET.LITERAL_LABELS": True}).class_names == ["-1", "1"]
    two = with_column("category", "big", "big", "big", "small")
    assert with_table(two, {"DATASET.COLUMNS": "[path,category]"}).class_names == ["big", "small"]


@pytest.mark.parametrize(
    ("header", "named"),
    [("split", "[]"), ("split", "[path,label]"), ("set", "[path,label,domain]"), ("fold", "[path,label,none,fold]")],
)
def test_a_column_of_parts(with_table, header, named):
    dataset = with_table(with_column(header, "train", "train", "train", "test"), {"DATASET.COLUMNS": named})
    assert (paths(dataset.test), len(dataset.train)) == ({"b/dog/0.png"}, 3)


@pytest.mark.parametrize("named", ["[path,label,domain,none]", "[path,label,split]"])
def test_a_column_of_parts_is_passed_over_only_on_request(with_table, named):
    table = with_column("split", "train", "train", "train", "test")
    assert len(with_table(table, {"DATASET.COLUMNS": named}).train) == 4
    assert "must name the columns" in refusal(with_table, table, {"DATASET.COLUMNS": "[path,label,domain,slpit]"})


@pytest.mark.parametrize("found", [0, 2])
def test_thousands_of_missing_images_are_a_few_examples_and_a_count(own_images, tmp_path, found):
    rows = [f"gone/{number}.png,{number % 2}" for number in range(3000)] + ["a/cat/0.png,0", "a/dog/0.png,1"][:found]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label", *rows]))
    changes = {"DATASET.TABLE": tmp_path / "labels.csv", "DATASET.TARGET_DOMAINS": [], "DATASET.NUM_LABELED": -1}
    message = refusal(train, own_images, tmp_path / "run", changes)
    assert ("3,000" in message, "gone/0.png" in message, len(message) < 800) == (True, True, True)


def test_a_relative_table_is_found_from_another_folder(own_images, tmp_path, monkeypatch):
    rows = [f"{path.relative_to(own_images)},{path.parts[-2]},{path.parts[-3]}" for path in own_images.glob("?/*/*")]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,domain", *rows]))
    monkeypatch.chdir(tmp_path)
    train("images", tmp_path / "run", {"DATASET.TABLE": "labels.csv"})
    monkeypatch.chdir(own_images / "a")
    run("visualize", tmp_path / "run")
    assert (tmp_path / "run/figures/confusion.png").exists()
