"""The weak and the strong view: Dassl's transforms by name, in Dassl's fixed order."""

from collections.abc import Collection

import numpy as np
from torch import Tensor
from yacs.config import CfgNode

from semalign.augment import geometry
from semalign.augment.randaugment import random_operation
from semalign.augment.subsets import apply_where, beside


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
            images = random_operation(images, rng)
    if "cutout" in transforms:
        for _ in range(options.CUTOUT_N):
            rows, columns = (beside(images, rng.integers(side, size=count)) for side in (height, width))
            images = geometry.cutout(images, rows, columns, options.CUTOUT_LEN)
    return images
