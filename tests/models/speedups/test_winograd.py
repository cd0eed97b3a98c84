"""Winograd's convolutions against torch's direct ones in float64."""

import copy
import random

import pytest
import torch
from support import config, same_weights, train
from torch import nn

from semalign.inference.checkpoint import read_checkpoint
from semalign.models.adain import AdaIN
from semalign.models.speedups.winograd import use_winograd
from semalign.setup.build import build_backbone


def pair(inputs=64, outputs=64, kernel=3, **options):
    torch.manual_seed(0)
    ours = nn.Conv2d(inputs, outputs, kernel, **{"padding": 1, "bias": False} | options)
    direct = copy.deepcopy(ours).double()
    use_winograd(ours)
    return ours, direct


def took_winograd(layer, maps):
    return type(layer(maps).grad_fn).__name__ != "ConvolutionBackward0"


def distance(ours, exact):
    return ((ours - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.slow
def test_outputs_and_gradients_differ_by_rounding_alone(seed):
    draw = random.Random(seed)
    padding, size = draw.choice([0, 1]), [draw.choice([7, 8, 11, 14, 17, 28]) for _ in "hw"]
    ours, direct = pair(draw.choice([64, 72]), draw.choice([64, 100]), padding=padding, bias=draw.random() < 0.5)
    maps = torch.randn(draw.choice([17, 23, 32]), ours.in_channels, *(side + 2 - 2 * padding for side in size))
    maps = maps.contiguous(memory_format=draw.choice([torch.channels_last, torch.contiguous_format]))
    weights = torch.randn(len(maps), ours.out_channels, *size)

    def results(layer, maps):
        output = layer(maps.requires_grad_()).relu_()
        return output, *torch.autograd.grad((output.square() * weights).sum(), [maps, *layer.parameters()])

    assert took_winograd(ours, maps)
    for result, exact in zip(results(ours, maps), results(direct, maps.double()), strict=True):
        assert distance(result, exact) < 5e-6


def test_a_gradient_can_be_differentiated_again():
    ours, direct = pair()
    maps = torch.randn(16, 64, 8, 8)

    def second(layer, maps):
        first = torch.autograd.grad(layer(maps.requires_grad_()).pow(3).sum(), [maps, layer.weight], create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), layer.weight)[0]

    assert took_winograd(ours, maps)
    assert distance(second(ours, maps), second(direct, maps.double())) < 1e-5


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2},
        {"dilation": 2},
        {"groups": 2},
        {"padding": 2},
        {"padding": (0, 1)},
        {"padding_mode": "reflect"},
        {"kernel": 5},
        {"outputs": 32},
    ],
    ids=str,
)
def test_other_convolutions_stay_direct(options):
    assert not took_winograd(pair(**options)[0], torch.randn(8, 64, 16, 16))


def test_small_maps_other_precisions_and_evaluation_stay_direct():
    (layer, _), maps = pair(), torch.randn(16, 64, 8, 8)
    assert took_winograd(layer, maps)
    assert not took_winograd(layer, maps[:4])
    assert not took_winograd(layer, torch.randn(64, 64, 2, 2))
    with torch.autocast("cpu"):
        assert not took_winograd(layer, maps)
    assert not took_winograd(layer.eval(), maps)


@pytest.mark.slow
def test_whole_networks_give_the_same():
    torch.manual_seed(0)
    backbone = build_backbone(config("", {"MODEL.BACKBONE.NAME": "resnet18", "INPUT.SIZE": 64}))
    adain, pixels = AdaIN(), torch.randint(256, (8, 3, 64, 64), dtype=torch.uint8)
    for parameter in backbone.parameters():
        parameter.data.add_(0.1 * (parameter.ndim == 1))  # timm starts each block at zero
    direct = backbone(pixels), adain.encode(pixels)
    use_winograd(nn.ModuleList([backbone, adain]))
    for result, expected in zip((backbone(pixels), adain.encode(pixels)), direct, strict=True):
        assert 0 < distance(result, expected) < 1e-5


@pytest.mark.slow
def test_the_setting_changes_only_rounding_so_a_run_may_resume_under_another(images, tmp_path, said):
    changes = {"TRAINER.NAME": "ERM", "MODEL.BACKBONE.NAME": "resnet10t", "INPUT.SIZE": 64, "TRAIN.MAX_STEPS": 1}
    on, off = (train(images, tmp_path / str(flag), changes | {"TRAIN.WINOGRAD": flag}) for flag in (True, False))
    assert on["departures"] == off["departures"]
    assert not same_weights(tmp_path / "True", tmp_path / "False")
    torch.testing.assert_close(*(read_checkpoint(tmp_path / name)["weights"] for name in ("True", "False")))
    train(images, tmp_path / "True", changes | {"TRAIN.WINOGRAD": False})
    assert "already complete" in said()
