"""Read a TIFF with tifffile, following its tags for bit depth, channels, alpha, orientation and colour profile."""

import re

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from semalign.data.images.bit_depth import Samples, ValueRange

MAGIC_NUMBERS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # the first 4 bytes of a TIFF or BigTIFF, in both byte orders
_GREY_OR_RGB = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
_UNDESCRIBED = ("generic", "uniform", "shaped")  # tifffile's kinds of series in which no metadata says what a page is


class TiffImage:
    """The single image in a TIFF file. The constructor reads only the tags; `samples` decodes the pixels.

    Attributes:
        num_pixels: The height times the width.
        is_high_bit_depth: Whether the image is grey or RGB with another dtype than uint8.
        is_inverted: Whether 0 means white.
        is_premultiplied: Whether the colours are already multiplied by alpha.
        orientation: The EXIF orientation, from 1 to 8.
        profile: The ICC colour profile, if there is one.

    Raises:
        ValueError: If the file holds no image, several images, or more than three channels.
    """

    def __init__(self, file: tifffile.TiffFile) -> None:
        if not file.series:
            raise ValueError("it holds no image")
        self._file = file
        self._series = file.series[0]
        self._page = page = self._series.keyframe
        axis_lengths = dict(zip(self._series.axes, self._series.shape, strict=True))
        channel_pages = axis_lengths.get("C", 1)
        num_images = self._series.size // (page.imagelength * page.imagewidth * page.samplesperpixel * channel_pages)
        if self._series.kind in _UNDESCRIBED or self._series.kind == "ome":
            num_images += sum(not (each.keyframe.is_reduced or each.keyframe.is_mask) for each in file.series[1:])
        if num_images > 1:
            raise ValueError(f"it holds {num_images} pages that are not marked as channels. Save one image per file")
        self._has_alpha = self._detect_alpha()
        channels_per_page = 3 if page.photometric == PHOTOMETRIC.RGB else page.samplesperpixel - self._has_alpha
        self._num_channels = channels_per_page * channel_pages
        if self.is_grey_or_rgb and self._num_channels > 3:
            raise ValueError(f"it has {self._num_channels} channels. Save three at most")

        self.num_pixels: int = page.imagelength * page.imagewidth
        self.is_high_bit_depth = self.is_grey_or_rgb and page.dtype != np.uint8
        self.is_inverted = page.photometric == PHOTOMETRIC.MINISWHITE
        self.is_premultiplied = page.extrasamples[:1] == (EXTRASAMPLE.ASSOCALPHA,)
        self.orientation = int(page.tags.valueof("Orientation", 1))
        self.profile: bytes | None = page.tags.valueof("InterColorProfile")

    @property
    def is_grey_or_rgb(self) -> bool:
        """Return whether the file stores grey channels or RGB. Pillow decodes the others, such as palettes and CMYK."""
        return self._page.photometric in _GREY_OR_RGB and self._page.dtype != bool

    @property
    def declared_range(self) -> ValueRange:
        """Return (0, white) if the file declares fewer bits than its dtype has, such as 12 of 16; otherwise ()."""
        if self._page.dtype is None or self._page.dtype.kind != "u":
            return ()
        whites = [2 ** int(np.max(self._page.bitspersample)) - 1]
        whites += [
            2 ** int(bits) - 1 for bits in re.findall(r'SignificantBits="(\d\d?)"', self._file.ome_metadata or "")
        ]
        max_value = int(np.max(self._page.tags.valueof("MaxSampleValue", 0)))
        # Only 2**n - 1 states a bit depth. Any other value is just this image's brightest pixel.
        if max_value >= 255 and max_value & (max_value + 1) == 0:
            whites.append(max_value)
        return (0, min(whites)) if min(whites) < np.iinfo(self._page.dtype).max else ()

    def samples(self) -> tuple[Samples, Samples | None]:
        """Decode the image, and return its colours as (height, width, 1 to 3) and any alpha as (height, width, 1)."""
        values, axes = self._series.asarray(), self._series.axes
        values = np.moveaxis(values, [axes.index("Y"), axes.index("X")], [0, 1])
        values = values.reshape(*values.shape[:2], -1)
        alpha = values[..., self._num_channels, None] if self._has_alpha else None
        return values[..., : self._num_channels], alpha

    def _detect_alpha(self) -> bool:
        page = self._page
        if page.extrasamples:
            return page.extrasamples[0] != EXTRASAMPLE.UNSPECIFIED
        return page.photometric == PHOTOMETRIC.RGB and page.samplesperpixel == 4  # OpenCV omits the ExtraSamples tag
