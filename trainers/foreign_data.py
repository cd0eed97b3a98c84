"""Anyone's registered Dassl dataset, as one of the library's."""

import os
from pathlib import Path

from dassl.data.datasets import DATASET_REGISTRY, Datum
from yacs.config import CfgNode

from semalign.data.dataset import Dataset, Item, Split, choose_domains
from semalign.data.names import ONE_DOMAIN
from semalign.data.readers import READERS, read_dataset, with_digests
from semalign.data.request import DataRequest
from semalign.data.splits import draw_split, labels_per_class
from semalign.engine.dassl_config import data_config
from semalign.errors import SemAlignError, first_line, unknown
from semalign.log import logger


def read_any_dataset(cfg: CfgNode) -> Dataset:
    """Our benchmarks come from our readers, even where another program registered the name first."""
    name = cfg.DATASET.NAME
    if name in READERS or not name:
        return read_dataset(data_config(cfg))
    if name not in DATASET_REGISTRY.registered_names():
        raise unknown("dataset", name, [*READERS, *DATASET_REGISTRY.registered_names()])
    kind = DATASET_REGISTRY.get(name)
    sources, targets = list(cfg.DATASET.SOURCE_DOMAINS), list(cfg.DATASET.TARGET_DOMAINS)
    if kind.domains:
        sources, targets = choose_domains(kind.domains, sources, targets)
    cfg = cfg.clone()
    cfg.defrost()
    cfg.DATASET.SOURCE_DOMAINS = sources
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
    folder = Path(os.path.commonpath([Path(datum.impath).absolute().parent for part in parts for datum in part]))

    def items(data: list[Datum], domains: list[str]) -> list[Item]:
        names = dict(enumerate(domains or [ONE_DOMAIN]))
        return [
            Item(Path(d.impath).absolute().relative_to(folder).as_posix(), d.label, names.get(d.domain, str(d.domain)))
            for d in data
        ]

    test = items(parts[3], targets)
    labeled, unlabeled, val = (_without(items(part, sources), test) for part in parts[:3])
    class_names = [foreign.lab2cname.get(label) or str(label) for label in range(foreign.num_classes)]
    sources = list(dict.fromkeys(item.domain for item in labeled + unlabeled))
    split, request = Split(labeled, unlabeled, "found"), DataRequest.from_config(data_config(cfg))
    if not unlabeled and 0 <= cfg.DATASET.NUM_LABELED < len(labeled):
        per_class = labels_per_class(cfg.DATASET.NUM_LABELED, len(sources), len(class_names))
        split = draw_split(sorted(labeled), class_names, per_class, request.seed)
    dataset = Dataset(folder, class_names, sources, targets, split, val, test)
    return with_digests(dataset, use_cache=bool(request.cache))


def _without(items: list[Item], test: list[Item]) -> list[Item]:
    tested = {item.path for item in test}
    kept = [item for item in items if item.path not in tested]
    if len(kept) < len(items):
        logger.warning(f"{len(items) - len(kept):,} source images are test images too, and are left out.")
    return kept
