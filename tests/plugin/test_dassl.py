"""Against the real Dassl, and beside ssdg-benchmark."""

import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest
from support import (
    CLASS_NAMES,
    OWN,
    REPOSITORY,
    STUDY,
    TINY,
    TRAINERS,
    checkout,
    make_folder,
    make_miniature,
    make_oblongs,
    make_scenes,
    needs_dassl,
    pairs,
    refusal,
    run,
    same_weights,
    save_copy,
    train,
)

from semalign.config.files import read_settings
from semalign.config.keys import SHARED_OPTIONS
from semalign.data.registry import read_dataset
from semalign.reports.columns import read_report
from semalign.setup.dassl_config import given_and_defaults
from semalign.setup.resolve import build_config

pytestmark = [needs_dassl, pytest.mark.slow]
PACS = TINY | {"DATASET.NAME": "SSDGPACS", "DATASET.TARGET_DOMAINS": "photo", "DATASET.NUM_LABELED": 21}


def python(*arguments, path=(), cwd=None):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*path, checkout("Dassl.pytorch")]))}
    command = [sys.executable, *map(str, arguments)]
    ended = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=cwd)
    assert ended.returncode == 0, ended.stdout[-2000:] + ended.stderr[-4000:]
    return ended.stdout


def with_our_plugin(script, folder):
    """Someone's train.py, with the two additions that docs/dassl.md asks for."""
    text = script.read_text()
    text = text.replace("def print_args(", "import semalign.datasets, semalign.trainers\n\n\ndef print_args(", 1)
    text = text.replace("\n    extend_cfg(cfg)\n", "\n    extend_cfg(cfg)\n    semalign.trainers.extend_cfg(cfg)\n", 1)
    (folder / "train.py").write_text(text)
    return folder / "train.py"


def dassl_arguments(root, output, trainer, changes=None):
    settings = PACS | {"INPUT.SIZE": (16, 16), "DATASET.TARGET_DOMAINS": ("photo",)} | (changes or {})
    flags = ["--root", root, "--output-dir", output, "--trainer", trainer, "--seed", 1]
    flags += ["--dataset-config-file", REPOSITORY / "configs/datasets/ssdg_pacs.yaml"]
    return [*flags, "--config-file", REPOSITORY / "configs/trainers/paper.yaml", *pairs(settings)]


def build_dassl_trainer(trainer, root, output, settings):
    """Built from Dassl's own config, as someone's train.py would."""
    from dassl.config import get_cfg_default

    import semalign.trainers

    cfg = get_cfg_default()
    semalign.trainers.extend_cfg(cfg)
    for file in ("configs/datasets/folder.yaml", "configs/trainers/paper.yaml"):
        cfg.merge_from_file(REPOSITORY / file)
    cfg.merge_from_list(pairs(settings | {"DATASET.ROOT": root, "OUTPUT_DIR": output}))
    return getattr(semalign.trainers, trainer)(cfg)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_both_engines_give_the_same_split_losses_and_weights(images, tmp_path, trainer):
    ours, dassls = (
        train(images, tmp_path / each, {"TRAINER.NAME": trainer}, engine=each) for each in ("builtin", "dassl")
    )
    assert (ours["split"], ours["accuracy"]) == (dassls["split"], dassls["accuracy"])
    assert [epoch["loss"] for epoch in ours["history"]] == [epoch["loss"] for epoch in dassls["history"]]
    assert same_weights(tmp_path / "builtin", tmp_path / "dassl")


def test_the_stock_train_py_runs_and_evaluates_semalign(miniatures, tmp_path):
    script = with_our_plugin(checkout("Dassl.pytorch") / "tools/train.py", tmp_path)
    python(script, *dassl_arguments(miniatures, tmp_path / "stock", "SemAlign"))
    result = train(miniatures, tmp_path / "ours", base=PACS)
    assert same_weights(tmp_path / "stock", tmp_path / "ours")
    assert (tmp_path / "stock/log.txt").read_text().count("Finish training") == 1
    train(miniatures, tmp_path / "other", {"TRAINER.NAME": "ERM"}, base=PACS)
    assert sorted(read_report([tmp_path / "stock", tmp_path / "other"]).columns[0].rows) == ["ERM", "SemAlign"]
    assert json.loads((tmp_path / "stock/result.json").read_text())["departures"] == result["departures"]
    flags = ["--eval-only", "--model-dir", tmp_path / "stock"]
    printed = python(script, *flags, *dassl_arguments(miniatures, tmp_path / "eval", "SemAlign"))
    assert f"* accuracy: {result['accuracy']:.1f}%" in printed


def test_beside_ssdg_benchmark_and_sharing_split_files_both_ways(tmp_path):
    peer, root = checkout("ssdg-benchmark"), make_miniature(tmp_path / "data", "pacs")
    script = with_our_plugin(peer / "train.py", tmp_path)
    sources = {"DATASET.SOURCE_DOMAINS": ("art_painting", "cartoon", "sketch")}
    python(script, *dassl_arguments(root, tmp_path / "beside", "SemAlign", sources), path=[peer])
    train(root, tmp_path / "ours", base=PACS)
    assert same_weights(tmp_path / "beside", tmp_path / "ours")

    weights = "from trainers.adain.net import *; import torch; torch.save(vgg.state_dict(), 'vgg.pth')"
    python("-c", f"{weights}; torch.save(decoder.state_dict(), 'decoder.pth')", path=[peer], cwd=tmp_path)
    theirs = sources | {"MODEL.BACKBONE.NAME": "resnet18", "OPTIM.MAX_EPOCH": 1, "DATALOADER.NUM_WORKERS": 0}
    theirs |= {"TRAINER.STYLEMATCH.ADAIN_VGG": "vgg.pth", "TRAINER.STYLEMATCH.ADAIN_DECODER": "decoder.pth"}

    def their_fixmatch(program, seed):
        arguments = dassl_arguments(root, tmp_path / f"theirs{seed}", "StyleMatch", theirs | {"SEED": seed})
        arguments[arguments.index("--config-file") + 1] = peer / "configs/trainers/StyleMatch/ssdg_pacs_v4.yaml"
        ours_alone = arguments.index("TRAINER.SEMALIGN.PROTOTYPES")
        del arguments[ours_alone : ours_alone + 2]
        return python(program, *arguments, path=[peer], cwd=tmp_path)

    written = (root / "pacs/splits_ssdg/photo_nlab21_seed1.json").read_bytes()
    printed = their_fixmatch(script, seed=1)
    assert all(
        part in printed for part in ("Reading split from", "photo_nlab21_seed1.json", "loss_u_aug", "* accuracy")
    )
    assert (root / "pacs/splits_ssdg/photo_nlab21_seed1.json").read_bytes() == written
    their_fixmatch(peer / "train.py", seed=2)
    found = train(root, tmp_path / "found", {"SEED": 2}, base=PACS)["split"]
    drawn = read_dataset(build_config(PACS, {"DATASET.ROOT": root, "SEED": 2, "DATASET.SPLIT_DIR": tmp_path})).split
    assert (found["origin"], found["sha256"]) == ("found", drawn.digest)


def test_a_dassl_trainers_test_gives_the_results_metrics_as_trained_and_as_loaded(images, tmp_path):
    settings = STUDY | {"INPUT.SIZE": (16, 16), "DATASET.TARGET_DOMAINS": ("d",), "DATASET.VAL_PERCENT": 0.4}
    settings = {key: value for key, value in settings.items() if not key.startswith("TRAINER")}
    trainer = build_dassl_trainer("ERM", images, tmp_path, settings)
    trainer.train()
    result = json.loads((tmp_path / "result.json").read_text())
    assert [trainer.test(), trainer.test("val")] == [result["accuracy"], result["val_accuracy"]]
    loaded = build_dassl_trainer("ERM", images, tmp_path / "other", settings)
    loaded.load_model(str(tmp_path))
    assert [loaded.test(), loaded.test("val")] == [result["accuracy"], result["val_accuracy"]]
    assert "is not a run folder" in refusal(loaded.load_model, str(tmp_path / "model.safetensors"))


def test_dassls_names_are_never_replaced():
    from dassl.engine import TRAINER_REGISTRY

    import semalign.trainers  # noqa: F401

    assert TRAINER_REGISTRY.get("FixMatch").__module__ == "dassl.engine.ssl.fixmatch"
    assert {"SSDGFixMatch", "SemAlign", "UPCSC"} <= set(TRAINER_REGISTRY.registered_names())


@pytest.mark.parametrize("engine", ["builtin", "dassl"])
@pytest.mark.parametrize(
    ("file", "key", "target"),
    [
        ("dg/pacs", "pacs", "photo"),
        ("dg/office_home_dg", "officehome", "art"),
        ("dg/digits_dg", "digitsdg", "syn"),
        ("da/mini_domainnet", "minidomainnet", "real"),
    ],
)
def test_dassls_own_files_give_the_baselines_split(miniatures, tmp_path, engine, file, key, target):
    task = {"DATASET.TARGET_DOMAINS": target, "DATASET.NUM_LABELED": 3 * len(CLASS_NAMES[key]), "TRAIN.MAX_STEPS": 1}
    base = {key: value for key, value in TINY.items() if key != "DATASET.NAME"} | task
    flags = ["--dataset-config-file", checkout("Dassl.pytorch") / f"configs/datasets/{file}.yaml"]
    result = train(miniatures, tmp_path / "run", {}, *flags, engine=engine, base=base)
    ours = build_config(read_settings(f"configs/datasets/ssdg_{key}.yaml"), base, {"DATASET.ROOT": miniatures})
    assert (result["dataset"], result["split"]["sha256"]) == (ours.DATASET.NAME, read_dataset(ours).split.digest)
    assert "semalign download" in refusal(train, tmp_path, tmp_path / "none", {}, *flags, engine=engine, base=base)


@pytest.fixture
def vlcs(tmp_path):
    """A dataset of Dassl's, in its layout, with a resized target image among the sources."""
    for number, domain in enumerate(["CALTECH", "LABELME", "PASCAL", "SUN"]):
        make_scenes(tmp_path / "data/VLCS" / domain, ["train", "crossval", "test"], each=8, seed=number)
    for path in list((tmp_path / "data").rglob("*.png")):
        save_copy(path, path.with_suffix(""), "jpeg"), path.unlink()
    leak = save_copy(tmp_path / "data/VLCS/SUN/test/cat/0.jpg", tmp_path / "data/VLCS/PASCAL/train/cat/leak", "larger")
    leak.rename(leak.with_suffix(".jpg"))
    return tmp_path / "data", {"DATASET.NAME": "VLCS", "DATASET.TARGET_DOMAINS": "sun", "DATASET.NUM_LABELED": 24}


def test_a_dassl_dataset_is_split_and_deduplicated_like_a_builtin_one(vlcs, tmp_path):
    root, task = vlcs
    result = train(root, tmp_path / "run", task, engine="dassl")
    assert (result["split"]["labeled"], result["split"]["unlabeled"], result["copies"]["of_target"]) == (24, 24, 1)
    run("visualize", tmp_path / "run")
    assert (tmp_path / "run/figures/index.html").exists()
    harder = train(
        root, tmp_path / "harder", task | {"DATASET.LONG_TAIL": 4, "DATASET.WRONG_LABELS": 1}, engine="dassl"
    )
    assert harder["split"]["labeled"] == 3 * (4 + 1)
    rows = json.loads((tmp_path / "harder/split.json").read_text())["train_x"]
    assert all(label == ("/cat/" in path) for path, label, _ in rows)


def test_a_dassl_programs_choices_are_honoured_whatever_their_values(images, tmp_path):
    small = {key: value for key, value in STUDY.items() if key.startswith(("MODEL", "USE_CUDA", "DATASET.NUM"))}
    small |= {"INPUT.SIZE": (16, 16), "TRAIN.CHECKPOINT_SECONDS": 60}

    def settings(changes):
        cfg = build_dassl_trainer("ERM", images, tmp_path, small | changes).training.cfg
        return cfg.DATALOADER.TRAIN_X.SAMPLER, cfg.OPTIM.LR_SCHEDULER, cfg.TRAINER.ERM.C_OPTIM.LR_SCHEDULER

    assert settings({}) == ("RandomSampler", "cosine_steps", "cosine_steps")
    papers = {"DATALOADER.TRAIN_X.SAMPLER": "SeqDomainSampler", "OPTIM.LR_SCHEDULER": "cosine"}
    assert settings(papers) == ("SeqDomainSampler", "cosine", "cosine")


def test_a_dassl_programs_config_remembers_its_choices_through_copies_and_late_nodes():
    from dassl.config import get_cfg_default
    from yacs.config import CfgNode

    from semalign.trainers import extend_cfg

    cfg = get_cfg_default()
    cfg.OPTIM.LR = 0.5  # in the program's own extend_cfg
    extend_cfg(cfg)
    cfg.OPTIM.NAME = cfg.OPTIM.NAME
    cfg.MINE = CfgNode({"A": 1})
    extend_cfg(cfg)
    cfg.merge_from_other_cfg(CfgNode({"MINE": {"A": 2}, "DATASET": {"NUM_LABELED": -1}}))
    for each in cfg, cfg.clone(), pickle.loads(pickle.dumps(cfg)):
        assert given_and_defaults(each, SHARED_OPTIONS)[0] == {
            "OPTIM.LR": 0.5,
            "OPTIM.NAME": "adam",
            "DATASET.NUM_LABELED": -1,
        }


def test_one_of_dassls_trainers_on_our_dataset(images, tmp_path):
    settings = {key: value for key, value in STUDY.items() if not key.startswith("TRAINER")}
    settings |= {"MODEL.BACKBONE.NAME": "resnet18", "OPTIM.MAX_EPOCH": 1, "DATALOADER.NUM_WORKERS": 0}
    arguments = ["--trainer", "dassl:EntMin", "--root", images, "--output-dir", tmp_path, *pairs(settings)]
    printed = python("-m", "semalign.tools", "train", *arguments)
    assert "# train_u  36" in printed
    accuracy = next(line for line in printed.splitlines() if line.startswith("* accuracy"))
    assert accuracy in python("-m", "semalign.tools", "train", "--eval-only", *arguments)
    other_target = [*arguments, "DATASET.TARGET_DOMAINS", "a"]
    assert "holds a run that differs in DATASET." in refusal(run, "train", *other_target)
    assert "has trained on a." in refusal(run, "train", "--eval-only", *other_target)
    assert "Found checkpoint" in python("-m", "semalign.tools", "train", *arguments, "OPTIM.MAX_EPOCH", 2)
    (tmp_path / "model/model.pth.tar-1").unlink()
    assert "* accuracy" in python("-m", "semalign.tools", "train", "--eval-only", *arguments)  # the latest epoch
    assert "Did you mean 'Vanilla'?" in refusal(run, "train", images, "--trainer", "dassl:Vanila")
    assert "one of Dassl's own trainers" in refusal(train, images, tmp_path)


def test_one_of_dassls_trainers_does_not_write_into_a_run_of_ours(images, trained):
    assert "holds a SemAlign run" in refusal(
        run, "train", images, "--trainer", "dassl:Vanilla", "--output-dir", trained
    )


def test_a_dataset_of_dassls_whose_labels_are_shifted_in_one_domain_is_refused(tmp_path):
    images = make_folder(tmp_path / "office31", ["amazon", "webcam"], ["cat", "dog", "fox"])
    shutil.rmtree(images / "webcam/cat")
    office = {"DATASET.NAME": "Office31", "DATASET.SOURCE_DOMAINS": "amazon", "DATASET.TARGET_DOMAINS": "webcam"}
    office |= {"DATASET.NUM_LABELED": 6, "TRAIN.MAX_STEPS": 1}
    assert "'dog' different labels" in refusal(train, tmp_path, tmp_path / "run", office, engine="dassl")
    (images / "webcam/cat").mkdir()
    assert train(tmp_path, tmp_path / "run", office, engine="dassl")["classes"] == ["cat", "dog", "fox"]


def test_parse_test_res_reads_the_logs_of_both_engines(images, tmp_path):
    accuracies = [
        round(train(images, tmp_path / f"seed{seed}", {"SEED": seed}, engine=engine)["accuracy"], 1)
        for seed, engine in enumerate(["builtin", "dassl"])
    ]
    printed = python(checkout("Dassl.pytorch") / "tools/parse_test_res.py", tmp_path)
    assert f"accuracy: {sum(accuracies) / 2:.1f}% +- {abs(accuracies[0] - accuracies[1]) / 2:.1f}%" in printed


@pytest.mark.parametrize("dataset", ["folder", "folder_paper"])
def test_the_stock_train_py_gives_a_folder_the_defaults_that_ours_does(tmp_path, dataset):
    script = with_our_plugin(checkout("Dassl.pytorch") / "tools/train.py", tmp_path)
    root, file = make_oblongs(tmp_path / "images"), REPOSITORY / f"configs/datasets/{dataset}.yaml"
    settings = OWN | {"INPUT.SIZE": (16, 16), "DATASET.TARGET_DOMAINS": ("d",), "OPTIM.MAX_EPOCH": 2}
    flags = ["--root", root, "--trainer", "SemAlign", "--seed", 1, "--dataset-config-file", file]
    flags += ["--config-file", REPOSITORY / "configs/trainers/paper.yaml"]
    python(script, *flags, "--output-dir", tmp_path / "stock", *pairs(settings))
    result = train(root, tmp_path / "ours", {}, "--dataset-config-file", file, base=settings)
    assert same_weights(tmp_path / "stock", tmp_path / "ours")
    flags += ["--eval-only", "--model-dir", tmp_path / "stock", "--output-dir", tmp_path / "eval"]
    assert f"* accuracy: {result['accuracy']:.1f}%" in python(script, *flags, *pairs(settings))


def test_in_a_dassl_programs_config_foreign_keys_load_and_are_checked(images, tmp_path):
    def build(changes):
        small = {key: value for key, value in STUDY.items() if key.startswith(("MODEL", "USE_CUDA"))}
        return build_dassl_trainer("SSDGFixMatch", images, tmp_path, small | changes)

    assert "N_ENSEMBLE" not in build({"TRAINER.SSDGFIXMATCH.N_ENSEMBLE": 3}).model.settings
    assert "use --trainer StyleMatch" in refusal(build, {"TRAINER.SSDGFIXMATCH.APPLY_STY": True})
    assert "no checkpoint selection" in refusal(build, {"TEST.FINAL_MODEL": "best_val"})
