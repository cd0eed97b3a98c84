"""RandAugment's colour operations, with Pillow's arithmetic. `amount` is float32, with one value for each image."""

import torch
from torch import Tensor
from torch.nn import functional as F


def _each(amount: Tensor) -> Tensor:
    return amount.view(-1, 1, 1, 1)


def _blend(plain: Tensor, images: Tensor, amount: Tensor) -> Tensor:
    return (images - plain).mul_(_each(amount)).add_(plain).byte()


def grey(images: Tensor) -> Tensor:
    """Whole levels, as floats. Pillow's weights have 16 bits, so the sums are exact."""
    red, green, blue = images.split(1, dim=1)
    return (red * (19595 / 2**16)).add_(green, alpha=38470 / 2**16).add_(blue, alpha=7471 / 2**16).add_(0.5).floor_()


def _box_sum(values: Tensor) -> Tensor:
    """Of each 3 x 3 neighbourhood, with zeros outside the image."""
    rows = F.pad(values, (1, 1, 1, 1))
    rows = (rows[..., :-2] + rows[..., 1:-1]).add_(rows[..., 2:])
    return (rows[..., :-2, :] + rows[..., 1:-1, :]).add_(rows[..., 2:, :])


def autocontrast(images: Tensor, _: Tensor) -> Tensor:
    """Pillow's own rounding sometimes leaves a level one lower, such as the brightest at 254."""
    planes = images.contiguous()
    low = planes.amin((2, 3), keepdim=True)
    span = planes.amax((2, 3), keepdim=True) - low
    return torch.where(span > 0, ((planes - low) * 255.0).div_(span), planes).byte()


def equalize(images: Tensor, _: Tensor) -> Tensor:
    levels = images.flatten(2).to(torch.long, memory_format=torch.contiguous_format)
    counts = levels.new_zeros(len(images), 3, 256, dtype=torch.int32)
    counts.scatter_add_(2, levels, counts.new_ones(()).expand(levels.shape))
    step = (levels.shape[2] - counts.gather(2, levels.amax(2, keepdim=True))) // 255
    spread = (counts.cumsum(2) - counts + step // 2) // step.clamp(min=1)
    tables = torch.where(step > 0, spread.clamp(max=255), torch.arange(256, device=images.device))
    return tables.byte().gather(2, levels).view(images.shape)


def brightness(images: Tensor, amount: Tensor) -> Tensor:
    return (images * _each(amount)).byte()


def colour(images: Tensor, amount: Tensor) -> Tensor:
    return _blend(grey(images), images, amount)


def contrast(images: Tensor, amount: Tensor) -> Tensor:
    pixels = images.shape[2] * images.shape[3]
    rounded_mean = (grey(images).sum((1, 2, 3), keepdim=True, dtype=torch.long) + pixels // 2) // pixels
    return _blend(rounded_mean.float(), images, amount)


def sharpness(images: Tensor, amount: Tensor) -> Tensor:
    smooth = images.float()
    # Pillow's SMOOTH kernel: ones around a five, with the border left as it is.
    smooth[..., 1:-1, 1:-1] = _box_sum(smooth).add_(smooth, alpha=4).div_(13).round_()[..., 1:-1, 1:-1]
    return _blend(smooth, images, amount)


def posterize(images: Tensor, bits: Tensor) -> Tensor:
    dropped = 8 - _each(bits).byte()
    return images >> dropped << dropped


def solarize(images: Tensor, threshold: Tensor) -> Tensor:
    return torch.where(images >= _each(threshold), ~images, images)
