"""Generate the demo dataset: handwritten digits in four styles, which serve as domains.

The digits are scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak).
"""

import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from sklearn.datasets import load_digits

Values = NDArray[np.floating]
_SIDE = 64


def write_demo_digits(folder: Path) -> None:
    """Write the demo dataset as `folder/<style>/<digit>/<image>`, unless the folder exists.

    Each handwritten digit is rendered in one style only, so no image appears in two domains.
    """
    if folder.exists():
        return
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    digits = load_digits()
    rng = np.random.default_rng(0)
    for position, index in enumerate(np.argsort(digits.target, kind="stable")):
        style = list(STYLES)[position % len(STYLES)]
        small = Image.fromarray(np.pad(digits.images[index] / 16, 1).astype(np.float32))
        stroke = np.asarray(small.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC))
        path = partial / style / str(digits.target[index]) / f"{index:04}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(STYLES[style](stroke, rng).round().astype(np.uint8)).save(path)
    partial.rename(folder)


def _paint(mask: Values, background: Values, paint: Values) -> Values:
    """Blend the colour `paint` over a background by a (height, width) mask, and return (height, width, 3)."""
    return background + mask.clip(0, 1)[..., None] * (paint - background)


def _ink(stroke: Values, rng: np.random.Generator) -> Values:
    paper = np.tile(rng.uniform((225, 215, 185), (250, 240, 220)), (_SIDE, _SIDE, 1))
    paper[rng.integers(14) :: 14] = 170, 190, 220
    return _paint(4 * stroke - 1.2, paper, rng.uniform((0, 0, 30), (40, 50, 130)))


def _chalk(stroke: Values, rng: np.random.Generator) -> Values:
    grain = rng.uniform(0.55, 1, stroke.shape)
    return _paint((3 * stroke - 0.7).clip(0, 1) * grain, rng.uniform((20, 50, 35), (50, 90, 70)), np.full(3, 245.0))


def _neon(stroke: Values, rng: np.random.Generator) -> Values:
    glow = _paint(1.5 * stroke, np.array([8.0, 5, 25]), rng.permutation([255.0, 40, rng.uniform(40, 255)]))
    return _paint(4 * stroke - 2.6, glow, np.full(3, 255.0))


def _stitch(stroke: Values, rng: np.random.Generator) -> Values:
    rows, columns = np.indices(stroke.shape)
    weave = 0.9 + 0.1 * np.sin((rows + columns) * np.pi / 2)
    cloth, thread = rng.uniform((130, 160, 170), (190, 210, 230)), rng.uniform((120, 10, 10), (200, 70, 70))
    return _paint(5 * stroke - 1.7, cloth, thread) * weave[..., None]


# Each style turns a (height, width) stroke intensity into an RGB image with values from 0 to 255.
STYLES: dict[str, Callable[[Values, np.random.Generator], Values]] = {
    "chalk": _chalk,
    "ink": _ink,
    "neon": _neon,
    "stitch": _stitch,
}
