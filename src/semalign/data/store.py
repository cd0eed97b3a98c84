"""Pixels by item, on the training device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from semalign.data.cache import Findings, ImageFiles, open_rows
from semalign.data.dataset import Dataset, Item
from semalign.data.preprocessing import Pixels, Preprocessing
from semalign.devices import sent_to

_GPU_SHARE = 0.25  # of the free memory, that the pixels may take
_CHUNK = 512  # images in memory on their way there


@dataclass(frozen=True)
class Storage:
    device: torch.device
    cache: bool | str  # as DATASET.CACHE
    workers: int  # threads that decode


class ImageStore:
    """One cache file for each domain, so that runs with other targets and seeds share them."""

    def __init__(self, dataset: Dataset, items: Sequence[Item], preprocessing: Preprocessing, storage: Storage) -> None:
        self.findings = Findings()
        self.device = storage.device
        self._shards: list[Pixels | ImageFiles] = []
        self._places: dict[str, tuple[int, int]] = {}
        self._resident: Tensor | None = None
        for shard, domain in enumerate(sorted({item.domain for item in items})):
            paths = sorted({item.path for item in items if item.domain == domain})
            files = ImageFiles(dataset, paths, preprocessing, storage.workers)
            rows, findings = open_rows(files, storage.cache)
            self._shards.append(rows)
            self.findings |= findings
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
            return self._resident[sent_to(self.device, self._starts[shards] + rows)].permute(0, 3, 1, 2)
        pixels = np.empty((len(items), *self._shards[0].shape[1:]), np.uint8)
        for shard in np.unique(shards):
            pixels[shards == shard] = self._shards[shard][rows[shards == shard]]
        return sent_to(self.device, pixels).permute(0, 3, 1, 2)
