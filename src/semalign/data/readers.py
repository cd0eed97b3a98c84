"""From DATASET.NAME to its reader."""

from collections.abc import Callable
from dataclasses import replace

from yacs.config import CfgNode

from semalign.config.option import AUTO
from semalign.data.benchmarks import BENCHMARKS
from semalign.data.dataset import Dataset, choose_domains
from semalign.data.digests import file_digests
from semalign.data.folder import cells_of, read_folder
from semalign.data.hardships import with_hardships
from semalign.data.names import FOLDER
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError, unknown

Reader = Callable[[CfgNode], Dataset]  # of the whole config, for one of Dassl's datasets may read any key

READERS = {name: benchmark.read for name, benchmark in BENCHMARKS.items()} | {FOLDER: read_folder}
_FOLDER_KEYS = ("TABLE", "COLUMNS", "MORE_LABELS", "CLASSES", "LAYOUT", "SUFFIXES", "LITERAL_LABELS", "SEPARATE_COPIES")


def read_dataset(cfg: CfgNode) -> Dataset:
    name = cfg.DATASET.NAME
    if not name:
        raise SemAlignError("No dataset is named. Add --dataset-config-file, such as configs/datasets/ssdg_pacs.yaml.")
    if name not in READERS:
        raise unknown("dataset", name, READERS)
    for key in _FOLDER_KEYS if name in BENCHMARKS else ():
        if cfg.DATASET[key] not in ("", AUTO, (), False):
            raise SemAlignError(f"DATASET.{key} is for {FOLDER}, not {name}. Use configs/datasets/folder.yaml.")
    request = DataRequest.from_config(cfg)
    dataset = with_hardships(READERS[name](request), request.long_tail, request.wrong_labels, request.seed)
    return dataset if dataset.digests else with_digests(dataset, use_cache=bool(cfg.DATASET.CACHE))


def labels_in_all(cfg: CfgNode, per_class: int) -> int:
    """The DATASET.NUM_LABELED that gives each class of each source so many."""
    if per_class < 1:
        raise SemAlignError(f"The labels for each class must be 1 or more, not {per_class}.")
    request = DataRequest.from_config(cfg)
    if benchmark := BENCHMARKS.get(request.name):
        sources, _ = choose_domains(benchmark.domains, request.source_domains, request.target_domains)
        return per_class * benchmark.num_classes * len(sources)
    return per_class * cells_of(request)


def with_digests(dataset: Dataset, *, use_cache: bool) -> Dataset:
    paths = (item.path for item in dataset.train + dataset.val + dataset.test)
    return replace(dataset, digests=file_digests(dataset.image_dir, paths, use_cache=use_cache))
