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


def _grid(images: Tensor) -> tuple[Tensor, Tensor]:
    """The column and the row of every pixel."""
    height, width = images.shape[2:]
    return torch.arange(width, device=images.device), torch.arange(height, device=images.device)[:, None]


def _each(amount: Tensor) -> Tensor:
    return amount.view(-1, 1, 1).float()


def warp(images: Tensor, matrices: Tensor) -> Tensor:
    """The pixel under each transformed centre, or black outside the image."""
    count, _, height, width = images.shape
    column, row = (index + 0.5 for index in _grid(images))
    a, b, c, d, e, f = matrices.T[..., None, None]
    x, y = a * column + (b * row + c), d * column + (e * row + f)
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    first = torch.arange(count, device=images.device).view(-1, 1, 1) * (height * width)
    places = (first + y.long() * width + x.long()) * inside
    pixels = images.permute(0, 2, 3, 1).reshape(-1, 3)[places]
    return (pixels * inside[..., None]).permute(0, 3, 1, 2)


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
    x, y = _grid(images)
    x, y, half = x - _each(column), y - _each(row), length // 2
    hole = ((x >= -half) & (x < half)) & ((y >= -half) & (y < half))
    return images * ~hole[:, None]
