"""Geometric augmentations on batches, with Pillow's conventions.

Rotation, shear and translation return affine matrices, so that one call to `warp` can apply a mix of them.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn import functional as F

Amounts = NDArray[np.float64]  # (images,)
# (images, 6): with the row (a, b, c, d, e, f), the output pixel at (x, y) is read from (ax + by + c, dx + ey + f).
Matrices = NDArray[np.float32]


def rotation(degrees: Amounts, height: int, width: int) -> Matrices:
    """Return the matrices that rotate each image anticlockwise about its centre."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    x, y = width / 2, height / 2
    return _matrices(cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y)


def shear_x(amount: Amounts, height: int, width: int) -> Matrices:
    """Return the matrices that shear each image horizontally."""
    return _matrices(1, amount, 0, 0, 1, 0)


def shear_y(amount: Amounts, height: int, width: int) -> Matrices:
    """Return the matrices that shear each image vertically."""
    return _matrices(1, 0, 0, amount, 1, 0)


def translation_x(fraction: Amounts, height: int, width: int) -> Matrices:
    """Return the matrices that shift each image left by a fraction of its width."""
    return _matrices(1, 0, fraction * width, 0, 1, 0)


def translation_y(fraction: Amounts, height: int, width: int) -> Matrices:
    """Return the matrices that shift each image up by a fraction of its height."""
    return _matrices(1, 0, 0, 0, 1, fraction * height)


def warp(images: Tensor, matrices: Tensor) -> Tensor:
    """Apply an affine matrix, (images, 6), to each image, with nearest-neighbour sampling and black outside it."""
    count, _, height, width = images.shape
    column, row = (torch.arange(0.5, side, device=images.device) for side in (width, height))
    by_column, by_row, offset = matrices.view(count, 2, 3, 1, 1).unbind(2)
    x, y = (by_column * column + (by_row * row[:, None] + offset)).floor_().int().unbind(1)
    # One black row and column serve both sides, as index -1 is the last.
    padded = F.pad(images.movedim(1, -1), (0, 0, 0, 1, 0, 1))
    image_index = torch.arange(count, dtype=torch.int32, device=images.device).view(-1, 1, 1)
    return padded[image_index, y.clamp_(-1, height), x.clamp_(-1, width)].movedim(-1, 1)


def flip(images: Tensor) -> Tensor:
    """Mirror the images from left to right."""
    return images.flip(3)


def enlarge_and_crop(images: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """Enlarge the images by 1/8 and crop them to their original size, as Dassl's `random_translation` does.

    Args:
        images: The uint8 images, (images, 3, height, width).
        down: The position of each crop, (images,), from 0 at the top to 1 at the bottom.
        across: The position of each crop, (images,), from 0 at the left to 1 at the right.
    """
    height, width = images.shape[2:]
    size = round(height * 1.125), round(width * 1.125)
    large = F.interpolate(images.float(), size, mode="bilinear").round().byte().permute(0, 2, 3, 1)
    top, left = (down * (size[0] - height)).round().long(), (across * (size[1] - width)).round().long()
    windows = large.unfold(1, height, 1).unfold(2, width, 1)
    return windows[torch.arange(len(images), device=images.device), top, left]


def cutout(images: Tensor, row: Tensor, column: Tensor, length: int) -> Tensor:
    """Black out a square of side `length` in each image, centred on its (row, column) and clipped to the image."""

    def is_near(centre: Tensor, side: int) -> Tensor:
        return (torch.arange(0.5, side, device=images.device) - centre[:, None]).abs_() < length // 2

    across, down = is_near(column, images.shape[3]), is_near(row, images.shape[2])
    return images.masked_fill(down[:, None, :, None] & across[:, None, None], 0)


def _matrices(*coefficients: ArrayLike) -> Matrices:
    return np.stack(np.broadcast_arrays(*coefficients), axis=1).astype(np.float32)
