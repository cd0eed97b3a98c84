"""Operations that move pixels, with Pillow's conventions. Amounts have one value for each image."""

import torch
from torch import Tensor
from torch.nn import functional as F


def _grid(images: Tensor) -> tuple[Tensor, Tensor]:
    """The column and the row of every pixel."""
    height, width = images.shape[2:]
    return torch.arange(width, device=images.device), torch.arange(height, device=images.device)[:, None]


def _centres(images: Tensor) -> tuple[Tensor, Tensor]:
    x, y = _grid(images)
    return x + 0.5, y + 0.5


def _each(amount: Tensor) -> Tensor:
    return amount.view(-1, 1, 1).float()


def _read_at(images: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The pixel under each position, or black outside the image."""
    count, _, height, width = images.shape
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    first = torch.arange(count, device=images.device).view(-1, 1, 1) * (height * width)
    places = first + y.long().clamp(0, height - 1) * width + x.long().clamp(0, width - 1)
    pixels = images.permute(0, 2, 3, 1).reshape(-1, 3)[places]
    return (pixels * inside[..., None]).permute(0, 3, 1, 2)


def rotate(images: Tensor, degrees: Tensor) -> Tensor:
    half_height, half_width = (side / 2 for side in images.shape[2:])
    x, y = _centres(images)
    x, y, angle = x - half_width, y - half_height, _each(degrees).deg2rad()
    cos, sin = angle.cos(), angle.sin()
    return _read_at(images, cos * x - sin * y + half_width, sin * x + cos * y + half_height)


def shear_x(images: Tensor, amount: Tensor) -> Tensor:
    x, y = _centres(images)
    return _read_at(images, x + _each(amount) * y, y)


def shear_y(images: Tensor, amount: Tensor) -> Tensor:
    x, y = _centres(images)
    return _read_at(images, x, y + _each(amount) * x)


def translate_x(images: Tensor, share: Tensor) -> Tensor:
    x, y = _centres(images)
    return _read_at(images, x + _each(share) * images.shape[3], y)


def translate_y(images: Tensor, share: Tensor) -> Tensor:
    x, y = _centres(images)
    return _read_at(images, x, y + _each(share) * images.shape[2])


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
