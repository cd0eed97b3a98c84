"""The weak and the strong view: Dassl's transforms by name, in Dassl's fixed order."""

from collections.abc import Callable, Collection

import numpy as np
from torch import Tensor
from yacs.config import CfgNode

from semalign.augment import colour, geometry
from semalign.augment.subsets import apply_where, beside

# FixMatch's RandAugment: each operation, and the range of its amount.
RANDAUGMENT: list[tuple[Callable[[Tensor, Tensor], Tensor], float, float]] = [
    (lambda images, _: images, 0, 1),
    (colour.autocontrast, 0, 1),
    (colour.equalize, 0, 1),
    (colour.brightness, 0.05, 0.95),
    (colour.colour, 0.05, 0.95),
    (colour.contrast, 0.05, 0.95),
    (colour.sharpness, 0.05, 0.95),
    (colour.posterize, 4, 8),
    (colour.solarize, 0, 256),
    (geometry.rotate, -30, 30),
    (geometry.shear_x, -0.3, 0.3),
    (geometry.shear_y, -0.3, 0.3),
    (geometry.translate_x, -0.3, 0.3),
    (geometry.translate_y, -0.3, 0.3),
]


def draw_view(originals: Tensor, transforms: Collection[str], options: CfgNode, rng: np.random.Generator) -> Tensor:
    """One view of each image. `options` is the INPUT node; the backbone does the normalising."""
    images = originals.clone()
    count, _, height, width = images.shape
    if "random_translation" in transforms:
        apply_where(images, rng.random(count) < 0.5, geometry.enlarge_and_crop, rng.random(count), rng.random(count))
    if "random_flip" in transforms:
        apply_where(images, rng.random(count) < 0.5, geometry.flip)
    if "randaugment_fixmatch" in transforms:
        for _ in range(options.RANDAUGMENT_N):
            drawn, shares = rng.integers(len(RANDAUGMENT), size=count), rng.random(count)
            for number, (operation, low, high) in enumerate(RANDAUGMENT):
                apply_where(images, drawn == number, operation, low + shares * (high - low))
    if "cutout" in transforms:
        for _ in range(options.CUTOUT_N):
            rows, columns = (beside(images, rng.integers(side, size=count)) for side in (height, width))
            images = geometry.cutout(images, rows, columns, options.CUTOUT_LEN)
    return images
