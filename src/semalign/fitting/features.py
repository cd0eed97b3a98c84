"""A frozen backbone's features. Each picture goes through it once, whatever its name or folder."""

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
from semalign.models.backbone import DTYPES, Backbone
from semalign.setup.build import build_backbone
from semalign.utils.devices import check_precision, choose_device, to_device
from semalign.utils.files import json_digest
from semalign.utils.log import logger
from semalign.utils.seeding import seed_everything

_CPU_BATCH, _GPU_BATCH = 8, 128  # a CPU is fastest while a batch stays in its cache
_BETWEEN_SAVES = 16  # batches


def feature_precision(device: torch.device, setting: str) -> str:
    """For TRAIN.PRECISION. With no gradients to lose, auto is bf16 wherever that is native."""
    if setting != AUTO:
        check_precision(device, setting)
        return setting
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


def build_feature_extractor(cfg: Config, value_range: ValueRange) -> "FeatureExtractor":
    seed_everything(0)  # for a backbone that is not pretrained
    storage = StorageOptions(choose_device(cfg.USE_CUDA), cfg.DATASET.CACHE, cfg.DATALOADER.NUM_WORKERS)
    preprocessing = Preprocessing(cfg.INPUT.SIZE, cfg.INPUT.FIT, value_range, cfg.INPUT.INTERPOLATION)
    return FeatureExtractor(build_backbone(cfg), preprocessing, storage)


class FeatureExtractor:
    def __init__(self, backbone: Backbone, preprocessing: Preprocessing, storage: StorageOptions) -> None:
        self.backbone, self.preprocessing = backbone.to(storage.device).eval(), preprocessing
        self.problems = DecodeProblems()
        self.device, self._storage = storage.device, storage
        self.batch_size = _CPU_BATCH if self.device.type == "cpu" else _GPU_BATCH
        weights = hashlib.sha256()
        for tensor in backbone.state_dict().values():
            weights.update(tensor.cpu().contiguous().numpy())
        self._model = [weights.hexdigest(), asdict(backbone.spec), astuple(preprocessing)]

    def of(self, dataset: Dataset, items: Sequence[Item], precision: str = "fp32") -> Tensor:
        """A row for each item, on the CPU. That of an unreadable image is zero, and `problems` names it."""
        key = json_digest([*self._model, dataset.is_benchmark, precision])
        cache = ContentCache("features", key, is_on=bool(self._storage.cache))
        rows_of: dict[str, list[int]] = {}
        for row, item in enumerate(items):
            rows_of.setdefault(dataset.digests[item.path] or item.path, []).append(row)
        features = np.zeros((len(items), self.backbone.width), np.float32)
        width = features.itemsize * self.backbone.width

        def place(picture: str, entry: bytes) -> None:
            """An entry is the features, then any remark on the image's range."""
            rows = rows_of.pop(picture)
            features[rows] = np.frombuffer(entry[:width], np.float32)
            if remark := entry[width:].decode():
                self.problems.out_of_range.update({items[row].path: remark for row in rows})

        for digest, entry in cache.read(list(rows_of)):
            place(digest, entry)
        if rows_of:
            logger.info(f"Computing the features of {len(rows_of):,} images, in {precision}")
        paths = [items[rows[0]].path for rows in rows_of.values()]
        for entries in self._compute(ImageFiles(dataset, paths, self.preprocessing, self._storage.workers), precision):
            cache.write(entries)
            for digest, entry in entries.items():
                place(digest, entry)
        for first, *copies in rows_of.values():
            unreadable = self.problems.unreadable
            unreadable.update({items[row].path: unreadable[items[first].path] for row in copies})
        return torch.from_numpy(features)

    def _compute(self, files: ImageFiles, precision: str) -> Iterator[dict[str, bytes]]:
        """By digest, a few batches at a time, so that a stopped command loses little."""
        decoded = zip(files.paths, files.scan(self.problems, "FeatureExtractor"), strict=True)
        readable = (each for each in decoded if each[0] not in self.problems.unreadable)
        entries: dict[str, bytes] = {}
        while batch := list(itertools.islice(readable, self.batch_size)):
            paths, pixels = zip(*batch, strict=True)
            for path, row in zip(paths, self.forward(np.stack(pixels), precision), strict=True):
                entries[files.dataset.digests[path]] = row.tobytes() + self.problems.out_of_range.get(path, "").encode()
            if len(entries) >= self.batch_size * _BETWEEN_SAVES:
                yield entries
                entries = {}
        yield entries

    @torch.inference_mode()
    def forward(self, pixels: Pixels, precision: str) -> NDArray[np.float32]:
        device, dtype = self.device, DTYPES[precision]
        with torch.autocast(device.type, dtype) if dtype else nullcontext():
            return self.backbone(to_device(device, pixels).permute(0, 3, 1, 2)).float().cpu().numpy()
