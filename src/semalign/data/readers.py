"""From DATASET.NAME to its reader."""

from yacs.config import CfgNode

from semalign.data.benchmarks import BENCHMARKS
from semalign.data.dataset import Dataset
from semalign.data.folder import read_folder
from semalign.errors import SemAlignError, unknown

READERS = {name: benchmark.read for name, benchmark in BENCHMARKS.items()} | {"SSDGFolder": read_folder}


def read_dataset(cfg: CfgNode) -> Dataset:
    name = cfg.DATASET.NAME
    if not name:
        raise SemAlignError("No dataset is named. Add --dataset-config-file, such as configs/datasets/ssdg_pacs.yaml.")
    if name not in READERS:
        raise unknown("dataset", name, READERS)
    if cfg.DATASET.TABLE and name in BENCHMARKS:
        raise SemAlignError(f"DATASET.TABLE is for SSDGFolder, not {name}. Use configs/datasets/folder.yaml.")
    return READERS[name](cfg)
