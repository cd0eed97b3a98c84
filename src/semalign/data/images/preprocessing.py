"""From a picture to a network's input. A model carries this, so that every use of it sees the same pixels."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from semalign.data.images.bit_depth import ValueRange
from semalign.data.images.decode import convert_image, open_image
from semalign.utils import limits

Pixels = NDArray[np.uint8]  # (height, width, 3), or a stack of them
Size = tuple[int, int]  # height, width
ResizeMode = Literal["whole", "crop"]


@dataclass(frozen=True)
class Preprocessing:
    size: Size
    fit: ResizeMode = "whole"
    value_range: ValueRange = ()
    interpolation: str = "bilinear"  # or "bicubic"

    def pixels_of(self, source: Path | Image.Image, digest: str | None = None) -> tuple[Pixels, str]:
        """The pixels, and a remark if the image lies far outside the range. A file must still have its `digest`."""
        if isinstance(source, Image.Image):
            image, remark = convert_image(source, self.value_range)
            return self.resize(image), remark
        with open_image(source, self.value_range, digest) as (image, remark):
            return self.resize(image), remark

    def resize(self, image: Image.Image) -> Pixels:
        (height, width), resampling = self.size, Image.Resampling[self.interpolation.upper()]
        if self.fit == "whole":
            return np.asarray(image.resize((width, height), resampling))
        # Just large enough to cover the input. For a square one, torchvision's Resize and CenterCrop to the pixel.
        scaled_width = max(width, height * image.width // image.height)
        scaled_height = max(height, width * image.height // image.width)
        if scaled_width * scaled_height > limits.IMAGE_PIXELS:  # a thin strip, enlarged, would fill the memory
            return np.asarray(ImageOps.fit(image, (width, height), resampling))
        left, top = round((scaled_width - width) / 2), round((scaled_height - height) / 2)
        scaled = image.resize((scaled_width, scaled_height), resampling)
        return np.asarray(scaled.crop((left, top, left + width, top + height)))
