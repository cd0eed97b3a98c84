"""The Dassl plugin's datasets. Importing this registers those whose names are still free."""

from dassl.data.datasets import DATASET_REGISTRY, DatasetBase, Datum
from yacs.config import CfgNode

from semalign.data.dataset import Item
from semalign.data.registry import BUILTIN_DATASETS, read_dataset
from semalign.setup.dassl_config import data_config


class SSDGDataset(DatasetBase):
    """The library's reader and split, as Dassl's trainers expect them. No target image is in `train_u`."""

    def __init__(self, cfg: CfgNode) -> None:
        dataset = read_dataset(data_config(cfg))
        self.dataset_dir = str(dataset.image_dir)
        self.domains = sorted(dataset.sources + dataset.targets)
        names = dict(enumerate(dataset.class_names))

        def data(items: list[Item], domains: list[str]) -> list[Datum]:
            return [
                Datum(str(dataset.image_dir / path), label, domains.index(domain), names.get(label, ""))
                for path, label, domain in items
            ]

        labeled, val = data(dataset.split.labeled, dataset.sources), data(dataset.val, dataset.sources)
        unlabeled = data(dataset.split.unlabeled, dataset.sources)
        if cfg.DATASET.ALL_AS_UNLABELED:
            unlabeled += labeled
        super().__init__(train_x=labeled, train_u=unlabeled, val=val, test=data(dataset.test, dataset.targets) or val)
        # Dassl counts the classes in train_x, which may lack one.
        self._num_classes, self._lab2cname, self._classnames = len(names), names, dataset.class_names


for _name in BUILTIN_DATASETS:
    globals()[_name] = type(_name, (SSDGDataset,), {"__module__": __name__})
    if _name not in DATASET_REGISTRY.registered_names():
        DATASET_REGISTRY.register(globals()[_name])
