"""The training steps of FreeMatch, as in USB (microsoft/Semi-supervised-learning), and of UPLM, in float64.

Neither program is installed. Its own files run, with mocks in the place of its loaders and its framework.
"""

import runpy
import sys
from collections import OrderedDict
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import checkout
from torch import nn

from official.stored import store_if_asked, stored
from official.tensors import assert_close, default_dtype, generator, seeded_noise, set_seeded_weights, summaries
from semalign.methods import Backbone, Batch, find_method
from semalign.models.backbone import BackboneSpec
from semalign.setup.resolve import build_config

CLASSES, LABELED, WIDTH = 7, 16, 24
MEAN, STD = 0.5, 0.1  # of pixels, on the scale 0 to 1
# These are far from the defaults, so that each term and each mask has a visible effect within a few steps.
FREEMATCH = {"MOMENTUM": 0.3, "FAIRNESS_WEIGHT": 0.3}
FREEMATCH_STEPS = 4
UPLM = {"CONF_THRE": 0.6, "CERTAINTY": 0.05}


@pytest.fixture(autouse=True)
def _float64():
    with default_dtype(torch.float64):
        yield


def small_network():
    """It has no BatchNorm, because each program groups its passes in its own way."""
    return nn.Sequential(nn.Conv2d(3, WIDTH, 4), nn.Tanh(), nn.Flatten())


def seeded_parameters(network, head):
    parameters = dict(network.named_parameters("network")) | dict(head.named_parameters("head"))
    set_seeded_weights(parameters)
    head.weight.data *= 2  # This makes some predictions confident.
    return parameters


def seeded_batch(step):
    """The labels, and the weak and strong views on the scale 0 to 255. The labeled images come first."""
    rng = generator(f"batch {step}")
    weak = rng.uniform(0, 255, (2 * LABELED, 3, 4, 4))
    arrays = rng.integers(CLASSES, size=LABELED), weak, weak + rng.normal(0, 30, weak.shape)
    return [torch.from_numpy(each) for each in arrays]


def gradients_of(parameters):
    return summaries({name: parameter.grad for name, parameter in parameters.items()})


def official_model():
    model = nn.Sequential(OrderedDict(backbone=small_network(), fc=nn.Linear(WIDTH, CLASSES)))
    return model, seeded_parameters(model.backbone, model.fc)


def official_batch(step):
    labels, *views = seeded_batch(step)
    return labels, *((view / 255 - MEAN) / STD for view in views)


def official_freematch():
    usb = checkout("Semi-supervised-learning") / "semilearn"
    framework = mock.Mock(
        AlgorithmBase=object, MaskingHook=object, ALGORITHMS=mock.Mock(register=lambda _: lambda each: each)
    )
    packages = [f"semilearn.{name}" for name in ("core", "core.utils", "algorithms.hooks", "algorithms.utils")]

    def load(file):
        return SimpleNamespace(**runpy.run_path(usb / file, run_name="usb.module"))

    with mock.patch.dict(sys.modules, dict.fromkeys(["semilearn", *packages, "usb"], framework)):
        utils = sys.modules["usb.utils"] = load("algorithms/freematch/utils.py")
        cross_entropy = sys.modules["usb.cross_entropy"] = load("core/criterions/cross_entropy.py")
        consistency = load("core/criterions/consistency.py")
        train_step = load("algorithms/freematch/freematch.py").FreeMatch.train_step

    model, parameters = official_model()
    hook = utils.FreeMatchThresholingHook(CLASSES, momentum=FREEMATCH["MOMENTUM"])

    def call_hook(name, _, **given):
        return hook.masking(algorithm, **given) if name == "masking" else given["logits"].argmax(1)

    algorithm = SimpleNamespace(
        model=lambda images: {"logits": model(images), "feat": None},
        call_hook=call_hook,
        ce_loss=cross_entropy.ce_loss,
        consistency_loss=consistency.consistency_loss,
        lambda_u=1,
        lambda_e=FREEMATCH["FAIRNESS_WEIGHT"],
        use_hard_label=True,
        T=0.5,
        amp_cm=nullcontext,
        process_out_dict=dict,
        process_log_dict=dict,
        **dict.fromkeys(["use_cat", "distributed", "use_quantile", "clip_thresh"], False),
    )
    records = []
    for step in range(FREEMATCH_STEPS):
        labels, weak, strong = official_batch(step)
        model.zero_grad()
        loss = train_step(algorithm, weak[:LABELED], labels, weak, strong)[0]["loss"]
        loss.backward()
        scalars = {"loss": loss.item(), "threshold": hook.time_p.item()}
        records.append({"scalars": scalars, "gradients": gradients_of(parameters)})
    return records


def official_uplm():
    root, meter = checkout("UPLM"), mock.Mock()
    modules = {
        "data": SimpleNamespace(random=mock.Mock()),
        "utils": mock.MagicMock(AverageMeter=lambda: meter),
        "models": mock.Mock(),
        "models.ema": mock.Mock(),
        "helpers": SimpleNamespace(**runpy.run_path(root / "helpers.py")),
    }
    with mock.patch.dict(sys.modules, modules):
        train = runpy.run_path(root / "main.py")["train"]

    model, parameters = official_model()
    labels, weak, strong = official_batch(0)
    arguments = SimpleNamespace(
        threshold=UPLM["CONF_THRE"],
        un_thresh=UPLM["CERTAINTY"],
        lambda_u=1,
        mu=2,
        dataset_name="pacs",
        train_mode="uplm",
        start_epoch=0,
        epochs=1,
        eval_step=1,
        no_progress=True,
        amp=False,
        device="cpu",
    )
    # The program is written for a GPU, so its moves go to the CPU. The optimiser stops it after one backward pass.
    to, optimizer = torch.Tensor.to, mock.Mock(step=mock.Mock(side_effect=InterruptedError))
    with (
        mock.patch.object(torch.Tensor, "cuda", lambda tensor, *_: tensor),
        mock.patch.object(torch.Tensor, "to", lambda tensor, *given, device=None: to(tensor, *given or ["cpu"])),
        seeded_noise(),
        pytest.raises(InterruptedError),
    ):
        labeled, unlabeled = [(weak[:LABELED], labels)], [((weak, strong), labels)]
        train(arguments, labeled, unlabeled, None, None, model, optimizer, None, None)
    supervised, unsupervised = (call.args[0] for call in meter.update.call_args_list[-2:])  # It logs these last.
    return [
        {"scalars": {"supervised": supervised, "unsupervised": unsupervised}, "gradients": gradients_of(parameters)}
    ]


def our_method(name, options):
    settings = {f"TRAINER.{name.upper()}.{key}": value for key, value in options.items()}
    backbone = Backbone(BackboneSpec("small", (4, 4), [MEAN] * 3, [STD] * 3), small_network())
    method = find_method(name)(backbone, list("tuvwxyz"), build_config({"TRAINER.NAME": name} | settings))
    return method, seeded_parameters(backbone.network, method.head)


def our_step(method, number):
    labels, weak, strong = seeded_batch(number)
    method.zero_grad()
    with seeded_noise():
        step = method.step(Batch(labels[None], 1, weak[None], strong[None]))
    sum(step.losses.values()).backward()
    return step


def assert_same_steps(actual, expected):
    for step, expected_step in zip(actual, expected, strict=True):
        assert step["scalars"] == pytest.approx(expected_step["scalars"], rel=1e-10)
        assert_close(step["gradients"], expected_step["gradients"], 1e-10)


@pytest.mark.parametrize(("name", "run"), [("freematch", official_freematch), ("uplm", official_uplm)])
def test_the_official_code_gives_the_stored_steps(name, run):
    steps = run()
    store_if_asked(name, steps)
    assert_same_steps(steps, stored(name))


def test_our_freematch_gives_the_stored_steps():
    method, parameters = our_method("FreeMatch", FREEMATCH)
    records, masks = [], []
    for number in range(FREEMATCH_STEPS):
        step = our_step(method, number)
        masks.append(step.pseudo_labels.mask)
        scalars = {"loss": sum(step.losses.values()).item(), "threshold": method.global_threshold.item()}
        records.append({"scalars": scalars, "gradients": gradients_of(parameters)})
    assert_same_steps(records, stored("freematch"))
    assert 0.1 < torch.cat(masks).double().mean() < 1, "The inputs must let the mask keep some and drop some."


def test_our_uplm_gives_the_stored_step():
    method, parameters = our_method("UPLM", UPLM)
    step = our_step(method, 0)
    losses = {name: loss.item() for name, loss in step.losses.items()}
    assert_same_steps([{"scalars": losses, "gradients": gradients_of(parameters)}], stored("uplm"))
    confident = step.pseudo_labels.probabilities.amax(-1) >= UPLM["CONF_THRE"]
    kept = step.pseudo_labels.mask
    assert 3 < kept.sum() < confident.sum() < kept.numel(), "The inputs must let both masks keep some and drop some."
