"""Decode an image file to what an image viewer shows: upright, in 8-bit sRGB, with transparency on white.

`open_image` is the main entry point. Grey and RGB TIFFs are decoded by tifffile, 16-bit PNGs by imagecodecs, and all
other files by Pillow.
"""

import errno
import io
import logging
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple

import imagecodecs
import numpy as np
import pi_heif
import tifffile
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, UnidentifiedImageError

from semalign.data.digests import ChangedFileError, open_unchanged, raise_if_out_of_resources
from semalign.data.images import tiff
from semalign.data.images.bit_depth import Samples, ValueRange, default_range, robust_range, to_uint8
from semalign.errors import SemAlignError, first_line
from semalign.utils import limits

pi_heif.register_heif_opener()  # HEIC; Pillow decodes AVIF itself
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # an editor's history can exceed the default 1 MiB
logging.getLogger("tifffile").addHandler(logging.NullHandler())  # this module reports damaged files itself

# Not all of Pillow's formats: it would pass an EPS file to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "HEIF", "JPEG2000")
_TOO_LARGE = f"it is past the limit of {limits.IMAGE_PIXELS:,} pixels"
_LARGE_IMAGE_PIXELS = 25_000_000
_LARGE_IMAGE_LOCK = threading.Lock()  # only one large image is decoded at a time, to limit the memory use
_MIN_DRAFT_SIDE = 192  # for a signature, a JPEG is decoded at reduced size, but with no side shorter than this
_REDUCED_SIDE = 768  # for a signature, a side of over twice this length is first resized to it
_EXIF_TRANSPOSES = {  # what turns an image upright, by its EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImageError(SemAlignError):
    """An image file cannot be opened or decoded.

    Attributes:
        reason: What went wrong, without the path.
        is_transient: Whether the system failed and not the file, as in an I/O error or a denied permission. Another
            attempt may succeed, so such a failure must never be cached.
    """

    def __init__(self, path: Path, reason: str, *, is_transient: bool = False) -> None:
        super().__init__(f"Cannot read the image {path}: {reason}.")
        self.reason = reason
        self.is_transient = is_transient


class DecodedImage(NamedTuple):
    """An image in 8 bits.

    Attributes:
        image: The Pillow image.
        range_warning: A description of the pixel values if they are far outside the range that scaled them, else "".
    """

    image: Image.Image
    range_warning: str = ""


class FullPrecisionImage(NamedTuple):
    """An upright image, with transparency on white, whose pixel values have not been rounded to 8 bits.

    Attributes:
        samples: The pixel values, as (height, width, channels). A large image may have been downscaled.
        black: The value of black.
        white: The value of white.
        size: The (height, width) before any downscaling.
    """

    samples: Samples
    black: float
    white: float
    size: tuple[int, int]


@contextmanager
def open_image(path: Path, value_range: ValueRange = (), digest: str | None = None) -> Iterator[DecodedImage]:
    """Decode an image file to upright 8-bit sRGB, with transparency on white.

    Use the image only inside the `with` block. Threads wait for each other there if their images are very large.

    Args:
        path: The image file.
        value_range: The (black, white) values of a high-bit-depth image. A bit depth that the file declares wins.
        digest: The digest that the file's bytes must still have. None accepts any bytes.

    Raises:
        UnreadableImageError: If the file is missing, damaged, too large or in an unsupported format.
        ChangedFileError: If the file has another digest.
    """
    with _open(path, digest) as lazy:
        yield lazy.decode(value_range)


@contextmanager
def open_full_precision(path: Path, digest: str | None = None) -> Iterator[FullPrecisionImage]:
    """Decode an image file for its near-duplicate signature. The arguments and errors are those of `open_image`.

    A high-bit-depth image keeps its full precision, and its colour profile is ignored.
    """
    with _open(path, digest) as lazy:
        yield lazy.decode_full_precision()


def read_as_dassl(path: Path, digest: str | None = None) -> Image.Image:
    """Decode an image file to RGB as Dassl does, ignoring its orientation, transparency and colour profile.

    The benchmarks' protocol uses this. The arguments and errors are those of `open_image`.
    """
    with _translate_errors(path), open_unchanged(path, digest) as file, Image.open(file, formats=_FORMATS) as image:
        if image.width * image.height > limits.IMAGE_PIXELS:
            raise ValueError(_TOO_LARGE)
        return image.convert("RGB")


def convert_image(image: Image.Image, value_range: ValueRange = ()) -> DecodedImage:
    """Convert a Pillow image to upright 8-bit sRGB, as `open_image` does for a file."""
    return _from_pillow(image).decode(value_range)


def measure_value_range(path: Path, digest: str | None = None) -> ValueRange:
    """Return the (min, max) pixel values of a high-bit-depth image that declares no bit depth.

    The result is () for a damaged file, and for any other image, which is not even decoded.

    Raises:
        UnreadableImageError: Only if the error is transient, as that leaves open whether the image has a range.
    """
    try:
        with _open(path, digest) as lazy:
            return robust_range(lazy.raw_samples()) if lazy.raw_samples else ()
    except UnreadableImageError as error:
        if error.is_transient:
            raise
        return ()


def is_image(path: Path) -> bool:
    """Return whether a file starts with the header of a supported image format."""
    try:
        with _translate_errors(path), path.open("rb") as file:
            return file.read(4) in tiff.MAGIC_NUMBERS or bool(Image.open(file, formats=_FORMATS))
    except UnreadableImageError:
        return False


@dataclass(frozen=True)
class _LazyImage:
    """An image whose header has been read, with the functions that decode its pixels."""

    num_pixels: int
    decode: Callable[[ValueRange], DecodedImage]
    decode_full_precision: Callable[[], FullPrecisionImage]
    raw_samples: Callable[[], Samples] | None = None  # only for a high-bit-depth image that declares no bit depth


@contextmanager
def _open(path: Path, digest: str | None) -> Iterator[_LazyImage]:
    """Read a file's header, choose its decoder, and check its size."""
    with _translate_errors(path), open_unchanged(path, digest) as file, ExitStack() as stack:
        is_tiff = file.read(4) in tiff.MAGIC_NUMBERS
        file.seek(0)
        tiff_image = tiff.TiffImage(stack.enter_context(tifffile.TiffFile(file))) if is_tiff else None
        if tiff_image and tiff_image.is_grey_or_rgb:
            lazy = _from_tiff(tiff_image)
        else:
            lazy = _from_pillow(stack.enter_context(Image.open(file, formats=_FORMATS)), file)
        if lazy.num_pixels > limits.IMAGE_PIXELS:
            raise ValueError(_TOO_LARGE)
        with _LARGE_IMAGE_LOCK if lazy.num_pixels > _LARGE_IMAGE_PIXELS else nullcontext():
            yield lazy


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    """Turn whatever a decoder raises into an `UnreadableImageError`, unless the command has to stop."""
    try:
        yield
    except ChangedFileError:
        raise
    except Image.DecompressionBombError:
        raise UnreadableImageError(path, _TOO_LARGE) from None
    except UnidentifiedImageError:
        raise UnreadableImageError(path, "it is empty, or not in a supported format") from None
    except Exception as error:  # a decoder can raise anything on a damaged file
        causes = list(_causes(error))
        for cause in causes:
            raise_if_out_of_resources(path, cause)
        # A decoder's own OSError has no errno, and a damaged header can make it seek to an invalid offset (EINVAL).
        is_transient = any(isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL) for cause in causes)
        reason = getattr(error, "strerror", None) or first_line(error)
        raise UnreadableImageError(path, reason, is_transient=is_transient) from None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error and those that it was raised from, as a decoder may wrap a system error in one of its own."""
    while error:
        yield error
        error = error.__cause__


def _from_tiff(image: tiff.TiffImage) -> _LazyImage:
    def samples() -> tuple[Samples, Samples | None, ValueRange]:
        colours, alpha = image.samples()
        declared = image.declared_range
        if declared and colours.max() > declared[1]:  # the bits were shifted up to fill the dtype
            declared = (0, np.iinfo(colours.dtype).max)
        return colours, alpha, declared

    def decode(value_range: ValueRange) -> DecodedImage:
        colours, alpha, declared = samples()
        scaled, warning = _to_8_bit_image(
            colours,
            alpha,
            declared or (value_range if image.is_high_bit_depth else None),
            is_inverted=image.is_inverted,
            is_premultiplied=image.is_premultiplied,
        )
        return DecodedImage(_to_upright_srgb(scaled, image.orientation, image.profile), "" if declared else warning)

    def decode_full_precision() -> FullPrecisionImage:
        if not image.is_high_bit_depth:
            return _full_precision_from_8_bit(decode(()).image)
        return _full_precision_from_samples(
            *samples(), image.orientation, is_inverted=image.is_inverted, is_premultiplied=image.is_premultiplied
        )

    def raw_samples() -> Samples:
        return image.samples()[0]

    needs_range = image.is_high_bit_depth and not image.declared_range
    return _LazyImage(image.num_pixels, decode, decode_full_precision, raw_samples if needs_range else None)


def _from_pillow(image: Image.Image, file: IO[bytes] | None = None) -> _LazyImage:
    # Pillow keeps only the upper 8 bits of a 16-bit colour PNG, so imagecodecs decodes 16-bit PNGs from the file.
    png_16 = file if isinstance(image, PngImagePlugin.PngImageFile) and ";16" in str(image.tile) else None
    is_high_bit_depth = png_16 is not None or image.mode.startswith(("I", "F"))

    def samples() -> tuple[Samples, Samples | None]:
        if png_16:
            png_16.seek(0)
        values = np.atleast_3d(imagecodecs.png_decode(png_16.read()) if png_16 else np.asarray(image))
        has_alpha = values.shape[2] in (2, 4)
        return (values[..., :-1], values[..., -1:]) if has_alpha else (values, None)

    def orientation() -> object:
        return image.getexif().get(ExifTags.Base.Orientation, 1)

    def decode(value_range: ValueRange) -> DecodedImage:
        scaled, warning = _to_8_bit_image(*samples(), value_range) if is_high_bit_depth else (image, "")
        scaled.load()  # before the orientation is read: some decoders turn the image upright and drop the tag
        return DecodedImage(_to_upright_srgb(scaled, orientation(), image.info.get("icc_profile")), warning)

    def decode_full_precision() -> FullPrecisionImage:
        if is_high_bit_depth:
            return _full_precision_from_samples(*samples(), (), orientation())
        # A JPEG decodes faster at 1/2, 1/4 or 1/8 of its size. A factor that left a remainder would shift the image.
        width, height = image.size
        factor = math.gcd(width, height, 8) if image.format in ("JPEG", "MPO") else 1
        while factor > 1 and min(width, height) < factor * _MIN_DRAFT_SIDE:
            factor //= 2
        if factor > 1:
            image.draft(None, (width // factor, height // factor))
            factor = width // image.width
        return _full_precision_from_8_bit(decode(()).image, factor)

    def raw_samples() -> Samples:
        return samples()[0]

    num_pixels = image.width * image.height
    return _LazyImage(num_pixels, decode, decode_full_precision, raw_samples if is_high_bit_depth else None)


def _full_precision_from_8_bit(image: Image.Image, reduced_by: int = 1) -> FullPrecisionImage:
    """Wrap an 8-bit image that was decoded at 1 / `reduced_by` of its size, and downscale it if it is still large."""
    size = image.height * reduced_by, image.width * reduced_by
    width, height = (_REDUCED_SIDE if side > 2 * _REDUCED_SIDE else side for side in image.size)
    return FullPrecisionImage(np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)), 0, 255, size)


def _full_precision_from_samples(
    colours: Samples,
    alpha: Samples | None,
    declared_range: ValueRange,
    orientation: object,
    *,
    is_inverted: bool = False,
    is_premultiplied: bool = False,
) -> FullPrecisionImage:
    """Composite a high-bit-depth image on white and turn it upright, without rounding its values."""
    if colours.dtype.kind == "f":
        # NaN, infinity and the largest floats mark missing data, and would swamp the real values.
        colours = np.where(np.abs(colours) < np.float32(1e12), colours, 0)
    black, white = declared_range or default_range(colours)
    if is_inverted:
        black, white = white, black
    if alpha is not None:
        opacity = np.nan_to_num(alpha.astype(np.float32) / _opaque_value(alpha)).clip(0, 1)
        colours = (colours if is_premultiplied else colours * opacity) + (1 - opacity) * white
    if orientation in (5, 6, 7, 8):
        colours = colours.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        colours = colours[:, ::-1]
    if orientation in (3, 4, 7, 8):
        colours = colours[::-1]
    return FullPrecisionImage(colours, black, white, (colours.shape[0], colours.shape[1]))


def _to_8_bit_image(
    colours: Samples,
    alpha: Samples | None,
    value_range: ValueRange | None,
    *,
    is_inverted: bool = False,
    is_premultiplied: bool = False,
) -> DecodedImage:
    """Scale arrays to 8 bits and merge them into a Pillow image. A `value_range` of None means 8-bit colours."""
    levels, warning = (colours, "") if value_range is None else to_uint8(colours, value_range)
    bands = [255 - band if is_inverted else band for band in np.moveaxis(levels, 2, 0)]
    if len(bands) == 2:
        bands.append(np.zeros_like(bands[0]))  # two channels are shown as red and green
    mode = "L" if len(bands) == 1 else "RGB"
    if alpha is not None:
        scaled_alpha, _ = to_uint8(alpha, (0, _opaque_value(alpha)))
        bands.append(scaled_alpha[..., 0])
        mode += "a" if is_premultiplied else "A"
    image = Image.merge(mode, [Image.fromarray(band) for band in bands])
    return DecodedImage(image.convert(mode.upper()) if is_premultiplied else image, warning)


def _opaque_value(alpha: Samples) -> int:
    return 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max


def _to_upright_srgb(image: Image.Image, orientation: object, profile: bytes | None) -> Image.Image:
    """Convert an 8-bit image to sRGB, composite it on white, and apply its EXIF orientation.

    Each step copies the image only if it changes something, because a large image leaves no memory for spare copies.
    """
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if alpha and image.mode == "P":
        image = image.convert("RGBA")
    if image.mode != mode:
        image = image.convert(mode)
    if profile and (to_srgb := _colour_transform(profile, mode)):
        image = to_srgb.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if alpha:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    return image.transpose(_EXIF_TRANSPOSES[orientation]) if orientation in _EXIF_TRANSPOSES else image


@lru_cache(maxsize=32)
def _colour_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from an ICC profile to sRGB, or None if the profile is unusable."""
    try:
        return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:  # damaged, or meant for other channels: an image viewer ignores it too
        return None
