"""Image signatures for near-duplicate detection: small thumbnails that survive resizing and compression.

The thumbnail holds the lowest frequencies of the image's discrete cosine transform (DCT), as a perceptual hash does.
Resizing and compression barely change those. Unlike a hash, a signature keeps their values, so similar images, such as
two handwritten digits, stay distinct.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from semalign.data.images.bit_depth import robust_range
from semalign.data.images.decode import FullPrecisionImage

Floats = NDArray[np.floating[Any]]
Records = NDArray[np.void]  # a structured array of signatures, with the fields of _LAYOUT

_LUMA_SIDE, _CHROMA_SIDE = 24, 8
# Run folders store signatures. Any change to this layout, or to what `signature_of` puts in it, needs a new version.
SIGNATURE_VERSION = 1
_LAYOUT = np.dtype(
    [
        ("size", "<u4", 2),  # the image's height and width
        ("level", "<f4"),  # one grey level: 1 in an 8-bit image, else 1/255 of the range that its values span
        ("detail", "<f4"),  # the root mean square (RMS) of the detail that is too fine for the thumbnail
        ("low", "<f4", 3),  # a byte of the Y, Cb or Cr thumbnail stands for low + byte * step; white is 255
        ("step", "<f4", 3),
        ("luma", "u1", (_LUMA_SIDE, _LUMA_SIDE)),
        ("chroma", "u1", (2, _CHROMA_SIDE, _CHROMA_SIDE)),
    ]
)
SIGNATURE_BYTES = _LAYOUT.itemsize

_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])  # as in JPEG
_STRIP_PIXELS = 2**18  # converted at once, so that a large image is never all in memory as floats


def signature_of(image: FullPrecisionImage) -> bytes:
    """Compute an image's signature: `SIGNATURE_BYTES` bytes that hold its YCbCr thumbnail, size and fine detail."""
    samples, black, white, size = image
    height, width, channels = samples.shape
    to_ycbcr = _TO_YCBCR.sum(1, keepdims=True).round() if channels == 1 else _TO_YCBCR[:, :channels]
    gain = 255 / (white - black)
    vertical_basis = dct_basis(_LUMA_SIDE, height) / height
    horizontal_basis = dct_basis(_LUMA_SIDE, width) / width
    origin = samples[0, 0].astype(np.float64)  # subtracted first, so that a flat image gives exact zeros
    spectrum = np.zeros((3, _LUMA_SIDE, _LUMA_SIDE))
    energy = 0.0  # the mean square of the luma
    strip = max(1, _STRIP_PIXELS // width)
    for top in range(0, height, strip):
        rows = np.moveaxis(samples[top : top + strip], 2, 0).astype(np.float64, order="C")
        rows -= origin[:, None, None]
        planes = ((gain * to_ycbcr) @ rows.reshape(channels, -1)).reshape(3, -1, width)
        spectrum += vertical_basis[:, top : top + strip] @ (planes @ horizontal_basis.T)
        energy += np.vdot(planes[0], planes[0]) / (height * width)

    record = np.zeros((), _LAYOUT)
    record["size"] = size
    record["detail"] = np.sqrt(max(0, energy - np.square(spectrum[0]).sum()))
    record["level"] = 1
    if samples.dtype != np.uint8:
        low, high = robust_range(samples)
        record["level"] = abs(gain) * max((high - low) / 255, 0 if samples.dtype.kind == "f" else 0.25)
    spectrum[:, 0, 0] += to_ycbcr @ (gain * (origin - black))
    for plane, thumbnail in enumerate([record["luma"], *record["chroma"]]):
        side = len(thumbnail)
        values = dct_basis(side, side).T @ spectrum[plane, :side, :side] @ dct_basis(side, side)
        low, step = values.min(), np.ptp(values) / 255
        record["low"][plane], record["step"][plane] = low, step
        thumbnail[:] = np.round((values - low) / (step or 1))
    return record.tobytes()


def unpack(signatures: Sequence[bytes]) -> Records:
    """Parse signatures into a structured array with one record each. Raise ValueError if one has the wrong length."""
    if any(len(signature) != SIGNATURE_BYTES for signature in signatures):
        raise ValueError(f"A signature of version {SIGNATURE_VERSION} has {SIGNATURE_BYTES} bytes.")
    return np.frombuffer(b"".join(signatures), _LAYOUT)


def spectra(records: Records) -> tuple[Floats, Floats]:
    """Return the DCT coefficients of the luma, as (images, 1, 24, 24), and of the chroma, as (images, 2, 8, 8)."""

    def spectrum(thumbnails: NDArray[np.uint8], planes: slice) -> Floats:
        side = thumbnails.shape[-1]
        basis = dct_basis(side, side).astype(np.float32) / side
        coefficients = basis @ thumbnails.astype(np.float32) @ basis.T.copy()
        coefficients *= records["step"][:, planes, None, None]
        coefficients[:, :, 0, 0] += records["low"][:, planes]
        return coefficients

    return spectrum(records["luma"][:, None], slice(0, 1)), spectrum(records["chroma"], slice(1, 3))


@lru_cache(maxsize=64)
def dct_basis(frequencies: int, length: int) -> Floats:
    """Return the DCT basis as (frequencies, length). Each row has an RMS of 1, or is 0 if its frequency is too high."""
    frequency = np.arange(frequencies)[:, None]
    basis = np.sqrt(2) * np.cos(np.pi * frequency * (np.arange(length) + 0.5) / length) * (frequency < length)
    basis[0] = 1
    return basis
