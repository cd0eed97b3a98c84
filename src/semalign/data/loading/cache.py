"""The cache of decoded images: each image is decoded and resized once, into a memory-mapped file that runs reuse.

A cache is a `.u8` file of raw pixels, with a `.json` index that holds its checksum and the decoding problems.
"""

import json
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path

import imagecodecs
import numpy as np
from tqdm import tqdm

from semalign.data.content_cache import ContentCache, read_checked, write_checked
from semalign.data.dataset import Dataset
from semalign.data.digests import NO_DIGEST, settled_stamp
from semalign.data.images.bit_depth import ValueRange, common_range
from semalign.data.images.decode import UnreadableImageError, measure_value_range, read_as_dassl
from semalign.data.images.preprocessing import Pixels, Preprocessing
from semalign.errors import SemAlignError, count_of
from semalign.utils import limits
from semalign.utils.files import atomic_file, cache_dir, file_lock, json_digest
from semalign.utils.log import logger

_IMAGES_IN_MEMORY = 256  # decoded ahead of the consumer, at most
_RESERVED_DISK_BYTES = 1024 * limits.MIB  # left free for checkpoints
_MAX_UNUSED_SECONDS = 30 * 24 * 3600  # a cache that was not used for this long is deleted


@dataclass(frozen=True)
class DecodeProblems:
    """The images that had a problem when they were decoded. `a | b` merges two such records.

    Attributes:
        unreadable: The reason why each unreadable image failed, by path.
        out_of_range: The warning for each image whose values are far outside the value range, by path.
        transient: The paths among `unreadable` that another attempt may read.
    """

    unreadable: dict[str, str] = field(default_factory=dict)
    out_of_range: dict[str, str] = field(default_factory=dict)
    transient: set[str] = field(default_factory=set)

    def __or__(self, other: "DecodeProblems") -> "DecodeProblems":
        return DecodeProblems(
            self.unreadable | other.unreadable, self.out_of_range | other.out_of_range, self.transient | other.transient
        )


@dataclass(frozen=True)
class ImageFiles:
    """An array-like view of image files, which decodes them on every access.

    `files[rows]` gives uint8 pixels as (len(rows), height, width, 3). A file whose bytes have changed since the dataset
    was read raises `ChangedFileError`.

    Attributes:
        dataset: The dataset that the files belong to.
        paths: The file of each row, relative to the dataset's image folder.
        preprocessing: How each image is scaled and resized.
        workers: The number of threads that decode.
    """

    dataset: Dataset
    paths: Sequence[str]
    preprocessing: Preprocessing
    workers: int = 1

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Return the shape of all the pixels: (images, height, width, 3)."""
        return len(self.paths), *self.preprocessing.size, 3

    def __getitem__(self, rows: Sequence[int]) -> Pixels:
        with ThreadPoolExecutor(max(1, self.workers)) as threads:
            return np.stack([pixels for pixels, _ in threads.map(self._decode, (self.paths[row] for row in rows))])

    def scan(self, problems: DecodeProblems, title: str = "Decoding") -> Iterator[Pixels]:
        """Decode all images in order, and yield each as (height, width, 3). An unreadable image comes out black.

        Args:
            problems: The record that unreadable and out-of-range images are added to.
            title: The label of the progress bar.
        """

        def decode_and_record(path: str) -> Pixels:
            try:
                pixels, range_warning = self._decode(path)
            except UnreadableImageError as error:
                problems.unreadable[path] = error.reason
                if error.is_transient:
                    problems.transient.add(path)
                return np.zeros(self.shape[1:], np.uint8)
            if range_warning:
                problems.out_of_range[path] = range_warning
            return pixels

        bar = tqdm(total=len(self.paths), desc=title, unit="image", leave=False, disable=None)
        with bar, ThreadPoolExecutor(max(1, self.workers)) as threads:
            for start in range(0, len(self.paths), _IMAGES_IN_MEMORY):
                for pixels in threads.map(decode_and_record, self.paths[start : start + _IMAGES_IN_MEMORY]):
                    yield pixels
                    bar.update()

    def _decode(self, path: str) -> tuple[Pixels, str]:
        file = self.dataset.image_dir / path
        digest = self.dataset.digests.get(path)
        if self.dataset.is_benchmark:
            return self.preprocessing.resize(read_as_dassl(file, digest)), ""
        return self.preprocessing.load_pixels(file, digest)


def open_cached_images(files: ImageFiles, use_cache: bool | str) -> tuple[Pixels | ImageFiles, DecodeProblems]:
    """Open the cache of these images, building it first if it is missing or damaged.

    Args:
        files: The images and their preprocessing.
        use_cache: DATASET.CACHE: True, False, or "auto" to cache only if the disk has room.

    Returns:
        The pixels, as a memory-mapped uint8 array of (images, height, width, 3) or, without a cache, as `files` itself;
        and the decoding problems. Without a cache, every image is decoded once to find those.
    """
    if use_cache:
        folder, dataset = cache_dir("images"), files.dataset
        # Caches with the same prefix differ only in the files' contents, so a new one replaces the others.
        prefix = json_digest([str(dataset.image_dir), files.paths, astuple(files.preprocessing), dataset.is_benchmark])
        cache_file = folder / f"{prefix}-{json_digest([dataset.digests[path] for path in files.paths])}.u8"
        with file_lock(folder / f"{prefix}.lock"):
            cached_problems = _validate_cache(cache_file, files)
            if cached_problems is None:
                _delete_stale_caches(folder, prefix)
                cached_problems = _build_cache(cache_file, files, force=use_cache is True)
            if cached_problems is not None:
                os.utime(cache_file.with_suffix(".json"))  # records the time of the last use
                return np.memmap(cache_file, np.uint8, "r", shape=files.shape), cached_problems
    return files, _find_problems(files)


def training_value_range(dataset: Dataset, *, use_cache: bool = True) -> ValueRange:
    """Return one (black, white) range for the high-bit-depth training images that declare no bit depth.

    The result is () if there are no such images.

    Raises:
        SemAlignError: If a training image cannot be read because of a transient error.
    """
    if dataset.is_benchmark:
        return ()
    cache = ContentCache("ranges", "extents", is_on=use_cache)  # each image's (min, max), as JSON
    paths = {dataset.digests[item.path]: item.path for item in dataset.train}
    known = dict(cache.read(paths))
    unknown = [digest for digest in paths if digest not in known]
    bar = tqdm(unknown, "Measuring pixel ranges", unit="image", leave=False, disable=None, delay=1)
    measured = {digest: json.dumps(_image_range(dataset.image_dir / paths[digest], digest)).encode() for digest in bar}
    cache.write(measured)
    known |= measured
    image_ranges = (json.loads(known[dataset.digests[item.path]]) for item in dataset.train)
    return common_range([tuple(image_range) for image_range in image_ranges if image_range])


def _image_range(path: Path, digest: str) -> ValueRange:
    if digest == NO_DIGEST:  # this file is reported later, when the images are decoded
        return ()
    try:
        return measure_value_range(path, digest)
    except UnreadableImageError as error:
        # Going on would store a range that depends on which reads happened to fail.
        raise SemAlignError(f"{error} Fix that or remove the file, then run this again.") from None


def _find_problems(files: ImageFiles) -> DecodeProblems:
    """Decode every image, only to find those that have a problem."""
    problems = DecodeProblems()
    for _ in files.scan(problems):
        pass
    return problems


def _validate_cache(cache_file: Path, files: ImageFiles) -> DecodeProblems | None:
    """Return the decoding problems of a usable cache, or None if it is missing, damaged or out of date."""
    index_file = cache_file.with_suffix(".json")
    index = read_checked(index_file)
    if not (index and cache_file.exists()):
        return None
    status = cache_file.stat()
    if status.st_size != np.prod(files.shape):
        return None
    # The pixels may be gigabytes, so their checksum is verified once, and again only after a write to their file.
    stamp = settled_stamp(status)
    if not stamp or stamp != index["verified"]:
        if _checksum(cache_file) != index["checksum"]:
            return None
        if stamp:
            write_checked(index_file, index | {"verified": stamp})
    # Retry the files that a transient error left black. The cache is valid only while they all still fail.
    retried = _find_problems(replace(files, paths=index["to_retry"])) if index["to_retry"] else DecodeProblems()
    if len(retried.unreadable) < len(index["to_retry"]):
        return None
    return DecodeProblems(index["unreadable"], index["far_outside"]) | retried


def _build_cache(cache_file: Path, files: ImageFiles, *, force: bool) -> DecodeProblems | None:
    """Decode the images into a cache and return their problems. Return None if the disk lacks room, unless `force`."""
    needed = int(np.prod(files.shape))
    free = shutil.disk_usage(cache_file.parent).free
    if needed + _RESERVED_DISK_BYTES > free and not force:
        logger.warning(
            f"Streaming {count_of(len(files.paths), 'image')} from disk without a cache, which is slower. The cache "
            f"needs {(needed + _RESERVED_DISK_BYTES) / 1e9:.1f} GB free, and {cache_file.parent} has "
            f"{free / 1e9:.1f} GB. Set SEMALIGN_CACHE to a folder on a larger disk."
        )
        return None
    logger.info(f"Decoding {count_of(len(files.paths), 'image')} into the cache")
    problems = DecodeProblems()
    checksum = 0
    # Plain writes turn a full disk into an error. Writing through a memory map would end in a SIGBUS.
    with atomic_file(cache_file) as file:
        for image in files.scan(problems):
            row = image.tobytes()
            file.write(row)
            checksum = imagecodecs.deflate_crc32(row, checksum)
    index = {
        "shape": files.shape,
        "checksum": checksum,
        "verified": "",  # the file's stamp when its checksum was last verified
        "unreadable": {path: why for path, why in problems.unreadable.items() if path not in problems.transient},
        "far_outside": problems.out_of_range,
        "to_retry": sorted(problems.transient),
    }
    write_checked(cache_file.with_suffix(".json"), index)
    return problems


def _delete_stale_caches(folder: Path, prefix: str) -> None:
    """Delete the caches with this prefix, and all that have not been used for a long time."""
    for cache_file in folder.glob("*.u8"):
        with suppress(FileNotFoundError):  # another run has just removed it
            if cache_file.name.startswith(prefix) or time.time() - _last_used(cache_file) > _MAX_UNUSED_SECONDS:
                cache_file.unlink()
                cache_file.with_suffix(".json").unlink()


def _last_used(cache_file: Path) -> float:
    index_file = cache_file.with_suffix(".json")
    return (index_file if index_file.exists() else cache_file).stat().st_mtime


def _checksum(cache_file: Path) -> int:
    checksum = 0
    with cache_file.open("rb", buffering=0) as file:
        while block := file.read(limits.MIB):
            checksum = imagecodecs.deflate_crc32(block, checksum)  # the same CRC-32 as zlib's, several times faster
    return checksum
