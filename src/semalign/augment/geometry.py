"""Operations that move pixels, with Pillow's conventions. Amounts have one value for each image."""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn import functional as F

Amounts = NDArray[np.float64]
Matrices = NDArray[np.float32]  # (images, 6): the pixel at (x, y) is read at (ax + by + c, dx + ey + f)


def _matrices(*coefficients: ArrayLike) -> Matrices:
    return np.stack(np.broadcast_arrays(*coefficients), axis=1).astype(np.float32)


def rotation(degrees: Amounts, height: int, width: int) -> Matrices:
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    x, y = width / 2, height / 2
    return _matrices(cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y)


def shear_x(amount: Amounts, height: int, width: int) -> Matrices:
    return _matrices(1, amount, 0, 0, 1, 0)


def shear_y(amount: Amounts, height: int, width: int) -> Matrices:
    return _matrices(1, 0, 0, amount, 1, 0)


def translation_x(share: Amounts, height: int, width: int) -> Matrices:
    return _matrices(1, 0, share * width, 0, 1, 0)


def translation_y(share: Amounts, height: int, width: int) -> Matrices:
    return _matrices(1, 0, 0, 0, 1, share * height)


def warp(images: Tensor, matrices: Tensor) -> Tensor:
    """The pixel under each transformed centre, or black outside the image."""
    count, _, height, width = images.shape
    column, row = (torch.arange(0.5, side, device=images.device) for side in (width, height))
    by_column, by_row, offset = matrices.view(count, 2, 3, 1, 1).unbind(2)
    x, y = (by_column * column + (by_row * row[:, None] + offset)).floor_().int().unbind(1)
    # One black row and column serve both sides, as index -1 is the last.
    framed = F.pad(images.movedim(1, -1), (0, 0, 0, 1, 0, 1))
    each = torch.arange(count, dtype=torch.int32, device=images.device).view(-1, 1, 1)
    return framed[each, y.clamp_(-1, height), x.clamp_(-1, width)].movedim(-1, 1)


def flip(images: Tensor) -> Tensor:
    return images.flip(3)


def enlarge_and_crop(images: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """Dassl's random translation: enlarge by 1/8, then cut a window at these shares of the free range."""
    height, width = images.shape[2:]
    size = round(height * 1.125), round(width * 1.125)
    large = F.interpolate(images.float(), size, mode="bilinear").round().byte().permute(0, 2, 3, 1)
    top, left = (down * (size[0] - height)).round().long(), (across * (size[1] - width)).round().long()
    windows = large.unfold(1, height, 1).unfold(2, width, 1)
    return windows[torch.arange(len(images), device=images.device), top, left]


def cutout(images: Tensor, row: Tensor, column: Tensor, length: int) -> Tensor:
    """A black square around each (row, column), clipped to the image."""
    across, down = (
        (torch.arange(0.5, side, device=images.device) - centre[:, None]).abs_() < length // 2
        for side, centre in [(images.shape[3], column), (images.shape[2], row)]
    )
    return images.masked_fill(down[:, None, :, None] & across[:, None, None], 0)
