"""SemAlign's datasets as Dassl datasets.

Importing this package registers each of them in Dassl's DATASET_REGISTRY, unless its name is taken.
"""

from dassl.data.datasets import DATASET_REGISTRY, DatasetBase, Datum
from yacs.config import CfgNode

from semalign.data.dataset import Item
from semalign.data.registry import BUILTIN_DATASETS, read_dataset
from semalign.setup.dassl_config import data_config


class SSDGDataset(DatasetBase):
    """The dataset that DATASET.NAME names, read and split by SemAlign, in the form that Dassl's trainers expect.

    `train_u` has only source images, never the target's. Without a target, `test` is the validation split.
    """

    def __init__(self, cfg: CfgNode) -> None:
        dataset = read_dataset(data_config(cfg))
        self.dataset_dir = str(dataset.image_dir)
        self.domains = sorted(dataset.sources + dataset.targets)
        names = dict(enumerate(dataset.class_names))

        def to_data(items: list[Item], domains: list[str]) -> list[Datum]:
            return [
                Datum(str(dataset.image_dir / path), label, domains.index(domain), names.get(label, ""))
                for path, label, domain in items
            ]

        labeled = to_data(dataset.split.labeled, dataset.sources)
        unlabeled = to_data(dataset.split.unlabeled, dataset.sources)
        val = to_data(dataset.val, dataset.sources)
        test = to_data(dataset.test, dataset.targets)
        if cfg.DATASET.ALL_AS_UNLABELED:
            unlabeled += labeled
        super().__init__(train_x=labeled, train_u=unlabeled, val=val, test=test or val)
        # Dassl counts the classes in train_x, which may lack one.
        self._num_classes = len(names)
        self._lab2cname = names
        self._classnames = dataset.class_names


for _name in BUILTIN_DATASETS:
    globals()[_name] = type(_name, (SSDGDataset,), {"__module__": __name__})
    if _name not in DATASET_REGISTRY.registered_names():
        DATASET_REGISTRY.register(globals()[_name])
