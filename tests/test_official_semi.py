"""FreeMatch beside USB's step and UPLM beside its authors', from equal weights, views and random draws.

Neither program is installed: its own files run, with mocks in the place of its loaders and its framework.
"""

import copy
import runpy
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import checkout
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


def test_freematch_is_usbs():
    usb = checkout("Semi-supervised-learning") / "semilearn"
    framework = mock.Mock(
        AlgorithmBase=object, MaskingHook=object, ALGORITHMS=mock.Mock(register=lambda _: lambda each: each)
    )
    names = [
        "semilearn",
        *(f"semilearn.{name}" for name in ("core", "core.utils", "algorithms.hooks", "algorithms.utils")),
    ]
    with mock.patch.dict(sys.modules, dict.fromkeys([*names, "usb"], framework)):
        sys.modules["usb.utils"] = SimpleNamespace(**runpy.run_path(usb / "algorithms/freematch/utils.py"))
        sys.modules["usb.cross_entropy"] = SimpleNamespace(**runpy.run_path(usb / "core/criterions/cross_entropy.py"))
        hook = sys.modules["usb.utils"].FreeMatchThresholingHook(CLASSES, momentum=0.5)
        ce_loss = sys.modules["usb.cross_entropy"].ce_loss
        consistency = runpy.run_path(usb / "core/criterions/consistency.py", run_name="usb.it")["consistency_loss"]
        train_step = runpy.run_path(usb / "algorithms/freematch/freematch.py", run_name="usb.it")[
            "FreeMatch"
        ].train_step

    ours = method_of("FreeMatch", MOMENTUM=0.5, FAIRNESS_WEIGHT=0.3)
    model = copy.deepcopy(nn.Sequential(ours.backbone, ours.head))
    theirs = SimpleNamespace(
        model=lambda images: {"logits": model(images), "feat": None},
        call_hook=lambda name, _, **given: (
            hook.masking(theirs, **given) if name == "masking" else given["logits"].argmax(1)
        ),
        **{"ce_loss": ce_loss, "consistency_loss": consistency, "amp_cm": nullcontext, "lambda_u": 1, "lambda_e": 0.3},
        **{"process_out_dict": dict, "process_log_dict": dict, "use_hard_label": True, "T": 0.5},
        **dict.fromkeys(["use_cat", "distributed", "use_quantile", "clip_thresh"], False),
    )
    for _ in range(4):
        batch = a_batch()
        _, total, gradients = step_of(ours, batch)
        model.zero_grad()
        loss = train_step(theirs, batch.weak[0, :LABELED], batch.labels[0], batch.weak[0], batch.strong[0])[0]["loss"]
        loss.backward()
        expected = [loss, hook.time_p, *(each.grad for each in model.parameters())]
        torch.testing.assert_close([total, ours.global_threshold, *gradients], expected, rtol=1e-9, atol=1e-11)


def test_uplm_is_its_authors():
    root, ours, batch = checkout("UPLM"), method_of("UPLM", CONF_THRE=0.6, CERTAINTY=0.05), a_batch()
    modules = {"data": SimpleNamespace(random=mock.Mock()), "utils": mock.MagicMock()}
    modules |= {
        "models": mock.Mock(),
        "models.ema": mock.Mock(),
        "helpers": SimpleNamespace(**runpy.run_path(root / "helpers.py")),
    }
    with mock.patch.dict(sys.modules, modules):
        program = runpy.run_path(root / "main.py")

    model = nn.Sequential()
    model.add_module("backbone", copy.deepcopy(ours.backbone)), model.add_module("fc", copy.deepcopy(ours.head))
    settings = {
        "threshold": 0.6,
        "un_thresh": 0.05,
        "lambda_u": 1,
        "mu": 2,
        "dataset_name": "pacs",
        "train_mode": "uplm",
    }
    arguments = SimpleNamespace(
        **settings, start_epoch=0, epochs=1, eval_step=1, no_progress=True, amp=False, device="cpu"
    )
    labeled, unlabeled = (
        [(batch.weak[0, :LABELED], batch.labels[0])],
        [((batch.weak[0], batch.strong[0]), batch.labels[0])],
    )
    to, stops = torch.Tensor.to, mock.Mock(step=mock.Mock(side_effect=InterruptedError))
    with (
        mock.patch.object(torch.Tensor, "cuda", lambda tensor, *_: tensor),
        mock.patch.object(torch.Tensor, "to", lambda tensor, *given, device=None: to(tensor, *given or ["cpu"])),
        pytest.raises(InterruptedError),
    ):
        torch.manual_seed(1)
        program["train"](arguments, labeled, unlabeled, None, None, model, stops, None, None)

    torch.manual_seed(1)
    step, _, gradients = step_of(ours, batch)
    torch.testing.assert_close(gradients, [each.grad for each in model.parameters()], rtol=1e-9, atol=1e-11)
    assert step.pseudo_labels.mask.sum() < (step.pseudo_labels.probabilities.amax(-1) >= 0.6).sum()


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
