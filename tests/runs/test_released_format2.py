"""Runs, fits and exports of format 2, written by the commit that released it and opened by the current code."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import (
    HAS_DASSL,
    OWN,
    QUICK_FIT,
    TRAINERS,
    copy_released_runs,
    make_miniature,
    make_scenes,
    needs_dassl,
    pairs,
    refusal,
    run,
    run_released,
    same_weights,
    save,
    save_copy,
    scene,
    scores,
    snapshot,
    write_table,
)

import semalign
from semalign.runs.run import Run
from semalign.setup.resolve import run_config
from semalign.sweeps.sweep import refuse_deleted_settings

pytestmark = pytest.mark.slow

RELEASE = "3db18af"
BASE = OWN | {"OPTIM.MAX_EPOCH": 2, "TRAIN.EPOCH_STEPS": 3, "DATASET.ROOT": "plain", "DATASET.TARGET_DOMAINS": "d"}
TABLE = BASE | {"DATASET.TARGET_DOMAINS": "[]", "TRAINER.NAME": "ERM"}
PACS = {"DATASET.ROOT": ".", "DATASET.TARGET_DOMAINS": "photo", "DATASET.NUM_LABELED": 21}
RUNS = {
    "plain": BASE | {"DATASET.NUM_LABELED": 8, "DATASET.MORE_LABELS": "[fix.csv]"},
    "pooled": BASE | {"TRAINER.NAME": "FBCSA"},  # which is now given its domains
    "tower": BASE | {"MODEL.BACKBONE.NAME": "clip", "MODEL.BACKBONE.PRETRAINED": True, "INPUT.SIZE": 32},
    "fine_tuned": BASE | {"DATASET.ROOT": "leaky", "MODEL.INIT_WEIGHTS": "finished/plain"},
    "pacs": BASE | PACS | {"DATASET.NAME": "SSDGPACS"},
    "partial": TABLE | {"DATASET.TABLE": "partial.csv"},
    # Data leakage inflated the release's results for these, so they are evaluated again.
    "leaky": BASE | {"DATASET.ROOT": "leaky", "DATASET.WRONG_LABELS": 0.1},
    "patients": TABLE | {"DATASET.TABLE": "patients.csv"},
    "usage": TABLE | {"DATASET.TABLE": "usage.csv"},
    **({"dassls": BASE | PACS | {"DATASET.NAME": "PACS"}} if HAS_DASSL else {}),
}
LEAKY = {"leaky": 17, "fine_tuned": 17, "patients": 0, "usage": 2}  # with the number of images that may be scored
STUDENT = {"MODEL.BACKBONE.PRETRAINED": False, "INPUT.SIZE": 16, "TRAIN.MAX_STEPS": 12}
FIT = ["plain", "--target-domains", "d", "--backbone", "clip", "--distill", "test_resnet", *pairs(STUDENT)]
SCRIPT = """
import json, shutil, sys
import semalign
from semalign.engine.training import Training
from semalign.tools import export, fit, train

def save_and_keep(self, save=Training.save):
    save(self)
    if len(self.loop.history) == 1:
        folder = self.folder.path.parent if self.folder.path.name == "distilled" else self.folder.path
        shutil.copytree(folder, f"broken/{folder.name}")

Training.save = save_and_keep
trainings, fits = json.loads(sys.argv[1])
for arguments in trainings:
    train.main(arguments)
for arguments in fits:
    fit.main(arguments)
answers = {}
for name in ("plain", "tower", "fit", "corrected"):
    export.main([f"finished/{name}"])
    answers[name] = [[each.probabilities, each.unsure] for each in semalign.load(f"finished/{name}").predict("plain/d")]
json.dump(answers, open("answers.json", "w"))
"""


def command(name, folder):
    return [
        "--engine",
        "dassl" if name == "dassls" else "builtin",
        "--output-dir",
        f"{folder}/{name}",
        *pairs(RUNS[name]),
    ]


def make_inputs(folder, clip):
    (folder / "clip").symlink_to(clip)
    plain, leaky = make_scenes(folder / "plain"), make_scenes(folder / "leaky", seed=1)
    save(scene(0, 99), plain / "a/unlabeled/0.png"), save(scene(1, 98), plain / "b/unlabeled/0.png")
    for number in range(3):
        save_copy(leaky / f"d/cat/{number}.png", leaky / f"a/unlabeled/{number}", "smaller")
    save_copy(leaky / "a/cat/5.png", leaky / "b/dog/disputed", "jpeg")
    write_table(folder / "fix.csv", [("d/cat/0.png", "dog"), ("a/unlabeled/0.png", "cat")])
    rows = [(path.relative_to(plain), path.parent.name) for path in sorted(plain.glob("?/???/*.png"))]
    write_table(folder / "partial.csv", rows[:40])
    write_table(folder / "patients.csv", [(*row, number // 5) for number, row in enumerate(rows)], "path,label,patient")
    usage = [(*row, "PublicTest" if number >= 40 else "Training") for number, row in enumerate(rows)]
    write_table(folder / "usage.csv", usage, "path,label,Usage")
    make_miniature(folder, "pacs")


@pytest.fixture(scope="module")
def written(tmp_path_factory, tiny_clip):
    code, folder = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("written")
    make_inputs(folder, tiny_clip[0])
    corrected = ["plain", "--target-domains", "d", "--labels", "fix.csv", "--output-dir", "finished/corrected"]
    fits = [["--output-dir", "finished/fit", *FIT], [*corrected, *pairs(QUICK_FIT)]]
    run_released(RELEASE, code, SCRIPT, [[command(name, "finished") for name in RUNS], fits], folder)
    assert json.loads((folder / "finished/pacs/run.json").read_text())["format"] == 2
    return folder


@pytest.fixture(autouse=True)
def _here(written, tmp_path, monkeypatch):
    copy_released_runs(written, tmp_path)
    monkeypatch.chdir(tmp_path)


def result(folder):
    return json.loads(Path(folder, "result.json").read_text())


@pytest.mark.parametrize("name", [name for name in RUNS if name != "dassls"])
def test_a_sweep_may_omit_the_defaults_of_the_release(name):
    settings = {"TRAINER.NAME": "SemAlign", "OUTPUT_DIR": f"finished/{name}"} | RUNS[name]
    refuse_deleted_settings(Run(f"finished/{name}"), run_config(settings), settings)


@pytest.mark.parametrize("name", RUNS)
def test_the_same_command_resumes_to_the_releases_weights(name, said):
    run("train", *command(name, "broken"))
    assert "Resuming from epoch 1" in said()
    assert same_weights(Path("broken", name), Path("finished", name))
    ours, theirs = result(f"broken/{name}"), result(f"finished/{name}")
    if name == "pooled":  # a table now shows that it lacked its domains
        assert ours["departures"].pop("DATALOADER.TRAIN_X.SAMPLER") == "RandomSampler"
    same = ["dataset", "split", "departures", *([] if name in LEAKY else ["accuracy", "val_accuracy", "scored_on"])]
    assert [ours[key] for key in same] == [theirs[key] for key in same]
    assert json.loads(Path("broken", name, "run.json").read_text())["format"] == 3
    run("train", *command(name, "broken"))
    assert "already complete" in said()


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_keeps_its_result_unless_it_was_scored_on_training_images(name, said):
    before = Path("finished", name, "result.json").read_bytes()
    run("report", f"finished/{name}")
    assert f"{json.loads(before)['accuracy']:.1f}" in said()
    run("train", *command(name, "finished"))
    if name in LEAKY:
        after = result(f"finished/{name}")
        assert after["scored_on"]["images"] == LEAKY[name] and "that the model trained on" in after["evaluated_on"]
    else:
        assert "already complete" in said() and Path("finished", name, "result.json").read_bytes() == before


@pytest.mark.parametrize("name", ["plain", "tower", "fit", "corrected"])
def test_its_models_give_the_same_predictions_and_opening_them_changes_no_file(name, tmp_path):
    before, answers = snapshot(Path("finished")), json.loads(Path("answers.json").read_text())[name]
    for model in (f"finished/{name}", f"finished/{name}/model.safetensors"):
        predictions = semalign.load(model).predict("plain/d")
        assert [[pytest.approx(each.probabilities, abs=1e-6), each.unsure] for each in predictions] == answers
        assert scores(model, "plain")["accuracy"] == result(f"finished/{name}")["accuracy"]
    run("visualize", f"finished/{name}", "--output-dir", tmp_path / "page")
    if name in ("fit", "corrected"):
        run("audit", f"finished/{name}", "--output", tmp_path / "audit.csv")
    assert snapshot(Path("finished")) == before


def test_its_model_is_not_scored_on_a_resized_training_image():
    save_copy(Path("plain/a/cat/1.png"), Path("new/cat/old"), "smaller"), save(scene(1, 7), Path("new/dog/0.png"))
    assert scores("finished/corrected", "new")["total"] == 1


def test_a_refit_takes_over_its_labels(written):
    before = result("finished/corrected")
    Path("finished/corrected/config.yaml").write_text(
        Path("finished/corrected/config.yaml")
        .read_text()
        .replace(f"{written}/fix.csv", str(Path("fix.csv").absolute()))
    )
    for _ in ("from their table", "from the run"):
        run("fit", "plain", "--output-dir", "finished/corrected")
        assert [result("finished/corrected")[key] for key in ("split", "scored_on")] == [
            before["split"],
            before["scored_on"],
        ]
        Path("fix.csv").unlink(missing_ok=True)
    assert "NUM_LABELED" in refusal(run, "fit", "plain", "--output-dir", "finished/corrected", "--labels-per-class", 1)


def test_its_student_resumes(said):
    run("fit", "--output-dir", "broken/fit", *FIT)
    assert "Resuming from epoch 1" in said()
    assert same_weights(Path("broken/fit/distilled"), Path("finished/fit/distilled"))


@needs_dassl
def test_a_run_on_dassls_reader_stays_apart_from_the_benchmark(said):
    run("report", "finished/pacs", "finished/dassls", "--format", "csv")
    assert [line.split(",")[1] for line in said().splitlines()[1:]] == ["SSDGPACS", "PACS"]


METHODS_IN_A_SCRIPT = """
import json, sys
from semalign.config.option import Option, without
from semalign.methods import find_method
from {module} import code_digest

digests = {{}}
for name in json.loads(sys.argv[1]):
    base = find_method(name)
    own = {{"WEIGHT": Option(0.5, "weighs a loss", minimum=0), "KIND": Option("a", "its kind", choices=("a", "b"))}}
    type("Mine", (base,), {{"options": without(base.options, "C_OPTIM.GAMMA") | own, "__module__": "__main__"}})
    digests[name] = code_digest("Mine")
json.dump(digests, open("{file}", "w"))
"""


def test_a_method_in_a_script_keeps_the_digest_that_its_runs_have_stored(tmp_path):
    """Otherwise an upgrade would count as an edit of the method, and its runs could not be resumed."""
    (tmp_path / "code").mkdir()
    released = METHODS_IN_A_SCRIPT.format(module="semalign.methods.lookup", file="then.json")
    run_released(RELEASE, tmp_path / "code", released, TRAINERS, tmp_path)
    today = METHODS_IN_A_SCRIPT.format(module="semalign.methods.code_digest", file="now.json")
    subprocess.run([sys.executable, "-c", today, json.dumps(TRAINERS)], cwd=tmp_path, check=True)
    then, now = (json.loads((tmp_path / name).read_text()) for name in ("then.json", "now.json"))
    assert now == then
    assert len(set(now.values())) > len(TRAINERS) / 2
