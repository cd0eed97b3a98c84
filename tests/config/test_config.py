"""Config files, flags and KEY VALUE pairs: their precedence, their types, and the errors for invalid ones."""

import pytest
from support import REPOSITORY, checkout, evaluate, refusal, train

from semalign.cli import Parser, add_data_flags, arguments_from_flags
from semalign.config.dassl_keys import BASELINE_KEYS, DASSL_ONLY_KEYS
from semalign.config.files import read_settings
from semalign.config.keys import FIT_OPTIONS, SHARED_OPTIONS
from semalign.setup.resolve import build_config, find_overrides
from semalign.sweeps.spec import read_grid


def from_command_line(*words):
    parser = Parser("")
    add_data_flags(parser)
    parser.add_argument("--trainer")
    arguments = arguments_from_flags(*parser.parse_with_pairs(["--root", "images", *map(str, words)]))
    return build_config(*arguments.train_layers())


def test_the_defaults_are_the_papers():
    cfg = from_command_line("--dataset-config-file", "configs/datasets/ssdg_pacs.yaml")
    assert (cfg.SEED, cfg.OPTIM.MAX_EPOCH, cfg.INPUT.SIZE, cfg.DATASET.NUM_LABELED) == (1, 20, (224, 224), 210)
    assert (cfg.OPTIM.LR, cfg.TRAINER.SEMALIGN.C_OPTIM.LR, cfg.TRAINER.SEMALIGN.C_OPTIM.MAX_EPOCH) == (0.003, 0.01, 20)
    assert find_overrides(cfg) == {}


def test_every_help_text_is_a_sentence_that_fits_in_a_markdown_table():
    tables = [SHARED_OPTIONS, FIT_OPTIONS, DASSL_ONLY_KEYS, *(baseline.keys for baseline in BASELINE_KEYS.values())]
    texts = [option.help for table in tables for option in table.values()]
    assert [text for text in texts if not (text[0].isupper() and text.endswith(".") and "|" not in text)] == []


def test_dassls_precedence_and_pairs_after_a_list_flag(tmp_path):
    (tmp_path / "data.yaml").write_text("SEED: 2\nOPTIM: {LR: 1, MAX_EPOCH: 3}\nDATASET: {ROOT: first}")
    (tmp_path / "trainer.yaml").write_text("SEED: 3\nOPTIM:\n  LR: 1e-2")
    files = ["--dataset-config-file", tmp_path / "data.yaml", "--config-file", tmp_path / "trainer.yaml"]
    cfg = from_command_line(*files, "--seed", 0, "--root", "flag", "--target-domains", "a", "DATASET.ROOT", "pair")
    assert (cfg.SEED, cfg.OPTIM.LR, cfg.DATASET.ROOT, cfg.DATASET.TARGET_DOMAINS) == (0, 0.01, "pair", ("a",))
    assert cfg.TRAINER.SEMALIGN.C_OPTIM.MAX_EPOCH == 3


@pytest.mark.parametrize(("typed", "value"), [("auto", "auto"), ("True", True), ("false", False)])
def test_a_boolean_that_also_takes_auto(typed, value):
    assert value == from_command_line("TRAIN.COMPILE", typed).TRAIN.COMPILE


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--trainer", "SemAlgin"], "Did you mean 'SemAlign'? Choose from: DGWM"),
        (["OPTIM.MAX_EPOCHS", 3], "Did you mean 'OPTIM.MAX_EPOCH'?"),
        (["OPTIM.LR", "0,01"], "must be a number of at least 0"),
        (["OPTIM.MAX_EPOCH", 2.5], "whole number"),
        (["OPTIM.LR"], "'OPTIM.LR' lacks a key or a value"),
        (["TEST.FINAL_MODEL", "best_val"], "only 'last_step' is supported. The protocol evaluates the final model"),
        (["INPUT.FIT", "pad"], "Choose from: 'crop', 'whole'."),
        (["INPUT.SIZE", 4], "a list of whole numbers from 8 to 2048, not '4'"),
        (["SEED", 2**32], "a whole number from 0 to 4294967295"),
        (["INPUT.TRANSFORMS", "['colorjitter']"], "Unknown transform"),
        (["--trainer", "FixMatch", "TRAINER.STYLEMATCH.APPLY_STY", True], "cannot be 'True'"),
        (["--config-file", "nowhere.yaml"], "no config file"),
        (["INPUT.VALUE_RANGE", "(9,1)"], "(min,max) pixel values"),
    ],
)
def test_refusals(words, cause):
    assert cause in refusal(from_command_line, *words)


@pytest.mark.parametrize("file", sorted(REPOSITORY.glob("configs/trainers/*/*.yaml")), ids=lambda file: file.stem)
def test_each_shipped_file_is_for_its_folders_trainer(file, said):
    build_config(read_settings(file), {"TRAINER.NAME": file.parent.name})
    assert "not used" not in said()


@pytest.mark.parametrize(
    ("trainer", "key", "value", "reason"),
    [
        ("SemAlign", "INPUT.NO_TRANSFORM", True, "List the transforms"),
        ("SemAlign", "OPTIM.STAGED_LR", True, "The head has its own learning rate"),
        ("UPCSC", "TRAINER.STYLEMATCH.P_OPTIM.SGD_DAMPNING", 0.5, "dampening is not supported"),
        ("ERM", "TRAINER.STYLEMATCH.APPLY_AUG", True, "use --trainer FixMatch"),
        ("FBCSA", "TRAINER.FBASA.CLASSIFIER", "stochastic", "Only the variant that builds on FixMatch"),
        ("SemAlign", "TRAINER.DGWM.CLASSIFIER", "stochastic", "Only the variant that builds on FixMatch"),
        ("FixMatch", "TRAINER.FIXMATCH.N_ENSEMBLE", "many", "a whole number"),
    ],
)
def test_an_unsupported_foreign_value_is_refused_with_the_reason(trainer, key, value, reason):
    assert reason in refusal(build_config, {"TRAINER.NAME": trainer, key: value})


def test_foreign_keys_are_checked_and_left_out_of_the_config():
    theirs = {"VERBOSE": False, "OPTIM.STAGED_LR": False, "TRAINER.STYLEMATCH.N_ENSEMBLE": 3}
    cfg = build_config(theirs, {"TRAINER.NAME": "FixMatch", "TRAINER.STYLEMATCH.CONF_THRE": 0.5})
    assert cfg == build_config({"TRAINER.NAME": "FixMatch", "TRAINER.SSDGFIXMATCH.CONF_THRE": 0.5})
    assert not {"VERBOSE", "OPTIM.STAGED_LR", "TRAINER.SSDGFIXMATCH.N_ENSEMBLE"} & cfg.values.keys()


def test_a_users_class_reads_its_baselines_files_and_may_take_a_foreign_key_for_its_own(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from semalign.config.option import Option\n"
        "from semalign.methods.fixmatch import FixMatch\n"
        "class Styled(FixMatch):\n"
        "    options = FixMatch.options | {'APPLY_STY': Option(False, 'its own')}\n"
    )
    theirs = {"TRAINER.STYLEMATCH.APPLY_STY": True, "TRAINER.STYLEMATCH.SAVE_SIGMA": False}
    settings = build_config(theirs, {"TRAINER.NAME": f"{tmp_path}/mine.py:Styled"}).TRAINER.STYLED
    assert (settings.APPLY_STY, "SAVE_SIGMA" in settings) == (True, False)


@pytest.mark.parametrize("peer", ["ssdg-benchmark", "FBC-SA", "DGWM", "UPCSC"])
def test_the_official_files_load_unchanged(peer):
    files = sorted(checkout(peer).glob("configs/trainers/*/*.yaml"))
    assert files
    for dataset in checkout(peer).glob("configs/datasets/ssdg_*.yaml"):
        for file in files:
            is_fixmatch = file.parent.name == "StyleMatch" and file.stem.endswith("v4")
            for trainer in [file.parent.name, *["FixMatch"] * is_fixmatch]:
                cfg = build_config(read_settings(dataset), read_settings(file), {"TRAINER.NAME": trainer})
                assert [node.C_OPTIM.LR for key, node in cfg.TRAINER.items() if key != "NAME"] == [0.01]


@pytest.mark.parametrize(
    "words", [["[random_flip,normalize]"], ["[random_flip,", "normalize]"], ["('random_flip','normalize',)"]]
)
def test_a_list_typed_as_in_yaml_or_python(words):
    assert from_command_line("INPUT.TRANSFORMS", *words).INPUT.TRANSFORMS == ("random_flip", "normalize")


@pytest.mark.parametrize("name", ["2021_03", "010", "2024-01-05", "1.10", "no", "1e3", "12:30"])
def test_a_domains_name_stays_text(tmp_path, name):
    (tmp_path / "a.yaml").write_text(f"DATASET:\n  TARGET_DOMAINS: [{name}]\n  SOURCE_DOMAINS: {name}")
    in_a_file = from_command_line("--config-file", tmp_path / "a.yaml").DATASET
    in_pairs = from_command_line("DATASET.TARGET_DOMAINS", f"[{name}]", "DATASET.SOURCE_DOMAINS", f"({name},)").DATASET
    assert {node[key] for node in (in_a_file, in_pairs) for key in ("TARGET_DOMAINS", "SOURCE_DOMAINS")} == {(name,)}
    (tmp_path / "sweep.yaml").write_text(f"trainers: [ERM]\ndatasets: [folder]\ntargets: [{name}]")
    assert read_grid(tmp_path / "sweep.yaml").runs({})[0].settings["DATASET.TARGET_DOMAINS"] == [name]


def test_a_grids_folders_are_named_by_value(tmp_path):
    (tmp_path / "sweep.yaml").write_text(
        "trainers: [ERM]\ndatasets: [folder]\ngrid: {OPTIM.LR: 0.010, OPTIM.SGD_NESTEROV: yes}"
    )
    assert read_grid(tmp_path / "sweep.yaml").runs({})[0].folder.parts[2] == "ERM,LR=0.01,SGD_NESTEROV=True"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"MODEL.BACKBONE.WEIGHTS": "mine.pt"}, "WEIGHTS would not be used"),
        ({"INPUT.PIXEL_MEAN": (124, 116, 104)}, "Divide it by 255"),
        ({"INPUT.PIXEL_STD": (58, 57, 57)}, "Divide it by 255"),
        ({"DATASET.NAME": "SSDGPACS", "DATASET.LAYOUT": "class"}, "DATASET.LAYOUT is for SSDGFolder"),
    ],
)
def test_a_setting_that_a_run_would_not_honour_is_refused(images, tmp_path, changes, cause):
    assert cause in refusal(train, images, tmp_path, changes)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--resume", "other"], "with --model-dir"),
        (["INPUT.SIZE", 64], "trained with INPUT.SIZE (16, 16)"),
        (["--backbone", "resnet50"], "MODEL.BACKBONE.NAME test_resnet"),
        (["--trainer", "ERM"], "TRAINER.NAME SemAlign"),
    ],
)
def test_eval_only_refuses_what_it_cannot_honour(trained, words, cause):
    assert cause in refusal(evaluate, trained, *words)


def test_eval_only_takes_the_runs_own_settings_and_names_the_model(trained, said):
    evaluate(
        trained,
        "--dataset-config-file",
        "configs/datasets/folder_paper.yaml",
        "INPUT.SIZE",
        16,
        "DATASET.NUM_LABELED",
        18,
    )
    assert f"Model: {trained}, epoch 6: test_resnet at 16 x 16 px" in said()
