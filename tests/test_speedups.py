"""What is done for a GPU's sake leaves the mathematics as it is. None of these needs a GPU."""

import copy

import numpy as np
import pytest
import torch
from support import config

from semalign.augment import colour, geometry
from semalign.augment.randaugment import random_operation
from semalign.engine.backbones import backbone_of
from semalign.engine.optimization import Optimizers
from semalign.methods import find_method
from semalign.models.grouped_norm import group_norms, in_groups
from semalign.models.networks import create_network


def test_one_grouped_pass_is_a_pass_for_each_group():
    torch.manual_seed(0)
    separate = create_network("test_resnet", (32, 32)).double()
    for parameter in separate.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    joint = copy.deepcopy(separate)
    groups = torch.randn(3, 4, 3, 32, 32, dtype=torch.float64) + torch.arange(3).view(3, 1, 1, 1, 1)

    expected = torch.cat([separate(images) for images in groups])
    with in_groups(group_norms(joint), 3):
        features = joint(groups.flatten(0, 1))
    for each in (expected, features):
        each.square().sum().backward()

    torch.testing.assert_close(features, expected)
    torch.testing.assert_close(joint.state_dict(), separate.state_dict())
    torch.testing.assert_close(*([each.grad for each in network.parameters()] for network in (joint, separate)))
    torch.testing.assert_close(joint(groups.flatten(0, 1)), separate(groups.flatten(0, 1)))


def test_other_kinds_of_batch_norm_keep_their_separate_passes():
    assert group_norms(create_network("mobilenetv3_small_050", (32, 32))) is None


def test_each_image_gets_the_operation_and_the_amount_that_it_drew():
    images = torch.from_numpy(np.random.default_rng(1).integers(40, 200, (90, 3, 12, 20), np.uint8))
    rng = np.random.default_rng(0)
    drawn, shares = rng.integers(14, size=90), rng.random(90)
    recolourings = [colour.autocontrast, colour.equalize, colour.brightness, colour.colour, colour.contrast]
    recolourings += [colour.sharpness, colour.posterize, colour.solarize]
    warps = [geometry.rotation, geometry.shear_x, geometry.shear_y, geometry.translation_x, geometry.translation_y]
    ranges = [(0, 1)] * 3 + [(0.05, 0.95)] * 4 + [(4, 8), (0, 256), (-30, 30)] + [(-0.3, 0.3)] * 4

    def alone(image, number, share):
        amount = np.array([np.interp(share, (0, 1), ranges[number])])
        if number > 8:
            return geometry.warp(image, torch.from_numpy(warps[number - 9](amount, 12, 20)))
        return recolourings[number - 1](image, torch.from_numpy(amount)) if number else image

    assert len(set(drawn)) == 14
    expected = torch.cat([alone(*each) for each in zip(images.split(1), drawn, shares, strict=True)])
    assert torch.equal(random_operation(images, np.random.default_rng(0)), expected)


@pytest.fixture
def stray_memory_is_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_fp16_trains_on_after_the_scaler_has_skipped_the_first_step(stray_memory_is_nan):
    cfg = config("", {"TRAINER.NAME": "ERM", "TRAIN.PRECISION": "fp16"})
    method = find_method("ERM")(backbone_of(cfg), ["cat", "dog"], cfg)
    optimizers, weight = Optimizers(method, cfg.OPTIM, is_fp16=True), method.head.weight
    first = weight.detach().clone()
    optimizers.minimize(weight.sum() * torch.inf)
    assert torch.equal(weight, first)
    optimizers.minimize(weight.sum())
    torch.testing.assert_close(weight.detach(), first - 0.01 * (1 + 5e-4 * first))
