"""One training step of FixMatch, StyleMatch, FBC-SA, DGWM and UPCSC, whose official trainers are built on Dassl.

Both programs start from the same weights, views and random draws. The tests compare each loss, each parameter's
gradient, the change that the optimiser makes to each parameter, and BatchNorm's running statistics.
"""

import random
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import pytest
import torch
from support import checkout
from torch import nn

from official.checkouts import import_from
from official.stored import store_if_asked, stored
from official.tensors import (
    assert_close,
    default_dtype,
    generator,
    overall_distance,
    seeded_noise,
    set_seeded_weights,
    summaries,
)
from semalign.config.files import read_settings
from semalign.methods import Backbone, Batch, find_method
from semalign.models.adain import AdaIN
from semalign.models.backbone import BackboneSpec
from semalign.setup.build import build_backbone
from semalign.setup.resolve import build_config
from semalign.training.optim import Optimizers

DOMAINS, CLASSES = 3, 7  # Each domain has one labeled image of each class, and as many unlabeled images.
SMALL_WIDTH = 32
TENSOR_KINDS = ("gradients", "updates", "statistics")


@dataclass(frozen=True)
class Case:
    method: str  # our name for it
    repository: str
    trainer: str  # the official module and class, in the repository's trainers/
    file: str  # the official config, in the repository's configs/trainers/
    threshold: float  # It keeps about half of the pseudo-labels, and no confidence lies close to it.
    options: dict = field(default_factory=dict)  # where that config differs from our method's defaults
    is_on_resnet: bool = False  # ResNet-18 is slow in float64, so the other cases use a small network.

    @property
    def side(self):
        return 40 if self.is_on_resnet else 16

    @property
    def config_file(self):
        return checkout(self.repository) / f"configs/trainers/{self.file}.yaml"


SSDG = "ssdg-benchmark", "stylematch.StyleMatch"
CASES = {
    "fixmatch": Case("FixMatch", *SSDG, "StyleMatch/ssdg_pacs_v4", 0.41),
    "fixmatch_resnet18": Case("FixMatch", *SSDG, "StyleMatch/ssdg_pacs_v4", 0.335, is_on_resnet=True),
    "stylematch_v1": Case("StyleMatch", *SSDG, "StyleMatch/ssdg_pacs_v1", 0.77),
    "stylematch_v2": Case("StyleMatch", *SSDG, "StyleMatch/ssdg_pacs_v2", 0.77, {"APPLY_AUG": False}),
    "stylematch_v3": Case("StyleMatch", *SSDG, "StyleMatch/ssdg_pacs_v3", 0.77, {"APPLY_STY": False}),
    "fbcsa": Case("FBCSA", "FBC-SA", "FBCSA.FBCSA", "FBCSA/ssdg_pacs", 0.41),
    "dgwm": Case("DGWM", "DGWM", "DGWM.DGWM", "DGWM/ssdg_pacs", 0.284),
    "upcsc": Case("UPCSC", "UPCSC", "UPCSC.UPCSC", "UPCSC/20epoch_v4", 0.41),
    "upcsc_on_stylematch": Case(
        "UPCSC", "UPCSC", "UPCSC.UPCSC", "UPCSC/20epoch_v1", 0.77, {"CLASSIFIER": "stochastic", "APPLY_STY": True}
    ),
}
# The official names of the losses and the beginnings of the official tensors' names, each with ours.
LOSS_NAMES = {
    "loss_x": "supervised",
    "loss_u_aug": "unsupervised",
    "loss_u_sty": "style",
    "loss_u_FBC": "conformity",
    "loss_SA": "alignment",
    "loss_upcsc": "contrastive",
}
TENSOR_NAMES = {
    "G.backbone.": "backbone.network.",
    "C.linear.": "head.",
    "C.mu": "head.weight",
    "C.sigma": "head.rho",
    "C.w": "head.weight",
    **{f"C.p{number + 1}.": f"head.encoder.{2 * number}." for number in range(3)},
    **{f"C.p{number + 4}.": f"head.decoder.{2 * number}." for number in range(2)},
    "C.h1.": "head.to_columns.",
    "C.h2.": "head.to_rows.",
    "fP.": "project_features.",
    "cP.": "project_weights.",
}


def small_network(**_):
    """It has BatchNorm, so the grouping and the order of the passes matter. Its features take both signs."""
    network = nn.Sequential(
        *(nn.Conv2d(3, 8, 4, stride=4, bias=False), nn.BatchNorm2d(8), nn.Tanh()),
        *(nn.Conv2d(8, SMALL_WIDTH, 4, bias=False), nn.BatchNorm2d(SMALL_WIDTH), nn.Flatten()),
    )
    network.out_features = SMALL_WIDTH  # Dassl reads this.
    return network


def seeded_batch(side):
    """The labels, and the weak, strong and plain views as bytes: (views, domains, images, 3, side, side)."""
    rng = generator("batch")
    labels = np.stack([rng.permutation(CLASSES) for _ in range(DOMAINS)])
    blocks = rng.integers(0, 200, (3, DOMAINS, 2 * CLASSES, 3, 4, 4)).repeat(side // 4, -1).repeat(side // 4, -2)
    return torch.from_numpy(labels), torch.from_numpy(blocks + rng.integers(0, 56, blocks.shape)).byte()


def save_adain(encoder, decoder, folder):
    """Save seeded weights for AdaIN's two networks, and return the options that name the files."""
    files = {"ADAIN_VGG": str(folder / "vgg.pth"), "ADAIN_DECODER": str(folder / "decoder.pth")}
    for network, (option, file) in zip([encoder, decoder], files.items(), strict=True):
        set_seeded_weights(network.state_dict(prefix=f"{option}."))
        torch.save(network.state_dict(), file)
    return files


def record_step(tensors, take_step):
    """Seed the tensors, take the step, and summarise what it did. `take_step` returns the losses by name."""
    tensors = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
    set_seeded_weights(tensors)
    before = {name: tensor.detach().clone() for name, tensor in tensors.items() if tensor.requires_grad}
    random.seed(1)
    with seeded_noise(), mock.patch.object(torch.optim.Optimizer, "zero_grad"):  # The gradients are read afterwards.
        losses = take_step()
    return {
        "losses": losses,
        "gradients": summaries({name: tensors[name].grad for name in before}),
        "updates": summaries({name: tensors[name].detach() - before[name] for name in before}),
        "statistics": summaries({name: tensor for name, tensor in tensors.items() if "running" in name}),
    }


def official_trainer(case, folder):
    """The official code builds it from its own config files, with no pretrained weights and no data loader."""
    root = checkout(case.repository)
    from dassl.config import get_cfg_default
    from dassl.modeling import BACKBONE_REGISTRY

    cfg = get_cfg_default()
    for node in ("STYLEMATCH", "FBASA", "DGWM", "UPCSC"):  # Each repository's train.py would add its nodes.
        cfg.TRAINER[node] = type(cfg)({"C_OPTIM": cfg.OPTIM.clone(), "P_OPTIM": cfg.OPTIM.clone()}, new_allowed=True)
        cfg.TRAINER[node].update(CONF_THRE=case.threshold, N_ENSEMBLE=10, SAVE_SIGMA=False)
    cfg.merge_from_file(min(root.glob("configs/datasets/ssdg_pacs*.yaml")))
    cfg.merge_from_file(case.config_file)
    cfg.merge_from_list(["MODEL.BACKBONE.PRETRAINED", False, "USE_CUDA", False])
    if not case.is_on_resnet:
        cfg.MODEL.BACKBONE.NAME = "small"
    if (root / "trainers/adain/net.py").exists():
        adain = import_from(root / "trainers", "adain.net")
        cfg.TRAINER.STYLEMATCH.update(save_adain(adain.vgg, adain.decoder, folder))

    module, name = case.trainer.split(".")

    class WithoutData(getattr(import_from(root / "trainers", module), name)):
        def build_data_loader(self):
            self.num_classes, self.num_source_domains, self.lab2cname = CLASSES, DOMAINS, {}
            self.batch_idx, self.num_batches = 0, 100

    with mock.patch.dict(BACKBONE_REGISTRY._obj_map, small=small_network):
        trainer = WithoutData(cfg)
    trainer.conf_thre = case.threshold
    return trainer


def official_step(case, folder):
    trainer = official_trainer(case, folder)
    labels, views = seeded_batch(case.side)
    mean, std = (torch.tensor(trainer.cfg.INPUT[key]).view(3, 1, 1) for key in ("PIXEL_MEAN", "PIXEL_STD"))

    def as_batch(part):
        images = dict(zip(["img", "img2", "img0"], (part.flatten(1, 2) / 255 - mean) / std, strict=True))
        return images | {"label": labels.flatten(), "domain": torch.arange(DOMAINS).repeat_interleave(CLASSES)}

    def take_step():
        labeled, unlabeled = views.chunk(2, dim=2)
        trainer.train_loader_x = [as_batch(labeled)]
        trainer.before_epoch()
        summary = trainer.forward_backward(as_batch(labeled), as_batch(unlabeled))
        return {LOSS_NAMES[name]: value for name, value in summary.items() if name in LOSS_NAMES}

    tensors = {}
    for part, model in trainer._models.items():
        for name, tensor in model.state_dict(prefix=f"{part}.", keep_vars=True).items():
            start = next(start for start in TENSOR_NAMES if name.startswith(start))
            tensors[name.replace(start, TENSOR_NAMES[start], 1)] = tensor
    return record_step(tensors, take_step)


def our_step(case, settings, adain_files):
    node = find_method(case.method).node()
    shared = {"TRAINER.NAME": case.method, "MODEL.BACKBONE.PRETRAINED": False, "INPUT.SIZE": case.side}
    shared[f"{node}.CONF_THRE"] = case.threshold
    cfg = build_config(settings, shared, {f"TRAINER.STYLEMATCH.{key}": file for key, file in adain_files.items()})
    spec = BackboneSpec("small", cfg.INPUT.SIZE, cfg.INPUT.PIXEL_MEAN, cfg.INPUT.PIXEL_STD)
    backbone = build_backbone(cfg) if case.is_on_resnet else Backbone(spec, small_network())
    method = find_method(case.method)(backbone, list("tuvwxyz"), cfg)
    labels, views = seeded_batch(case.side)
    batch = Batch(labels, DOMAINS, *views)

    def take_step():
        method.before_epoch([Batch(labels, DOMAINS, plain=batch.labeled(batch.plain))])
        optimizers = Optimizers(method, cfg.OPTIM)
        step = method.step(batch)
        optimizers.minimize(sum(step.losses.values()))
        confidence = step.pseudo_labels.probabilities.amax(-1)
        assert 0.3 < step.pseudo_labels.mask.double().mean() < 0.7, "The threshold must keep about half."
        assert (confidence - case.threshold).abs().min() > 1e-3, "Rounding must not decide which are kept."
        return {name: loss.item() for name, loss in step.losses.items()}

    tensors = method.state_dict(keep_vars=True)
    return record_step({name: each for name, each in tensors.items() if not name.startswith("adain.")}, take_step)


def our_settings(case):
    node = find_method(case.method).node()
    return {f"{node}.{key}": value for key, value in case.options.items()}


def assert_same_step(actual, expected):
    assert actual["losses"] == pytest.approx(expected["losses"], rel=1e-11, abs=0)
    for kind in TENSOR_KINDS:
        assert_close(actual[kind], expected[kind], 1e-10)
        assert overall_distance(actual[kind], expected[kind]) < 1e-11, kind


@pytest.fixture(scope="module")
def adain_files(tmp_path_factory):
    with default_dtype(torch.float64):
        adain = AdaIN()
    return save_adain(adain.encoder, adain.decoder, tmp_path_factory.mktemp("adain"))


@pytest.mark.parametrize("name", CASES)
def test_the_official_code_gives_the_stored_step(name, tmp_path):
    with default_dtype(torch.float64):
        step = official_step(CASES[name], tmp_path)
    store_if_asked(name, step)
    assert_same_step(step, stored(name))


@pytest.mark.parametrize("name", CASES)
def test_our_method_gives_the_stored_step(name, adain_files):
    with default_dtype(torch.float64):
        step = our_step(CASES[name], our_settings(CASES[name]), adain_files)
    assert_same_step(step, stored(name))


@pytest.mark.parametrize("name", CASES)
def test_our_method_comes_close_to_the_stored_step_in_float32(name, adain_files):
    step, expected = our_step(CASES[name], our_settings(CASES[name]), adain_files), stored(name)
    assert step["losses"] == pytest.approx(expected["losses"], rel=1e-4)
    # In float32, rounding alone moves the gradient of a random ResNet-18 by several parts in a thousand.
    tolerance = 2e-2 if CASES[name].is_on_resnet else 1e-3
    for kind in TENSOR_KINDS:
        assert overall_distance(step[kind], expected[kind]) < tolerance, kind


@pytest.mark.parametrize("name", CASES)
def test_our_method_gives_the_stored_step_from_the_official_config_file(name, adain_files):
    with default_dtype(torch.float64):
        step = our_step(CASES[name], read_settings(CASES[name].config_file), adain_files)
    assert_same_step(step, stored(name))
