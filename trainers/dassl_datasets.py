"""Reading any dataset in Dassl's registry as a SemAlign `Dataset`."""

import os
from collections import defaultdict
from pathlib import Path

from dassl.data.datasets import DATASET_REGISTRY, Datum
from yacs.config import CfgNode

from semalign.config.config import Config
from semalign.data.dataset import ONE_DOMAIN, Dataset, Item, Split
from semalign.data.registry import BUILTIN_DATASETS, read_dataset
from semalign.data.splits import leave_domains_out
from semalign.errors import SemAlignError, first_line, unknown_name
from semalign.utils.log import logger


def read_any_dataset(cfg: Config, dassl_cfg: CfgNode) -> Dataset:
    """Read the dataset that DATASET.NAME names, whether it is SemAlign's or is registered with Dassl.

    SemAlign's datasets always use its own readers, even if another program has registered the same name.

    Args:
        cfg: SemAlign's config, whose data settings apply in either case.
        dassl_cfg: The yacs config from which a Dassl dataset's class takes its other settings.

    Raises:
        SemAlignError: If the name is unknown, or if the dataset cannot be read.
    """
    return read_dataset(cfg, lambda _: _read_registered(cfg, dassl_cfg))


def _read_registered(cfg: Config, dassl_cfg: CfgNode) -> Dataset:
    name = cfg.DATASET.NAME
    if name not in DATASET_REGISTRY.registered_names():
        raise unknown_name("dataset", name, [*BUILTIN_DATASETS, *DATASET_REGISTRY.registered_names()])
    dataset_class = DATASET_REGISTRY.get(name)
    sources, targets = list(cfg.DATASET.SOURCE_DOMAINS), list(cfg.DATASET.TARGET_DOMAINS)
    if dataset_class.domains:
        sources, targets = leave_domains_out(dataset_class.domains, sources, targets)
    merged = dassl_cfg.clone()
    merged.defrost()
    merged.DATASET.update({key: value for key, value in cfg.DATASET.items() if key in merged.DATASET})
    merged.DATASET.SOURCE_DOMAINS, merged.DATASET.TARGET_DOMAINS = sources, targets
    try:
        loaded = dataset_class(merged)
    except (AssertionError, OSError, ValueError) as error:
        raise SemAlignError(
            f"Dassl's dataset {name} did not load: {first_line(error)}. Check --root and the domains."
        ) from error

    train_x, train_u, val, test = loaded.train_x, loaded.train_u or [], loaded.val or [], loaded.test or []
    if dataset_class.__module__.startswith("dassl.data.datasets.da."):
        logger.warning(f"{name} is a domain-adaptation dataset. Its train_u is the target domain, so it is left out.")
        train_u = []
    splits = [train_x, train_u, val, test]
    _refuse_shifted_labels(name, splits)
    folder = Path(os.path.commonpath([Path(datum.impath).absolute().parent for split in splits for datum in split]))

    def to_items(data: list[Datum], domains: list[str]) -> list[Item]:
        domain_names = dict(enumerate(domains or [ONE_DOMAIN]))
        return [
            Item(
                Path(datum.impath).absolute().relative_to(folder).as_posix(),
                datum.label,
                domain_names.get(datum.domain, str(datum.domain)),
            )
            for datum in data
        ]

    labeled, unlabeled = to_items(train_x, sources), to_items(train_u, sources)
    class_names = [loaded.lab2cname.get(label) or str(label) for label in range(loaded.num_classes)]
    found_sources = list(dict.fromkeys(item.domain for item in labeled + unlabeled))
    split = Split(labeled, unlabeled, "found")
    return Dataset(folder, class_names, found_sources, targets, split, to_items(val, sources), to_items(test, targets))


def _refuse_shifted_labels(name: str, splits: list[list[Datum]]) -> None:
    """Refuse a dataset in which a class has different labels in different domains or splits.

    Dassl's datasets number the class folders of each domain separately, so a missing folder shifts the later labels.
    """
    # For each class name, its labels in each (split, domain).
    labels: dict[str, dict[tuple[int, int], set[int]]] = defaultdict(lambda: defaultdict(set))
    for split_index, split in enumerate(splits):
        for datum in split:
            labels[datum.classname][split_index, datum.domain].add(datum.label)
    for class_name, by_split_and_domain in labels.items():
        if class_name and not set.intersection(*by_split_and_domain.values()):
            raise SemAlignError(
                f"Dassl's dataset {name} gives the class {class_name!r} different labels in different domains.\n"
                "Give every domain a folder for each class, even an empty one."
            )
