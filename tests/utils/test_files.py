"""Reading text, YAML and JSON: any common encoding opens, and bad or oversized files are refused."""

import codecs

import pytest
from support import refusal

from semalign.arguments import Arguments
from semalign.config.files import read_settings
from semalign.data.benchmarks import _read_list
from semalign.utils import limits
from semalign.utils.files import read_json, read_text, read_yaml

ENCODINGS = {
    "utf-8": (b"", "utf-8"),
    "utf-8 with a mark": (codecs.BOM_UTF8, "utf-8"),
    "utf-16 le": (codecs.BOM_UTF16_LE, "utf-16-le"),
    "utf-16 be": (codecs.BOM_UTF16_BE, "utf-16-be"),
    "windows-1252": (b"", "windows-1252"),
}


@pytest.fixture(params=ENCODINGS)
def save(request, tmp_path):
    """Return a function that saves a text file in one of the encodings."""
    mark, encoding = ENCODINGS[request.param]

    def save(name, text):
        (tmp_path / name).write_bytes(mark + text.encode(encoding))
        return tmp_path / name

    return save


def test_every_line_ending_becomes_a_newline(save):
    assert read_text(save("a.txt", "café\r\n5 €\rœuf\n"), limits.MIB) == "café\n5 €\nœuf\n"


def test_an_empty_file_is_empty_text_without_a_warning(save, caplog):
    assert read_text(save("a.txt", ""), limits.MIB) == ""
    assert not caplog.records


def test_a_config_file_in_any_encoding(save):
    file = save("a.yaml", "DATASET:\r\n  TARGET_DOMAINS: [Zürich]\r\n")
    assert read_settings(file) == {"DATASET.TARGET_DOMAINS": ["Zürich"]}


def test_a_class_list_in_any_encoding(save):
    file = save("classes.txt", "bénin\r\nmalin\r\n")
    assert {"DATASET.CLASSES": ["bénin", "malin"]} in Arguments(root="images", classes=file).fit_layers()


def test_an_image_list_in_any_encoding(save):
    file = save("train.txt", "photo/café/0.jpg 1\r\nphoto/thé/0.jpg 2\r\n")
    assert _read_list(file) == [("photo/café/0.jpg", 1), ("photo/thé/0.jpg", 2)]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_its_mark_is_refused(tmp_path, encoding):
    (tmp_path / "a.txt").write_text("cat\ndog\n", encoding)
    assert "without a byte-order mark" in refusal(read_text, tmp_path / "a.txt", limits.MIB)


@pytest.mark.parametrize(("text", "encoding"), [("кошка", "cp1251"), ("γάτα", "cp1253"), ("ねこ", "shift_jis")])
def test_another_script_opens_in_utf8_and_is_refused_in_its_own_code_page(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_text(text, "utf-8")
    assert read_text(tmp_path / "a.txt", limits.MIB) == text
    (tmp_path / "a.txt").write_text(text, encoding)
    message = refusal(read_text, tmp_path / "a.txt", limits.MIB)
    assert "another code page" in message and "Save it as UTF-8" in message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("OPTIM:\n  LR: 1\nOPTIM:\n  MAX_EPOCH: 1", "line 3, is not valid YAML: 'OPTIM' is given twice"),
        ("OPTIM:\n\tLR: 1", "line 2"),
        ("a: " + "[" * 10_000, "limit of 20 levels"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "50,000 values"),
        ("#" * (limits.YAML_BYTES + 1), "limit for such a file is 1 MiB"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("a: &a {b: *a}", "limit of 20 levels"),
        ("just words", "`key: value`"),
    ],
    ids=range(8),
)
def test_bad_yaml(tmp_path, text, cause):
    (tmp_path / "a.yaml").write_text(text)
    assert cause in refusal(read_yaml, tmp_path / "a.yaml")


def test_deeply_nested_json(tmp_path):
    (tmp_path / "a.json").write_text("[" * 1_000_000)
    assert "nested too deeply" in refusal(read_json, tmp_path / "a.json", limits.LIST_BYTES)
