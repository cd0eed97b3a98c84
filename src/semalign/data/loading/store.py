"""Serve a dataset's decoded images as tensors on the training device.

Every image is decoded and checked when its store is created, so an unreadable file is found before training starts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from semalign.data.dataset import Dataset, Item
from semalign.data.images.preprocessing import Pixels, Preprocessing
from semalign.data.leakage import scorable
from semalign.data.loading.cache import DecodeProblems, ImageFiles, open_cached_images
from semalign.errors import SemAlignError, count_of, join_names
from semalign.utils.devices import to_device
from semalign.utils.log import logger

_MAX_GPU_FRACTION = 0.25  # of the free GPU memory that the pixels may take
_CHUNK = 512  # images that are copied to the GPU at once


@dataclass(frozen=True)
class StorageOptions:
    """Where decoded images are kept and how they are decoded.

    Attributes:
        device: The device that batches are loaded to.
        cache: DATASET.CACHE: True, False, or "auto" to cache on disk only if there is room.
        workers: The number of threads that decode.
    """

    device: torch.device
    cache: bool | str
    workers: int


class ImageStore:
    """The decoded pixels of a set of images, which `load` serves in batches.

    Each domain is a shard with a cache file of its own, so that runs with other targets and seeds can reuse it.

    Attributes:
        problems: The images that are unreadable or far outside the value range.
        device: The device that batches are loaded to.
    """

    def __init__(
        self, dataset: Dataset, items: Sequence[Item], preprocessing: Preprocessing, storage: StorageOptions
    ) -> None:
        self.problems = DecodeProblems()
        self.device = storage.device
        self._shards: list[Pixels | ImageFiles] = []
        self._locations: dict[str, tuple[int, int]] = {}  # (shard, row) by path
        self._resident: Tensor | None = None  # all shards concatenated on the GPU, after `keep_on_gpu`
        for shard, domain in enumerate(sorted({item.domain for item in items})):
            paths = sorted({item.path for item in items if item.domain == domain})
            files = ImageFiles(dataset, paths, preprocessing, storage.workers)
            pixels, problems = open_cached_images(files, storage.cache)
            self._shards.append(pixels)
            self.problems |= problems
            self._locations |= {path: (shard, row) for row, path in enumerate(paths)}
        self._shard_starts = np.cumsum([0, *(shard.shape[0] for shard in self._shards)])

    def __contains__(self, item: Item) -> bool:
        return item.path in self._locations

    def load(self, items: Sequence[Item]) -> Tensor:
        """Return the items' pixels on the device: uint8, (images, 3, height, width), in channels-last memory format."""
        shards, rows = np.array([self._locations[item.path] for item in items]).T
        if self._resident is not None:
            return self._resident[to_device(self.device, self._shard_starts[shards] + rows)].permute(0, 3, 1, 2)
        pixels = np.empty((len(items), *self._shards[0].shape[1:]), np.uint8)
        for shard in np.unique(shards):
            pixels[shards == shard] = self._shards[shard][rows[shards == shard]]
        return to_device(self.device, pixels).permute(0, 3, 1, 2)

    def keep_on_gpu(self) -> None:
        """Copy all pixels to the GPU if they are cached and there is room, so that a step transfers only indices."""
        cached = [shard for shard in self._shards if isinstance(shard, np.ndarray)]
        if self.device.type not in ("cuda", "xpu") or len(cached) < len(self._shards):
            return
        free, _ = torch.get_device_module(self.device).mem_get_info()
        if sum(shard.nbytes for shard in cached) <= _MAX_GPU_FRACTION * free:
            self._resident = self._moved(cached)

    def _moved(self, shards: Sequence[Pixels]) -> Tensor:
        """Return the shards concatenated on the device, as (images, height, width, 3)."""
        resident = torch.empty((self._shard_starts[-1], *shards[0].shape[1:]), dtype=torch.uint8, device=self.device)
        for start, shard in zip(self._shard_starts, shards, strict=False):
            for row in range(0, len(shard), _CHUNK):
                pixels = torch.from_numpy(np.array(shard[row : row + _CHUNK]))
                resident[start + row : start + row + len(pixels)] = pixels
        return resident


class DatasetImages:
    """A dataset's pixels, in one store for training and a separate one for evaluation.

    Args:
        dataset: The dataset to decode.
        preprocessing: The preprocessing for evaluation. Training images are always resized whole, without a crop.
        storage: The device and the cache settings.
        skip_unreadable: Whether unreadable images are skipped. Otherwise they raise a `SemAlignError`.
        for_training: If False, the training store stays empty.

    Attributes:
        train: The store of the training images. It never holds a target image.
        evaluation: The store of the validation and test images that `leakage.scorable` allows.
        dataset: The dataset without its unreadable images.
        out_of_range: The sorted paths of the images that are far outside the value range.
    """

    def __init__(
        self,
        dataset: Dataset,
        preprocessing: Preprocessing,
        storage: StorageOptions,
        *,
        skip_unreadable: bool,
        for_training: bool = True,
    ) -> None:
        evaluated = scorable(dataset)
        train_items = dataset.train if for_training else []
        self.train = ImageStore(dataset, train_items, replace(preprocessing, fit="whole"), storage)
        self.evaluation = ImageStore(dataset, evaluated.val + evaluated.test, preprocessing, storage)
        problems = self.train.problems | self.evaluation.problems
        self.dataset = drop_unreadable(dataset, problems, skip_unreadable=skip_unreadable)
        self.out_of_range = sorted(problems.out_of_range)


def drop_unreadable(dataset: Dataset, problems: DecodeProblems, *, skip_unreadable: bool) -> Dataset:
    """Log the decoding problems, and return the dataset without its unreadable images.

    Raises:
        SemAlignError: If an image is unreadable and `skip_unreadable` is False, or if a domain loses all its test
            images.
    """
    unreadable = problems.unreadable
    message = f"Cannot read {len(unreadable):,} of the images in {dataset.image_dir}: {_examples(unreadable)}."
    if unreadable and not skip_unreadable:
        raise SemAlignError(
            f"{message}\n`semalign check` lists all unreadable files. Repair them, or add DATASET.SKIP_UNREADABLE True."
        )
    readable = dataset.without(unreadable)
    if emptied := {item.domain for item in dataset.test} - {item.domain for item in readable.test}:
        raise SemAlignError(
            f"{message}\nThat leaves no image of {join_names(sorted(emptied))} to test on. Repair the files."
        )
    if unreadable:
        logger.warning(f"{message} Unreadable images are skipped.")
    if problems.out_of_range:
        logger.warning(
            f"The pixel values of {count_of(len(problems.out_of_range), 'image')} are far outside the model's range, "
            f"and will look dark or clipped to it: {_examples(problems.out_of_range)}."
        )
    return readable


def _examples(reasons: dict[str, str]) -> str:
    """List the first few paths, each with its reason."""
    return join_names(f"{path} ({reason})" for path, reason in sorted(reasons.items()))
