"""The manual says what the code does."""

import ast
import json
import re
import shlex

import pytest
from support import REPOSITORY, TINY, copy, make_folder, pairs, run, spawn

from semalign.config.keys import SHARED_OPTIONS
from semalign.methods import Method
from semalign.methods.registry import shipped_methods
from semalign.reports import paper
from semalign.reports.columns import read_report
from semalign.reports.statistics import summarize

PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *sorted(REPOSITORY.glob("docs/*.md"))]
FOLDERS = ("src", "tests", "tools", "trainers")


def page(name):
    return (REPOSITORY / "docs" / name).read_text("utf-8")


def examples(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)


@pytest.mark.slow
def test_the_example_of_a_new_method_runs_in_a_sweep_and_is_reported(miniatures, tmp_path):
    (tmp_path / "soft_match.py").write_text(examples("adding-a-method.md", "python")[0])
    (tmp_path / "soft_match.yaml").write_text(examples("adding-a-method.md", "yaml")[0])
    settings = {key: value for key, value in TINY.items() if key != "DATASET.NAME"} | {"DATASET.NUM_LABELED": 21}
    flags = ["--root", miniatures, "--output-dir", "runs", "--targets", "photo", "--runs-per-device", 2]
    swept = spawn("sweep", "soft_match.yaml", *flags, *pairs(settings), cwd=tmp_path)
    assert swept.returncode == 0, swept.stderr
    assert re.search(r"^SoftMatch\S* +\d+\.\d", spawn("report", "runs", cwd=tmp_path).stdout, re.MULTILINE)


@pytest.mark.parametrize(("name", "runs"), [("adding-a-method.md", 6 * 4), ("reproducing.md", 7 * 8)])
@pytest.mark.slow
def test_a_guides_sweep_for_selection_is_sound(name, runs, tmp_path, monkeypatch, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "soft_match.py").write_text(examples("adding-a-method.md", "python")[0])
    (tmp_path / "table.yaml").write_text(examples(name, "yaml")[-1])
    run("sweep", "table.yaml", "--dry-run", "--seeds", 1, "--targets", "photo")
    assert f"\n{runs} runs\n" in said()


@pytest.mark.slow
def test_every_command_of_the_guide_to_own_images_runs(tiny_clip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("semalign.fitting.config.DEFAULT_BACKBONE", str(tiny_clip[0]))
    classes = ["benign", "malignant"]
    make_folder(tmp_path / "images", [f"hospital_{letter}" for letter in "abc"], classes, each=10, unlabeled=12)
    make_folder(tmp_path, ["more_images", "new_images"], classes, seed=1)
    copy(tmp_path, "new_images/benign/0.png", "one_more.jpg")
    blocks = re.findall(r"```(sh|python)\n(.*?)```", page("your-own-images.md"), re.DOTALL)
    for language, block in blocks:
        if language == "python":
            exec(block, names := {})
        for line in block.splitlines() if language == "sh" else []:
            run(*shlex.split(line, comments=True)[1:])
    assert names["names"][names["probabilities"].argmax()] == "benign"


def row(key, option):
    def shown(value):
        return f"`{value:.4g}`" if isinstance(value, float) else f"`{value}`" if value not in ("", ()) else "empty"

    others = ", ".join(shown(choice) for choice in option.choices if choice != option.default)
    default = f"{shown(option.default)} (or {others})" if others else shown(option.default)
    return f"| `{key}` | {default} | {option.help} |"


def own_options(method):
    """Less the shared ones, and of an optimiser's node only the rate."""
    return {
        key: option
        for key, option in method.options.items()
        if (method is Method or option != Method.options.get(key)) and not re.search(r"_OPTIM\.(?!LR$)", key)
    }


def test_the_config_reference_has_every_key_with_its_default():
    tables = [SHARED_OPTIONS, *map(own_options, [Method, *shipped_methods().values()])]
    rows = {row(key, option) for table in tables for key, option in table.items()}
    assert {line for line in page("config.md").splitlines() if line.startswith("| `")} == rows


def test_the_page_on_dassl_names_every_trainer_that_is_registered():
    (line,) = re.findall(r"^\| trainers .*", page("dassl.md"), re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", line)) == {method.dassl_name() for method in shipped_methods().values()}


def test_every_message_that_troubleshooting_quotes_is_in_the_code():
    files = [file for folder in ("src", "tools", "trainers") for file in (REPOSITORY / folder).rglob("*.py")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
    strings = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    tables = re.findall(r"^\| The \w+ says .*?\n\n", page("troubleshooting.md"), re.DOTALL | re.MULTILINE)
    cells = [line.split("|")[1] for table in tables for line in table.strip().splitlines()[2:]]
    quoted = [part.strip() for cell in cells for part in re.split("[…;]", cell)]
    assert len(tables) == 2
    assert [part for part in quoted if part not in strings] == []


def test_every_file_and_folder_that_the_maps_of_the_code_name_exists():
    existing = {
        f"/{path.relative_to(REPOSITORY).as_posix()}" for name in FOLDERS for path in (REPOSITORY / name).rglob("*")
    }
    existing |= {f"/{path.name}" for path in REPOSITORY.iterdir()}
    text = (REPOSITORY / "README.md").read_text("utf-8").partition("## The code")[2] + page("architecture.md")
    named = {name.rstrip("/") for name in re.findall(r"`([a-z_/]+(?:/|\.py))`", text)} - {"pacs", "splits", "cases"}
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in existing)] == []
    packages = {path.parent.name for path in REPOSITORY.glob("src/semalign/*/__init__.py")}
    assert packages <= set(re.findall(r"`(\w+)/`", text.partition("## Citation")[0]))


def rows_in(text):
    """Of the tables of methods."""
    tables = re.findall(r"^\| Method .*?(?=\n\n|\Z)", text, re.DOTALL | re.MULTILINE)
    return [
        [cell.strip() for cell in line.split("|")]
        for table in tables
        for line in table.splitlines()
        if "--" not in line
    ]


def test_the_pages_own_commands_rebuild_its_tables_from_the_result_files(monkeypatch, said):
    monkeypatch.chdir(REPOSITORY)
    for command in re.findall(r"^semalign (report results/.*)", page("results.md"), re.MULTILINE):
        run(*shlex.split(command, comments=True), "--format", "markdown")
    printed = re.sub(r"– \(0/\d+\)", "–", said().replace("\\", ""))
    reported, shown = rows_in(printed), rows_in(page("results.md"))
    assert shown and [row for row in shown if row not in reported] == []


def means_of(row, column):
    """For each target, then over all."""
    return [summarize(row, [column], targets).mean for targets in [*zip(column.targets), ()]]


@pytest.mark.parametrize(("folder", "schedule"), [("paper", "20 epochs"), ("small", "200 steps")])
def test_the_readme_has_the_stored_accuracies_and_all_methods_share_their_splits(folder, schedule):
    (column,) = read_report([REPOSITORY / "results" / folder]).columns  # which refuses splits that differ

    def cells(row):
        means = [*means_of(row, column), paper.ACCURACY[row, column.dataset, column.num_labeled]]
        return ["–" if mean is None else f"{mean:.1f}" for mean in means]

    header, *rows = rows_in((REPOSITORY / "README.md").read_text("utf-8"))
    assert header[3:-3] == column.targets
    assert {row[1]: row[3:-1] for row in rows if row[2] == schedule} == {row: cells(row) for row in column.rows}


def test_the_table_of_distilling_is_what_the_result_files_hold():
    columns = [
        column for name in ("distill", "small") for column in read_report([REPOSITORY / "results" / name]).columns
    ]
    header, *rows = rows_in(page("fit.md"))
    assert rows
    for _, row, *cells in rows:
        (column,) = [each for each in columns if row in each.rows]
        assert header[2:6] == column.targets
        assert cells[:5] == [f"{mean:.1f}" for mean in means_of(row, column)]


def test_the_table_of_backbones_is_what_the_result_files_hold():
    results = [json.loads(file.read_bytes()) for file in REPOSITORY.glob("results/backbones/**/result.json")]
    runs = {(each["label"], each["departures"].get("TRAINER.ERM.C_OPTIM.LR", 0.01)): each for each in results}
    assert runs
    for label, _ in runs:
        keys = [(label, head, key) for key in ("val_accuracy", "accuracy") for head in (0.01, 0.001)]
        cells = [f" {runs[label, head][key]:.1f} |" if (label, head) in runs else " |" for label, head, key in keys]
        assert f"| {label} |{''.join(cells)}\n" in page("results.md")


@pytest.mark.parametrize("file", PAGES, ids=lambda file: file.name)
def test_links_lead_somewhere(file):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", file.read_text("utf-8")):
        target = file.parent / path if path else file
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
