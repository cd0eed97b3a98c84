"""The one picture of a TIFF, as the file describes itself."""

import re

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from semalign.data.images.bit_depth import Samples, ValueRange

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PLAIN = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
_UNDESCRIBED = ("generic", "uniform", "shaped")  # tifffile's kinds of series, where no metadata says what a page is


class TiffPicture:
    """Raises ValueError for a file that holds more than one picture."""

    def __init__(self, file: tifffile.TiffFile) -> None:
        if not file.series:
            raise ValueError("it holds no picture")
        self._file, self._series = file, file.series[0]
        self._page = page = self._series.keyframe
        lengths = dict(zip(self._series.axes, self._series.shape, strict=True))
        channels = lengths.get("C", 1)
        pictures = self._series.size // (page.imagelength * page.imagewidth * page.samplesperpixel * channels)
        if self._series.kind in _UNDESCRIBED or self._series.kind == "ome":
            pictures += sum(not (each.keyframe.is_reduced or each.keyframe.is_mask) for each in file.series[1:])
        if pictures > 1:
            raise ValueError(f"it holds {pictures} pages, and does not say that they are channels. Save one picture")
        self._has_alpha = self._finds_alpha()
        colours = 3 if page.photometric == PHOTOMETRIC.RGB else page.samplesperpixel - self._has_alpha
        if self.is_plain and colours * channels > 3:
            raise ValueError(f"it has {colours * channels} channels. Save three at most")
        self._colours = colours * channels

        self.area: int = page.imagelength * page.imagewidth
        self.is_deep = self.is_plain and page.dtype != np.uint8
        self.is_inverted = page.photometric == PHOTOMETRIC.MINISWHITE
        self.is_premultiplied = page.extrasamples[:1] == (EXTRASAMPLE.ASSOCALPHA,)
        self.orientation = int(page.tags.valueof("Orientation", 1))
        self.profile: bytes | None = page.tags.valueof("InterColorProfile")

    @property
    def is_plain(self) -> bool:
        """Grey, RGB or channels. Palettes, CMYK and the like are Pillow's to decode."""
        return self._page.photometric in _PLAIN and self._page.dtype != bool

    @property
    def declared_range(self) -> ValueRange:
        """Empty where the file names no depth but that of its container."""
        if self._page.dtype is None or self._page.dtype.kind != "u":
            return ()
        whites = [2 ** int(np.max(self._page.bitspersample)) - 1]
        whites += [
            2 ** int(bits) - 1 for bits in re.findall(r'SignificantBits="(\d\d?)"', self._file.ome_metadata or "")
        ]
        most = int(np.max(self._page.tags.valueof("MaxSampleValue", 0)))
        if most >= 255 and most & (most + 1) == 0:  # any other value is this image's brightest, not a depth
            whites.append(most)
        return (0, min(whites)) if min(whites) < np.iinfo(self._page.dtype).max else ()

    def samples(self) -> tuple[Samples, Samples | None]:
        """The colours, and the opacity if there is any."""
        values, axes = self._series.asarray(), self._series.axes
        values = np.moveaxis(values, [axes.index("Y"), axes.index("X")], [0, 1])
        values = values.reshape(*values.shape[:2], -1)
        return values[..., : self._colours], values[..., self._colours, None] if self._has_alpha else None

    def _finds_alpha(self) -> bool:
        page = self._page
        if page.extrasamples:
            return page.extrasamples[0] != EXTRASAMPLE.UNSPECIFIED
        return page.photometric == PHOTOMETRIC.RGB and page.samplesperpixel == 4  # OpenCV leaves the tag out
