"""FullMatch's step against its parts, and the weights that UPLM tests."""

import pytest
import torch
from torch import nn

from semalign import losses
from semalign.methods import Backbone, Batch, find_method
from semalign.models.backbone import BackboneSpec
from semalign.setup.resolve import build_config

CLASSES, LABELED = 7, 16


@pytest.fixture(autouse=True)
def _fp64():
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    yield
    torch.set_default_dtype(torch.float32)


def method_of(name, **settings):
    """On a network without BatchNorm, as each program groups its passes in its own way."""
    cfg = build_config(
        {"TRAINER.NAME": name} | {f"TRAINER.{name.upper()}.{key}": each for key, each in settings.items()}
    )
    network = nn.Sequential(nn.Conv2d(3, 24, 4), nn.Tanh(), nn.Flatten())
    method = find_method(name)(Backbone(BackboneSpec("tiny", (4, 4), [0.5] * 3, [0.1] * 3), network), "abcdefg", cfg)
    method.head.weight.data *= 8
    return method


def a_batch():
    weak = 255 * torch.rand(1, 2 * LABELED, 3, 4, 4)
    return Batch(torch.randint(CLASSES, (1, LABELED)), 1, weak, weak + 30 * torch.randn_like(weak))


def step_of(method, batch):
    method.zero_grad()
    step = method.step(batch)
    (total := sum(step.losses.values())).backward()
    assert 0.1 < step.pseudo_labels.mask.double().mean() < 1
    return step, total, [each.grad for part in (method.backbone, method.head) for each in part.parameters()]


def test_uplm_tests_two_parts_of_its_last_weights_to_one_of_their_average():
    method = method_of("UPLM", DECAY=1)
    for value in (1.0, 2.0, 9.0):
        method.head.bias.data.fill_(value)
        method.after_step(None)
    assert method.tested_model().head.bias.tolist() == pytest.approx([(9 + 9 + 4) / 3] * CLASSES)
    assert method.teacher.head.bias.tolist() == pytest.approx([4] * CLASSES)


def test_fullmatch_is_fixmatch_with_the_two_losses_of_its_paper():
    full, batch = method_of("FullMatch", CONF_THRE=0.6), a_batch()
    fix = method_of("FixMatch")
    fix.load_state_dict(full.state_dict())
    fix.settings = full.settings
    weak, strong = (full.head(full.backbone(view[0])) for view in (batch.weak, batch.strong))
    k = losses.adaptive_k(weak, strong)
    expected = fix.step(batch).losses | {
        "entropy_meaning": losses.entropy_meaning(weak, strong, k, 0.6),
        "adaptive_negative": losses.adaptive_negative(weak, strong, k, 0.6),
    }
    torch.testing.assert_close(step_of(full, batch)[0].losses, expected)
    assert all(expected.values())
