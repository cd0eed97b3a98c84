"""Feature extraction with a frozen backbone.

Features are cached by the content of the image file, so renaming or moving an image costs no second forward pass.
"""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, astuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from semalign.config.config import Config
from semalign.config.option import AUTO
from semalign.data.content_cache import ContentCache
from semalign.data.dataset import Dataset, Item
from semalign.data.images.bit_depth import ValueRange
from semalign.data.images.preprocessing import Pixels, Preprocessing
from semalign.data.loading.cache import DecodeProblems, ImageFiles
from semalign.data.loading.store import StorageOptions
from semalign.errors import count_of
from semalign.models.backbone import DTYPES, Backbone
from semalign.setup.build import build_backbone
from semalign.utils.devices import check_precision, choose_device, to_device
from semalign.utils.files import json_digest
from semalign.utils.log import logger
from semalign.utils.seeding import seed_everything

_CPU_BATCH_SIZE = 8  # a CPU is fastest while a batch fits in its cache
_GPU_BATCH_SIZE = 128
_BATCHES_PER_CACHE_WRITE = 16


def build_feature_extractor(cfg: Config, value_range: ValueRange) -> "FeatureExtractor":
    """Build the extractor for a config's backbone, preprocessing and device.

    Args:
        cfg: The config of a fit or of a training run.
        value_range: The (min, max) pixel values of high-bit-depth images that state no bit depth, or () for none.
    """
    seed_everything(0)  # so that a backbone that is not pretrained always gets the same random weights
    storage = StorageOptions(choose_device(cfg.USE_CUDA), cfg.DATASET.CACHE, cfg.DATALOADER.NUM_WORKERS)
    preprocessing = Preprocessing(cfg.INPUT.SIZE, cfg.INPUT.FIT, value_range, cfg.INPUT.INTERPOLATION)
    return FeatureExtractor(build_backbone(cfg), preprocessing, storage)


def feature_precision(device: torch.device, setting: str) -> str:
    """Return the precision in which to extract features, given the value of TRAIN.PRECISION.

    There are no gradients to lose, so `auto` means bf16 on any device that supports it natively, and fp32 on others.
    """
    if setting != AUTO:
        check_precision(device, setting)
        return setting
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


class FeatureExtractor:
    """Computes the features of image files with a frozen backbone, and caches them on disk.

    Attributes:
        problems: The unreadable and the out-of-range images among all those that it was asked for.
        batch_size: The number of images in a forward pass.
    """

    def __init__(self, backbone: Backbone, preprocessing: Preprocessing, storage: StorageOptions) -> None:
        self.backbone = backbone.to(storage.device).eval()
        self.preprocessing = preprocessing
        self.problems = DecodeProblems()
        self.device = storage.device
        self.batch_size = _CPU_BATCH_SIZE if self.device.type == "cpu" else _GPU_BATCH_SIZE
        self._storage = storage
        weights_hash = hashlib.sha256()
        for tensor in backbone.state_dict().values():
            weights_hash.update(tensor.cpu().contiguous().numpy())
        self._model_key = [weights_hash.hexdigest(), asdict(backbone.spec), astuple(preprocessing)]

    def extract(self, dataset: Dataset, items: Sequence[Item], precision: str = "fp32") -> Tensor:
        """Return the features of some images of a dataset, computing only those that are not cached.

        Returns:
            A float32 tensor on the CPU, of shape (items, width), not normalised. An unreadable image has a row of
            zeros, and is listed in `problems`.
        """
        key = json_digest([*self._model_key, dataset.is_benchmark, precision])
        cache = ContentCache("features", key, is_on=bool(self._storage.cache))
        pending: dict[str, list[int]] = {}  # the rows that still lack features, by the digest of their file
        for row, item in enumerate(items):
            pending.setdefault(dataset.digests[item.path] or item.path, []).append(row)
        features = np.zeros((len(items), self.backbone.width), np.float32)
        row_bytes = features.itemsize * self.backbone.width

        def fill_rows(digest: str, entry: bytes) -> None:
            """Unpack a cache entry: the features, followed by the warning, if any, that the image is out of range."""
            rows = pending.pop(digest)
            features[rows] = np.frombuffer(entry[:row_bytes], np.float32)
            if warning := entry[row_bytes:].decode():
                self.problems.out_of_range.update({items[row].path: warning for row in rows})

        for digest, entry in cache.read(list(pending)):
            fill_rows(digest, entry)
        if pending:
            logger.info(f"Computing the features of {count_of(len(pending), 'image')}, in {precision}")
        paths = [items[rows[0]].path for rows in pending.values()]
        for entries in self._compute(ImageFiles(dataset, paths, self.preprocessing, self._storage.workers), precision):
            cache.write(entries)
            for digest, entry in entries.items():
                fill_rows(digest, entry)
        # What is still pending is unreadable. Only one file of each digest was tried, so list its duplicates too.
        unreadable = self.problems.unreadable
        for first, *duplicates in pending.values():
            unreadable.update({items[row].path: unreadable[items[first].path] for row in duplicates})
        return torch.from_numpy(features)

    @torch.inference_mode()
    def forward(self, pixels: Pixels, precision: str) -> NDArray[np.float32]:
        """Run the backbone on pixels of shape (images, H, W, 3), and return features of shape (images, width)."""
        device, dtype = self.device, DTYPES[precision]
        with torch.autocast(device.type, dtype) if dtype else nullcontext():
            return self.backbone(to_device(device, pixels).permute(0, 3, 1, 2)).float().cpu().numpy()

    def _compute(self, files: ImageFiles, precision: str) -> Iterator[dict[str, bytes]]:
        """Yield cache entries by digest, a few batches at a time, so that an interrupted command loses little work."""
        decoded = zip(files.paths, files.scan(self.problems, "Features"), strict=True)
        readable = ((path, pixels) for path, pixels in decoded if path not in self.problems.unreadable)
        entries: dict[str, bytes] = {}
        while batch := list(itertools.islice(readable, self.batch_size)):
            paths, pixels = zip(*batch, strict=True)
            for path, row in zip(paths, self.forward(np.stack(pixels), precision), strict=True):
                entries[files.dataset.digests[path]] = row.tobytes() + self.problems.out_of_range.get(path, "").encode()
            if len(entries) >= self.batch_size * _BATCHES_PER_CACHE_WRITE:
                yield entries
                entries = {}
        yield entries
