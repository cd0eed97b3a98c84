"""Deterministic preprocessing: decode an image and resize it to the network's input size."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from semalign.data.images.bit_depth import ValueRange
from semalign.data.images.decode import convert_image, open_image
from semalign.utils import limits

Pixels = NDArray[np.uint8]  # (height, width, 3), or (images, height, width, 3)
Size = tuple[int, int]  # height, width
ResizeMode = Literal["whole", "crop"]


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes a network's input. A model stores this, so that inference sees the same pixels everywhere.

    Attributes:
        size: The (height, width) of the input.
        fit: "whole" stretches the whole image to `size`. "crop" keeps the aspect ratio and takes a centre crop.
        value_range: The (black, white) values of high-bit-depth images that declare no bit depth.
        interpolation: "bilinear" or "bicubic".
    """

    size: Size
    fit: ResizeMode = "whole"
    value_range: ValueRange = ()
    interpolation: str = "bilinear"

    def load_pixels(self, source: Path | Image.Image, digest: str | None = None) -> tuple[Pixels, str]:
        """Decode and resize an image.

        Args:
            source: An image file or a Pillow image.
            digest: The digest that a file's bytes must still have. None accepts any bytes.

        Returns:
            The uint8 pixels as (height, width, 3); and a warning if the image is far outside `value_range`, else "".

        Raises:
            UnreadableImageError: If the file cannot be decoded.
        """
        if isinstance(source, Image.Image):
            image, range_warning = convert_image(source, self.value_range)
            return self.resize(image), range_warning
        with open_image(source, self.value_range, digest) as (image, range_warning):
            return self.resize(image), range_warning

    def resize(self, image: Image.Image) -> Pixels:
        """Resize an RGB image as `fit` says, and return its uint8 pixels as (height, width, 3)."""
        height, width = self.size
        resampling = Image.Resampling[self.interpolation.upper()]
        if self.fit == "whole":
            return np.asarray(image.resize((width, height), resampling))
        # Scale the image until it just covers the input. For a square input, this gives exactly the pixels of
        # torchvision's Resize and CenterCrop.
        scaled_width = max(width, height * image.width // image.height)
        scaled_height = max(height, width * image.height // image.width)
        if scaled_width * scaled_height > limits.IMAGE_PIXELS:  # enlarging a thin strip would fill the memory
            return np.asarray(ImageOps.fit(image, (width, height), resampling))
        left, top = round((scaled_width - width) / 2), round((scaled_height - height) / 2)
        scaled = image.resize((scaled_width, scaled_height), resampling)
        return np.asarray(scaled.crop((left, top, left + width, top + height)))
