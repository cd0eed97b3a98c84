"""From DATASET.NAME to its reader."""

from collections.abc import Callable
from dataclasses import replace

from yacs.config import CfgNode

from semalign.config.option import AUTO
from semalign.data.benchmarks import BENCHMARKS
from semalign.data.dataset import Dataset
from semalign.data.digests import file_digests
from semalign.data.folder import read_folder
from semalign.data.names import FOLDER
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError, unknown

Reader = Callable[[CfgNode], Dataset]  # of the whole config, for one of Dassl's datasets may read any key

READERS = {name: benchmark.read for name, benchmark in BENCHMARKS.items()} | {FOLDER: read_folder}
_FOLDER_KEYS = ("TABLE", "COLUMNS", "LAYOUT", "SUFFIXES", "LITERAL_LABELS", "SEPARATE_COPIES")


def read_dataset(cfg: CfgNode) -> Dataset:
    name = cfg.DATASET.NAME
    if not name:
        raise SemAlignError("No dataset is named. Add --dataset-config-file, such as configs/datasets/ssdg_pacs.yaml.")
    if name not in READERS:
        raise unknown("dataset", name, READERS)
    for key in _FOLDER_KEYS if name in BENCHMARKS else ():
        if cfg.DATASET[key] not in ("", AUTO, (), False):
            raise SemAlignError(f"DATASET.{key} is for {FOLDER}, not {name}. Use configs/datasets/folder.yaml.")
    dataset = READERS[name](DataRequest.from_config(cfg))
    return dataset if dataset.digests else with_digests(dataset, use_cache=bool(cfg.DATASET.CACHE))


def with_digests(dataset: Dataset, *, use_cache: bool) -> Dataset:
    paths = (item.path for item in dataset.train + dataset.val + dataset.test)
    return replace(dataset, digests=file_digests(dataset.image_dir, paths, use_cache=use_cache))
