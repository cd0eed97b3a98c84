"""What the user gives is honoured or refused, and a table shows what differs."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
import yaml
from PIL import Image
from support import OWN, REPOSITORY, TINY, make_folder, make_scenes, quick_fit, refusal, run, train, write_table

import semalign
from semalign.config.config import Origin
from semalign.config.dassl_keys import DASSL_BENCHMARK_NAMES
from semalign.config.files import read_settings
from semalign.data.benchmarks import BENCHMARKS
from semalign.data.registry import read_dataset
from semalign.setup.resolve import build_config, run_config

SHORT = OWN | {"TRAIN.MAX_STEPS": 1, "DATASET.TARGET_DOMAINS": "d"}
SAMPLER = "DATALOADER.TRAIN_X.SAMPLER"


def test_each_value_knows_where_it_came_from_whatever_it_is(trained):
    cfg = run_config({"OUTPUT_DIR": trained, "OPTIM.LR": 0.003})
    assert [cfg.origin(key) for key in ("OPTIM.LR", "OPTIM.MAX_EPOCH", "RESUME")] == [
        Origin.GIVEN,
        Origin.STORED,
        Origin.DEFAULT,
    ]


@pytest.mark.slow
def test_the_log_names_the_choices_that_a_command_takes_from_the_stored_run(images, tmp_path, said):
    train(images, tmp_path, {"OPTIM.LR": 0.01})
    for _ in range(2):
        said()
        train(images, tmp_path, {"LABEL": "Mine"})
        assert f"kept from the run in {tmp_path}: OPTIM.LR 0.01.\n" in said()
    assert semalign.load(tmp_path).result["label"] == "Mine"


def test_the_shipped_files_of_defaults_choose_nothing_but_an_edited_copy_does(tmp_path):
    text = (REPOSITORY / "configs/trainers/paper.yaml").read_text()
    (tmp_path / "same.yaml").write_text(text), (tmp_path / "mine.yaml").write_text(text.replace("20", "30"))
    vit = {"DATASET.NAME": "SSDGFolder", "MODEL.BACKBONE.NAME": "vit_small_patch16_224"}
    same, mine = (build_config(read_settings(tmp_path / name), vit) for name in ("same.yaml", "mine.yaml"))
    assert (same.OPTIM.NAME, same.OPTIM.LR, same.OPTIM.LR_SCHEDULER) == ("adamw", 1e-5, "cosine_steps")
    assert (mine.OPTIM.NAME, mine.OPTIM.LR, mine.OPTIM.LR_SCHEDULER) == ("sgd", 0.003, "cosine")


@pytest.mark.parametrize(("dassl_name", "semalign_name"), DASSL_BENCHMARK_NAMES.items())
def test_dassls_names_are_the_four_benchmarks(miniatures, tmp_path, dassl_name, semalign_name):
    benchmark = BENCHMARKS[semalign_name]
    task = {"DATASET.ROOT": miniatures, "DATASET.TARGET_DOMAINS": benchmark.domains[0], "DATASET.SPLIT_DIR": tmp_path}
    task["DATASET.NUM_LABELED"] = 3 * benchmark.num_classes
    assert read_dataset(build_config(task, {"DATASET.NAME": dassl_name})) == read_dataset(
        build_config(task, {"DATASET.NAME": semalign_name})
    )
    nowhere = build_config(task, {"DATASET.NAME": dassl_name, "DATASET.ROOT": tmp_path})
    assert f"semalign download {benchmark.key}" in refusal(read_dataset, nowhere)


def test_dassls_pacs_has_the_baselines_split_at_ten_labels(real_data, tmp_path):
    task = {"DATASET.ROOT": real_data, "DATASET.TARGET_DOMAINS": "art_painting", "DATASET.SPLIT_DIR": tmp_path}
    split = read_dataset(build_config(task, {"DATASET.NAME": "PACS"})).split
    published = json.loads((real_data / "splits/pacs_digests.json").read_text())["art_painting_nlab210_seed1"]
    assert (len(split.labeled), split.digest) == (210, published["sha256"])


@pytest.mark.parametrize("trainer", ["FBCSA", "DGWM", "StyleMatch"])
@pytest.mark.slow
def test_a_method_that_needs_domains_gets_them_or_is_refused(tmp_path, adain_weights, trainer):
    root, changes = make_folder(tmp_path / "images", "abd", unlabeled=6), {"TRAINER.NAME": trainer}
    (root / "weights").symlink_to(adain_weights)

    def sampler(name, more=None):
        train(root, tmp_path / name, changes | (more or {}), base=SHORT)
        assert "Batches have a BatchNorm group for each source" in (tmp_path / name / "log.txt").read_text()
        return yaml.safe_load((tmp_path / name / "config.yaml").read_text())["DATALOADER"]["TRAIN_X"]["SAMPLER"]

    assert sampler("first") == "SeqDomainSampler"
    assert "RandomSampler pools them" in refusal(sampler, "pooled", {SAMPLER: "RandomSampler"})
    assert "have no domains" in refusal(sampler, "flat", {"DATASET.LAYOUT": "any/class", "DATASET.TARGET_DOMAINS": []})
    shutil.rmtree(root / "b/unlabeled")
    assert "no unlabeled image in b.\nAdd DATASET.ALL_AS_UNLABELED True" in refusal(sampler, "second")
    assert sampler("second", {"DATASET.ALL_AS_UNLABELED": True}) == "SeqDomainSampler"


def test_impossible_domain_groups_are_refused_if_asked_for_and_otherwise_reported_as_an_override(tmp_path):
    root = make_folder(tmp_path / "images", "abd", unlabeled=6)
    shutil.rmtree(root / "b/unlabeled")
    assert "no unlabeled image in b" in refusal(
        train, root, tmp_path / "run", {SAMPLER: "SeqDomainSampler"}, base=SHORT
    )
    assert (
        train(root, tmp_path / "run", {"DATASET.PROTOCOL": "paper"}, base=SHORT)["departures"][SAMPLER]
        == "RandomSampler"
    )


def test_added_labels_are_counted(tmp_path, said):
    root = make_scenes(tmp_path / "images")
    rows = [(f"{domain}/cat/{number}.png", "cat") for domain in "ab" for number in range(10)]
    flags = ["--target-domains", "d", "--labels-per-class", 1, "--labels", write_table(tmp_path / "more.csv", rows)]
    result = quick_fit(root, tmp_path / "run", *flags)
    assert (result["num_labeled"], result["split"]["labeled"], result["added_labels"]) == (20, 20, 16)
    run("report", tmp_path / "run")
    assert "Target accuracy (%), 20 labels\n" in said()


def test_a_fit_takes_named_columns_and_the_images_that_its_table_omits(tmp_path, said):
    root = make_scenes(tmp_path / "images", "a") / "a"
    rows = [(f"{name}/{number}.png", name, "seen") for name in ("cat", "dog") for number in range(2)]
    table = write_table(root / "mine.csv", rows, "scan,finding,remark")
    result = quick_fit(root, tmp_path / "run", "--table", table, settings={"DATASET.COLUMNS": "[scan,finding]"})
    assert (result["split"]["labeled"], result["split"]["unlabeled"]) == (4, 16)
    assert "remark" in (printed := said()) and "Found 16 images in" in printed
    more = write_table(root / "more.csv", [("cat/5.png", "cat")])
    assert quick_fit(root, tmp_path / "run", "--labels", more)["split"]["labeled"] == 5
    more.rename(root / "done.csv")
    assert quick_fit(root, tmp_path / "run")["split"]["labeled"] == 5


def test_a_benchmark_refuses_the_keys_of_folders(miniatures, tmp_path):
    pacs = {"DATASET.NAME": "PACS", "DATASET.TARGET_DOMAINS": "photo", "DATASET.NUM_LABELED": 21}
    for key, value in {"VAL_PERCENT": 0.5, "GROUP": "patient", "SEPARATE_COPIES": True}.items():
        assert f"DATASET.{key}" in refusal(train, miniatures, tmp_path, pacs | {f"DATASET.{key}": value})


@pytest.mark.parametrize(("dataset", "filter_name"), [("SSDGFolder", "bicubic"), ("SSDGPACS", "bilinear")])
def test_a_backbone_sets_the_interpolation_except_on_a_benchmark(tiny_clip, dataset, filter_name):
    assert (
        filter_name == build_config({"DATASET.NAME": dataset, "MODEL.BACKBONE.NAME": tiny_clip[0]}).INPUT.INTERPOLATION
    )
    assert build_config({"DATASET.NAME": dataset}).INPUT.INTERPOLATION == "bilinear"


def test_an_export_stores_the_interpolation(images, tiny_clip, tmp_path):
    semalign.fit(images, tmp_path, backbone=tiny_clip[0])
    run("export", tmp_path)
    with Image.open(images / "a/cat/0.png") as image:
        pixels, _ = semalign.load(tmp_path / "model.safetensors").classifier.preprocessing.load_pixels(image)
        assert np.array_equal(pixels, image.resize((32, 32), Image.Resampling.BICUBIC))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"trainer": "StyleMatch", "settings": {"TRAINER.STYLEMATCH.ADAIN_VGG": "gone.pth"}}, "download adain"),
        (
            {
                "trainer": "SemAlign",
                "settings": {"TRAINER.SEMALIGN": {"PROTOTYPES": "text", "TEXT_ENCODER": "gone.npy"}},
            },
            "gone.npy",
        ),
    ],
)
def test_a_sweep_refuses_before_its_first_run_what_a_later_one_could_not_load(images, tmp_path, row, cause):
    sweep = {"trainers": ["ERM", row], "datasets": ["folder"], "targets": ["d"], "settings": TINY}
    (tmp_path / "sweep.yaml").write_text(json.dumps(sweep))
    assert cause in refusal(run, "sweep", tmp_path / "sweep.yaml", "--root", images, "--output-dir", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_sweep_encodes_the_class_names_before_its_first_run(images, tiny_clip, tmp_path, monkeypatch):
    monkeypatch.setenv("SEMALIGN_CACHE", str(tmp_path / "cache"))
    settings = TINY | {"TRAINER.SEMALIGN.PROTOTYPES": "text", "TRAINER.SEMALIGN.TEXT_ENCODER": str(tiny_clip[0])}
    (tmp_path / "sweep.yaml").write_text(
        json.dumps({"trainers": ["SemAlign"], "datasets": ["folder"], "settings": settings})
    )
    with mock.patch("semalign.sweeps.local.run_locally", return_value={}):
        run("sweep", tmp_path / "sweep.yaml", "--root", images, "--output-dir", tmp_path / "out")
    assert len(list(tmp_path.glob("cache/text*/*.json"))) == 1
