"""The batch of each step: sampled, fetched and augmented."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from semalign.augment.views import View
from semalign.data.dataset import ONE_DOMAIN, Dataset, Item, with_labels
from semalign.data.loading.sampling import DomainSampler, balanced_steps
from semalign.data.loading.store import ImageStore
from semalign.errors import SemAlignError, join_names
from semalign.methods import Batch, Method
from semalign.utils.devices import to_device
from semalign.utils.log import logger
from semalign.utils.seeding import derive_seed

_POOLED_SCALE = 3  # the learning rates were chosen for a sum over three domains


@dataclass(frozen=True, kw_only=True)
class BatchRecipe:
    seed: int
    labeled_size: int
    unlabeled_size: int
    pools_sources: bool
    balances_classes: bool
    labeled_as_unlabeled_too: bool
    reveals_labels: bool
    weak: View
    strong: View


class Batches:
    def __init__(self, dataset: Dataset, store: ImageStore, method: Method, recipe: BatchRecipe) -> None:
        self._store, self._method, self._recipe = store, method, recipe
        self._numbers = {item: number for number, item in enumerate(dataset.train)}
        labeled, unlabeled = dataset.split.labeled, dataset.split.unlabeled
        if not labeled:
            raise SemAlignError("There is no labeled image to train on. Check the split and DATASET.NUM_LABELED.")
        if not unlabeled:
            logger.info("There are no unlabeled images, so the labeled ones serve as those too.")
        # Without unlabeled images of their own, that stream has labels to balance by, too.
        self._streams_with_labels = {"labeled"} if unlabeled else {"labeled", "unlabeled"}
        if recipe.labeled_as_unlabeled_too or not unlabeled:
            unlabeled = unlabeled + labeled
        if recipe.reveals_labels:
            labeled = labeled + with_labels(dataset.split.unlabeled)
        pooled = recipe.pools_sources or _must_pool(dataset.sources, labeled, unlabeled)
        self.groups = 1 if pooled else max(2, len(dataset.sources))  # with one source, upstream cuts a batch in two
        self._scale = _POOLED_SCALE if pooled else self.groups

        def by_domain(items: list[Item]) -> list[list[Item]]:
            return [items] if pooled else [[i for i in items if i.domain == name] for name in dataset.sources]

        self.labeled = self._sampler(by_domain(labeled), recipe.labeled_size, least=2)  # BatchNorm needs two
        self.unlabeled = self._sampler(by_domain(unlabeled), recipe.unlabeled_size, least=1)

    def pass_steps(self, count_iter: str) -> int:
        """Steps in a pass of the stream that TRAIN.COUNT_ITER names."""
        steps = {"train_x": len(self.labeled), "train_u": len(self.unlabeled)}
        return steps.get(count_iter, min(steps.values()))

    def of_epoch(self, epoch: int, steps: range, skipped: int = 0) -> Iterator[tuple[Batch, Tensor]]:
        """The batches of these steps, which follow the epoch's `skipped` first ones.

        Each comes with its unlabeled images' true labels, which are for the statistics alone.
        """
        labeled = self._stream(self.labeled, "labeled", epoch)
        unlabeled = self._stream(self.unlabeled, "unlabeled", epoch)
        drawn = zip(labeled, unlabeled if self._method.uses_unlabeled else itertools.repeat([]), strict=False)
        for step, (x, u) in zip(steps, itertools.islice(drawn, skipped, None), strict=False):
            groups = [first + rest for first, rest in zip(self._in_groups(x), self._in_groups(u), strict=True)]
            originals = self._store.load([item for group in groups for item in group])
            yield self._batch(x, groups, self._views(originals, step), step), self._labels(u)

    def labeled_pass(self, epoch: int, step: int) -> Iterator[Batch]:
        for items in self.labeled.one_pass(random.Random(derive_seed(self._recipe.seed, epoch, "labeled pass"))):
            yield self._batch(items, self._in_groups(items), {"plain": self._store.load(items)}, step)

    def _sampler(self, domains: list[list[Item]], batch_size: int, least: int) -> DomainSampler[Item]:
        if (share := batch_size // self.groups) < least:
            raise SemAlignError(
                f"A batch of {batch_size} is too small to share among {self.groups} groups. "
                f"Raise its BATCH_SIZE to {least * self.groups}, or set DATALOADER.TRAIN_X.SAMPLER RandomSampler."
            )
        if batch_size % self.groups:
            logger.info(f"A batch of {batch_size} does not divide by {self.groups}; each domain gives {share}.")
        return DomainSampler(domains, share * self.groups // len(domains))

    def _stream(self, sampler: DomainSampler[Item], name: str, epoch: int) -> Iterator[list[Item]]:
        rng = random.Random(derive_seed(self._recipe.seed, epoch, name))
        if not (self._recipe.balances_classes and name in self._streams_with_labels):
            return sampler.endless(rng)
        streams = [balanced_steps(_by_class(domain), sampler.share, rng) for domain in sampler.domains]
        return ([item for share in shares for item in share] for shares in zip(*streams, strict=True))

    def _views(self, originals: Tensor, step: int) -> dict[str, Tensor]:
        def rng(purpose: str) -> np.random.Generator:
            return np.random.default_rng(derive_seed(self._recipe.seed, step, purpose))

        wanted = self._method.views
        views = {"plain": originals} if "plain" in wanted else {}
        if "weak" in wanted:
            views["weak"] = self._recipe.weak.draw(originals, rng("weak"))
        if "strong" in wanted:
            changed = self._method.before_strong_view(originals, rng("method"))
            views["strong"] = self._recipe.strong.draw(changed, rng("strong"))
        return views

    def _in_groups(self, items: list[Item]) -> list[list[Item]]:
        share = len(items) // self.groups
        return [items[group * share : (group + 1) * share] for group in range(self.groups)]

    def _on_device(self, rows: list[list[int]]) -> Tensor:
        return to_device(self._store.device, np.array(rows, np.int64))

    def _labels(self, items: list[Item]) -> Tensor:
        return self._on_device([[item.label for item in group] for group in self._in_groups(items)])

    def _batch(self, labeled: list[Item], groups: list[list[Item]], views: dict[str, Tensor], step: int) -> Batch:
        grouped = {name: view.unflatten(0, (self.groups, -1)) for name, view in views.items()}
        indices = self._on_device([[self._numbers[item] for item in group] for group in groups])
        return Batch(self._labels(labeled), self._scale, indices=indices, step=step, **grouped)


def _by_class(items: Sequence[Item]) -> list[list[Item]]:
    classes: dict[int, list[Item]] = {}
    for item in items:
        classes.setdefault(item.label, []).append(item)
    return list(classes.values())


def _must_pool(sources: Sequence[str], labeled: list[Item], unlabeled: list[Item]) -> bool:
    with_both = {item.domain for item in labeled} & {item.domain for item in unlabeled}
    if lacking := [name for name in sources if name not in with_both]:
        logger.info(f"Batches pool the sources, because {join_names(lacking)} lacks labeled or unlabeled images.")
    return bool(lacking) or list(sources) == [ONE_DOMAIN]
