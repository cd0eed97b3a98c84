"""RandAugment's colour operations, with Pillow's arithmetic. `amount` has one value for each image."""

import torch
from torch import Tensor
from torch.nn import functional as F


def _each(amount: Tensor) -> Tensor:
    return amount.view(-1, 1, 1, 1)


def _look_up(images: Tensor, tables: Tensor) -> Tensor:
    """Map each channel of each image through its own 256 levels."""
    return tables.clamp(0, 255).byte().gather(2, images.flatten(2).long()).view(images.shape)


def _blend(plain: Tensor, images: Tensor, amount: Tensor) -> Tensor:
    return (plain + _each(amount).float() * (images.float() - plain)).byte()


def grey(images: Tensor) -> Tensor:
    red, green, blue = images.int().split(1, dim=1)
    return (red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16


def autocontrast(images: Tensor, _: Tensor) -> Tensor:
    channels = images.flatten(2).contiguous()
    low, high = channels.amin(2, keepdim=True).double(), channels.amax(2, keepdim=True).double()
    levels = torch.arange(256, device=images.device)
    scale = torch.full_like(low, 255) / (high - low).clamp(min=1)
    return _look_up(images, torch.where(high > low, levels * scale - low * scale, levels))


def equalize(images: Tensor, _: Tensor) -> Tensor:
    channels = images.flatten(2).long().contiguous()
    counts = channels.new_zeros(len(images), 3, 256).scatter_add_(2, channels, torch.ones_like(channels))
    step = (channels.shape[2] - counts.gather(2, channels.amax(2, keepdim=True))) // 255
    spread = (counts.cumsum(2) - counts + step // 2) // step.clamp(min=1)
    return _look_up(images, torch.where(step > 0, spread, torch.arange(256, device=images.device)))


def brightness(images: Tensor, amount: Tensor) -> Tensor:
    return (images * _each(amount).float()).byte()


def colour(images: Tensor, amount: Tensor) -> Tensor:
    return _blend(grey(images), images, amount)


def contrast(images: Tensor, amount: Tensor) -> Tensor:
    mean = grey(images).double().mean((1, 2, 3), keepdim=True)
    return _blend((mean + 0.5).floor().float(), images, amount)


def sharpness(images: Tensor, amount: Tensor) -> Tensor:
    smooth = images.float()
    # Pillow's SMOOTH kernel: ones around a five, with the border left as it is.
    box = F.avg_pool2d(smooth, 3, stride=1, divisor_override=1)
    smooth[..., 1:-1, 1:-1] = ((box + 4 * smooth[..., 1:-1, 1:-1]) / 13).round()
    return _blend(smooth, images, amount)


def posterize(images: Tensor, bits: Tensor) -> Tensor:
    dropped = 8 - _each(bits).byte()
    return images >> dropped << dropped


def solarize(images: Tensor, threshold: Tensor) -> Tensor:
    return torch.where(images >= _each(threshold).ceil().short(), 255 - images, images)
