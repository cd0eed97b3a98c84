"""Decode each image once, into a memory-mapped file that every later run shares."""

import json
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass, field
from pathlib import Path

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from semalign import limits
from semalign.data.by_content import ContentCache
from semalign.data.dataset import Dataset
from semalign.data.depth import Range, common_range
from semalign.data.images import UnreadableImageError, read_as_dassl, undeclared_extent
from semalign.data.preprocessing import Pixels, Preprocessing
from semalign.files import atomic_file, cache_dir, digest_of, read_cached, write_json
from semalign.log import logger

_CHUNK = 256  # images in memory at once
_SPARE_BYTES = 1024 * limits.MIB  # left free for checkpoints
_UNUSED_SECONDS = 30 * 24 * 3600


@dataclass(frozen=True)
class Findings:
    """What decoding found: paths, each with its reason."""

    unreadable: dict[str, str] = field(default_factory=dict)
    far_outside: dict[str, str] = field(default_factory=dict)

    def __or__(self, other: "Findings") -> "Findings":
        return Findings(self.unreadable | other.unreadable, self.far_outside | other.far_outside)


@dataclass(frozen=True)
class ImageFiles:
    """Rows of pixels that are decoded whenever they are asked for."""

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
        if self.dataset.is_benchmark:
            return self.preprocessing.resize(read_as_dassl(self.dataset.image_dir / path)), ""
        return self.preprocessing.pixels_of(self.dataset.image_dir / path)

    def scan(self, findings: Findings, title: str = "Decoding") -> Iterator[Pixels]:
        """Each image in turn. One that cannot be read is black, and is noted with the reason."""

        def decode_and_note(path: str) -> Pixels:
            try:
                pixels, remark = self._decode(path)
            except UnreadableImageError as error:
                findings.unreadable[path] = error.reason
                return np.zeros(self.shape[1:], np.uint8)
            if remark:
                findings.far_outside[path] = remark
            return pixels

        bar = tqdm(total=len(self.paths), desc=title, unit="image", leave=False, disable=None)
        with bar, ThreadPoolExecutor(max(1, self.workers)) as threads:
            for start in range(0, len(self.paths), _CHUNK):
                for pixels in threads.map(decode_and_note, self.paths[start : start + _CHUNK]):
                    yield pixels
                    bar.update()


def training_range(dataset: Dataset, *, use_cache: bool = True) -> Range:
    """The range of the training images that are deep and declare no depth; empty if there are none."""
    if dataset.is_benchmark:
        return ()
    cache = ContentCache("ranges", "extents", is_on=use_cache)
    paths = {dataset.digests[item.path]: item.path for item in dataset.train}
    known = dict(cache.read(paths))
    unknown = [digest for digest in paths if digest not in known]
    bar = tqdm(unknown, "Measuring", unit="image", leave=False, disable=None, delay=1)
    measured = {digest: json.dumps(undeclared_extent(dataset.image_dir / paths[digest])).encode() for digest in bar}
    cache.write(measured)
    known |= measured
    extents = (json.loads(known[dataset.digests[item.path]]) for item in dataset.train)
    return common_range([tuple(extent) for extent in extents if extent])


def open_rows(files: ImageFiles, use_cache: bool | str) -> tuple[Pixels | ImageFiles, Findings]:
    """The images' rows, cached if that is allowed and they fit."""
    if use_cache:
        folder, dataset = cache_dir("images"), files.dataset
        family = digest_of([str(dataset.image_dir), files.paths, astuple(files.preprocessing), dataset.is_benchmark])
        pixels = folder / f"{family}-{digest_of([dataset.digests[path] for path in files.paths])}.u8"
        with FileLock(folder / f"{family}.lock"):
            if stored := _findings_if_whole(pixels, files) or _build(pixels, files, family, insist=use_cache is True):
                os.utime(pixels)
                return np.memmap(pixels, np.uint8, "r", shape=files.shape), stored
    findings = Findings()
    for _ in files.scan(findings):
        pass
    return files, findings


def _findings_if_whole(pixels: Path, files: ImageFiles) -> Findings | None:
    index = read_cached(pixels.with_suffix(".json"))
    if not (index and pixels.exists() and pixels.stat().st_size == np.prod(files.shape)):
        return None
    return Findings(index["unreadable"], index["far_outside"])


def _build(pixels: Path, files: ImageFiles, family: str, *, insist: bool) -> Findings | None:
    for old in pixels.parent.glob("*.u8"):
        with suppress(FileNotFoundError):  # another run has just removed it
            if old.name.startswith(family) or time.time() - old.stat().st_mtime > _UNUSED_SECONDS:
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
    findings = Findings()
    # Written, not mapped: a full disk must be an error, and through a map it is a SIGBUS.
    with atomic_file(pixels) as file:
        for image in files.scan(findings):
            file.write(image.tobytes())
    write_json(pixels.with_suffix(".json"), {"shape": files.shape} | asdict(findings))
    return findings
