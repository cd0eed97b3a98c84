import numpy as np
import pytest
import torch
from support import TRAINERS, config, train

import semalign
from semalign.augment.views import draw_view
from semalign.config.keys import TRANSFORMS
from semalign.methods.semalign.restyle import Restyle

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def test_views_on_the_gpu_are_those_on_the_cpu():
    images = torch.randint(256, (200, 3, 32, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))

    def views(device):
        rng = np.random.default_rng(0)
        restyled = Restyle(1 / 6, 8, (32, 32)).to(device)(images.to(device), rng)
        return draw_view(restyled, TRANSFORMS, config("").INPUT, rng).cpu().int()

    assert ((views("cuda") - views("cpu")).abs() > 2).float().mean() < 0.01


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_gpu_run_predicts_the_same_on_the_cpu(images, tmp_path, trainer, precision):
    result = train(images, tmp_path, {"TRAINER.NAME": trainer, "TRAIN.PRECISION": precision, "USE_CUDA": True})
    assert result["device"] == torch.cuda.get_device_name()
    on_gpu, on_cpu = (semalign.load(tmp_path, use_cuda=flag).predict(images / "d") for flag in (True, False))
    assert [each.probability for each in on_gpu] == pytest.approx([each.probability for each in on_cpu], abs=0.02)


@pytest.mark.parametrize("changes", [{}, {"DATASET.CACHE": False}, {"TRAIN.COMPILE": True}])
def test_the_first_loss_on_the_gpu_is_that_on_the_cpu(images, tmp_path, changes):
    step = {"TRAINER.NAME": "FixMatch", "TRAIN.MAX_STEPS": 1}
    on_cpu = train(images, tmp_path / "cpu", step)
    on_gpu = train(images, tmp_path / "gpu", step | changes | {"USE_CUDA": True})
    assert on_gpu["history"][0]["loss"] == pytest.approx(on_cpu["history"][0]["loss"], rel=0.02)
