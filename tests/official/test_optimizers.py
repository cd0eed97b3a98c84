"""The weights that Dassl's optimisers reach after several steps. A single step would not show the momentum."""

import pytest
import torch
from support import needs_dassl
from torch import nn

from official.stored import store_if_asked, stored
from official.tensors import assert_close, default_dtype, set_seeded_weights, summaries, uniform
from semalign.methods import Backbone, find_method
from semalign.models.backbone import BackboneSpec
from semalign.setup.resolve import build_config
from semalign.training.optim import Optimizers

# Each side takes the weight decay, the momentum and Adam's betas from its own defaults.
CASES = {
    "sgd": {"NAME": "sgd", "LR": 0.1},
    "nesterov": {"NAME": "sgd", "LR": 0.1, "SGD_NESTEROV": True},
    "adam": {"NAME": "adam", "LR": 0.1},
    "adamw": {"NAME": "adamw", "LR": 0.1},
}


@pytest.fixture
def network():
    with default_dtype(torch.float64):
        network = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Flatten())
        set_seeded_weights(network.state_dict())
        yield network


def weights_after_five_steps(network, minimize):
    for step in range(5):
        minimize((network(uniform(f"images {step}", (8, 3, 2, 2)).double()) - 1).square().mean())
    return summaries(network.state_dict())


@needs_dassl
@pytest.mark.parametrize("name", CASES)
def test_dassl_gives_the_stored_weights(name, network):
    from dassl.config import get_cfg_default
    from dassl.optim import build_optimizer

    options = get_cfg_default().OPTIM
    options.update(CASES[name])
    optimizer = build_optimizer(network, options)

    def minimize(loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    weights = weights_after_five_steps(network, minimize)
    store_if_asked(f"optimizer_{name}", weights)
    assert_close(weights, stored(f"optimizer_{name}"), 1e-10)


@pytest.mark.parametrize("name", CASES)
def test_our_optimizer_gives_the_stored_weights(name, network):
    cfg = build_config({"TRAINER.NAME": "ERM"}, {f"OPTIM.{key}": value for key, value in CASES[name].items()})
    method = find_method("ERM")(Backbone(BackboneSpec("small", (2, 2), [0] * 3, [1] * 3), network), ["a", "b"], cfg)
    weights = weights_after_five_steps(network, Optimizers(method, cfg.OPTIM).minimize)
    assert_close(weights, stored(f"optimizer_{name}"), 1e-10)
