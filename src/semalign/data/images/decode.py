"""From an image file to the picture that a viewer shows: upright, in 8-bit sRGB, on white."""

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
import pillow_heif
import tifffile
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, UnidentifiedImageError

from semalign.data.digests import ChangedFileError, open_unchanged, stop_on_shortage
from semalign.data.images import tiff
from semalign.data.images.bit_depth import Samples, ValueRange, extent, scale, standard_range
from semalign.errors import SemAlignError, first_line
from semalign.utils import limits

pillow_heif.register_heif_opener()
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # an editor's history can pass the usual 1 MiB
logging.getLogger("tifffile").addHandler(logging.NullHandler())  # a damaged file is ours to report

# Not all of Pillow's: it would hand EPS to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "HEIF", "JPEG2000")
_TOO_LARGE = f"past the limit of {limits.IMAGE_PIXELS:,} pixels"
_LARGE_PIXELS = 25_000_000
_DRAFT_SIDE = 192  # the shortest side that a JPEG is reduced to while it is decoded for a thumbnail
_REDUCED_SIDE = 768  # for a thumbnail, a side of over twice this length is first resized to it
_ONE_LARGE_IMAGE = threading.Lock()
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImageError(SemAlignError):
    """`is_transient` marks an error of the system, such as a failed read or a denied permission. Never cache it."""

    def __init__(self, path: Path, reason: str, *, is_transient: bool = False) -> None:
        super().__init__(f"Cannot read the image {path}: {reason}.")
        self.reason, self.is_transient = reason, is_transient


class DecodedImage(NamedTuple):
    image: Image.Image
    remark: str = ""  # how its values lie far outside the range that it was scaled by


class FullPrecisionImage(NamedTuple):
    """An upright image, on white, whose samples have not been rounded to 8 bits."""

    samples: Samples
    black: float
    white: float
    size: tuple[int, int]  # the full height and width; a large image may have fewer samples than that


@dataclass(frozen=True)
class _Opened:
    """An image whose header has been read."""

    area: int
    show: Callable[[ValueRange], DecodedImage]
    unrounded: Callable[[], FullPrecisionImage]
    unscaled: Callable[[], Samples] | None = None  # for a deep image that declares no depth


@contextmanager
def open_image(path: Path, value_range: ValueRange = (), digest: str | None = None) -> Iterator[DecodedImage]:
    """`value_range` scales deep samples, unless the file declares their depth. Large images take turns in here.

    With a `digest`, here and below, a file whose bytes no longer have that digest is refused.
    """
    with _open(path, digest) as opened:
        yield opened.show(value_range)


@contextmanager
def open_full_precision(path: Path, digest: str | None = None) -> Iterator[FullPrecisionImage]:
    """The image for a thumbnail. A 16-bit or float image keeps all its precision, and ignores its colour profile."""
    with _open(path, digest) as opened:
        yield opened.unrounded()


def read_as_dassl(path: Path, digest: str | None = None) -> Image.Image:
    """The benchmarks' protocol: the stored pixels, whatever the file says of orientation, opacity or colour."""
    with _refusing(path), open_unchanged(path, digest) as file, Image.open(file, formats=_FORMATS) as image:
        if image.width * image.height > limits.IMAGE_PIXELS:
            raise ValueError(_TOO_LARGE)
        return image.convert("RGB")


def convert_image(image: Image.Image, value_range: ValueRange = ()) -> DecodedImage:
    """For an image that is already in memory."""
    return _from_pillow(image).show(value_range)


def measure_value_range(path: Path, digest: str | None = None) -> ValueRange:
    """The values of a deep image that declares no depth. Any other image has none, and is not decoded.

    A damaged file has none either. A transient error is raised, as it does not tell whether there is a range.
    """
    try:
        with _open(path, digest) as opened:
            return extent(opened.unscaled()) if opened.unscaled else ()
    except UnreadableImageError as error:
        if error.is_transient:
            raise
        return ()


def is_image(path: Path) -> bool:
    """By its first bytes."""
    try:
        with _refusing(path), path.open("rb") as file:
            return file.read(4) in tiff.SIGNATURES or bool(Image.open(file, formats=_FORMATS))
    except UnreadableImageError:
        return False


@contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except ChangedFileError:
        raise
    except Image.DecompressionBombError:
        raise UnreadableImageError(path, _TOO_LARGE) from None
    except UnidentifiedImageError:
        raise UnreadableImageError(path, "empty, or not in a format that we read") from None
    except Exception as error:  # a decoder can raise anything on a damaged file
        causes = list(_causes(error))
        for cause in causes:
            stop_on_shortage(path, cause)
        # A decoder's own OSError has no number, and a damaged header can make it seek to an invalid place.
        is_transient = any(isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL) for cause in causes)
        reason = getattr(error, "strerror", None) or first_line(error)
        raise UnreadableImageError(path, reason, is_transient=is_transient) from None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error and those that it was raised from: a decoder may wrap the system's error in one of its own."""
    while error:
        yield error
        error = error.__cause__


@contextmanager
def _open(path: Path, digest: str | None) -> Iterator[_Opened]:
    with _refusing(path), open_unchanged(path, digest) as file, ExitStack() as stack:
        is_tiff = file.read(4) in tiff.SIGNATURES
        file.seek(0)
        picture = tiff.TiffPicture(stack.enter_context(tifffile.TiffFile(file))) if is_tiff else None
        if picture and picture.is_plain:
            opened = _from_tiff(picture)
        else:
            opened = _from_pillow(stack.enter_context(Image.open(file, formats=_FORMATS)), file)
        if opened.area > limits.IMAGE_PIXELS:
            raise ValueError(_TOO_LARGE)
        with _ONE_LARGE_IMAGE if opened.area > _LARGE_PIXELS else nullcontext():
            yield opened


def _from_tiff(picture: tiff.TiffPicture) -> _Opened:
    def samples() -> tuple[Samples, Samples | None, ValueRange]:
        (colours, opacity), declared = picture.samples(), picture.declared_range
        if declared and colours.max() > declared[1]:  # its bits were shifted up to fill the container
            declared = (0, np.iinfo(colours.dtype).max)
        return colours, opacity, declared

    def show(value_range: ValueRange) -> DecodedImage:
        colours, opacity, declared = samples()
        image, remark = _in_8_bits(
            colours,
            opacity,
            declared or (value_range if picture.is_deep else None),
            is_inverted=picture.is_inverted,
            is_premultiplied=picture.is_premultiplied,
        )
        return DecodedImage(_finished(image, picture.orientation, picture.profile), "" if declared else remark)

    def unrounded() -> FullPrecisionImage:
        if not picture.is_deep:
            return _unrounded_8_bits(show(()).image)
        return _unrounded_high_depth(
            *samples(), picture.orientation, is_inverted=picture.is_inverted, is_premultiplied=picture.is_premultiplied
        )

    needs_range = picture.is_deep and not picture.declared_range
    return _Opened(picture.area, show, unrounded, (lambda: picture.samples()[0]) if needs_range else None)


def _from_pillow(image: Image.Image, file: IO[bytes] | None = None) -> _Opened:
    # Pillow keeps only the upper 8 bits of a 16-bit PNG in colour.
    png = file if isinstance(image, PngImagePlugin.PngImageFile) and ";16" in str(image.tile) else None
    is_deep = png is not None or image.mode.startswith(("I", "F"))

    def samples() -> tuple[Samples, Samples | None]:
        if png:
            png.seek(0)
        values = np.atleast_3d(imagecodecs.png_decode(png.read()) if png else np.asarray(image))
        return (values[..., :-1], values[..., -1:]) if values.shape[2] in (2, 4) else (values, None)

    def show(value_range: ValueRange) -> DecodedImage:
        shallow, remark = _in_8_bits(*samples(), value_range) if is_deep else (image, "")
        shallow.load()  # some decoders turn the picture upright, and drop the tag
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return DecodedImage(_finished(shallow, orientation, image.info.get("icc_profile")), remark)

    def unrounded() -> FullPrecisionImage:
        if is_deep:
            return _unrounded_high_depth(*samples(), (), image.getexif().get(ExifTags.Base.Orientation, 1))
        # A JPEG decodes faster at 1/2, 1/4 or 1/8 of its size. A factor that left a remainder would shift the image.
        width, height = image.size
        factor = math.gcd(width, height, 8) if image.format in ("JPEG", "MPO") else 1
        while factor > 1 and min(width, height) < factor * _DRAFT_SIDE:
            factor //= 2
        if factor > 1:
            image.draft(None, (width // factor, height // factor))
            factor = width // image.width
        return _unrounded_8_bits(show(()).image, factor)

    return _Opened(image.width * image.height, show, unrounded, (lambda: samples()[0]) if is_deep else None)


def _unrounded_8_bits(image: Image.Image, reduced_by: int = 1) -> FullPrecisionImage:
    size = image.height * reduced_by, image.width * reduced_by
    width, height = (_REDUCED_SIDE if side > 2 * _REDUCED_SIDE else side for side in image.size)
    return FullPrecisionImage(np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)), 0, 255, size)


def _unrounded_high_depth(
    colours: Samples,
    opacity: Samples | None,
    declared: ValueRange,
    orientation: object,
    *,
    is_inverted: bool = False,
    is_premultiplied: bool = False,
) -> FullPrecisionImage:
    if colours.dtype.kind == "f":
        # NaN, infinity and the largest floats mark missing data, and would drown the real values.
        colours = np.where(np.abs(colours) < np.float32(1e12), colours, 0)
    black, white = declared or standard_range(colours)
    if is_inverted:
        black, white = white, black
    if opacity is not None:
        opaque = 1 if opacity.dtype.kind == "f" else np.iinfo(opacity.dtype).max
        alpha = np.nan_to_num(opacity.astype(np.float32) / opaque).clip(0, 1)
        colours = (colours if is_premultiplied else colours * alpha) + (1 - alpha) * white
    if orientation in (5, 6, 7, 8):
        colours = colours.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        colours = colours[:, ::-1]
    if orientation in (3, 4, 7, 8):
        colours = colours[::-1]
    return FullPrecisionImage(colours, black, white, (colours.shape[0], colours.shape[1]))


def _in_8_bits(
    colours: Samples,
    opacity: Samples | None,
    value_range: ValueRange | None,
    *,
    is_inverted: bool = False,
    is_premultiplied: bool = False,
) -> DecodedImage:
    """Without a range, the colours have 8 bits already."""
    levels, remark = (colours, "") if value_range is None else scale(colours, value_range)
    bands = [255 - band if is_inverted else band for band in np.moveaxis(levels, 2, 0)]
    if len(bands) == 2:
        bands.append(np.zeros_like(bands[0]))  # two channels are red and green
    mode = "L" if len(bands) == 1 else "RGB"
    if opacity is not None:
        opaque = 1 if opacity.dtype.kind == "f" else np.iinfo(opacity.dtype).max
        bands.append(scale(opacity, (0, opaque))[0][..., 0])
        mode += "a" if is_premultiplied else "A"
    image = Image.merge(mode, [Image.fromarray(band) for band in bands])
    return DecodedImage(image.convert(mode.upper()) if is_premultiplied else image, remark)


def _finished(image: Image.Image, orientation: object, profile: bytes | None) -> Image.Image:
    """Each step makes a copy only if it changes something: a large image has no room for spare ones."""
    opacity = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if image.mode != mode:
        image = (image.convert("RGBA") if opacity and image.mode == "P" else image).convert(mode)
    if profile and (to_srgb := _colour_transform(profile, mode)):
        image = to_srgb.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if opacity:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), opacity)
    return image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image


@lru_cache(maxsize=32)
def _colour_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:  # damaged, or for other channels: a viewer passes over it too
        return None
