"""Run folders of format 1, written by the commit that released it and opened by the current code."""

import json
import shutil
import subprocess

import pytest
import torch
from PIL import Image
from support import (
    ENGINES,
    FIXTURES,
    OWN,
    REPOSITORY,
    copy,
    copy_released_runs,
    evaluate,
    make_folder,
    make_miniature,
    make_oblongs,
    pairs,
    refusal,
    run,
    run_released,
    same_weights,
    share_right,
    train,
)

import semalign
from semalign.models.heads import Head, StochasticHead
from semalign.models.timm_networks import create_network
from semalign.runs.run import Run
from semalign.setup.resolve import run_config
from semalign.sweeps.sweep import refuse_deleted_settings

pytestmark = pytest.mark.slow

RELEASE = "fa93166"
UNSTORED = ["prototypes"]  # by the release's FBC-SA
BASE = OWN | {"OPTIM.MAX_EPOCH": 2}
WEIGHTS = {"MODEL.BACKBONE.PRETRAINED": True, "MODEL.BACKBONE.WEIGHTS": "weights.pt"}
ON_D = {"DATASET.TARGET_DOMAINS": "d"}
RUNS = {
    "copies": BASE
    | ON_D
    | WEIGHTS
    | {"DATASET.ROOT": "copies", "DATASET.NUM_LABELED": 18, "DATASET.SPLIT_DIR": "splits"},
    "no_target": BASE | {"DATASET.ROOT": "copies", "TRAINER.NAME": "FixMatch"},
    "oblong": BASE | ON_D | {"DATASET.ROOT": "oblong", "OPTIM.MAX_EPOCH": 10},
    # A new run would read each of these differently, or refuse it.
    "table": BASE | {"DATASET.ROOT": "copies", "DATASET.TABLE": "labels.csv", "INPUT.PIXEL_MEAN": (120, 120, 120)},
    "parts": BASE | {"DATASET.ROOT": "parts", "DATASET.SKIP_UNREADABLE": True},
    # The release stored the baselines' foreign keys in these runs. A new run drops them.
    "erm": BASE | ON_D | {"DATASET.ROOT": "copies", "TRAINER.NAME": "ERM", "TRAINER.STYLEMATCH.CONF_THRE": 0.5},
    "dgwm": BASE | ON_D | {"DATASET.ROOT": "copies", "TRAINER.NAME": "DGWM"},
    "fbcsa": BASE | ON_D | {"DATASET.ROOT": "copies", "TRAINER.NAME": "FBCSA"},
    "pacs": BASE
    | {"DATASET.ROOT": ".", "DATASET.NAME": "SSDGPACS", "DATASET.TARGET_DOMAINS": "photo", "DATASET.NUM_LABELED": 21},
}
SCRIPT = """
import itertools, json, shutil, sys, types
import numpy as np
from semalign.augment import colour

# It has Pillow's float64 rounding, which leaves some levels one lower than ours.
def autocontrast(images, _):
    low, high = images.amin((2, 3), keepdim=True).int(), images.amax((2, 3), keepdim=True).int()
    return ((images - low) * 255 // (high - low).clamp(min=1)).where(high > low, images).byte()

colour.autocontrast = autocontrast

from semalign.engine import batches
from semalign.engine.runtime import seed_globals, stream_seed
from semalign.engine.training import Training
from semalign.tools import export, train

# The release seeds its generators once an epoch. Seeded for each step, it draws what we draw.
rngs = {name: np.random.default_rng() for name in ("weak", "strong", "method")}
in_turn = itertools.cycle(rngs.values())
batches.np = types.SimpleNamespace(random=types.SimpleNamespace(default_rng=lambda seed: next(in_turn)))

def seeded_by_step(self, epoch, method, of_epoch=batches.Batches.of_epoch):
    drawn = of_epoch(self, epoch, method)
    for step in itertools.count(epoch * len(self)):
        for name, rng in rngs.items():
            rng.bit_generator.state = np.random.default_rng(stream_seed(1, step, name)).bit_generator.state
        seed_globals(stream_seed(1, step, "globals"))
        yield next(drawn)

batches.Batches.of_epoch = seeded_by_step

def save_and_keep(self, save=Training.save):
    save(self)
    if len(self.history) == 1:
        shutil.copytree(self.folder.path, f"broken/{self.folder.path.name}")

Training.save = save_and_keep
for arguments in json.loads(sys.argv[1]):
    train.main(arguments)
export.main(["finished/oblong"])
"""


def command(name, folder):
    flags = ["--engine", "builtin", "--dataset-config-file", "configs/datasets/folder.yaml"]
    return [*flags, "--output-dir", f"{folder}/{name}", *pairs(RUNS[name])]


def make_inputs(folder):
    root = make_folder(folder / "copies", each=10)
    for path in sorted(root.glob("a/*/*.png")):
        copy(root, path, path.with_stem(f"{path.stem} (1)"))
    copy(root, "d/cat/0.png", "b/cat/leak.png")
    copy(root, "b/cat/1.png", "c/dog/twin.png")
    rows = [
        f"{path.relative_to(root)},{'-1' if 'fox' in path.parts else path.parts[-2]},x" for path in root.glob("b/*/*")
    ]
    (root / "labels.csv").write_text("\n".join(["path,label,site", *rows]))
    make_oblongs(folder / "oblong")
    make_folder(folder / "parts", ["train", "test"], ["cat", "none"])
    Image.open(root / "a/cat/0.png").save(folder / "parts/train/cat/new.jp2")
    shutil.copy(FIXTURES / "images/ramp.heic", folder / "parts/train/cat/phone.heic")
    make_miniature(folder, "pacs")
    torch.manual_seed(0)
    padding = {"fc.unused": torch.zeros(17 * 2**20)}  # past the 64 MiB that the release read
    torch.save(create_network("test_resnet", (16, 16)).state_dict() | padding, folder / "weights.pt")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    code, folder = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("written")
    make_inputs(folder)
    run_released(RELEASE, code, SCRIPT, [command(name, "finished") for name in RUNS], folder)
    assert json.loads((folder / "finished/pacs/run.json").read_text())["format"] == 1
    return folder


@pytest.fixture
def here(written, tmp_path, monkeypatch):
    copy_released_runs(written, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def result(folder):
    return json.loads((folder / "result.json").read_text())


@pytest.mark.parametrize("name", RUNS)
def test_the_same_command_resumes_to_the_releases_weights(here, name, said, monkeypatch):
    monkeypatch.setattr(StochasticHead, "sample_groups", Head.sample_groups)  # to round as the release does
    split = (here / "broken" / name / "split.json").read_text()
    run("train", *command(name, "broken"))
    assert "Resuming from epoch 1" in said()
    assert same_weights(here / "broken" / name, here / "finished" / name, but=UNSTORED)
    assert (here / "broken" / name / "split.json").read_text() == split
    ours, theirs = (result(here / folder / name) for folder in ("broken", "finished"))
    theirs["departures"].pop("DATASET.TABLE", None)
    same = ["steps", "split", "departures", *([] if name == "oblong" else ["accuracy", "val_accuracy"])]
    assert [ours[key] for key in same] == [theirs[key] for key in same]
    run("train", *command(name, "broken"))
    assert "already complete" in said()


@pytest.mark.parametrize("name", [name for name in RUNS if name != "oblong"])
def test_the_same_command_finds_it_finished(here, name, said):
    before = (here / "finished" / name / "result.json").read_bytes()
    for _ in ("confirmed by scoring", "on record"):
        run("train", *command(name, "finished"))
        assert "already complete" in said()
    assert (here / "finished" / name / "result.json").read_bytes() == before


def test_a_folders_model_now_sees_the_whole_image_and_a_benchmarks_keeps_its_crop(here):
    folder = here / "finished/oblong"
    assert result(folder)["accuracy"] == 50
    assert [share_right(semalign.load(model), "oblong/d") for model in (folder, folder / "model.safetensors")] == [
        100,
        100,
    ]
    run("train", *command("oblong", "finished"))
    assert result(folder)["accuracy"] == 100
    assert semalign.load("finished/pacs").classifier.preprocessing.fit == "crop"


def test_it_keeps_its_held_out_images_and_says_which_are_duplicates(here, said):
    evaluate("finished/no_target")
    printed = said()
    assert f"* accuracy: {result(here / 'finished/no_target')['accuracy']:.1f}%" in printed
    assert "6 duplicates of training images" in printed
    evaluate("finished/no_target", "--target-domains", "b")
    assert "that the model trained on" in said()


def test_other_images_are_refused(here, written, said):
    other = shutil.copytree(written / "oblong", here / "other")
    Image.new("RGB", (9, 9)).save(other / "a/cat/1.png")
    assert "1 changed (a/cat/1.png)" in refusal(run, "train", *command("oblong", "finished"), "DATASET.ROOT", other)
    (other / "a/cat/1.png").unlink()
    assert "missing (a/cat/1.png" in refusal(run, "train", *command("oblong", "finished"), "DATASET.ROOT", other)


def test_its_split_file_loads_in_a_new_run_without_the_duplicates(here):
    run("train", *command("copies", "new"))
    old, new = (json.loads((here / folder / "copies/split.json").read_text()) for folder in ("finished", "new"))
    move_to_outdated = ("b/cat/leak.png", "b/cat/1.png", "c/dog/twin.png")
    assert new["train_x"] == [row for row in old["train_x"] if row[0] not in move_to_outdated]
    assert result(here / "new/copies")["scored_copies"] == 0


def test_it_is_reported_under_its_folders_name_and_drawn(here, said):
    run("report", "finished/oblong")
    assert "oblong†" in said()
    run("visualize", "finished/oblong")
    assert "100.0% on d" in (here / "finished/oblong/figures/index.html").read_text()


def test_its_sweep_is_finished_and_its_results_stand(here, said):
    settings = {key: value for key, value in RUNS["pacs"].items() if key != "DATASET.TARGET_DOMAINS"}
    (here / "sweep.yaml").write_text(json.dumps({"trainers": ["SemAlign"], "datasets": ["pacs"], "settings": settings}))
    folder = shutil.copytree(here / "finished/pacs", here / "out/pacs/nlab21/SemAlign/photo/seed1")
    for expected in ("Scoring again", "1 is finished already\nAll runs are finished"):
        run("sweep", "sweep.yaml", "--targets", "photo", "--output-dir", "out", "--engine", "builtin")
        assert expected in said()
    assert result(folder) == result(here / "finished/pacs")


@pytest.mark.parametrize("name", RUNS)
def test_a_sweep_refuses_to_omit_a_given_setting_but_not_a_former_default(here, name):
    def check(settings):
        settings = {"TRAINER.NAME": "SemAlign", "OUTPUT_DIR": f"finished/{name}"} | settings
        refuse_deleted_settings(Run(f"finished/{name}"), run_config(settings), settings)

    check(RUNS[name])
    fewer = {key: value for key, value in RUNS[name].items() if key != "INPUT.CUTOUT_LEN"}
    assert "other settings: INPUT.CUTOUT_LEN was 4, now 16." in refusal(check, fewer)


def test_its_config_still_serves_as_a_config_file(here):
    run("train", "--config-file", "finished/pacs/config.yaml", "--output-dir", "again", "--engine", "builtin")
    assert result(here / "again")["split"] == result(here / "finished/pacs")["split"]


@pytest.mark.parametrize("engine", ENGINES)
def test_its_fbcsa_as_a_users_file_trains_like_the_built_in_one(images, tmp_path, engine):
    shown = subprocess.run(
        ["git", "show", f"{RELEASE}:src/semalign/methods/fbcsa.py"], cwd=REPOSITORY, capture_output=True
    )
    if shown.returncode:
        pytest.skip(f"this checkout does not have commit {RELEASE}")
    (tmp_path / "fbcsa.py").write_bytes(shown.stdout)
    official = {"TRAINER.FBCSA.CONF_THRE": 0.34}
    official |= {"DATALOADER.TRAIN_X.SAMPLER": "SeqDomainSampler"}  # which the built-in FBC-SA chooses by itself
    users = official | {"TRAINER.NAME": f"{tmp_path}/fbcsa.py:FBCSA"}
    trained = train(images, tmp_path / "users", users, engine=engine)
    train(images, tmp_path / "ours", official | {"TRAINER.NAME": "FBCSA"}, engine=engine)
    assert (trained["label"], trained["departures"]["TRAINER.FBCSA.CONF_THRE"]) == ("FBC-SA (fbcsa.py)", 0.34)
    assert trained["history"][0]["loss_conformity"] > 0
    assert same_weights(tmp_path / "users", tmp_path / "ours", but=UNSTORED)


@pytest.mark.parametrize("start", ["finished/oblong", "finished/oblong/model.safetensors"])
def test_a_new_run_starts_from_the_releases_model(here, start, said):
    changes = {"MODEL.INIT_WEIGHTS": start, "TRAIN.MAX_STEPS": 1, "OPTIM.LR": 0, "MODEL.BACKBONE.TRAINED_BLOCKS": 0}
    train("oblong", here / "new", ON_D | changes, base=BASE)
    assert "for 2 of 2 classes" in said()
    torch.testing.assert_close(*(semalign.load(each).classifier.backbone.state_dict() for each in (start, "new")))
