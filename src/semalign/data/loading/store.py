"""Pixels by item, on the training device.

A dataset's images, decoded and checked before anything trains on them.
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
from semalign.errors import SemAlignError, join_names
from semalign.utils.devices import to_device
from semalign.utils.log import logger

_GPU_SHARE = 0.25  # of the free memory, that the pixels may take
_CHUNK = 512  # images in memory on their way there


@dataclass(frozen=True)
class StorageOptions:
    device: torch.device
    cache: bool | str  # as DATASET.CACHE
    workers: int  # threads that decode


class ImageStore:
    """One cache file for each domain, so that runs with other targets and seeds share them."""

    def __init__(
        self, dataset: Dataset, items: Sequence[Item], preprocessing: Preprocessing, storage: StorageOptions
    ) -> None:
        self.problems = DecodeProblems()
        self.device = storage.device
        self._shards: list[Pixels | ImageFiles] = []
        self._places: dict[str, tuple[int, int]] = {}
        self._resident: Tensor | None = None
        for shard, domain in enumerate(sorted({item.domain for item in items})):
            paths = sorted({item.path for item in items if item.domain == domain})
            files = ImageFiles(dataset, paths, preprocessing, storage.workers)
            rows, problems = open_cached_images(files, storage.cache)
            self._shards.append(rows)
            self.problems |= problems
            self._places |= {path: (shard, row) for row, path in enumerate(paths)}
        self._starts = np.cumsum([0, *(shard.shape[0] for shard in self._shards)])

    def __contains__(self, item: Item) -> bool:
        return item.path in self._places

    def keep_on_gpu(self) -> None:
        """Move all pixels to the GPU if there is room, so that a step sends it indices only."""
        cached = [shard for shard in self._shards if isinstance(shard, np.ndarray)]
        if self.device.type not in ("cuda", "xpu") or len(cached) < len(self._shards):
            return
        free, _ = torch.get_device_module(self.device).mem_get_info()
        if sum(shard.nbytes for shard in cached) <= _GPU_SHARE * free:
            self._resident = self._moved(cached)

    def _moved(self, shards: Sequence[Pixels]) -> Tensor:
        resident = torch.empty((self._starts[-1], *shards[0].shape[1:]), dtype=torch.uint8, device=self.device)
        for start, shard in zip(self._starts, shards, strict=False):
            for row in range(0, len(shard), _CHUNK):
                pixels = torch.from_numpy(np.array(shard[row : row + _CHUNK]))
                resident[start + row : start + row + len(pixels)] = pixels
        return resident

    def load(self, items: Sequence[Item]) -> Tensor:
        """uint8, (images, 3, height, width), channels last in memory."""
        shards, rows = np.array([self._places[item.path] for item in items]).T
        if self._resident is not None:
            return self._resident[to_device(self.device, self._starts[shards] + rows)].permute(0, 3, 1, 2)
        pixels = np.empty((len(items), *self._shards[0].shape[1:]), np.uint8)
        for shard in np.unique(shards):
            pixels[shards == shard] = self._shards[shard][rows[shards == shard]]
        return to_device(self.device, pixels).permute(0, 3, 1, 2)


class DatasetImages:
    """The stores of training and of evaluation images. The target is only ever in the second, and that
    holds only what may be scored.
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
        whole, scored = replace(preprocessing, fit="whole"), scorable(dataset)
        self.train = ImageStore(dataset, dataset.train if for_training else [], whole, storage)
        self.evaluation = ImageStore(dataset, scored.val + scored.test, preprocessing, storage)
        problems = self.train.problems | self.evaluation.problems
        self.dataset = drop_unreadable(dataset, problems, skip_unreadable=skip_unreadable)
        self.out_of_range = sorted(problems.out_of_range)


def drop_unreadable(dataset: Dataset, problems: DecodeProblems, *, skip_unreadable: bool) -> Dataset:
    """Says what decoding found, and refuses what cannot be passed over."""
    unreadable = problems.unreadable
    message = f"Cannot read {len(unreadable):,} of the images in {dataset.image_dir}: {_examples(unreadable)}."
    if unreadable and not skip_unreadable:
        raise SemAlignError(f"{message}\n`semalign check` lists all. Repair them, or add DATASET.SKIP_UNREADABLE True.")
    readable = dataset.without(unreadable)
    if emptied := {item.domain for item in dataset.test} - {item.domain for item in readable.test}:
        raise SemAlignError(
            f"{message}\nThat leaves no image of {join_names(sorted(emptied))} to test on. Repair them."
        )
    if unreadable:
        logger.warning(f"{message} They are left out.")
    if problems.out_of_range:
        logger.warning(
            f"Images far outside the model's range, which it sees as dark or clipped: {len(problems.out_of_range):,}. "
            f"{_examples(problems.out_of_range)}."
        )
    return readable


def _examples(reasons: dict[str, str]) -> str:
    return join_names(f"{path} ({reason})" for path, reason in sorted(reasons.items()))
