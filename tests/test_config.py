import pytest
from support import REPOSITORY, checkout, refusal

from semalign import limits
from semalign.cli import Parser, add_data_flags, config_layers
from semalign.config.load import build_config
from semalign.config.tree import read_settings
from semalign.engine.identity import departures
from semalign.engine.optimization import learning_rate
from semalign.files import read_json, read_yaml


def from_command_line(*words):
    parser = Parser("")
    add_data_flags(parser)
    return build_config(*config_layers(*parser.parse_with_pairs([str(word) for word in words])))


def test_the_defaults_are_the_papers():
    cfg = from_command_line("--dataset-config-file", "configs/datasets/ssdg_pacs.yaml")
    assert (cfg.SEED, cfg.OPTIM.MAX_EPOCH, cfg.INPUT.SIZE, cfg.DATASET.NUM_LABELED) == (1, 20, (224, 224), 210)
    assert (cfg.OPTIM.LR, cfg.TRAINER.SEMALIGN.C_OPTIM.LR, cfg.TRAINER.SEMALIGN.C_OPTIM.MAX_EPOCH) == (0.003, 0.01, 20)
    assert departures(cfg) == {}


def test_dassls_precedence_and_pairs_after_a_list_flag(tmp_path):
    (tmp_path / "data.yaml").write_text("SEED: 2\nOPTIM: {LR: 1, MAX_EPOCH: 3}\nDATASET: {ROOT: first}")
    (tmp_path / "trainer.yaml").write_text("SEED: 3\nOPTIM:\n  LR: 1e-2")
    files = ["--dataset-config-file", tmp_path / "data.yaml", "--config-file", tmp_path / "trainer.yaml"]
    cfg = from_command_line(*files, "--seed", 0, "--root", "flag", "--target-domains", "a", "DATASET.ROOT", "pair")
    assert (cfg.SEED, cfg.OPTIM.LR, cfg.DATASET.ROOT, cfg.DATASET.TARGET_DOMAINS) == (0, 0.01, "pair", ("a",))
    assert cfg.TRAINER.SEMALIGN.C_OPTIM.MAX_EPOCH == 3


@pytest.mark.parametrize(("typed", "value"), [("auto", "auto"), ("True", True), ("false", False)])
def test_a_switch(typed, value):
    assert value == from_command_line("TRAIN.COMPILE", typed).TRAIN.COMPILE


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--trainer", "SemAlgin"], "Did you mean 'SemAlign'? Choose from: DGWM"),
        (["OPTIM.MAX_EPOCHS", 3], "Did you mean 'OPTIM.MAX_EPOCH'?"),
        (["OPTIM.LR", "0,01"], "must be a number"),
        (["OPTIM.MAX_EPOCH", 2.5], "whole number"),
        (["OPTIM.LR"], "has no partner"),
        (["TEST.FINAL_MODEL", "best_val"], "It takes: 'last_step'"),
        (["INPUT.TRANSFORMS", "['colorjitter']"], "Unknown transform"),
        (["--trainer", "FixMatch", "TRAINER.STYLEMATCH.APPLY_STY", True], "cannot be 'True'"),
        (["--config-file", "nowhere.yaml"], "no config file"),
    ],
)
def test_refusals(words, cause):
    assert cause in refusal(from_command_line, *words)


@pytest.mark.parametrize("file", sorted(REPOSITORY.glob("configs/trainers/*/*.yaml")), ids=lambda file: file.stem)
def test_each_shipped_file_is_for_its_folders_trainer(file, said):
    build_config(read_settings(file), {"TRAINER.NAME": file.parent.name})
    assert "not used" not in said()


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


def test_a_warm_up_comes_before_the_whole_schedule():
    options = build_config({"OPTIM.LR": 1, "OPTIM.MAX_EPOCH": 6, "OPTIM.WARMUP_EPOCH": 2}).OPTIM
    assert [learning_rate(options, epoch) for epoch in (0, 1, 2, 4, 5)] == pytest.approx([1e-5, 0.5, 1, 0.75, 0.5])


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


def test_deep_json(tmp_path):
    (tmp_path / "a.json").write_text("[" * 1_000_000)
    assert "nested too deeply" in refusal(read_json, tmp_path / "a.json", limits.LIST_BYTES)
