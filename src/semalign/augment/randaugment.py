"""FixMatch's RandAugment."""

import itertools

import numpy as np
from torch import Tensor

from semalign.augment import colour, geometry
from semalign.utils.devices import to_device

# Each operation, and the range of its amount. Number 0 leaves an image as it is.
_RECOLOURINGS = [
    (colour.autocontrast, 0, 1),
    (colour.equalize, 0, 1),
    (colour.brightness, 0.05, 0.95),
    (colour.colour, 0.05, 0.95),
    (colour.contrast, 0.05, 0.95),
    (colour.sharpness, 0.05, 0.95),
    (colour.posterize, 4, 8),
    (colour.solarize, 0, 256),
]
_WARPS = [
    (geometry.rotation, -30, 30),
    (geometry.shear_x, -0.3, 0.3),
    (geometry.shear_y, -0.3, 0.3),
    (geometry.translation_x, -0.3, 0.3),
    (geometry.translation_y, -0.3, 0.3),
]
_RANGES = np.array([(0, 1), *((low, high) for _, low, high in (*_RECOLOURINGS, *_WARPS))])


def random_operation(originals: Tensor, rng: np.random.Generator) -> Tensor:
    """Each image after one operation of its own."""
    drawn, shares = rng.integers(len(_RANGES), size=len(originals)), rng.random(len(originals))
    low, high = _RANGES[drawn].T
    # Sorted by operation, each one's images are a slice, and all the warps are one call.
    order = np.argsort(drawn, kind="stable")
    images, amounts = originals[to_device(originals.device, order)], (low + shares * (high - low))[order]
    ends = np.bincount(drawn, minlength=len(_RANGES)).cumsum()
    slices = [slice(start, end) for start, end in itertools.pairwise(ends.tolist())]
    recoloured, warped = slices[: len(_RECOLOURINGS)], slices[len(_RECOLOURINGS) :]

    amounts_on_device = to_device(images.device, amounts)
    for (recolour, *_), rows in zip(_RECOLOURINGS, recoloured, strict=True):
        if rows.stop > rows.start:
            images[rows] = recolour(images[rows], amounts_on_device[rows])
    height, width = images.shape[2:]
    matrices = [matrix(amounts[rows], height, width) for (matrix, *_), rows in zip(_WARPS, warped, strict=True)]
    if (first := warped[0].start) < len(images):
        images[first:] = geometry.warp(images[first:], to_device(images.device, np.concatenate(matrices)))
    return images[to_device(images.device, order.argsort())]
