"""The entry point for reading a dataset: pick the reader for DATASET.NAME, then split what it finds."""

from collections.abc import Callable
from dataclasses import replace

from semalign.config.config import Config
from semalign.config.keys import FOLDER, SHARED_OPTIONS
from semalign.data.benchmarks import BENCHMARKS
from semalign.data.dataset import Dataset, UnsplitDataset
from semalign.data.digests import file_digests
from semalign.data.duplicates.identities import find_identities
from semalign.data.folder.reader import count_class_domain_pairs, read_folder
from semalign.data.imbalance_and_noise import add_imbalance_and_label_noise
from semalign.data.partition import partition_dataset
from semalign.data.request import DataRequest
from semalign.data.splits import leave_domains_out
from semalign.errors import SemAlignError, unknown_name

Reader = Callable[[Config], Dataset]  # takes the whole config, because one of Dassl's datasets may read any key

BUILTIN_DATASETS = (*BENCHMARKS, FOLDER)


def read_dataset(cfg: Config, read_other: Reader | None = None) -> Dataset:
    """Read the dataset that DATASET.NAME names, and divide it into labeled, unlabeled, validation and test images.

    Args:
        cfg: The run's config.
        read_other: The reader for a name that is not in `BUILTIN_DATASETS`, such as one in Dassl's registry.

    Raises:
        SemAlignError: If the name is unknown, a setting does not apply to this dataset, or the files cannot be split
            as the config asks.
    """
    request = DataRequest.from_config(cfg)
    name = request.name
    if not name:
        raise SemAlignError("No dataset is named. Give a folder of images as ROOT, or a benchmark with --dataset pacs.")
    for key, option in SHARED_OPTIONS.items():
        if option.for_folders and name != FOLDER and cfg[key] not in (option.default, ""):
            raise SemAlignError(f"{key} is for {FOLDER}, not {name}. Leave it out, or use --dataset folder.")
    if name in BENCHMARKS:
        if request.separate_copies:
            raise SemAlignError(f"The protocol of {name} keeps duplicate images. Leave out DATASET.SEPARATE_COPIES.")
        dataset = _with_digests(BENCHMARKS[name].read(request), request)
    elif name == FOLDER:
        dataset = partition_dataset(read_folder(request), request)
    elif read_other:
        found = _with_digests(read_other(cfg), request)
        identities = find_identities(found.image_dir, found.digests, {}, request)
        dataset = partition_dataset(UnsplitDataset(replace(found, identities=identities)), request)
    else:
        raise unknown_name("dataset", name, BUILTIN_DATASETS)
    return add_imbalance_and_label_noise(dataset, request.long_tail, request.wrong_labels, request.seed)


def total_labels(cfg: Config, per_class: int) -> int:
    """Return the DATASET.NUM_LABELED that gives `per_class` labels to each class of each source domain."""
    if per_class < 1:
        raise SemAlignError(f"The number of labels per class must be 1 or more, not {per_class}.")
    request = DataRequest.from_config(cfg)
    if benchmark := BENCHMARKS.get(request.name):
        sources, _ = leave_domains_out(benchmark.domains, request.source_domains, request.target_domains)
        return per_class * benchmark.num_classes * len(sources)
    return per_class * count_class_domain_pairs(request)


def _with_digests(dataset: Dataset, request: DataRequest) -> Dataset:
    paths = (item.path for item in dataset.train + dataset.val + dataset.test)
    return replace(dataset, digests=file_digests(dataset.image_dir, paths, use_cache=bool(request.cache)))
