"""From an image file to the pixels that a viewer shows, at the network's size."""

from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from semalign import limits
from semalign.errors import SemAlignError, first_line

Pixels = NDArray[np.uint8]  # (height, width, 3), or a stack of them
Size = tuple[int, int]  # height, width
Fit = Literal["stretch", "crop"]  # as in training, and as in testing

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")  # Pillow would hand EPS to Ghostscript
_TOO_LARGE = f"past the limit of {limits.IMAGE_PIXELS:,} pixels"


class UnreadableImageError(SemAlignError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot read the image {path}: {reason}.")
        self.reason = reason


def read_image(path: Path) -> Image.Image:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > limits.IMAGE_PIXELS:
                raise UnreadableImageError(path, _TOO_LARGE)
            return as_shown(image)
    except Image.DecompressionBombError:
        raise UnreadableImageError(path, _TOO_LARGE) from None
    except UnidentifiedImageError:
        raise UnreadableImageError(path, "empty, or not in a format that we read") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:  # Pillow's decoders raise each of these
        raise UnreadableImageError(path, getattr(error, "strerror", None) or first_line(error)) from None


def as_shown(image: Image.Image) -> Image.Image:
    """Upright, 8-bit RGB, on white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image) / (1 if image.mode == "F" else 65535)
        if not 0 <= values.min() <= values.max() <= 1:
            raise ValueError("its values have no standard range; save it with 8 or 16 bits")
        image = Image.fromarray((values * 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def fit_image(image: Image.Image, size: Size, fit: Fit) -> Pixels:
    height, width = size
    if fit == "stretch":
        return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    # torchvision's Resize and CenterCrop, to the pixel.
    scaled_width, scaled_height = (int(max(size) * side / min(image.size)) for side in image.size)
    left, top = round((scaled_width - width) / 2), round((scaled_height - height) / 2)
    if scaled_width * scaled_height > limits.IMAGE_PIXELS:  # a thin strip, enlarged, would fill the memory
        return np.asarray(ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR))
    scaled = image.resize((scaled_width, scaled_height), Image.Resampling.BILINEAR)
    return np.asarray(scaled.crop((left, top, left + width, top + height)))
