"""Every trainer's losses over a few optimiser steps, as release 0.1.0 (commit fa93166) computes them.

fixtures/pinned_losses.json was written by that release: this file, as first committed, was run as a script with the
release on PYTHONPATH. Never write it again from newer code. A failure here means that the mathematics has changed.

All is in float64, so that the numbers hold on any CPU. The batches and the initial weights of the backbone and of
AdaIN are made here, so that no sampler, augmentation or version of timm affects them.
"""

import json
import math
import random
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from semalign.methods import Batch, find_method
from semalign.models.adain import AdaIN
from semalign.setup.build import build_backbone
from semalign.setup.resolve import build_config
from semalign.training.optim import Optimizers

PINNED = Path(__file__).parents[1] / "fixtures/pinned_losses.json"
STEPS, GROUPS, CLASSES, UNLABELED, SIDE = 3, 3, 7, 3, 16
# Each threshold keeps some pseudo-labels, but not all, in every step.
CASES = {
    "ERM": {},
    "FixMatch": {"CONF_THRE": 0.26},
    "FixMatch + SC": {"CONF_THRE": 0.6, "CLASSIFIER": "stochastic"},
    "StyleMatch": {"CONF_THRE": 0.7},
    "FBCSA": {"CONF_THRE": 0.26},
    "DGWM": {"CONF_THRE": 0.2},
    "UPCSC": {"CONF_THRE": 0.26},
    "UPCSC on StyleMatch": {"CONF_THRE": 0.7, "CLASSIFIER": "stochastic", "APPLY_STY": True},
    "SemAlign": {"CONF_THRE": 0.6, "PROTOTYPES": "random"},
}


def seeded_weights(network):
    """Each tensor from a generator of its own name."""
    weights = network.state_dict()
    for name, parameter in network.named_parameters():
        noise = torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(parameter.shape))
        if parameter.ndim > 1:
            weights[name] = noise * math.sqrt(2 / parameter[0].numel())
        else:
            weights[name] = 0.1 * noise + (1 if name.endswith("weight") else 0)
    return weights


def write_adain(root):
    adain = AdaIN()
    (root / "weights").mkdir()
    torch.save(seeded_weights(adain.encoder), root / "weights/vgg_normalised.pth")
    torch.save(seeded_weights(adain.decoder), root / "weights/decoder.pth")
    return root


def fixed_batch(number, unlabeled):
    """Each group has one labeled image of each class. The views are noisy copies of one blocky image."""
    rng = np.random.RandomState(number)
    plain = rng.randint(40, 216, (GROUPS, CLASSES + unlabeled, 3, 4, 4)).repeat(SIDE // 4, 3).repeat(SIDE // 4, 4)
    weak, strong = (plain + rng.randint(-reach, reach, plain.shape) for reach in (4, 12))
    views = {"weak": weak, "strong": strong, "plain": plain}
    labels = torch.tensor([rng.permutation(CLASSES).tolist() for _ in range(GROUPS)])
    return Batch(labels, GROUPS, **{name: torch.from_numpy(view).byte() for name, view in views.items()})


def build(case, root):
    trainer = case.split()[0]
    settings = {"TRAINER.NAME": trainer, "DATASET.ROOT": root, "INPUT.SIZE": SIDE}
    settings |= {"MODEL.BACKBONE.NAME": "test_resnet", "MODEL.BACKBONE.PRETRAINED": False}
    cfg = build_config(settings, {f"{find_method(trainer).node()}.{key}": value for key, value in CASES[case].items()})
    backbone = build_backbone(cfg)
    backbone.network.load_state_dict(seeded_weights(backbone.network))
    random.seed(0)
    torch.manual_seed(0)
    method = find_method(trainer)(backbone, list("tuvwxyz"), cfg)
    optimizers = Optimizers(method, cfg.OPTIM)
    return method.train(), optimizers


def take_steps(case, root):
    """For each step, the named losses and how many pseudo-labels were kept."""
    torch.set_default_dtype(torch.float64)
    try:
        method, optimizers = build(case, root)
        method.before_epoch([fixed_batch(STEPS, unlabeled=0)])
        steps = []
        for number in range(STEPS):
            step = method.step(fixed_batch(number, UNLABELED if method.uses_unlabeled else 0))
            optimizers.minimize(sum(step.losses.values()))
            steps.append({name: float(f"{loss.item():.10g}") for name, loss in step.losses.items()})
            if step.pseudo_labels:
                steps[-1]["kept"] = int(step.pseudo_labels.mask.sum())
        return steps
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_adain(tmp_path_factory.mktemp("pinned"))


@pytest.mark.parametrize("case", CASES)
def test_the_losses_are_the_releases(case, root):
    pinned = json.loads(PINNED.read_text())[case]
    assert take_steps(case, root) == [pytest.approx(step, rel=1e-6) for step in pinned]


def test_every_pinned_loss_is_positive_and_every_mask_keeps_some_images():
    for case, steps in json.loads(PINNED.read_text()).items():
        assert all(any(step[name] > 0 for step in steps) for name in steps[0]), case
        assert case == "ERM" or all(0 < step["kept"] < GROUPS * (CLASSES + UNLABELED) for step in steps), case
