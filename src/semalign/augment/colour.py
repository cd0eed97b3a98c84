"""RandAugment's colour operations on batches, with Pillow's arithmetic.

Each takes uint8 images, (images, 3, height, width), and a float32 amount for each image, (images,), and returns images
of the same shape and type.
"""

import torch
from torch import Tensor
from torch.nn import functional as F


def autocontrast(images: Tensor, _: Tensor) -> Tensor:
    """Stretch each channel to the range 0 to 255. The amount is ignored.

    Older releases of Pillow sometimes give one level less, such as 254 for the brightest pixel.
    """
    planes = images.contiguous()
    low = planes.amin((2, 3), keepdim=True)
    span = planes.amax((2, 3), keepdim=True) - low
    return torch.where(span > 0, ((planes - low) * 255.0).div_(span), planes).byte()


def equalize(images: Tensor, _: Tensor) -> Tensor:
    """Equalise the histogram of each channel. The amount is ignored."""
    levels = images.flatten(2).to(torch.long, memory_format=torch.contiguous_format)
    counts = levels.new_zeros(len(images), 3, 256, dtype=torch.int32)
    counts.scatter_add_(2, levels, counts.new_ones(()).expand(levels.shape))
    step = (levels.shape[2] - counts.gather(2, levels.amax(2, keepdim=True))) // 255
    equalized = (counts.cumsum(2) - counts + step // 2) // step.clamp(min=1)
    tables = torch.where(step > 0, equalized.clamp(max=255), torch.arange(256, device=images.device))
    return tables.byte().gather(2, levels).view(images.shape)


def brightness(images: Tensor, amount: Tensor) -> Tensor:
    """Darken the images: amount 0 gives black, and 1 changes nothing."""
    return (images * _per_image(amount)).byte()


def colour(images: Tensor, amount: Tensor) -> Tensor:
    """Reduce the saturation: amount 0 gives greyscale, and 1 changes nothing."""
    return _blend(grey(images), images, amount)


def contrast(images: Tensor, amount: Tensor) -> Tensor:
    """Reduce the contrast: amount 0 gives the image's mean grey, and 1 changes nothing."""
    pixels = images.shape[2] * images.shape[3]
    rounded_mean = (grey(images).sum((1, 2, 3), keepdim=True, dtype=torch.long) + pixels // 2) // pixels
    return _blend(rounded_mean.float(), images, amount)


def sharpness(images: Tensor, amount: Tensor) -> Tensor:
    """Blur the images: amount 0 gives Pillow's SMOOTH filter, and 1 changes nothing."""
    smooth = images.float()
    # Pillow's SMOOTH kernel: ones around a five, with the border left as it is.
    smooth[..., 1:-1, 1:-1] = _box_sum(smooth).add_(smooth, alpha=4).div_(13).round_()[..., 1:-1, 1:-1]
    return _blend(smooth, images, amount)


def posterize(images: Tensor, bits: Tensor) -> Tensor:
    """Keep only the highest `bits` bits of each value. `bits` is rounded down."""
    dropped = 8 - _per_image(bits).byte()
    return images >> dropped << dropped


def solarize(images: Tensor, threshold: Tensor) -> Tensor:
    """Invert every value that is at least the threshold."""
    return torch.where(images >= _per_image(threshold), ~images, images)


def grey(images: Tensor) -> Tensor:
    """Return the images' grey levels, (images, 1, height, width), as whole numbers in floats.

    Pillow's channel weights have 16 bits, so the sums are exact.
    """
    red, green, blue = images.split(1, dim=1)
    return (red * (19595 / 2**16)).add_(green, alpha=38470 / 2**16).add_(blue, alpha=7471 / 2**16).add_(0.5).floor_()


def _per_image(amount: Tensor) -> Tensor:
    return amount.view(-1, 1, 1, 1)


def _blend(degenerate: Tensor, images: Tensor, amount: Tensor) -> Tensor:
    """Interpolate from `degenerate` at amount 0 to `images` at amount 1, as Pillow's ImageEnhance does.

    The result is rounded down, as in the Pillow that the baselines were published with. From 13.1, Pillow rounds to the
    nearest level.
    """
    return (images - degenerate).mul_(_per_image(amount)).add_(degenerate).byte()


def _box_sum(values: Tensor) -> Tensor:
    """Sum each 3 x 3 neighbourhood, with zeros outside the image."""
    rows = F.pad(values, (1, 1, 1, 1))
    rows = (rows[..., :-2] + rows[..., 1:-1]).add_(rows[..., 2:])
    return (rows[..., :-2, :] + rows[..., 1:-1, :]).add_(rows[..., 2:, :])
