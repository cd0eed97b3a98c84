"""RandAugment as FixMatch uses it: each operation has a random amount, and there is no global magnitude."""

import itertools

import numpy as np
from torch import Tensor

from semalign.augment import colour, geometry
from semalign.utils.devices import to_device

# Each operation, with the lowest and highest amount that it is drawn with.
_COLOUR_OPERATIONS = [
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
# By operation number. Number 0 is the identity; the colour operations and the warps follow.
_RANGES = np.array([(0, 1), *((low, high) for _, low, high in (*_COLOUR_OPERATIONS, *_WARPS))])


def random_operation(originals: Tensor, rng: np.random.Generator) -> Tensor:
    """Apply one random operation, with a random amount, to each image.

    Args:
        originals: The uint8 images, (images, 3, height, width). They are not changed.
        rng: The source of the operations and amounts.

    Returns:
        New images of the same shape and type, in the same order.
    """
    drawn = rng.integers(len(_RANGES), size=len(originals))
    fractions = rng.random(len(originals))
    low, high = _RANGES[drawn].T
    # Sort the images by operation, so that each operation gets one slice and all warps take one call.
    order = np.argsort(drawn, kind="stable")
    images = originals[to_device(originals.device, order)]
    amounts = (low + fractions * (high - low))[order]
    ends = np.bincount(drawn, minlength=len(_RANGES)).cumsum()
    slices = [slice(start, end) for start, end in itertools.pairwise(ends.tolist())]
    recoloured, warped = slices[: len(_COLOUR_OPERATIONS)], slices[len(_COLOUR_OPERATIONS) :]

    amounts_on_device = to_device(images.device, amounts)
    for (recolour, *_), rows in zip(_COLOUR_OPERATIONS, recoloured, strict=True):
        if rows.stop > rows.start:
            images[rows] = recolour(images[rows], amounts_on_device[rows])
    height, width = images.shape[2:]
    matrices = [matrix(amounts[rows], height, width) for (matrix, *_), rows in zip(_WARPS, warped, strict=True)]
    if (first := warped[0].start) < len(images):
        images[first:] = geometry.warp(images[first:], to_device(images.device, np.concatenate(matrices)))
    return images[to_device(images.device, order.argsort())]
