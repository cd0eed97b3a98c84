"""`semalign report`: its statistics, model selection, notes and formats, and the runs that it refuses to compare."""

import csv
import json
import shutil
import subprocess

import pytest
from scipy import stats
from support import OWN, QUICK_FIT, TINY, make_folder, refusal, run, train, write_table

from semalign.config.keys import SHARED_OPTIONS
from semalign.config.option import Role, Scope
from semalign.fitting.fit import run_fit
from semalign.reports.columns import read_report
from semalign.reports.plot import curves
from semalign.runs.sweep_plan import Plan, PlannedRun, PlannedTask, write_plan

TARGETS = ["art_painting", "cartoon", "photo", "sketch"]


@pytest.fixture
def write(trained, tmp_path):
    """Writes a seed's four PACS results, whose mean is the given accuracy."""
    template = json.loads((trained / "result.json").read_text())
    template |= {"dataset": "SSDGPACS", "num_labeled": 210, "classes": list("tuvwxyz"), "departures": {}}
    template["split"]["origin"] = "found"
    del template["folder"]

    def write_seed(label, seed, accuracy, targets=TARGETS, **changes):
        for target, offset in zip(targets, [-9, 3, 12, -6], strict=False):
            folder = tmp_path / str(len(list(tmp_path.iterdir())))
            folder.mkdir()
            result = template | {"label": label, "seed": seed, "targets": [target], "accuracy": accuracy + offset}
            (folder / "result.json").write_text(json.dumps(result | changes))

    for seed, (baseline, ours) in enumerate([(70, 80), (72, 81), (77, 85)], start=1):
        write_seed("FixMatch", seed, baseline), write_seed("SemAlign", seed, ours)
    return write_seed


@pytest.fixture
def report(tmp_path, said):
    def printed(*flags):
        said()
        run("report", tmp_path, *flags)
        return "\n".join(" ".join(line.split()) for line in said().splitlines())

    return printed


def test_mean_std_gap_to_the_paper_and_paired_t_confidence_interval(write, report):
    text = report("--per-target", "--per-seed", "--time")
    low, high = stats.ttest_rel([80, 81, 85], [70, 72, 77]).confidence_interval()
    for expected in [
        "10 labels a class",
        "FixMatch 73.0 ± 2.9\nSemAlign 82.0 ± 2.2",
        "FixMatch 77.1 (-4.1)\nSemAlign 81.8 (+0.2)",
        f"SemAlign +9.0 [{low:+.1f}, {high:+.1f}] (+8.0 to +10.0)",
        "SemAlign 73.0 ± 2.2 85.0 ± 2.2 94.0 ± 2.2 76.0 ± 2.2 82.0 ± 2.2",
        "FixMatch 2 63.0 75.0 84.0 66.0 72.0",
        "+0% +56%",
        "Precision: fp32",
    ]:
        assert expected in text
    assert not {"†", "‡"} & set(text)


def test_any_row_can_be_the_baseline(write, report):
    # Backwards, so that the pairs differ by 3, -9, 9 and -3 beyond their means' difference.
    write("FixMatch + SC", 1, 78, TARGETS[::-1]), write("FixMatch + SC", 2, 77, TARGETS[::-1])
    write("FixMatch + SC", 3, 0, TARGETS[:2])
    text = report("--baseline", "FixMatch + SC", "--time")
    assert "Paired difference from FixMatch + SC" in text and "Over FixMatch + SC" in text
    assert "FixMatch -6.5 (-17.0 to +4.0)\nSemAlign +3.0 (-7.0 to +13.0)" in text
    *_, row = csv.DictReader(report("--baseline", "FixMatch + SC†", "--format", "csv").splitlines())
    _, high = stats.ttest_rel([80, 81], [78, 77]).confidence_interval()
    numbers = [float(row[name]) for name in ("difference", "margin", "least", "greatest", "paired_seeds")]
    assert numbers == pytest.approx([3, high - 3, -7, 13, 2], abs=1e-3)
    assert "'FixMatch', 'FixMatch + SC', 'SemAlign'" in refusal(report, "--baseline", "SC")


def test_a_setting_of_every_row_is_stated_once(write, report):
    schedule = {"OPTIM.LR_SCHEDULER": "cosine_steps", "TRAINER.ERM.C_OPTIM.LR_SCHEDULER": "cosine_steps"}
    write("ERM", 4, 50, departures=schedule), write("Mine", 4, 60, departures=schedule | {"OPTIM.LR": 1})
    text = report("--seeds", 4)
    assert "ERM 50.0\nMine† 60.0" in text
    assert "paper's settings: OPTIM.LR_SCHEDULER cosine_steps.\n† Mine: OPTIM.LR 1.\n" in text + "\n"


def test_a_text_encoder_is_stated_only_for_the_rows_that_read_it(write, report):
    departures = {"TRAINER.SEMALIGN.TEXT_ENCODER": "text.npy"}
    write("Text", 4, 60, departures=departures, text_encoder="text.npy")
    write("No text", 4, 50, departures=departures, text_encoder=None)
    text = report("--seeds", 4)
    assert "No text 50.0" in text and "† Text: TEXT_ENCODER text.npy." in text and text.count("TEXT_ENCODER") == 1


def test_missing_runs_are_counted_and_do_not_bias_the_mean(write, report, tmp_path):
    write("SemAlign", 4, 10, TARGETS[:3])
    assert "SemAlign 82.0 ± 2.2 (3/4)" in report()
    assert "SemAlign, seed 4 (art_painting, cartoon, photo)" in report()
    write_plan(tmp_path, Plan({PlannedTask("SSDGPACS", 210, ("photo",), 5)}))
    assert "FixMatch 73.0 ± 2.9 (3/5)" in report()


def test_the_average_over_datasets(write, report):
    write(
        "SemAlign",
        1,
        60,
        ["mnist", "mnist_m", "svhn", "syn"],
        dataset="SSDGDigitsDG",
        num_labeled=300,
        classes=[0] * 10,
    )
    assert "SemAlign 82.0 ± 2.2 60.0 70.0 (1/3)" in report()
    assert "(m/n)" in report()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"precision": "bf16"}, "TRAIN.PRECISION is"),
        ({"departures": {"INPUT.SIZE": [128, 128]}}, "INPUT.SIZE is"),
        ({"split": {"sha256": "other", "labeled": 210, "unlabeled": 1, "origin": "found"}}, "split is"),
        ({"scored_images_sha256": "other"}, "the evaluation set is"),
        ({"scored_images_sha256": None, "scored_on": {"images": 18, "sha256": "other"}}, "the evaluation set is"),
        ({"seed": 9, "scored_images_sha256": None, "scored_on": {"images": 5, "sha256": "x"}}, "but 5 images"),
        ({"seed": 9, "classes": list("stuvwxyz")}, "the list of classes is"),
        ({"format": 2}, "from a newer SemAlign"),
        ({"history": None}, "is damaged"),
    ],
)
def test_runs_that_cannot_be_compared_are_refused(write, report, changes, cause):
    write("DGWM", **{"seed": 1, "accuracy": 50} | changes)
    assert cause in refusal(report)


@pytest.mark.parametrize("flags", [[], ["--select", "oracle"]])
def test_the_same_run_twice_is_refused(write, report, flags):
    write("FixMatch", 1, 70)
    assert "are the same run of FixMatch" in refusal(report, *flags)


def test_an_empty_report_is_refused_with_its_cause(write, report, tmp_path):
    assert "matches --targets and --seeds" in refusal(report, "--seeds", 9)
    (tmp_path / "empty").mkdir()
    assert "no finished run" in refusal(run, "report", tmp_path / "empty")


def test_a_column_for_each_precision(write, report):
    write("FixMatch", 1, 50, precision="bf16")
    assert "FixMatch 50.0 73.0 ± 2.9" in report("--by", "TRAIN.PRECISION")


def test_overrides_and_generated_splits_are_marked(write, report, trained):
    split = json.loads((trained / "result.json").read_text())["split"]
    write("SemAlign", 1, 60, departures={"TRAINER.SEMALIGN.TEMPERATURE": 1.0}, split=split)
    text = report("--targets", "photo")
    assert all(part in text for part in ("PACS†‡", "SemAlign 94.0", "SemAlign, TEMPERATURE 1.0† 72.0", "only photo"))
    assert "our gap" not in text


NAME = r"=1+1 <b> a_b% |\&{[~$#^"


def test_row_names_are_escaped_in_every_format(write, report):
    write(NAME, 1, 60)
    rows = list(csv.DictReader(report("--format", "csv").splitlines()))
    assert [(row["method"], row["mean"], row["difference"]) for row in rows][1:] == [
        ("SemAlign", "82.0", "9.0"),
        ("'" + NAME, "60.0", "-10.0"),
    ]
    assert r"| =1+1 \<b\> a\_b% \|\\\&{\[\~\$\#^ |" in report("--format", "markdown")
    assert r"=1+1 $<$b$>$ a\_b\% $|$\textbackslash{}\&\{{[}\~{}\$\#\^{} &" in report("--format", "latex")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
@pytest.mark.parametrize("style", ["latex", "booktabs"])
def test_the_latex_compiles(write, report, tmp_path, style):
    write(NAME, 1, 60, departures={"OPTIM.LR": 1})
    for seed in range(4, 25):
        write("SemAlign", seed, 80)
    tables = report("--format", style, "--per-target", "--per-seed", "--time")
    packages = "\\usepackage{booktabs}" if style == "booktabs" else ""
    (tmp_path / "a.tex").write_text(
        f"\\documentclass{{article}}{packages}\\begin{{document}}\n{tables}\n\\end{{document}}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "a.tex"], cwd=tmp_path, stdin=subprocess.DEVNULL, check=True)
    assert (tmp_path / "a.pdf").exists() and b"Float too large" not in (tmp_path / "a.log").read_bytes()


def test_runs_with_other_sources_have_a_column_of_their_own(write, report):
    write("SemAlign", 1, 60, ["photo"], sources=["cartoon", "sketch"], num_labeled=140)
    write("SemAlign", 1, 40, ["photo"], sources=["cartoon"], num_labeled=70)
    text = report()
    assert "Method PACS from cartoon† PACS from cartoon+sketch† PACS\n" in text
    assert "SemAlign 31.0 51.0 82.0 ± 2.2" in text


def test_a_held_out_accuracy_has_its_own_title_and_is_not_compared_with_the_paper(write, report):
    write("DGWM", 1, 50, measure="held_out", departures={"TEST.SPLIT": "val"})
    (table,) = [table for table in report().split("\n\n") if "DGWM" in table]
    assert table.startswith("Held-out source accuracy (%)")


def test_two_versions_of_a_users_method_are_two_rows_and_a_collapse_is_named(write, report):
    write("Mine", 1, 50, method_files={"code": "aaaaaa"}, predicts_only="dog")
    write("Mine", 2, 60, method_files={"code": "bbbbbb"})
    text = report()
    assert "Mine, code aaaaaa 50.0 (1/3)\nMine, code bbbbbb 60.0 (1/3)" in text
    assert "predict only one class: Mine, code aaaaaa, seed 1" in text


def sweep_on(root, folder, seeds):
    """Fill a folder as a sweep on all labels would, and return the accuracies."""
    folder.mkdir(parents=True)
    write_plan(folder, Plan({PlannedTask("SSDGFolder", -1, (target,), seed) for target in "ab" for seed in seeds}))
    changes = {"TRAINER.NAME": "ERM", "TRAIN.MAX_STEPS": 1, "TRAIN.EPOCH_STEPS": "auto"}
    runs = [(target, changes | {"DATASET.TARGET_DOMAINS": target, "SEED": seeds[0]}) for target in "ab"]
    return [train(root, folder / target, changes, base=TINY)["accuracy"] for target, changes in runs]


@pytest.mark.slow
def test_each_folder_is_one_column_named_for_it_with_its_own_seeds(tmp_path, said):
    leaves, pets = (make_folder(tmp_path / name, "abc", seed=seed) for seed, name in enumerate(["leaves", "pets"]))
    shutil.rmtree(pets / "a/cat")  # so that its runs differ in their labels, groups and balance
    first, second = sweep_on(leaves, tmp_path / "runs/1", [1]), sweep_on(pets, tmp_path / "runs/2", [2, 3])
    said()
    run("report", tmp_path / "runs")
    text = " ".join(said().split())
    assert "Target accuracy (%), all labels Method leaves† pets† " in text
    assert f"ERM† {sum(first) / 2:.1f} {sum(second) / 2:.1f} (1/2)" in text
    assert "Seeds: leaves: 1; pets: 2, 3." in text and "Targets: a, b." in text
    run("report", tmp_path / "runs", "--targets", "b")
    assert "Targets: b." in said()


@pytest.mark.slow
def test_two_folders_with_the_same_name_get_separate_columns(tmp_path, said):
    for seed in (1, 2):
        sweep_on(make_folder(tmp_path / str(seed) / "images", "abc", seed=seed), tmp_path / f"runs/{seed}", [seed])
    said()
    run("report", tmp_path / "runs", "--format", "csv")
    assert len({row["column"] for row in csv.DictReader(said().splitlines())}) == 2


def write_point(write, lr, seed, accuracy, held_out, label="Mine"):
    """Write the result of one grid point with the target photo and the given accuracy."""
    by_source = dict(zip(TARGETS[:2] + TARGETS[3:], held_out, strict=True))
    pooled = 100 - sum(held_out) / 3  # a rule that read this would choose otherwise
    changes = {"val_accuracy_by_source": by_source, "val_accuracy": pooled, "val_labels": 800 + seed}
    write(label, seed, accuracy + 9, ["photo"], departures={"OPTIM.LR": lr, "TRAIN.MAX_STEPS": lr}, **changes)


def test_model_selection_by_training_domain_validation_and_by_oracle(write, report, tmp_path):
    for point in [(1, 4, 50, [90, 60, 60]), (2, 4, 70, [69, 69, 69]), (1, 5, 80, [10, 10, 10]), (2, 5, 60, [20, 5, 9])]:
        write_point(write, *point)
    text = report("--select", "val", "--seeds", 4, 5)
    assert "selected on the sources" in text and "Mine 55.0 ± 5.0" in text and "on 804 to 805 held-out labels" in text
    assert "Mine photo 4 OPTIM.LR 1, TRAIN.MAX_STEPS 1 2 70.0\nMine photo 5 OPTIM.LR 2," in text and "80.0" not in text
    text = report("--select", "oracle", "--seeds", 4, 5)
    assert "Mine 75.0 ± 5.0" in text and "selected on the target (oracle)" in text

    write_point(write, 3, 4, 99, [0, 0, 0])
    write_plan(tmp_path, Plan(runs={"Mine,LR=4/photo/seed5": PlannedRun(("photo",), 5, "LR=4")}))
    for style in ("text", "csv"):
        text = report("--select", "val", "--seeds", 4, 5, "--format", style)
        assert (
            "could not be selected: Mine,LR=4/photo/seed5; Mine with OPTIM.LR 3, TRAIN.MAX_STEPS 3 (photo, seed 5)."
            in text
        )
    assert "could not be selected" not in report("--select", "val", "--seeds", 4)


@pytest.mark.parametrize(
    "other", [{"MODEL.BACKBONE.NAME": "dinov2"}, {"INPUT.SIZE": [448, 448]}, {"OPTIM.MAX_EPOCH": 99}]
)
def test_selection_gives_no_method_a_backbone_size_or_budget_that_the_others_lacked(write, report, other):
    held_out = {"val_accuracy_by_source": {"a": 50}}
    write("FixMatch", 4, 70, **held_out), write("Mine", 4, 70, **held_out)
    write("Mine", 4, 90, departures=other, val_accuracy_by_source={"a": 99})
    assert f"cannot share a column: {next(iter(other))} is" in refusal(report, "--select", "val", "--seeds", 4)


def test_a_budget_that_every_method_could_choose_is_stated(write, report):
    for label, epochs in [("FixMatch", 20), ("FixMatch", 40), ("Mine", 20), ("Mine", 40)]:
        write(label, 4, epochs, departures={"OPTIM.MAX_EPOCH": epochs}, val_accuracy_by_source={"a": epochs})
    assert "settings: OPTIM.MAX_EPOCH selected from 20 and 40." in report("--select", "val", "--seeds", 4)


def test_an_earlier_releases_result_loses_a_setting_that_had_no_effect(write, report, tmp_path):
    write("DGWM", 1, 50, departures={"DATALOADER.TRAIN_U.BATCH_SIZE": 32})
    for file in tmp_path.glob("*/result.json"):
        file.write_text(
            json.dumps({key: value for key, value in json.loads(file.read_text()).items() if key != "measure"})
        )
    assert "DGWM 50.0 (1/3)" in report()


def test_references_lie_below_a_rule_and_booktabs_ranks_the_others(write, report):
    for seed, close in enumerate([82, 79, 83], start=1):
        write("Close", seed, close)
        write("Every label", seed, 95, departures={"DATALOADER.TRAIN_X.EVERY_LABEL": True})
    first, _, gains = report("--format", "booktabs").split("\n\n")
    assert [line for line in first.splitlines() if "&" in line or "rule" in line] == [
        r"\toprule",
        r"Method & PACS \\",
        r"\midrule",
        r"FixMatch & 73.0 $\pm$ 2.9 \\",
        r"SemAlign & \textbf{82.0 $\pm$ 2.2} \\",
        r"Close & \underline{81.3 $\pm$ 1.7} \\",
        r"\midrule",
        r"Every label\dag{} & 95.0 $\pm$ 0.0 \\",
        r"\bottomrule",
    ]
    assert "Every label" not in gains and "---\nEvery label" in report()
    plain = report("--format", "latex")
    assert "\\hline\nEvery label" in plain and "rule" not in plain and "textbf" not in plain


@pytest.mark.parametrize("style", ["latex", "booktabs"])
def test_a_long_list_of_runs_is_split_across_latex_floats(write, report, style):
    for seed in range(4, 25):
        write("SemAlign", seed, 80)
    pages = [page for page in report("--format", style, "--per-seed").split("\n\n") if "Each run" in page]
    assert [(page.count("FixMatch &"), page.count("SemAlign &")) for page in pages] == [(24, 16), (0, 8)]


def test_a_plot_has_a_point_for_each_value_and_pools_the_choices_of_sources(write, report, tmp_path):
    write("SemAlign", 1, 60, ["photo"], sources=["cartoon"], num_labeled=70)
    write("SemAlign", 1, 40, ["photo", "cartoon", "art_painting"], sources=["sketch"], num_labeled=70)
    (panel,) = curves(read_report([tmp_path], seeds=[1]).columns, "sources").values()
    assert panel == {"FixMatch": {3: [70]}, "SemAlign": {1: [(51 + 31 + 43 + 52) / 4], 3: [80]}}
    write("SemAlign", 1, 30, departures={"DATASET.WRONG_LABELS": 0.2})
    panels = curves(read_report([tmp_path]).columns, "DATASET.WRONG_LABELS")
    assert panels["PACS, 10 labels a class"]["SemAlign"] == {0: [80, 81, 85], 0.2: [30]}
    assert "do not differ in labels" in refusal(report, "--plot", tmp_path / "plot.png")
    report("--plot", tmp_path / "plot.png", "--over", "sources")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_column_that_is_short_of_labels_stays_in_the_table_and_the_curve_of_its_budget(write, report, tmp_path):
    for ratio, used in [(2, 210), (50, 150)]:
        split = {"sha256": str(ratio), "labeled": used, "unlabeled": 1, "origin": "generated"}
        write("Fit", 1, 70, dataset="SSDGFolder", split=split, departures={"DATASET.LONG_TAIL": ratio})
    columns = read_report([tmp_path], by=["DATASET.LONG_TAIL"]).columns
    ((title, panel),) = curves([each for each in columns if "Fit" in each.rows], "DATASET.LONG_TAIL").items()
    assert "up to 10 labels a class" in title and panel == {"Fit": {2: [70], 50: [70]}}
    text = report("--by", "DATASET.LONG_TAIL")
    assert text.count("Target accuracy (%)") == 1 and "up to 10 labels a class" in text and "150 of 210" in text


def forget(folder, key):
    """Delete a key from a result.json, as if an earlier release had written it."""
    content = json.loads((folder / "result.json").read_text())
    del content[key]
    (folder / "result.json").write_text(json.dumps(content))


def seeds_by_title(*folders):
    return {column.title: column.seeds for column in read_report(folders).columns}


@pytest.mark.slow
def test_runs_with_other_groups_are_not_seeds_of_one_experiment(images, tmp_path):
    files = sorted(images.glob("*/*/*.png"))
    rows = [(file.relative_to(images), file.parent.name, file.parts[-3], f"p{n // 2}") for n, file in enumerate(files)]
    table = write_table(tmp_path / "table.csv", rows, "path,label,domain,patient")
    base = OWN | {"DATASET.TABLE": table, "DATASET.TARGET_DOMAINS": "d", "TRAIN.MAX_STEPS": 1}
    for seed, group in enumerate(["auto", "patient", "none"], start=1):
        train(images, tmp_path / group, {"SEED": seed, "DATASET.GROUP": group}, base=base)
    (grouped, seeds), ungrouped = seeds_by_title(tmp_path).items()
    assert f"groups {len(files) // 2} (" in grouped and seeds == [1, 2]
    assert ungrouped == (f"{images.name}, groups none", [3])
    forget(tmp_path / "patient", "groups")
    assert seeds_by_title(tmp_path / "auto", tmp_path / "patient") == {images.name: [1, 2]}


@pytest.mark.slow
def test_students_share_a_column_only_if_their_teachers_have_the_same_settings(images, tmp_path):
    for seed, (backbone, target) in enumerate([("test_resnet", "d"), ("test_resnet", "a"), ("resnet10t", "d")], 1):
        settings = {"MODEL.BACKBONE.NAME": backbone, "SEED": seed, "DATASET.TARGET_DOMAINS": target}
        settings |= {"DATASET.NAME": "SSDGFolder", "DATASET.ROOT": images, "OUTPUT_DIR": tmp_path / str(seed)}
        run_fit([QUICK_FIT | settings], distill="test_resnet", student_settings=QUICK_FIT | {"TRAIN.MAX_STEPS": 1})
    students = sorted(tmp_path.glob("*/distilled"))
    assert seeds_by_title(*students[:2]) == {f"{images.name}, distilled": [1, 2]}
    columns = seeds_by_title(*students)
    assert list(columns.values()) == [[3], [1, 2]] and "distilled, teacher random resnet10t" in next(iter(columns))
    forget(students[0], "teacher"), forget(students[2], "teacher")
    moved = students[1].rename(tmp_path / "moved")
    assert seeds_by_title(students[0], moved, students[2]) == columns


@pytest.mark.parametrize("flags", [[], ["--select", "oracle"]])
def test_two_trainers_under_one_label_are_refused(write, report, flags):
    write("FixMatch", 4, 50, trainer="ERM")
    assert "The row FixMatch would mix" in refusal(report, *flags)


def test_selection_never_picks_more_labels(write, report):
    every_label = {"DATALOADER.TRAIN_X.EVERY_LABEL": True}
    for accuracy, departures in [
        (50, {}),
        (60, {"OPTIM.LR": 1}),
        (90, every_label),
        (95, every_label | {"OPTIM.LR": 1}),
    ]:
        write("ERM", 4, accuracy, departures=departures)
    text = report("--select", "oracle", "--seeds", 4)
    assert "\nERM 60.0\n---" in text and "---\nERM, DATALOADER.TRAIN_X.EVERY_LABEL true† 95.0" in text


def test_no_key_that_changes_the_data_can_be_selected():
    of_data = {key: each for key, each in SHARED_OPTIONS.items() if Scope.DATA in each.scope or "DATASET." in key}
    assert not [key for key, each in of_data.items() if each.changes_result and each.role in (Role.METHOD, Role.BUDGET)]


def test_the_output_replaces_a_report_and_no_other_file(write, report, tmp_path):
    output = tmp_path / "out.csv"
    output.touch()
    for style in ["csv", "text", "markdown", "latex", "booktabs", "csv"]:
        report("--output", output, "--format", style)
        assert "FixMatch" in output.read_text("utf-8")
    for content in [b"path,label\na.png,dog\n", b"\\begin{table}\n\\caption{Mine}\n", b"\xff\xfe\x00"]:
        output.write_bytes(content)
        assert "is not a report" in refusal(report, "--output", output, "--format", "csv")
        assert output.read_bytes() == content
