"""Building each training step's batch: sampling its images, loading them, and augmenting them into views.

A batch consists of groups. A group is one BatchNorm batch, with its labeled images first. There is one group for each
source domain, or a single group if the sources are pooled.
"""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from semalign.augment.views import View
from semalign.data.dataset import ONE_DOMAIN, Dataset, Item, with_labels
from semalign.data.loading.sampling import DomainSampler, class_balanced_batches
from semalign.data.loading.store import ImageStore
from semalign.errors import SemAlignError, count_of, join_names
from semalign.methods import Batch, Method
from semalign.utils.devices import to_device
from semalign.utils.log import logger
from semalign.utils.seeding import derive_seed

_POOLED_LOSS_SCALE = 3  # The learning rates were chosen for a loss that is summed over three domains.


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    """The settings that decide how batches are sampled and augmented.

    Attributes:
        seed: The run's seed.
        labeled_size: The number of labeled images in a batch, over all its groups.
        unlabeled_size: The number of unlabeled images in a batch, over all its groups.
        pool_sources: Whether all the source domains form one group.
        balance_classes: Whether every class is sampled equally often.
        labeled_as_unlabeled: Whether the labeled images are also sampled as unlabeled ones.
        use_hidden_labels: Whether to train on the labels that the split hides too, as a fully supervised reference.
        weak: The weak augmentation.
        strong: The strong augmentation.
    """

    seed: int
    labeled_size: int
    unlabeled_size: int
    pool_sources: bool
    balance_classes: bool
    labeled_as_unlabeled: bool
    use_hidden_labels: bool
    weak: View
    strong: View


class Batches:
    """The batches of a run. Each is a function of the seed and the step, so a resumed run gets the same ones.

    Args:
        dataset: The dataset, whose split gives the labeled and the unlabeled images.
        store: The decoded training images.
        method: The method, which says which views it needs and whether it uses unlabeled images.
        options: How to sample and augment.

    Attributes:
        groups: The number of groups in each batch.
        labeled: The sampler of labeled images.
        unlabeled: The sampler of unlabeled images.

    Raises:
        SemAlignError: If there are no labeled images, or if a batch is too small for its groups.
    """

    def __init__(self, dataset: Dataset, store: ImageStore, method: Method, options: BatchOptions) -> None:
        self._store = store
        self._method = method
        self._options = options
        self._index_of = {item: index for index, item in enumerate(dataset.train)}
        labeled, unlabeled = dataset.split.labeled, dataset.split.unlabeled
        if not labeled:
            raise SemAlignError("There is no labeled image to train on. Check the split and DATASET.NUM_LABELED.")
        if not unlabeled:
            logger.info("There are no unlabeled images, so the labeled images are also used as the unlabeled ones.")
        # In that case the unlabeled stream has labels too, and can be class-balanced.
        self._streams_with_labels = {"labeled"} if unlabeled else {"labeled", "unlabeled"}
        if options.labeled_as_unlabeled or not unlabeled:
            unlabeled = unlabeled + labeled
        if options.use_hidden_labels:
            labeled = labeled + with_labels(dataset.split.unlabeled)
        is_pooled = options.pool_sources or _must_pool(dataset.sources, labeled, unlabeled)
        # With a single source domain, the official code cuts a batch in two.
        self.groups = 1 if is_pooled else max(2, len(dataset.sources))
        self._loss_scale = _POOLED_LOSS_SCALE if is_pooled else self.groups

        def by_domain(items: list[Item]) -> list[list[Item]]:
            if is_pooled:
                return [items]
            return [[item for item in items if item.domain == name] for name in dataset.sources]

        self.labeled = self._sampler(by_domain(labeled), options.labeled_size, min_per_group=2)  # BatchNorm needs two
        self.unlabeled = self._sampler(by_domain(unlabeled), options.unlabeled_size, min_per_group=1)

    def steps_per_pass(self, count_iter: str) -> int:
        """Return the number of steps in one pass over the stream that `count_iter`, or TRAIN.COUNT_ITER, names."""
        steps = {"train_x": len(self.labeled), "train_u": len(self.unlabeled)}
        return steps.get(count_iter, min(steps.values()))

    def for_epoch(self, epoch: int, steps: range, skipped: int = 0) -> Iterator[tuple[Batch, Tensor]]:
        """Yield the batches of one epoch.

        Args:
            epoch: The epoch, counted from 0.
            steps: The steps to yield a batch for, counted from the start of the run.
            skipped: How many of the epoch's steps come before those, as when a run resumes within an epoch.

        Yields:
            The batch, and the true labels of its unlabeled images, (groups, unlabeled images). Those labels are only
            for the logged metrics: the method never sees them.
        """
        labeled_stream = self._stream(self.labeled, "labeled", epoch)
        unlabeled_stream = self._stream(self.unlabeled, "unlabeled", epoch)
        if not self._method.uses_unlabeled:
            unlabeled_stream = itertools.repeat([])
        sampled = itertools.islice(zip(labeled_stream, unlabeled_stream, strict=False), skipped, None)
        for step, (labeled, unlabeled) in zip(steps, sampled, strict=False):
            pairs = zip(self._split_into_groups(labeled), self._split_into_groups(unlabeled), strict=True)
            groups = [group_labeled + group_unlabeled for group_labeled, group_unlabeled in pairs]
            images = self._store.load([item for group in groups for item in group])
            yield self._batch(labeled, groups, self._views(images, step), step), self._labels(unlabeled)

    def labeled_pass(self, epoch: int, step: int) -> Iterator[Batch]:
        """Yield one pass over the labeled images, with only the plain view, for `Method.before_epoch`."""
        for items in self.labeled.one_pass(random.Random(derive_seed(self._options.seed, epoch, "labeled pass"))):
            yield self._batch(items, self._split_into_groups(items), {"plain": self._store.load(items)}, step)

    def _sampler(self, domains: list[list[Item]], batch_size: int, min_per_group: int) -> DomainSampler[Item]:
        per_group = batch_size // self.groups
        if per_group < min_per_group:
            can_pool = self.groups > 1 and not self._method.needs_domains
            raise SemAlignError(
                f"A batch of {count_of(batch_size, 'image')} is too small for {count_of(self.groups, 'group')}. "
                f"Raise its BATCH_SIZE to {min_per_group * self.groups}"
                + (", or set DATALOADER.TRAIN_X.SAMPLER RandomSampler." if can_pool else ".")
            )
        if batch_size % self.groups:
            logger.info(
                f"A batch of {batch_size} images does not divide evenly into {self.groups} groups, "
                f"so each group gets {per_group}."
            )
        return DomainSampler(domains, per_group * self.groups // len(domains))

    def _stream(self, sampler: DomainSampler[Item], name: str, epoch: int) -> Iterator[list[Item]]:
        """Return an endless iterator over each step's items. `name`, "labeled" or "unlabeled", feeds the seed."""
        rng = random.Random(derive_seed(self._options.seed, epoch, name))
        if not (self._options.balance_classes and name in self._streams_with_labels):
            return sampler.endless(rng)
        streams = [class_balanced_batches(_by_class(domain), sampler.per_domain, rng) for domain in sampler.domains]
        return ([item for items in per_domain for item in items] for per_domain in zip(*streams, strict=True))

    def _views(self, images: Tensor, step: int) -> dict[str, Tensor]:
        """Return the views that the method asks for, each uint8 (images, 3, height, width) like `images`."""

        def rng(purpose: str) -> np.random.Generator:
            return np.random.default_rng(derive_seed(self._options.seed, step, purpose))

        wanted = self._method.views
        views = {"plain": images} if "plain" in wanted else {}
        if "weak" in wanted:
            views["weak"] = self._options.weak.draw(images, rng("weak"))
        if "strong" in wanted:
            prepared = self._method.before_strong_view(images, rng("method"))
            views["strong"] = self._options.strong.draw(prepared, rng("strong"))
        return views

    def _split_into_groups(self, items: list[Item]) -> list[list[Item]]:
        size = len(items) // self.groups
        return [items[group * size : (group + 1) * size] for group in range(self.groups)]

    def _to_tensor(self, rows: list[list[int]]) -> Tensor:
        return to_device(self._store.device, np.array(rows, np.int64))

    def _labels(self, items: list[Item]) -> Tensor:
        return self._to_tensor([[item.label for item in group] for group in self._split_into_groups(items)])

    def _batch(self, labeled: list[Item], groups: list[list[Item]], views: dict[str, Tensor], step: int) -> Batch:
        grouped = {name: view.unflatten(0, (self.groups, -1)) for name, view in views.items()}
        indices = self._to_tensor([[self._index_of[item] for item in group] for group in groups])
        return Batch(self._labels(labeled), self._loss_scale, indices=indices, step=step, **grouped)


def _by_class(items: Sequence[Item]) -> list[list[Item]]:
    classes: dict[int, list[Item]] = {}
    for item in items:
        classes.setdefault(item.label, []).append(item)
    return list(classes.values())


def _must_pool(sources: Sequence[str], labeled: list[Item], unlabeled: list[Item]) -> bool:
    """Return whether the images have no domains, or some source lacks the labeled or unlabeled images for a group."""
    with_both = {item.domain for item in labeled} & {item.domain for item in unlabeled}
    if lacking := [name for name in sources if name not in with_both]:
        logger.info(
            f"Batches pool the source domains, as labeled or unlabeled images are missing in {join_names(lacking)}."
        )
    return bool(lacking) or list(sources) == [ONE_DOMAIN]
