"""Decode each image once, into a memory-mapped file that every later run shares."""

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
from semalign.errors import SemAlignError
from semalign.utils import limits
from semalign.utils.files import atomic_file, cache_dir, file_lock, json_digest
from semalign.utils.log import logger

_CHUNK = 256  # images in memory at once
_SPARE_BYTES = 1024 * limits.MIB  # left free for checkpoints
_UNUSED_SECONDS = 30 * 24 * 3600


@dataclass(frozen=True)
class DecodeProblems:
    """What decoding found: paths, each with its reason."""

    unreadable: dict[str, str] = field(default_factory=dict)
    out_of_range: dict[str, str] = field(default_factory=dict)
    transient: set[str] = field(default_factory=set)  # the unreadable files that another attempt may read

    def __or__(self, other: "DecodeProblems") -> "DecodeProblems":
        return DecodeProblems(
            self.unreadable | other.unreadable, self.out_of_range | other.out_of_range, self.transient | other.transient
        )


@dataclass(frozen=True)
class ImageFiles:
    """Rows of pixels that are decoded whenever they are asked for. A file that no longer has its digest is refused."""

    dataset: Dataset
    paths: Sequence[str]
    preprocessing: Preprocessing
    workers: int = 1

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self.paths), *self.preprocessing.size, 3

    def __getitem__(self, rows: Sequence[int]) -> Pixels:
        with ThreadPoolExecutor(max(1, self.workers)) as threads:
            return np.stack([pixels for pixels, _ in threads.map(self._decode, (self.paths[row] for row in rows))])

    def _decode(self, path: str) -> tuple[Pixels, str]:
        file, digest = self.dataset.image_dir / path, self.dataset.digests.get(path)
        if self.dataset.is_benchmark:
            return self.preprocessing.resize(read_as_dassl(file, digest)), ""
        return self.preprocessing.pixels_of(file, digest)

    def scan(self, problems: DecodeProblems, title: str = "Decoding") -> Iterator[Pixels]:
        """Each image in turn. One that cannot be read is black, and is noted with the reason."""

        def decode_and_note(path: str) -> Pixels:
            try:
                pixels, remark = self._decode(path)
            except UnreadableImageError as error:
                problems.unreadable[path] = error.reason
                if error.is_transient:
                    problems.transient.add(path)
                return np.zeros(self.shape[1:], np.uint8)
            if remark:
                problems.out_of_range[path] = remark
            return pixels

        bar = tqdm(total=len(self.paths), desc=title, unit="image", leave=False, disable=None)
        with bar, ThreadPoolExecutor(max(1, self.workers)) as threads:
            for start in range(0, len(self.paths), _CHUNK):
                for pixels in threads.map(decode_and_note, self.paths[start : start + _CHUNK]):
                    yield pixels
                    bar.update()


def training_value_range(dataset: Dataset, *, use_cache: bool = True) -> ValueRange:
    """The range of the training images that are deep and declare no depth; empty if there are none."""
    if dataset.is_benchmark:
        return ()
    cache = ContentCache("ranges", "extents", is_on=use_cache)
    paths = {dataset.digests[item.path]: item.path for item in dataset.train}
    known = dict(cache.read(paths))
    unknown = [digest for digest in paths if digest not in known]
    bar = tqdm(unknown, "Measuring", unit="image", leave=False, disable=None, delay=1)
    measured = {digest: json.dumps(_extent(dataset.image_dir / paths[digest], digest)).encode() for digest in bar}
    cache.write(measured)
    known |= measured
    extents = (json.loads(known[dataset.digests[item.path]]) for item in dataset.train)
    return common_range([tuple(extent) for extent in extents if extent])


def _extent(path: Path, digest: str) -> ValueRange:
    if digest == NO_DIGEST:  # decoding reports this file
        return ()
    try:
        return measure_value_range(path, digest)
    except UnreadableImageError as error:
        # Going on would store a range that depends on which reads happened to fail.
        raise SemAlignError(f"{error} Clear the cause, or remove the file, and run this again.") from None


def open_cached_images(files: ImageFiles, use_cache: bool | str) -> tuple[Pixels | ImageFiles, DecodeProblems]:
    """The images' rows, cached if that is allowed and they fit."""
    if use_cache:
        folder, dataset = cache_dir("images"), files.dataset
        family = json_digest([str(dataset.image_dir), files.paths, astuple(files.preprocessing), dataset.is_benchmark])
        pixels = folder / f"{family}-{json_digest([dataset.digests[path] for path in files.paths])}.u8"
        with file_lock(folder / f"{family}.lock"):
            if stored := _findings_if_whole(pixels, files) or _build(pixels, files, family, insist=use_cache is True):
                os.utime(pixels.with_suffix(".json"))  # the time of the last use
                return np.memmap(pixels, np.uint8, "r", shape=files.shape), stored
    problems = DecodeProblems()
    for _ in files.scan(problems):
        pass
    return files, problems


def _findings_if_whole(pixels: Path, files: ImageFiles) -> DecodeProblems | None:
    """The problems of a cache that can be used as it is, or None."""
    index = read_checked(pixels.with_suffix(".json"))
    if not (index and pixels.exists() and (status := pixels.stat()).st_size == np.prod(files.shape)):
        return None
    # The pixels may be gigabytes, so their checksum is verified once, and again after any write to their file.
    stamp = settled_stamp(status)
    if not stamp or stamp != index["verified"]:
        if _checksum(pixels) != index["checksum"]:
            return None
        if stamp:
            write_checked(pixels.with_suffix(".json"), index | {"verified": stamp})
    # The files that a transient error left black are tried again. The cache holds only while they still fail.
    retried = DecodeProblems()
    if index["to_retry"]:
        for _ in replace(files, paths=index["to_retry"]).scan(retried):
            pass
    if len(retried.unreadable) < len(index["to_retry"]):
        return None
    return DecodeProblems(index["unreadable"], index["far_outside"]) | retried


def _checksum(pixels: Path) -> int:
    checksum = 0
    with pixels.open("rb", buffering=0) as file:
        while block := file.read(limits.MIB):
            checksum = imagecodecs.deflate_crc32(block, checksum)  # zlib's CRC-32, several times faster
    return checksum


def _last_used(pixels: Path) -> float:
    index = pixels.with_suffix(".json")
    return (index if index.exists() else pixels).stat().st_mtime


def _build(pixels: Path, files: ImageFiles, family: str, *, insist: bool) -> DecodeProblems | None:
    for old in pixels.parent.glob("*.u8"):
        with suppress(FileNotFoundError):  # another run has just removed it
            if old.name.startswith(family) or time.time() - _last_used(old) > _UNUSED_SECONDS:
                old.unlink()
                old.with_suffix(".json").unlink()
    needed, free = int(np.prod(files.shape)), shutil.disk_usage(pixels.parent).free
    if needed + _SPARE_BYTES > free and not insist:
        logger.warning(
            f"Streaming {len(files.paths):,} images from their files, which is slower: their cache needs "
            f"{needed / 1e9:.1f} GB and {pixels.parent} has {free / 1e9:.1f} GB. SEMALIGN_CACHE moves the cache."
        )
        return None
    logger.info(f"Decoding {len(files.paths):,} images into the cache")
    problems, checksum = DecodeProblems(), 0
    # Written, not mapped: a full disk must be an error, and through a map it is a SIGBUS.
    with atomic_file(pixels) as file:
        for image in files.scan(problems):
            file.write(row := image.tobytes())
            checksum = imagecodecs.deflate_crc32(row, checksum)
    index = {
        "shape": files.shape,
        "checksum": checksum,
        "verified": "",
        "unreadable": {path: why for path, why in problems.unreadable.items() if path not in problems.transient},
        "far_outside": problems.out_of_range,
        "to_retry": sorted(problems.transient),
    }
    write_checked(pixels.with_suffix(".json"), index)
    return problems
