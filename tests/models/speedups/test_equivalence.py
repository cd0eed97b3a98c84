"""What is done for the sake of speed leaves the mathematics as it is. None of these needs a GPU."""

import copy

import numpy as np
import pytest
import torch
from support import config
from torch import nn

from semalign.augment import colour, geometry
from semalign.augment.randaugment import random_operation
from semalign.methods import find_method
from semalign.models.heads import StochasticHead
from semalign.setup.build import build_backbone
from semalign.training.optim import Optimizers

pytestmark = pytest.mark.slow


def backbone(name="test_resnet", settings=None):
    """In float64, and with no layer at its symmetric start."""
    torch.manual_seed(0)
    built = build_backbone(config("", {"MODEL.BACKBONE.NAME": name, "INPUT.SIZE": 32} | (settings or {}))).double()
    for parameter in built.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    return built.train()


GROUPS = torch.from_numpy(np.random.default_rng(0).integers(80, size=(3, 4, 3, 32, 32), dtype=np.uint8))
GROUPS += 80 * torch.arange(3, dtype=torch.uint8).view(3, 1, 1, 1, 1)


def assert_same_training_pass(ours, plain, groups=GROUPS):
    features = [each.forward_groups(groups) for each in (ours, plain)]
    for each in features:
        each.square().sum().backward()
    torch.testing.assert_close(*features)
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())
    torch.testing.assert_close(*([each.grad for each in model.parameters()] for model in (ours, plain)))


def passes(model, groups):
    """Return the number of images in each forward pass."""
    seen, forward = [], model.network.forward
    model.network.forward = lambda images: seen.append(len(images)) or forward(images)
    model.forward_groups(groups)
    return seen


@pytest.mark.parametrize("settings", [{}, {"MODEL.BACKBONE.TRAINED_BLOCKS": 1}], ids=["whole", "last block"])
@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_one_shared_pass_is_a_pass_for_each_group(name, settings):
    shared, separate = backbone(name, settings), backbone(name, settings)
    shared.shares_passes = True
    assert_same_training_pass(shared, separate)
    torch.testing.assert_close(shared(GROUPS[0]), separate(GROUPS[0]))
    assert passes(shared, GROUPS) == [12]


def test_a_shared_pass_compiles():
    compiled = backbone()
    compiled.shares_passes = True
    compiled._training_pass = torch.compile(compiled._training_pass, backend="aot_eager", fullgraph=True)
    assert compiled._can_share_a_pass(list(GROUPS))
    assert_same_training_pass(compiled, backbone())


class MixStyle(nn.Module):
    def forward(self, maps):
        return maps + maps.roll(1, 0).mean((2, 3), keepdim=True)


def test_whatever_might_mix_the_groups_keeps_their_passes_apart(monkeypatch):
    other_norms, hooked, extended, plain = backbone("mobilenetv3_small_050"), backbone(), backbone(), backbone()
    hooked.network.layer1.register_forward_hook(lambda _, __, maps: MixStyle()(maps))
    extended.network.layer1.append(MixStyle())
    for each in (other_norms, hooked, extended, plain):
        each.shares_passes = True
    assert [passes(each, GROUPS) for each in (other_norms, hooked, extended)] == [[4, 4, 4]] * 3
    assert passes(copy.deepcopy(plain), [GROUPS[0], GROUPS[1, ..., :16]]) == [4, 4]
    monkeypatch.setattr("semalign.models.backbone._MAX_SHARED_PASS_VALUES", GROUPS.numel() - 1)
    assert passes(plain, GROUPS) == [4, 4, 4]


def pools_before_relu(model):
    """The custom pooling shows in the autograd graph."""
    nodes, seen = [copy.deepcopy(model)(GROUPS[0]).grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [parent for parent, _ in node.next_functions]
    return any(node.name() == "_MaxPoolBackward" for node in seen)


def test_a_resnet_that_pools_first_trains_the_same():
    pools_first = backbone()
    pools_first.accelerate("fp32", compile=False)
    assert pools_before_relu(pools_first)
    assert_same_training_pass(pools_first, backbone())


def test_pooling_first_trains_the_same_in_bf16():
    pools_first, plain = backbone().float(), backbone().float()
    for each in (pools_first, plain):
        each.accelerate("bf16", compile=False)
    plain.network.act1.register_forward_hook(lambda *_: None)  # which keeps the stem's own order
    assert (pools_before_relu(pools_first), pools_before_relu(plain)) == (True, False)
    pixels = torch.randint(256, (3, 4, 3, 96, 96), generator=torch.Generator().manual_seed(0))
    assert_same_training_pass(pools_first, plain, pixels)


@pytest.mark.parametrize("size", [(33, 31), (400, 340)])
def test_pooling_first_keeps_less_and_gives_gradients_of_gradients(size):
    pixels = torch.randint(256, (2, 3, *size), generator=torch.Generator().manual_seed(0))

    def second_gradient(model):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.nbytes) or each, lambda each: each):
            loss = model(pixels).square().sum()
        (first,) = torch.autograd.grad(loss, model.network.bn1.weight, create_graph=True)
        return torch.autograd.grad(first.square().sum(), model.network.bn1.bias), sum(kept)

    pools_first = backbone()
    pools_first.accelerate("fp32", compile=False)
    (ours, our_bytes), (plain, plain_bytes) = second_gradient(pools_first), second_gradient(backbone())
    torch.testing.assert_close(ours, plain)
    assert our_bytes < plain_bytes


def test_a_hook_on_the_stem_still_sees_its_maps():
    model, seen = backbone(), []
    model.accelerate("fp32", compile=False)
    model.network.act1.register_forward_hook(lambda _, __, maps: seen.append((maps.shape[2], maps.min().item())))
    model(GROUPS[0])
    assert seen == [(16, 0)]


def test_the_stochastic_head_draws_for_each_group_at_once():
    head, features = StochasticHead(8, 5), torch.randn(3, 4, 8)
    torch.manual_seed(0)
    together = head.sample_groups(features)
    torch.manual_seed(0)
    torch.testing.assert_close(together, torch.stack([head.sample(group) for group in features]))


def test_the_gradients_of_a_steps_parts_add_up():
    cfg = config("", {"TRAINER.NAME": "ERM"})
    method = find_method("ERM")(build_backbone(cfg), ["cat", "dog"], cfg)
    optimizers, (both, first, second, *_) = Optimizers(method, cfg.OPTIM), method.parameters()
    optimizers.backpropagate(both.sum() + 2 * first.sum())
    optimizers.backpropagate(3 * both.sum() + 5 * second.sum())
    assert [each.grad.unique().tolist() for each in (both, first, second)] == [[4], [2], [5]]


def test_each_image_gets_the_operation_and_the_amount_that_it_drew():
    images = torch.from_numpy(np.random.default_rng(1).integers(40, 200, (90, 3, 12, 20), np.uint8))
    rng = np.random.default_rng(0)
    drawn, fractions = rng.integers(14, size=90), rng.random(90)
    recolourings = [colour.autocontrast, colour.equalize, colour.brightness, colour.colour, colour.contrast]
    recolourings += [colour.sharpness, colour.posterize, colour.solarize]
    warps = [geometry.rotation, geometry.shear_x, geometry.shear_y, geometry.translation_x, geometry.translation_y]
    ranges = [(0, 1)] * 3 + [(0.05, 0.95)] * 4 + [(4, 8), (0, 256), (-30, 30)] + [(-0.3, 0.3)] * 4

    def alone(image, number, fraction):
        amount = np.array([np.interp(fraction, (0, 1), ranges[number])])
        if number > 8:
            return geometry.warp(image, torch.from_numpy(warps[number - 9](amount, 12, 20)))
        return recolourings[number - 1](image, torch.from_numpy(amount).float()) if number else image

    assert len(set(drawn)) == 14
    expected = torch.cat([alone(*each) for each in zip(images.split(1), drawn, fractions, strict=True)])
    assert torch.equal(random_operation(images, np.random.default_rng(0)), expected)


@pytest.fixture
def stray_memory_is_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_fp16_trains_on_after_the_scaler_has_skipped_the_first_step(stray_memory_is_nan):
    cfg = config("", {"TRAINER.NAME": "ERM", "TRAIN.PRECISION": "fp16"})
    method = find_method("ERM")(build_backbone(cfg), ["cat", "dog"], cfg)
    optimizers, weight = Optimizers(method, cfg.OPTIM, is_fp16=True), method.head.weight
    first = weight.detach().clone()
    optimizers.minimize(weight.sum() * torch.inf)
    assert torch.equal(weight, first)
    optimizers.minimize(weight.sum())
    torch.testing.assert_close(weight.detach(), first - 0.01 * (1 + 5e-4 * first))
