"""Scale high-bit-depth images (16-bit, 32-bit or float) to 8 bits, and choose which values are black and white."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Samples = NDArray[Any]  # pixel values of any dtype, as (height, width, channels)
ValueRange = tuple[float, ...]  # the pixel values of (black, white), or () if they are unknown

_STRIP_ROWS = 256  # rows that are scaled at once, so that a large image is never all in memory as floats
_MAX_SAMPLED_SIDE = 512  # rows and columns that `robust_range` looks at
_OUTLIER_FRACTION = 0.001  # of an image's values, at each end: hot and dead pixels


def to_uint8(samples: Samples, value_range: ValueRange) -> tuple[NDArray[np.uint8], str]:
    """Scale an image linearly to 8 bits, clipping the values outside the range.

    Args:
        samples: The pixel values, as (height, width, channels).
        value_range: The values that become 0 and 255. If it is empty, `default_range` chooses them.

    Returns:
        The 8-bit image, in the same shape; and a warning if it comes out very dark or heavily clipped, else "".
    """
    lowest, highest = robust_range(samples)
    black, white = value_range or default_range(samples)
    span = white - black
    scaled = np.empty(samples.shape, np.uint8)
    for top in range(0, len(samples), _STRIP_ROWS):
        levels = (samples[top : top + _STRIP_ROWS].astype(np.float64) - black) * (255 / span)
        scaled[top : top + _STRIP_ROWS] = np.nan_to_num(levels).clip(0, 255).round()
    is_dark = lowest < highest and scaled.max() <= (31 if value_range else 64)  # 64: 14-bit data read as 16-bit
    is_clipped = highest > white + span or lowest < black - span / 4
    warning = f"its values run from {lowest:g} to {highest:g}, where black is {black:g} and white {white:g}"
    return scaled, warning if is_dark or is_clipped else ""


def default_range(samples: Samples) -> ValueRange:
    """Return the conventional range that fits an image's values: (0, 1) for floats, (0, 255) or (0, 65535)."""
    highest = np.fmax.reduce(samples, axis=None)
    if samples.dtype.kind == "f" and not highest > 2:
        return 0, 1
    return (0, 255) if highest < 256 else (0, 65535)


def robust_range(samples: Samples) -> ValueRange:
    """Return an image's (min, max) pixel values, ignoring NaN, infinity and a few hot or dead pixels."""
    row_step = math.ceil(len(samples) / _MAX_SAMPLED_SIDE)
    column_step = math.ceil(samples.shape[1] / _MAX_SAMPLED_SIDE)
    sampled = samples[::row_step, ::column_step]
    values = sampled[np.isfinite(sampled)]
    if not values.size:
        return 0, 0
    outliers = math.ceil(values.size * _OUTLIER_FRACTION) if values.size > 1 else 0
    low, high = np.partition(values, [outliers, -1 - outliers])[[outliers, -1 - outliers]].tolist()
    # If all other pixels are equal, the outliers are a small object on a flat background, and they count.
    return (low, high) if low < high else (values.min().item(), values.max().item())


def common_range(image_ranges: Sequence[ValueRange]) -> ValueRange:
    """Return one range for a set of images, so that their brightness stays comparable after scaling.

    Args:
        image_ranges: The `robust_range` of each image. A few images with extreme values are ignored.

    Returns:
        (black, white), or () if there are no images or all their values are equal.
    """
    if not image_ranges:
        return ()
    lows, highs = np.array(image_ranges, dtype=float).T
    typical_low = np.quantile(lows, 0.1, method="higher")
    typical_high = np.quantile(highs, 0.9, method="lower")
    margin = 3 * (typical_high - typical_low) or math.inf
    low = float(lows[lows >= typical_low - margin].min())
    high = float(highs[highs <= typical_high + margin].max())
    if low == high:
        return ()
    if not 0 <= low <= high / 2:  # signed, or far from zero, as in CT and thermal images
        return low, high
    # Round up to a whole number of bits, which is what the sensor had: 4095 for 12 bits, or a power of two for floats.
    if high > 2:
        return 0.0, 2.0 ** math.ceil(math.log2(high + 1)) - 1
    return 0.0, 2.0 ** math.ceil(math.log2(high))
