"""The batches of each epoch: sampled, fetched and augmented."""

import random
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from yacs.config import CfgNode

from semalign.augment.views import draw_view
from semalign.data.dataset import Dataset, Item
from semalign.data.names import ONE_DOMAIN
from semalign.data.sampling import DomainSampler, balanced_steps
from semalign.data.store import ImageStore
from semalign.engine.runtime import stream_seed
from semalign.errors import SemAlignError, some
from semalign.log import logger
from semalign.methods import Batch, Method

_POOLED_SCALE = 3  # the learning rates were chosen for a sum over three domains


class Batches:
    def __init__(self, dataset: Dataset, store: ImageStore, cfg: CfgNode, device: torch.device) -> None:
        self._store, self._cfg, self._device = store, cfg, device
        labeled, unlabeled = dataset.split.labeled, dataset.split.unlabeled
        if not labeled:
            raise SemAlignError("There is no labeled image to train on. Check the split and DATASET.NUM_LABELED.")
        if not unlabeled:
            logger.info("There are no unlabeled images, so the labeled ones serve as those too.")
        if cfg.DATASET.ALL_AS_UNLABELED or not unlabeled:
            unlabeled = unlabeled + labeled
        pooled = cfg.DATALOADER.TRAIN_X.SAMPLER == "RandomSampler" or _must_pool(dataset.sources, labeled, unlabeled)
        # Without unlabeled images of their own, that stream has labels to balance by, too.
        self._balanced = {"labeled", *([] if dataset.split.unlabeled else ["unlabeled"])}
        # With one source, upstream cuts each batch in two.
        self._groups = 1 if pooled else max(2, len(dataset.sources))
        self._scale = _POOLED_SCALE if pooled else self._groups

        def sampler(items: list[Item], batch_size: int, least: int) -> DomainSampler[Item]:
            domains = [items] if pooled else [[i for i in items if i.domain == name] for name in dataset.sources]
            if (share := batch_size // self._groups) < least:
                raise SemAlignError(
                    f"A batch of {batch_size} is too small to share among {self._groups} groups. "
                    f"Raise its BATCH_SIZE to {least * self._groups}, or set DATALOADER.TRAIN_X.SAMPLER RandomSampler."
                )
            if batch_size % self._groups:
                logger.info(f"A batch of {batch_size} does not divide by {self._groups}; each domain gives {share}.")
            return DomainSampler(domains, share * self._groups // len(domains))

        loader = cfg.DATALOADER
        self.labeled = sampler(labeled, loader.TRAIN_X.BATCH_SIZE, least=2)  # BatchNorm needs two
        self.unlabeled = sampler(
            unlabeled, (loader.TRAIN_X if loader.TRAIN_U.SAME_AS_X else loader.TRAIN_U).BATCH_SIZE, 1
        )

    def __len__(self) -> int:
        steps = {"train_x": len(self.labeled), "train_u": len(self.unlabeled)}
        return self._cfg.TRAIN.EPOCH_STEPS or steps.get(self._cfg.TRAIN.COUNT_ITER, min(steps.values()))

    def of_epoch(self, epoch: int, method: Method) -> Iterator[tuple[Batch, Tensor]]:
        """Batches without end, each with its unlabeled images' true labels, which are for the statistics alone."""
        cfg = self._cfg
        labeled = self._stream(self.labeled, "labeled", epoch)
        unlabeled = self._stream(self.unlabeled, "unlabeled", epoch)
        rngs = {
            name: np.random.default_rng(stream_seed(cfg.SEED, epoch, name)) for name in ("weak", "strong", "method")
        }
        while True:
            x, u = next(labeled), next(unlabeled) if method.uses_unlabeled else []
            originals = self._store.load(
                [item for pair in zip(self._split(x), self._split(u), strict=True) for part in pair for item in part]
            )
            views = {"plain": originals} if "plain" in method.views else {}
            if "weak" in method.views:
                views["weak"] = draw_view(originals, cfg.INPUT.TRANSFORMS, cfg.INPUT, rngs["weak"])
            if "strong" in method.views:
                changed = method.before_strong_view(originals, rngs["method"])
                views["strong"] = draw_view(changed, method.settings.STRONG_TRANSFORMS, cfg.INPUT, rngs["strong"])
            yield self._batch(x, views), self._labels(u)

    def labeled_pass(self, epoch: int) -> Iterator[Batch]:
        for items in self.labeled.one_pass(random.Random(stream_seed(self._cfg.SEED, epoch, "labeled pass"))):
            yield self._batch(items, {"plain": self._store.load(items)})

    def _stream(self, sampler: DomainSampler[Item], name: str, epoch: int) -> Iterator[list[Item]]:
        rng = random.Random(stream_seed(self._cfg.SEED, epoch, name))
        if not (self._cfg.DATALOADER.TRAIN_X.BALANCED and name in self._balanced):
            return sampler.endless(rng)
        streams = [balanced_steps(_by_class(domain), sampler.share, rng) for domain in sampler.domains]
        return ([item for share in shares for item in share] for shares in zip(*streams, strict=True))

    def _split(self, items: list[Item]) -> list[list[Item]]:
        share = len(items) // self._groups
        return [items[group * share : (group + 1) * share] for group in range(self._groups)]

    def _labels(self, items: list[Item]) -> Tensor:
        labels = torch.tensor([[item.label for item in group] for group in self._split(items)], dtype=torch.long)
        return labels.to(self._device, non_blocking=True)

    def _batch(self, labeled: list[Item], views: dict[str, Tensor]) -> Batch:
        grouped = {name: view.unflatten(0, (self._groups, -1)) for name, view in views.items()}
        return Batch(self._labels(labeled), self._scale, **grouped)


def _by_class(items: Sequence[Item]) -> list[list[Item]]:
    classes: dict[int, list[Item]] = {}
    for item in items:
        classes.setdefault(item.label, []).append(item)
    return list(classes.values())


def _must_pool(sources: Sequence[str], labeled: list[Item], unlabeled: list[Item]) -> bool:
    with_both = {item.domain for item in labeled} & {item.domain for item in unlabeled}
    if lacking := [name for name in sources if name not in with_both]:
        logger.info(f"Batches pool the sources, because {some(lacking)} lacks labeled or unlabeled images.")
    return bool(lacking) or list(sources) == [ONE_DOMAIN]
