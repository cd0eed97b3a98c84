"""The manual says what the code does."""

import json
import re
import shlex
from statistics import fmean

import pytest
from support import REPOSITORY, TINY, copy, make_folder, pairs, run, spawn

from semalign.config.keys import SHARED_OPTIONS
from semalign.methods import Method, all_methods
from semalign.study.results import read_columns

PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def page(name):
    return (REPOSITORY / "docs" / name).read_text("utf-8")


def example(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)[-1]


def test_the_example_of_a_new_method_runs_in_a_sweep_and_is_reported(miniatures, tmp_path):
    (tmp_path / "soft_match.py").write_text(example("adding-a-method.md", "python"))
    (tmp_path / "soft_match.yaml").write_text(example("adding-a-method.md", "yaml"))
    settings = {key: value for key, value in TINY.items() if key != "DATASET.NAME"} | {"DATASET.NUM_LABELED": 21}
    flags = ["--root", miniatures, "--output-dir", "runs", "--targets", "photo", "--runs-per-device", 2]
    swept = spawn("sweep", "soft_match.yaml", *flags, *pairs(settings), cwd=tmp_path)
    assert swept.returncode == 0, swept.stderr
    assert re.search(r"^SoftMatch\S* +\d+\.\d", spawn("report", "runs", cwd=tmp_path).stdout, re.MULTILINE)


def test_every_command_of_the_guide_to_own_images_runs(tiny_clip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("semalign.fitting.config.USUAL_BACKBONE", str(tiny_clip[0]))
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
    shipped = [method for method in all_methods().values() if method.__module__.startswith("semalign.")]
    tables = [SHARED_OPTIONS, *map(own_options, [Method, *shipped])]
    rows = {row(key, option) for table in tables for key, option in table.items()}
    assert {line for line in page("config.md").splitlines() if line.startswith("| `")} == rows


def stored_figures(column, label):
    (seed,) = column.seeds
    runs = [json.loads(column.rows[label][target, seed].path.read_bytes()) for target in column.targets]
    accuracies, epochs = [run["accuracy"] for run in runs], [run["history"][-1] for run in runs]
    measures = [fmean(epoch[key] for epoch in epochs) for key in ("keep_rate", "pl_accuracy") if epochs[0][key]]
    return [*accuracies, fmean(accuracies), fmean(run["val_accuracy"] for run in runs), *measures]


def section(heading):
    return page("results.md").split(f"## {heading}")[1].split("\n## ")[0]


def rows_under(heading):
    return dict(re.findall(r"^\| ([^|\\]+)\S* ((?:\| \d+\.\d )+)", section(heading), re.MULTILINE))


def stored(folders, seed, targets=()):
    (column,) = read_columns([REPOSITORY / "results" / folder for folder in folders], targets=targets, seeds=[seed])
    return column


@pytest.mark.parametrize(
    ("heading", "folders"),
    [("bf16 and fp32", ["small"]), ("The open choices", ["small_choices", "small/pacs/nlab210/SemAlign"])],
)
def test_a_table_of_one_target_is_what_the_result_files_hold(heading, folders):
    column = stored(folders, 1, ["art_painting"])
    rows = rows_under(heading)
    assert rows.keys() == column.rows.keys() - rows_under("The other baselines").keys()
    for label, cells in rows.items():
        _, *figures = stored_figures(column, label)  # one target is its own mean
        assert re.findall(r"[\d.]+", cells) == [f"{figure:.1f}" for figure in figures]


@pytest.mark.parametrize(
    ("heading", "folder", "seed"),
    [
        ("The small protocol", "small_bf16", 1),
        ("A second seed", "small", 2),
        ("The other baselines", "small", 1),
        ("How much one run can say", "small_bf16", 2),
    ],
)
def test_a_table_of_four_targets_is_what_the_result_files_hold(heading, folder, seed):
    column = stored([folder], seed)
    rows = rows_under(heading)
    assert rows.keys() == {label for label in column.rows if column.seed_means(label)}
    for label, cells in rows.items():
        assert re.findall(r"[\d.]+", cells) == [f"{figure:.1f}" for figure in stored_figures(column, label)]


def test_the_table_of_backbones_is_what_the_result_files_hold():
    results = [json.loads(file.read_bytes()) for file in REPOSITORY.glob("results/backbones/**/result.json")]
    runs = {(each["label"], each["departures"].get("TRAINER.ERM.C_OPTIM.LR", 0.01)): each for each in results}
    assert runs
    for label, _ in runs:
        keys = [(label, head, key) for key in ("val_accuracy", "accuracy") for head in (0.01, 0.001)]
        cells = [f" {runs[label, head][key]:.1f} |" if (label, head) in runs else " |" for label, head, key in keys]
        assert f"| {label} |{''.join(cells)}\n" in page("backbones.md")


def gains(column, before, after):
    return [stored_figures(column, after)[at] - stored_figures(column, before)[at] for at in range(len(column.targets))]


@pytest.mark.parametrize("heading", ["Which parts", "Is it the language?"])
def test_a_table_of_gains_is_what_the_result_files_hold(heading):
    columns = [stored(["small_bf16"], 1), stored(["small"], 2)]
    rows = re.findall(
        r"^\| ([^|]+) \| ([^|]+) \| (.+ to \S+)", section(heading).replace("\N{MINUS SIGN}", "-"), re.MULTILINE
    )
    assert rows
    for before, after, cells in rows:
        first, second = (gains(column, before, after) for column in columns)
        both = first + second
        figures = [fmean(first), fmean(second), fmean(both), min(both), max(both)]
        assert re.findall(r"[+-][\d.]+", cells) == [f"{figure:+.1f}" for figure in figures]


def test_the_gaps_between_precisions_are_what_the_result_files_hold():
    fp32, bf16 = (stored([folder], 1, ["art_painting"]) for folder in ("small", "small_bf16"))
    table = section("bf16 and fp32").replace("\N{MINUS SIGN}", "-")
    rows = re.findall(r"^\| ([^|\\]+)\S* \|.* ([+-][\d.]+) \|$", table, re.MULTILINE)
    assert rows
    for label, gap in rows:
        assert gap == f"{stored_figures(bf16, label)[0] - stored_figures(fp32, label)[0]:+.1f}"


@pytest.mark.parametrize("file", PAGES, ids=lambda file: file.name)
def test_links_lead_somewhere(file):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", file.read_text("utf-8")):
        target = file.parent / path if path else file
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
