"""How long `semalign fit` takes as a command: with nothing cached, and with everything. It needs a POSIX system."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from semalign.errors import SemAlignError
from semalign.fitting.config import fit_config
from semalign.fitting.features import features_for, quickest_precision

_CLASSES, _DOMAINS, _LABELED_EVERY = 10, 4, 10
_WIDTH = 768  # SigLIP's


def first_run(images: Sequence[Path], root: Path, backbone: str, scratch: Path) -> tuple[float, float]:
    """The seconds of the command on links to these images of the root, and of their forward passes alone."""
    for image in images:
        (link := scratch / "images" / image).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(root.absolute() / image)
    features = features_for(fit_config({"MODEL.BACKBONE.NAME": backbone}), ())
    pixels = np.stack([features.preprocessing.pixels_of(root / image)[0] for image in images])
    precision, size, started = quickest_precision(features.device, "auto"), features.batch_size, time.monotonic()
    for start in range(0, len(pixels), size):
        features.forward(pixels[start : start + size], precision)
    bare = time.monotonic() - started
    return _timed_fit(scratch, backbone)[0], bare


def second_run(count: int, scratch: Path) -> tuple[float, float]:
    """The seconds and the peak GB on so many distinct images, which a tiny backbone of SigLIP's width has cached."""
    import transformers  # seconds to import

    shape = {"hidden_size": _WIDTH, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 8, "patch_size": 8}
    torch.manual_seed(0)
    transformers.ViTModel(transformers.ViTConfig(**shape)).save_pretrained(scratch / "backbone")
    (scratch / "backbone/preprocessor_config.json").write_text('{"size": 8}')
    rng = np.random.default_rng(0)
    classes, domains = (rng.integers(0, 80, (number, 8, 8, 3), np.uint8) for number in (_CLASSES, _DOMAINS))
    for number in range(count):
        label, domain = rng.integers(_CLASSES), rng.integers(_DOMAINS)
        folder = scratch / f"images/domain_{domain}" / ("unlabeled" if number % _LABELED_EVERY else f"class_{label}")
        folder.mkdir(parents=True, exist_ok=True)
        pixels = classes[label] + domains[domain] + rng.integers(0, 80, (8, 8, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    _timed_fit(scratch, str(scratch / "backbone"))
    return _timed_fit(scratch, str(scratch / "backbone"))


def _timed_fit(scratch: Path, backbone: str) -> tuple[float, float]:
    flags = [str(scratch / "images"), "--output-dir", str(scratch / "run"), "--backbone", backbone]
    environment, started = os.environ | {"SEMALIGN_CACHE": str(scratch / "cache")}, time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-m", "semalign.tools", "fit", *flags], env=environment, stdout=subprocess.DEVNULL
    ) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SemAlignError("The fit that was to be timed has failed, as it says above.")
    return time.monotonic() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
