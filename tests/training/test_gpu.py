import numpy as np
import pytest
import torch
from support import ENGINES, TRAINERS, config, make_folder, run, train

import semalign
from semalign.augment.views import View
from semalign.config.keys import TRANSFORMS
from semalign.inference.checkpoint import read_checkpoint
from semalign.methods.semalign.restyle import Restyle
from semalign.setup.build import build_backbone

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
GPU = {"USE_CUDA": True}


@pytest.fixture
def no_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def test_views_on_the_gpu_are_those_on_the_cpu():
    images = torch.randint(256, (200, 3, 32, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))

    def views(device):
        rng = np.random.default_rng(0)
        restyled = Restyle(1 / 6, 8, (32, 32)).to(device)(images.to(device), rng)
        return View.from_node(TRANSFORMS, config("").INPUT).draw(restyled, rng).cpu().int()

    assert ((views("cuda") - views("cpu")).abs() > 2).float().mean() < 0.01


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_gpu_run_predicts_the_same_on_the_cpu(images, tmp_path, trainer, precision):
    result = train(images, tmp_path, GPU | {"TRAINER.NAME": trainer, "TRAIN.PRECISION": precision})
    assert result["device"] == torch.cuda.get_device_name()
    on_gpu, on_cpu = (semalign.load(tmp_path, use_cuda=flag).predict(images / "d") for flag in (True, False))
    assert [each.probability for each in on_gpu] == pytest.approx([each.probability for each in on_cpu], abs=1e-4)


def test_a_fit_on_the_gpu_predicts_the_same_on_the_cpu_and_is_reviewed(tiny_clip, tmp_path):
    root = make_folder(tmp_path / "images", unlabeled=6)
    model = semalign.fit(root, tmp_path / "run", backbone=tiny_clip[0], target_domains=["d"])
    on_gpu, on_cpu = model.predict(root / "d"), semalign.load(tmp_path / "run", use_cuda=False).predict(root / "d")
    assert [each.probability for each in on_gpu] == pytest.approx([each.probability for each in on_cpu], abs=1e-3)
    run("suggest", tmp_path / "run"), run("audit", tmp_path / "run")
    assert (model.result["accuracy"], len(list(tmp_path.glob("run/*.html")))) == (100, 2)


def test_evaluation_is_not_rounded_to_tf32():
    backbone = build_backbone(config("", {"MODEL.BACKBONE.NAME": "resnet18", "INPUT.SIZE": 64})).eval()
    pixels = torch.randint(256, (32, 3, 64, 64), dtype=torch.uint8)
    with torch.no_grad():
        on_cpu, on_gpu = backbone(pixels), backbone.cuda()(pixels.cuda()).cpu()
    assert (on_gpu - on_cpu).norm() < 2e-5 * on_cpu.norm()
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("changes", [{}, {"DATASET.CACHE": False}])
def test_the_first_loss_on_the_gpu_is_that_on_the_cpu(images, tmp_path, changes, engine, no_tf32):
    step = {"TRAINER.NAME": "FixMatch", "TRAIN.MAX_STEPS": 1}
    on_cpu = train(images, tmp_path / "cpu", step)
    on_gpu = train(images, tmp_path / "gpu", step | changes | GPU, engine=engine)
    assert on_gpu["history"][0]["loss"] == pytest.approx(on_cpu["history"][0]["loss"], rel=1e-3)


@pytest.mark.parametrize("trainer", ["SemAlign", "FBCSA"])
def test_compiling_leaves_the_weights_as_they_would_be(images, tmp_path, trainer, no_tf32):
    torch.compiler.reset()
    steps = GPU | {"TRAINER.NAME": trainer, "TRAIN.MAX_STEPS": 6, "INPUT.SIZE": 32}
    steps |= {f"TRAINER.{trainer.upper()}.CONF_THRE": 0}
    train(images, tmp_path / "still", steps | {"OPTIM.LR": 0})
    train(images, tmp_path / "plain", steps)
    train(images, tmp_path / "compiled", steps | {"TRAIN.COMPILE": True})
    for kind in ("weight", "running_var"):
        still, plain, compiled = (
            torch.cat([each.flatten() for key, each in weights.items() if "backbone" in key and key.endswith(kind)])
            for weights in (read_checkpoint(tmp_path / name)["weights"] for name in ("still", "plain", "compiled"))
        )
        assert (compiled - plain).norm() < 0.05 * (plain - still).norm()


def test_a_run_moves_between_the_gpu_and_the_cpu(images, tmp_path):
    for number, (first, second) in enumerate([(GPU, {}), ({}, GPU)]):
        folder = tmp_path / str(number)
        train(images, folder, first | {"TRAIN.CHECKPOINT_FREQ": 1, "TEST.NO_TEST": True})
        (folder / "checkpoint-1.pt").replace(folder / "checkpoint.pt")
        assert len(train(images, folder, second)["history"]) == 2
        assert "Resuming" in (folder / "log.txt").read_text()
