"""A dataset's images, decoded and checked before anything trains on them."""

import torch
from yacs.config import CfgNode

from semalign.data.dataset import Dataset
from semalign.data.store import ImageStore
from semalign.errors import SemAlignError
from semalign.log import logger


class DatasetPixels:
    """The stores of training and of evaluation images. The target is only ever in the second."""

    def __init__(self, dataset: Dataset, cfg: CfgNode, device: torch.device, *, for_training: bool = True) -> None:
        self.train = ImageStore(dataset.image_dir, dataset.train if for_training else [], "stretch", cfg, device)
        self.evaluation = ImageStore(dataset.image_dir, dataset.val + dataset.test, "crop", cfg, device)
        unreadable = self.train.unreadable | self.evaluation.unreadable
        listing = "; ".join(f"{path} ({reason})" for path, reason in sorted(unreadable.items()))
        message = f"Cannot read {len(unreadable)} of the images in {dataset.image_dir}: {listing}."
        if unreadable and not cfg.DATASET.SKIP_UNREADABLE:
            raise SemAlignError(f"{message}\nRepair them, or leave them out with DATASET.SKIP_UNREADABLE True.")
        if unreadable:
            logger.warning(f"{message} They are left out.")
        self.dataset = dataset.without(unreadable)
