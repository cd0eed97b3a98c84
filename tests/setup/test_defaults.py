"""The defaults that depend on the data, and the preprocessing that every use of a model shares."""

import shutil
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from support import (
    OWN,
    REPOSITORY,
    TRAINERS,
    evaluate,
    make_folder,
    make_oblongs,
    picture,
    read,
    refusal,
    run,
    save,
    share_right,
    train,
)

import semalign
from semalign.config.config import flatten
from semalign.config.files import read_settings
from semalign.data.dataset import Dataset, Item, Split
from semalign.data.images.preprocessing import Preprocessing
from semalign.setup.defaults import data_dependent_defaults
from semalign.setup.resolve import build_config
from semalign.training.logit_adjustment import adjustments_from_mean_logits
from semalign.training.trainer import Trainer
from semalign.utils.files import read_yaml

ON_D = {"DATASET.TARGET_DOMAINS": "d"}


def stored_config(folder):
    return flatten(yaml.safe_load((folder / "config.yaml").read_text()))


@pytest.mark.slow
def test_oblong_images_are_seen_whole_by_scoring_predict_figures_and_exports(tmp_path, said):
    root, folder = make_oblongs(tmp_path / "images"), tmp_path / "run"
    assert train(root, folder, ON_D, base=OWN)["accuracy"] == 100
    run("export", folder)
    assert [share_right(semalign.load(model), root) for model in (folder, folder / "model.safetensors")] == [100, 100]
    run("visualize", folder)
    assert "100.0% on d" in (folder / "figures/index.html").read_text()
    evaluate(folder, "INPUT.FIT", "crop")
    assert "* accuracy: 50.0%" in said()


@pytest.mark.slow
def test_a_benchmark_model_stores_its_centre_crop(miniatures, tmp_path):
    changes = {"DATASET.NAME": "SSDGPACS", "DATASET.TARGET_DOMAINS": "photo", "DATASET.NUM_LABELED": 21}
    train(miniatures, tmp_path, changes | {"TRAIN.MAX_STEPS": 1})
    run("export", tmp_path)
    for model in (tmp_path, tmp_path / "model.safetensors"):
        assert semalign.load(model).classifier.preprocessing == Preprocessing((16, 16), "crop")


@pytest.mark.parametrize("fit", ["whole", "crop"])
def test_an_image_of_the_inputs_own_oblong_size_is_kept_whole(fit):
    image = picture(0, np.random.default_rng(0), 48).crop((0, 0, 48, 16))
    assert np.array_equal(Preprocessing((16, 48), fit).resize(image), image)


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.slow
def test_sources_that_each_hold_another_class(tmp_path, adain_weights, trainer):
    root = make_folder(tmp_path / "images", "abd", ["cat", "dog"], each=12)
    shutil.rmtree(root / "a/cat"), shutil.rmtree(root / "b/dog")
    (root / "weights").symlink_to(adain_weights)
    # Random AdaIN weights paint noise, which would fill BatchNorm's statistics.
    changes = ON_D | {"TRAINER.NAME": trainer, "TRAINER.STYLEMATCH.APPLY_STY": False, "OPTIM.MAX_EPOCH": 4}
    if trainer in ("FBCSA", "DGWM"):
        assert "hold such different classes" in refusal(train, root, tmp_path / "run", changes, base=OWN)
        return
    assert train(root, tmp_path / "run", changes, base=OWN)["accuracy"] == 100
    assert stored_config(tmp_path / "run")["DATALOADER.TRAIN_X.SAMPLER"] == "RandomSampler"


@pytest.mark.slow
def test_classes_that_differ_by_direction(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(36):
        ramp = (np.linspace(30, 220, 16)[None, :, None] + rng.integers(-30, 30, (16, 16, 3))).astype(np.uint8)
        for name, pixels in [("right", ramp), ("left", ramp[:, ::-1])]:
            save(Image.fromarray(pixels), tmp_path / "images" / "abd"[number % 3] / name / f"{number}.png")
    assert train(tmp_path / "images", tmp_path / "run", ON_D, base=OWN)["accuracy"] == 100


@pytest.mark.parametrize("asks", [False, True])
def test_both_views_flip_only_when_asked(asks):
    given = {"INPUT.TRANSFORMS": ["random_flip", "normalize"]} if asks else {}
    cfg = build_config(read_settings("configs/datasets/folder.yaml"), given)
    views = cfg.INPUT.TRANSFORMS, cfg.TRAINER.SEMALIGN.STRONG_TRANSFORMS
    assert ["random_flip" in view for view in views] == [asks, asks]


def test_folder_yaml_restates_the_defaults():
    spelt_out = flatten(read_yaml(REPOSITORY / "configs/datasets/folder.yaml"))
    assert build_config(spelt_out) == build_config({"DATASET.NAME": "SSDGFolder"})


@pytest.mark.slow
def test_a_rare_class_gets_balanced_sampling_and_logit_adjustment(tmp_path):
    root = make_folder(tmp_path / "images", ".", ["dog", "horse"], each=100)
    for number in range(9, 100):
        (root / f"horse/{number}.png").unlink()
    result = train(root, tmp_path / "run", base=OWN)
    assert (result["per_class_accuracy"], result["unscored_classes"]) == ({"dog": 100, "horse": 100}, [])
    margins = {"dog": [], "horse": []}
    for each in semalign.load(tmp_path / "run").predict([root / item.path for item in read(root).train]):
        margins[each.label].append(np.log(each.probability / min(each.probabilities.values())))
    assert np.mean(margins["horse"]) / np.mean(margins["dog"]) == pytest.approx((90 / 8) ** 0.5, rel=0.1)
    training = Trainer(
        build_config(OWN, {"DATASET.ROOT": root, "OUTPUT_DIR": tmp_path / "other"}), read(root), "builtin"
    )
    batch, unlabeled_labels = next(training.loop.batches.for_epoch(0, range(1)))
    assert torch.bincount(batch.labels[0]).tolist() == torch.bincount(unlabeled_labels[0]).tolist() == [6, 6]


@pytest.mark.slow
def test_a_score_names_the_classes_that_it_lacks(own_images, tmp_path, said):
    shutil.rmtree(own_images / "d/fox")
    assert train(own_images, tmp_path / "run")["unscored_classes"] == ["fox"]
    assert "leaves out 1 class with no image to score: fox." in said()


def choices_for(cells):
    """Return the data-dependent defaults for these numbers of labels in each domain and class."""
    items = [
        Item(f"{d}/{k}/{n}", k, d)
        for d, counts in cells.items()
        for k, count in enumerate(counts)
        for n in range(count)
    ]
    dataset = Dataset(REPOSITORY, ["cat", "dog"], list(cells), [], Split(items, [], "found"), [], [])
    return data_dependent_defaults(dataset, batch_size=48)


def test_the_smallest_domain_does_not_set_the_length_and_more_images_never_shorten_it():
    def steps(*sizes):
        return 20 * choices_for({str(d): [size // 2] * 2 for d, size in enumerate(sizes)})["TRAIN.EPOCH_STEPS"]

    growing = [steps(size, 1000) for size in (2, 10, 20, 40, 100, 3000)]
    assert growing == sorted(growing)
    assert (steps(4), steps(480, 480), steps(100, 10_000, 10_000)) == (200, 400, 4000)


@pytest.mark.parametrize(
    ("cells", "sampler", "is_balanced"),
    [
        ({"a": [50, 50], "b": [22, 18]}, "SeqDomainSampler", False),
        ({"a": [80, 20], "b": [20, 80]}, "RandomSampler", False),
        ({"a": [95, 5], "b": [100, 0]}, "RandomSampler", True),
        ({name: [5, 5] for name in "abcdefg"}, "RandomSampler", False),
    ],
)
def test_groups_and_balance_follow_the_labels(cells, sampler, is_balanced):
    choices = choices_for(cells)
    assert (choices["DATALOADER.TRAIN_X.SAMPLER"], choices["DATALOADER.TRAIN_X.BALANCED"]) == (sampler, is_balanced)


@pytest.mark.slow
def test_auto_is_resolved_in_the_stored_config_and_folder_paper_yaml_gives_the_papers_protocol(images, tmp_path):
    train(images, tmp_path / "own", {"OPTIM.MAX_EPOCH": 1}, base=OWN)
    for_a_table_or_the_machine = ["DATASET.CACHE", "DATASET.GROUP", "DATASET.UNLISTED", "TRAIN.WINOGRAD"]
    left_open = [key for key, value in stored_config(tmp_path / "own").items() if value == "auto"]
    assert left_open == for_a_table_or_the_machine
    flags = ["--dataset-config-file", "configs/datasets/folder_paper.yaml"]
    result = train(images, tmp_path / "paper", ON_D | {"OPTIM.MAX_EPOCH": 1}, *flags, base=OWN)
    assert result["steps"] == 18 // 4
    assert result["departures"].keys() <= OWN.keys()


@pytest.mark.parametrize("changes", [ON_D, {"DATASET.VAL_PERCENT": 0}])
def test_a_model_that_collapses_to_one_class_is_reported(images, tmp_path, monkeypatch, changes):
    unchecked = mock.Mock(tracing=lambda steps, last: steps)  # the check would refuse the logits below
    monkeypatch.setattr("semalign.training.trainer.ModelCheck", lambda *_: unchecked)
    monkeypatch.setattr(
        "semalign.models.classifier.Classifier.logits_of", lambda _, features: torch.eye(3)[[1] * len(features)]
    )
    assert train(images, tmp_path, changes | {"TRAIN.MAX_STEPS": 1}, base=OWN)["predicts_only"] == "dog"
    assert "The model predicts one class, 'dog'" in (tmp_path / "log.txt").read_text()


def test_sources_are_pooled_where_their_unlabeled_images_may_differ(tmp_path):
    def sampler(root, changes=None):
        return data_dependent_defaults(read(root, changes), batch_size=12)["DATALOADER.TRAIN_X.SAMPLER"]

    assert sampler(make_folder(tmp_path / "unknown", unlabeled=9)) == "RandomSampler"
    root, hidden = make_folder(tmp_path / "hidden", "ab", ["cat", "dog"], each=9), {"DATASET.NUM_LABELED": 4}
    assert sampler(root) == "SeqDomainSampler"
    assert sampler(root, hidden) == "RandomSampler"  # hidden labels tell it nothing


def test_a_class_with_a_ninth_of_the_labels_gets_three_times_the_margin():
    mean_logits = torch.tensor([[6.0, -4], [-1, 1]])  # margins of 10 and 2
    shifted = mean_logits + adjustments_from_mean_logits(mean_logits, torch.tensor([90, 10]))
    assert [shifted[0, 0] - shifted[0, 1], shifted[1, 1] - shifted[1, 0]] == pytest.approx([3, 9])
    assert adjustments_from_mean_logits(5 * torch.eye(3), torch.tensor([7, 7, 7])).tolist() == pytest.approx([0, 0, 0])
