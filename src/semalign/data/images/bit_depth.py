"""Samples of more than 8 bits: which of their values are black and white."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Samples = NDArray[Any]  # (height, width, channels)
ValueRange = tuple[float, ...]  # black and white; empty where it is not known

_STRIP = 256  # rows scaled at once, so that a large image is never whole as floats
_MOST_SAMPLED = 512  # rows and columns that an extent is read from
_STRAY_SHARE = 0.001  # of an image's samples: hot and dead pixels


def extent(samples: Samples) -> ValueRange:
    """The lowest and the highest value, stray pixels aside."""
    sparse = samples[:: math.ceil(len(samples) / _MOST_SAMPLED), :: math.ceil(samples.shape[1] / _MOST_SAMPLED)]
    values = sparse[np.isfinite(sparse)]
    if not values.size:
        return 0, 0
    strays = math.ceil(values.size * _STRAY_SHARE) if values.size > 1 else 0
    low, high = np.partition(values, [strays, -1 - strays])[[strays, -1 - strays]].tolist()
    # A small bright object on an even ground is no stray.
    return (low, high) if low < high else (values.min().item(), values.max().item())


def common_range(extents: Sequence[ValueRange]) -> ValueRange:
    """One range for a set of images, so that their brightness can be compared. A few odd images do not set it."""
    if not extents:
        return ()
    lows, highs = np.array(extents, dtype=float).T
    usual_low, usual_high = np.quantile(lows, 0.1, method="higher"), np.quantile(highs, 0.9, method="lower")
    reach = 3 * (usual_high - usual_low) or math.inf
    low, high = float(lows[lows >= usual_low - reach].min()), float(highs[highs <= usual_high + reach].max())
    if low == high:
        return ()
    if not 0 <= low <= high / 2:  # signed, or far from zero, as in CT and thermal images
        return low, high
    # Up to a whole number of bits, which is what the sensor had.
    return 0.0, 2.0 ** math.ceil(math.log2(high + 1)) - 1 if high > 2 else 2.0 ** math.ceil(math.log2(high))


def scale(samples: Samples, known: ValueRange) -> tuple[NDArray[np.uint8], str]:
    """The samples in 8 bits and, if they lie far outside the range, a remark that says so."""
    lowest, highest = extent(samples)
    black, white = known or standard_range(samples)
    span = white - black
    scaled = np.empty(samples.shape, np.uint8)
    for top in range(0, len(samples), _STRIP):
        levels = (samples[top : top + _STRIP].astype(np.float64) - black) * (255 / span)
        scaled[top : top + _STRIP] = np.nan_to_num(levels).clip(0, 255).round()
    is_dark = lowest < highest and scaled.max() <= (31 if known else 64)  # 64: 14 bits taken for 16
    is_clipped = highest > white + span or lowest < black - span / 4
    remark = f"its values run from {lowest:g} to {highest:g}, where black is {black:g} and white {white:g}"
    return scaled, remark if is_dark or is_clipped else ""


def standard_range(samples: Samples) -> ValueRange:
    highest = np.fmax.reduce(samples, axis=None)
    if samples.dtype.kind == "f" and not highest > 2:
        return 0, 1
    return (0, 255) if highest < 256 else (0, 65535)
