"""What may be scored: nothing that the model has learnt from, no copy of it, and nothing of the same group.

`separate` keeps such images out of training when a dataset is divided. `scorable` is the only source of the images
behind a figure, so whatever reader or history a dataset has, it passes here before it is scored.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from semalign.config.keys import EXACT
from semalign.data.dataset import NO_LABEL, Dataset, Duplicates, Item, SeenImages, Split, with_labels
from semalign.data.duplicates.identities import Identities, signatures_by_digest
from semalign.data.duplicates.search import match_duplicates
from semalign.data.request import DataRequest
from semalign.errors import join_names
from semalign.utils.files import json_digest
from semalign.utils.log import logger

Measure = Literal["target", "test", "held_out"]  # an unseen domain, the data's own test part, or held-out source images


def split_by_overlap(
    items: list[Item], others: Iterable[Item], identities: Identities
) -> tuple[list[Item], list[Item]]:
    """The items that share no cluster with any of the others, and those that do."""
    return _split_by(items, {identities.cluster(item.path) for item in others}, identities)


def _split_by(items: list[Item], clusters: Collection[str], identities: Identities) -> tuple[list[Item], list[Item]]:
    linked = [item for item in items if identities.cluster(item.path) in clusters]
    return [item for item in items if identities.cluster(item.path) not in clusters] if linked else items, linked


def drop_conflicting_labels(parts: list[list[Item]], identities: Identities) -> tuple[list[list[Item]], list[Item]]:
    """The parts without the labels of any image that they give two, and the items that had such a label."""
    labeled = with_labels(item for part in parts for item in part)
    label_of: dict[str, int] = {}
    disputed = {
        image for path, label, _ in labeled if label_of.setdefault(image := identities.image(path), label) != label
    }
    if not disputed:
        return parts, []
    settled = [[i._replace(label=NO_LABEL) if identities.image(i.path) in disputed else i for i in p] for p in parts]
    return settled, [item for item in labeled if identities.image(item.path) in disputed]


def remove_leaks(dataset: Dataset) -> Dataset:
    """Give each image one label, and leave out of the sources every copy of a target image and every group of one."""
    identities, split = dataset.identities, dataset.split
    sources, disputed = drop_conflicting_labels([split.labeled, split.unlabeled, dataset.val], identities)
    (target,), disputed_in_target = drop_conflicting_labels([dataset.test], identities)
    (labeled, unlabeled, val), leaked = zip(
        *(split_by_overlap(part, target, identities) for part in sources), strict=True
    )
    copies = Duplicates(of_target=[item for part in leaked for item in part], two_labels=disputed + disputed_in_target)
    split = Split(labeled, unlabeled, split.origin)
    return replace(dataset, split=split, val=with_labels(val), test=with_labels(target), duplicates=copies)


def without_hidden_labels(dataset: Dataset) -> Dataset:
    """The dataset as anything that learns or decides may see it. The labels that the split hides only ever score."""
    unlabeled = [Item(path, NO_LABEL, domain) for path, _, domain in dataset.split.unlabeled]
    return replace(dataset, split=replace(dataset.split, unlabeled=unlabeled))


def mark_seen_images(dataset: Dataset, seen: SeenImages, request: DataRequest) -> Dataset:
    """The dataset, knowing which of its files a stored model has learnt from, under whatever name or size."""
    digests, groups = set(seen.digests), dataset.identities.groups
    if digests and request.separate_copies != EXACT and not dataset.is_benchmark:
        scored = {i.path: dataset.digests[i.path] for i in dataset.val + dataset.test}
        new = {path: digest for path, digest in scored.items() if digest not in digests}
        digests.update(match_duplicates(signatures_by_digest(dataset.image_dir, new, request), seen.signatures()))
    paths = {path for path, digest in dataset.digests.items() if digest in digests or groups.get(path) in seen.groups}
    paths |= {path for path, names in dataset.identities.possible_groups.items() if seen.groups.intersection(names)}
    return replace(dataset, seen=dataset.seen | seen, seen_paths=dataset.seen_paths | paths)


@dataclass(frozen=True)
class ScorableImages:
    """The images that a model may be scored on."""

    val: list[Item]
    test: list[Item]
    measure: Measure  # which of them give the headline accuracy
    name: str  # of those, in words; if there are none, the reason
    not_scored: list[Item]  # the others of that part, which the model has learnt from
    overlap_unknown: bool  # The model has learnt from images that nothing lists, so these may be among them.

    @property
    def reported(self) -> list[Item]:
        return self.val if self.measure == "held_out" else self.test


def scorable(dataset: Dataset, test_split: str = "test") -> ScorableImages:
    """The held-out and the test images, less all that the model has learnt from. `test_split` is TEST.SPLIT."""
    identities = dataset.identities
    learnt = {identities.cluster(path) for path in (*dataset.seen_paths, *(item.path for item in dataset.train))}
    (val, seen_val), (test, seen_test) = (_split_by(part, learnt, identities) for part in (dataset.val, dataset.test))
    measure: Measure
    if dataset.test and test_split == "test":
        measure, seen = "target" if dataset.targets else "test", seen_test
        name = ", ".join(dataset.targets) or "the test images"
    else:
        measure, seen, name = "held_out", seen_val, "held-out source images"
    name = dataset.scored_name or name
    if measure == "held_out" and not dataset.val:
        name = "nothing: there is no target, and no class has enough labels to hold out DATASET.VAL_PERCENT of them"
    if seen:
        name += f", less {len(seen):,} that the model trained on"
    if not dataset.seen.is_complete:
        name += ", which may include training images: the overlap with them is unknown"
    return ScorableImages(val, test, measure, name, seen, not dataset.seen.is_complete)


def scored_on(dataset: Dataset, test_split: str) -> dict[str, Any]:
    """All that a finished model's scores depend on. A result stands for as long as this does."""
    images = scorable(dataset, test_split)
    parts = [image_contents(part, dataset) for part in (images.test, images.val)]
    return {"images": len(images.reported), "sha256": json_digest([parts, dataset.content])}


def image_contents(items: Iterable[Item], dataset: Dataset) -> list[tuple[str, int]]:
    """Each image's digest and label, in an order that does not depend on the files' names."""
    return sorted((dataset.digests[item.path], item.label) for item in items)


def kept_duplicates(items: Iterable[Item], dataset: Dataset) -> list[tuple[Item, Item]]:
    """Each of these with a training image of equal bytes. Only a benchmark, or SEPARATE_COPIES False, leaves any."""
    trained = {digest: item for item in dataset.train if (digest := dataset.digests[item.path])}
    return [(item, trained[dataset.digests[item.path]]) for item in items if dataset.digests[item.path] in trained]


def log_duplicates(dataset: Dataset) -> None:
    def paths(items: list[Item]) -> str:
        return f"{len(items):,} ({join_names((item.path for item in items), 3)})"

    copies, identities = dataset.duplicates, dataset.identities
    kind = "copies or group mates" if identities.groups else "copies"
    if copies.of_target:
        logger.warning(f"Source images left out of training, as {kind} of target images: {paths(copies.of_target)}.")
    if copies.of_held_out:
        logger.info(f"Source images left out, as {kind} of held-out images: {paths(copies.of_held_out)}.")
    if copies.two_labels:
        files = defaultdict(list)
        for item in copies.two_labels:
            files[identities.image(item.path)].append(item.path)
        named = join_names((" = ".join(each[:3]) for each in files.values()), 5)
        logger.warning(f"Images under two labels, which are taken as unlabeled: {len(files):,} ({named}).")
