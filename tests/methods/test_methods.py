import copy
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import ImageOps
from support import (
    CLASS_NAMES,
    ENGINES,
    TINY,
    TRAINERS,
    config,
    make_folder,
    read_image,
    refusal,
    run,
    same_weights,
    train,
)
from torch.nn import functional as F

from semalign import losses
from semalign.config.files import read_settings
from semalign.data.benchmarks import BENCHMARKS, dataset_config
from semalign.data.dataset import Split
from semalign.data.registry import read_dataset
from semalign.methods import Batch, PseudoLabels, Step, find_method
from semalign.setup.build import build_backbone
from semalign.training.logging import EpochMeter


def confident(trainer):
    """A threshold that an untrained model's pseudo-labels pass."""
    method = find_method(trainer)
    return {"TRAINER.NAME": trainer} | ({f"{method.node()}.CONF_THRE": 0.34} if "CONF_THRE" in method.options else {})


def semalign_and_batch(changes=None):
    """With a threshold that keeps half of the batch."""
    cfg = config("", {f"TRAINER.SEMALIGN.{key}": value for key, value in (changes or {}).items()})
    torch.manual_seed(0)
    method = find_method("SemAlign")(build_backbone(cfg), list("tuvwxyz"), cfg)
    weak = torch.randint(256, (3, 8, 3, 16, 16), dtype=torch.uint8)
    confidence = method.pseudo_label(method.features(weak)).probabilities.amax(-1)
    method.settings["CONF_THRE"] = confidence.quantile(0.5).item()
    return method, Batch(torch.randint(7, (3, 4)), 3, weak=weak, strong=weak | 1)


def test_backpropagating_the_weak_views_terms_early_changes_no_gradient():
    whole, batch = semalign_and_batch()
    early = copy.deepcopy(whole.double())
    early.backpropagate = torch.Tensor.backward
    for method in (whole, early):
        torch.manual_seed(1)
        terms = method.step(batch).losses
        sum(terms.values()).backward()
    assert not terms["alignment"].requires_grad
    torch.testing.assert_close([each.grad for each in early.parameters()], [each.grad for each in whole.parameters()])


def test_semaligns_step_against_its_equations():
    method, batch = semalign_and_batch()
    with torch.no_grad():
        method.head.rho -= 3  # so little noise that k stays below the number of classes
    torch.manual_seed(1)
    terms = copy.deepcopy(method).step(batch).losses
    torch.manual_seed(1)

    def cosines(a, b):
        return F.cosine_similarity(a[:, None], b[None], dim=2)

    def sampled(features):
        mu = method.head.weight
        return cosines(features, mu + torch.log1p((method.head.rho - 4).exp()) * torch.randn_like(mu)) / 0.05

    weak = [method.backbone(images) for images in batch.weak]
    supervised = sum(F.cross_entropy(sampled(h[:4]), y) for h, y in zip(weak, batch.labels, strict=True))
    strong = torch.cat([sampled(method.backbone(images)) for images in batch.strong])
    logits = cosines(torch.cat(weak), method.head.weight) / 0.05
    confidence, predictions = logits.softmax(1).max(1)
    threshold = method.settings.CONF_THRE
    kept = [i for i in range(24) if confidence[i] >= threshold]
    text, (down, _, up) = method.prototypes.embeddings, method.prototypes.autoencoder
    refined = F.normalize(0.1 * up(down(text).relu()) + 0.9 * text)
    z, k = cosines(torch.cat(weak), refined), losses.adaptive_k(logits, strong)
    means = {
        "unsupervised": sum(-strong[i].log_softmax(0)[predictions[i]] for i in kept) / 24,
        "alignment": sum(-(z[i] / 0.05).log_softmax(0)[predictions[i]] for i in kept) / 24,
        "contrast": sum(1 - z[i, predictions[i]] + z[i, torch.arange(7) != predictions[i]].mean() for i in kept) / 24,
        "orthogonality": sum((refined[a] @ refined[b]) ** 2 for a in range(7) for b in range(7) if a != b) / 42,
        "entropy_meaning": losses.entropy_meaning(logits, strong, k, threshold),
        "adaptive_negative": losses.adaptive_negative(logits, strong, k, threshold),
    }
    expected = {"supervised": supervised.item()} | {name: 3 * mean.item() for name, mean in means.items()}
    assert len(kept) == 12
    assert min(expected.values()) > 0
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("switch", "term"),
    [
        ("APPLY_SA", "alignment"),
        ("APPLY_CON", "contrast"),
        ("APPLY_ORTH", "orthogonality"),
        ("APPLY_EML", "entropy_meaning"),
        ("APPLY_ANL", "adaptive_negative"),
    ],
)
@pytest.mark.slow
def test_each_switch_removes_its_term_alone(switch, term):
    (whole, batch), (ablated, _) = semalign_and_batch(), semalign_and_batch({switch: False})
    assert whole.step(batch).losses.keys() - ablated.step(batch).losses.keys() == {term}
    assert torch.allclose(ablated.prototypes(), ablated.prototypes.embeddings, atol=1e-6) == (switch == "APPLY_ORTH")


@pytest.mark.parametrize(
    ("key", "value", "term"),
    [
        ("TEMPERATURE", 1, "alignment"),
        ("SA_TARGET", "soft", "alignment"),
        ("MASK_CON", False, "contrast"),
        ("RFR_REDUCTION", 2, "orthogonality"),
        ("UNLABELED_ONLY", True, "unsupervised"),
        ("K_PER_DOMAIN", True, "entropy_meaning"),
    ],
)
@pytest.mark.slow
def test_each_open_choice_has_an_effect(key, value, term):
    def loss_with(changes):
        method, batch = semalign_and_batch(changes)
        return method.step(batch).losses[term].item()

    default, chosen = loss_with({}), loss_with({key: value})
    assert loss_with({}) == default  # otherwise random draws, or a NaN, would pass for an effect
    assert math.isfinite(chosen)
    assert chosen != default


def test_unlabeled_only_gives_the_unsupervised_terms_of_a_batch_without_labeled_images():
    (default, batch), (chosen, _) = semalign_and_batch(), semalign_and_batch({"UNLABELED_ONLY": True})
    twice = {view: batch.unlabeled(getattr(batch, view)).repeat(1, 2, 1, 1, 1) for view in ("weak", "strong")}

    def unsupervised_terms(method, batch):
        method.settings["CONF_THRE"] = 0.2
        torch.manual_seed(1)
        terms = method.eval().step(batch).losses  # else BatchNorm ties each image to its group
        return {name: term for name, term in terms.items() if name != "supervised"}

    expected = unsupervised_terms(default, replace(batch, **twice))
    assert expected["unsupervised"] > 0
    torch.testing.assert_close(unsupervised_terms(chosen, batch), expected)


def test_keep_rate_pseudo_label_accuracy_and_edu_count_unlabeled_images_only():
    logits = torch.tensor([[[9.0, 0], [9, 0], [0, 9], [0, 9], [0.1, 0]]])
    meter = EpochMeter()
    step = Step({"only": torch.tensor(2.0)}, PseudoLabels(logits, 0.95))
    meter.add(Batch(torch.tensor([[1]]), 1), step, torch.tensor(2.0), torch.tensor([[0, 1, 0, 0]]))
    meter.read()
    assert meter.summary() == pytest.approx(
        {"loss": 2, "loss_only": 2, "keep_rate": 75, "pl_accuracy": 200 / 3, "edu": 50}
    )


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("benchmark", BENCHMARKS.values(), ids=lambda each: each.key)
@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.slow
def test_every_trainer_on_every_benchmark_under_both_engines(miniatures, tmp_path, trainer, benchmark, engine):
    changes = confident(trainer) | {"DATASET.NAME": benchmark.name, "DATASET.TARGET_DOMAINS": benchmark.domains[0]}
    changes |= {"DATASET.NUM_LABELED": 3 * benchmark.num_classes, "TRAIN.MAX_STEPS": 2}
    result = train(
        miniatures, tmp_path, changes, engine=engine, base=read_settings(dataset_config(benchmark.key)) | TINY
    )
    assert (result["engine"], result["classes"]) == (engine, CLASS_NAMES[benchmark.key])
    assert 0 < result["history"][0]["loss"] < math.inf
    assert 0 <= result["accuracy"] <= 100


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("sources", ["a", "ab", "abcef"])
@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.slow
def test_two_classes_any_number_of_sources_and_a_small_domain(tmp_path, adain_weights, trainer, sources, engine):
    root = make_folder(tmp_path / "images", sources + "d", ["cat", "dog"], each=3)
    (root / "weights").symlink_to(adain_weights)
    changes = confident(trainer) | {"DATASET.NUM_LABELED": 2 * len(sources), "TRAIN.MAX_STEPS": 1}
    assert 0 < train(root, tmp_path / "run", changes, engine=engine)["history"][0]["loss"] < math.inf


@pytest.mark.slow
def test_fbcsa_where_a_domain_lacks_a_class(own_images, tmp_path):
    shutil.rmtree(own_images / "a/cat")
    assert 0 < train(own_images, tmp_path / "run", confident("FBCSA"))["history"][-1]["loss_conformity"] < math.inf


def test_fbcsa_gives_a_missing_class_the_other_domains_prototype():
    cfg = config("", {"TRAINER.NAME": "FBCSA"})
    method = find_method("FBCSA")(build_backbone(cfg), ["cat", "dog"], cfg)
    plain = torch.randint(256, (2, 4, 3, 16, 16), dtype=torch.uint8)
    method.before_epoch([Batch(torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]]), 2, plain=plain)])
    assert method.prototypes[1, 0].norm() > 0
    torch.testing.assert_close(method.prototypes[0, 0], method.prototypes[1, 0])


@pytest.mark.slow
def test_adains_weights_are_needed_for_style_alone(own_images, tmp_path):
    (own_images / "weights").unlink()
    assert "semalign download adain" in refusal(train, own_images, tmp_path / "v1", {"TRAINER.NAME": "StyleMatch"})
    flags = ["--trainer", "StyleMatch", "--config-file", "configs/trainers/StyleMatch/v3.yaml"]
    assert train(own_images, tmp_path / "v3", {}, *flags)["label"] == "StyleMatch, no style"


def invert(paths):
    for path in paths:
        ImageOps.invert(read_image(path)).save(path)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.slow
def test_no_target_image_changes_the_weights(own_images, tmp_path, trainer, engine):
    changes = confident(trainer) | {"OPTIM.MAX_EPOCH": 1}
    train(own_images, tmp_path / "before", changes, engine=engine)
    invert(own_images.glob("d/*/*.png"))
    (own_images / "d/cat/0.png").unlink()
    train(own_images, tmp_path / "after", changes, engine=engine)
    assert same_weights(tmp_path / "before", tmp_path / "after")


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.slow
def test_no_true_label_of_an_unlabeled_image_changes_the_weights(images, tmp_path, monkeypatch, trainer):
    changes = confident(trainer) | {"OPTIM.MAX_EPOCH": 1}
    honest = train(images, tmp_path / "honest", changes)
    dataset = read_dataset(config(images))
    wrong = [item._replace(label=3) for item in dataset.split.unlabeled]  # no class, so no prediction is correct
    lying = replace(dataset, split=Split(dataset.split.labeled, wrong, "generated"))
    monkeypatch.setattr("semalign.training.trainer.read_dataset", lambda _: lying)
    lied_to = train(images, tmp_path / "lied_to", changes)
    assert same_weights(tmp_path / "honest", tmp_path / "lied_to")
    assert trainer == "ERM" or honest["history"][0]["edu"] != lied_to["history"][0]["edu"]


@pytest.mark.parametrize("trainer", ["ERM", "FixMatch"])
@pytest.mark.slow
def test_erm_alone_never_sees_an_unlabeled_image(own_images, tmp_path, trainer):
    train(own_images, tmp_path / "before", {"TRAINER.NAME": trainer})
    invert(own_images / item.path for item in read_dataset(config(own_images)).split.unlabeled)
    train(own_images, tmp_path / "after", {"TRAINER.NAME": trainer})
    assert same_weights(tmp_path / "before", tmp_path / "after") == (trainer == "ERM")


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.slow
def test_bf16_follows_fp32(images, tmp_path, trainer):
    changes = {"TRAINER.NAME": trainer, "TRAIN.MAX_STEPS": 1, "INPUT.SIZE": 32}
    full, half = (train(images, tmp_path / each, changes | {"TRAIN.PRECISION": each}) for each in ("auto", "bf16"))
    assert (full["precision"], half["precision"]) == ("fp32", "bf16")
    assert np.isclose(*(result["history"][0]["loss_supervised"] for result in (full, half)), rtol=0.1)
    assert full["history"][0]["loss"] != half["history"][0]["loss"]


@pytest.mark.slow
def test_bf16_is_refused_where_torch_gets_its_gradients_wrong(images, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    changes = {"TRAIN.PRECISION": "bf16", "TRAIN.MAX_STEPS": 1}
    assert "wrong gradients" in refusal(train, images, tmp_path / "run", changes | {"INPUT.SIZE": (32, 16)})
    assert not (tmp_path / "run").exists()
    assert train(images, tmp_path / "run", changes | {"INPUT.SIZE": (16, 17)})["precision"] == "bf16"


@pytest.mark.slow
def test_a_method_adds_to_its_result_and_its_check(images, tmp_path, said):
    (tmp_path / "noted.py").write_text(
        "from semalign.methods.fixmatch import FixMatch\n"
        "class Noted(FixMatch):\n"
        "    def result_entries(self):\n"
        "        return {'threshold': self.settings.CONF_THRE, 'seed': 'mine'}\n"
        "    @classmethod\n"
        "    def check_notes(cls, settings, class_names):\n"
        "        return f'{len(class_names)} classes at {settings[\"CONF_THRE\"]}'\n"
    )
    trainer = f"{tmp_path}/noted.py:Noted"
    result = train(images, tmp_path / "run", {"TRAINER.NAME": trainer})
    assert (result["threshold"], result["seed"], result["text_encoder"]) == (0.95, 1, None)
    run("check", "--root", images, "--trainer", trainer)
    assert "3 classes at 0.95" in said()
