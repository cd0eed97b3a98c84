"""Anyone's registered Dassl dataset, as one of the library's."""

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


def read_any_dataset(ours: Config, theirs: CfgNode) -> Dataset:
    """Our datasets come from our readers, even where another program registered the name first.

    Any other is built by its class from `theirs`, a config of Dassl's, with the data settings of `ours`.
    """
    return read_dataset(ours, lambda _: _read_registered(ours, theirs))


def _read_registered(ours: Config, theirs: CfgNode) -> Dataset:
    name = ours.DATASET.NAME
    if name not in DATASET_REGISTRY.registered_names():
        raise unknown_name("dataset", name, [*BUILTIN_DATASETS, *DATASET_REGISTRY.registered_names()])
    kind = DATASET_REGISTRY.get(name)
    sources, targets = list(ours.DATASET.SOURCE_DOMAINS), list(ours.DATASET.TARGET_DOMAINS)
    if kind.domains:
        sources, targets = leave_domains_out(kind.domains, sources, targets)
    cfg = theirs.clone()
    cfg.defrost()
    cfg.DATASET.update({key: value for key, value in ours.DATASET.items() if key in cfg.DATASET})
    cfg.DATASET.SOURCE_DOMAINS, cfg.DATASET.TARGET_DOMAINS = sources, targets
    try:
        foreign = kind(cfg)
    except (AssertionError, OSError, ValueError) as error:
        raise SemAlignError(
            f"Dassl's dataset {name} did not load: {first_line(error)}. Check --root and the domains."
        ) from error

    unlabeled = foreign.train_u or []
    if kind.__module__.startswith("dassl.data.datasets.da."):
        logger.warning(f"{name} is for domain adaptation: its train_u is the target, so it is left out.")
        unlabeled = []
    parts = [foreign.train_x, unlabeled, foreign.val or [], foreign.test or []]
    _refuse_shifted_labels(name, parts)
    folder = Path(os.path.commonpath([Path(datum.impath).absolute().parent for part in parts for datum in part]))

    def items(data: list[Datum], domains: list[str]) -> list[Item]:
        names = dict(enumerate(domains or [ONE_DOMAIN]))
        return [
            Item(Path(d.impath).absolute().relative_to(folder).as_posix(), d.label, names.get(d.domain, str(d.domain)))
            for d in data
        ]

    labeled, unlabeled, val = (items(part, sources) for part in parts[:3])
    class_names = [foreign.lab2cname.get(label) or str(label) for label in range(foreign.num_classes)]
    found = list(dict.fromkeys(item.domain for item in labeled + unlabeled))
    return Dataset(
        folder, class_names, found, targets, Split(labeled, unlabeled, "found"), val, items(parts[3], targets)
    )


def _refuse_shifted_labels(name: str, parts: list[list[Datum]]) -> None:
    """Dassl's datasets number the class folders of each domain anew, so a missing folder shifts the later labels."""
    labels: dict[str, dict[tuple[int, int], set[int]]] = defaultdict(lambda: defaultdict(set))
    for number, part in enumerate(parts):
        for datum in part:
            labels[datum.classname][number, datum.domain].add(datum.label)
    for class_name, by_place in labels.items():
        if class_name and not set.intersection(*by_place.values()):
            raise SemAlignError(
                f"Dassl's dataset {name} gives the class {class_name!r} other labels in one domain than in another.\n"
                "Give every domain a folder for each class, if only an empty one."
            )
