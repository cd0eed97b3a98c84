"""Dividing what a reader has found into labeled, unlabeled, held-out and test images. A benchmark comes divided.

Which labeled source images are kept out of training, to be scored.
"""

import hashlib
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from semalign.config.keys import FOLDER
from semalign.data import leakage
from semalign.data.dataset import NO_LABEL, Dataset, Item, Split, UnsplitDataset, with_labels
from semalign.data.duplicates.identities import Identities
from semalign.data.request import DataRequest
from semalign.data.splits import (
    draw_split,
    labels_per_class,
    read_split,
    split_name,
    store_split,
    warn_about_missing_classes,
)
from semalign.errors import SemAlignError, join_names
from semalign.utils.log import logger

_FEWEST_TO_SPARE_ONE = 4  # distinct images of a class


def partition_dataset(found: UnsplitDataset, request: DataRequest) -> Dataset:
    """No cluster of the result lies on two sides: in training, among the held-out images, or in the target."""
    dataset = found.dataset
    if request.uses_legacy_split:  # so it gets the split that it began with; `leakage.scorable` still sees all links
        files = dataset.digests if request.separate_copies else {}
        dataset = replace(dataset, identities=Identities(files, files))
    dataset = leakage.remove_leaks(dataset)
    _check_sides(dataset, found.dataset, request)

    # Labels that were added later join once the split is drawn, so that none of them is held out or hidden.
    added = {item.path: item for item in with_labels(dataset.split.labeled) if item.path in found.relabeled}
    pool = [i._replace(label=NO_LABEL) if i.path in found.newly_labeled else i for i in dataset.split.labeled]
    dataset = replace(dataset, split=replace(dataset.split, labeled=pool))
    dataset = _split_folder(dataset, found, request) if request.name == FOLDER else _split_other(dataset, request)
    leakage.log_duplicates(dataset)
    joining = [added[item.path] for item in dataset.split.unlabeled if item.path in added]
    unlabeled = [item for item in dataset.split.unlabeled if item.path not in added]
    split = Split(dataset.split.labeled + joining, unlabeled, dataset.split.origin)
    return replace(dataset, split=split, added_labels=len(joining), identities=found.dataset.identities)


def _check_sides(dataset: Dataset, found: Dataset, request: DataRequest) -> None:
    classes, classes_found = ({item.label for item in with_labels(each.split.labeled)} for each in (dataset, found))
    if len(classes) < 2 and (request.needs_labels or (dataset.duplicates.of_target and len(classes_found) >= 2)):
        message = f"The sources in {dataset.image_dir} need labeled images of two classes or more"
        if leaked := len(dataset.duplicates.of_target):
            message += f", besides the {leaked:,} that are copies of target images"
            if dataset.identities.groups:
                message += (
                    " or share a group with one.\nIf each domain numbers its own groups, give those distinct names"
                )
        raise SemAlignError(f"{message}.")
    if dataset.targets and not dataset.test:
        raise SemAlignError(
            f"The target {join_names(dataset.targets)} has no labeled image to test on. Leave out --target-domains."
        )
    if unscored := len(found.test) - len(dataset.test):
        logger.info(f"Test images without a label, which are neither trained on nor scored: {unscored:,}.")
    warn_about_missing_classes(dataset.split.labeled + dataset.test, dataset.class_names)


def _holding_out(dataset: Dataset, val: list[Item]) -> Dataset:
    """The dataset with these images held out, and with nothing of their clusters in training."""
    held, split = set(val), dataset.split
    (labeled, linked), (unlabeled, more) = (
        leakage.split_by_overlap([item for item in part if item not in held], val, dataset.identities)
        for part in (split.labeled, split.unlabeled)
    )
    copies = replace(dataset.duplicates, of_held_out=linked + more)
    return replace(dataset, split=Split(labeled, unlabeled, split.origin), val=val, duplicates=copies)


def _with_every_label(split: Split) -> Split:
    unlabeled = split.unlabeled + [item for item in split.labeled if item.label == NO_LABEL]
    return Split(with_labels(split.labeled), unlabeled, "found")


def _split_other(dataset: Dataset, request: DataRequest) -> Dataset:
    """One of Dassl's datasets has its own held-out images. If it has no unlabeled ones, NUM_LABELED hides labels."""
    dataset = _holding_out(dataset, dataset.val)
    pool = dataset.split.labeled
    if dataset.split.unlabeled or not 0 <= request.num_labeled < len(pool):
        return replace(dataset, split=_with_every_label(dataset.split))
    per_class = labels_per_class(request.num_labeled, len(dataset.sources), len(dataset.class_names))
    return replace(dataset, split=draw_split(sorted(pool), dataset.class_names, per_class, request.seed))


def _split_folder(dataset: Dataset, found: UnsplitDataset, request: DataRequest) -> Dataset:
    """Hold images out, unless the data names its own, and hide all but DATASET.NUM_LABELED of the other labels."""
    hides_labels = request.num_labeled >= 0
    labeled_domains = len({item.domain for item in with_labels(dataset.train)})
    if hides_labels and not labeled_domains:
        raise SemAlignError(
            f"The sources in {dataset.image_dir} have no labels to draw from. Ask for no number of them."
        )
    per_class = labels_per_class(request.num_labeled, labeled_domains, len(dataset.class_names)) if hides_labels else 1
    # Stored only on request: a file left among the images would hide those added later.
    name = split_name(found.domains, dataset.sources, dataset.targets, request.num_labeled, request.seed)
    file = Path(request.split_dir).expanduser().absolute() / name if request.split_dir and hides_labels else None
    if file and file.exists():
        given_val = set(found.dataset.val)
        listed = dataset.train + [item for item in dataset.duplicates.of_target if item not in given_val]
        stored = read_split(file, listed, dataset.targets, {item.path for item in dataset.duplicates.two_labels})
        return _with_stored_split(dataset, stored, request.val_percent)

    val = dataset.val or choose_validation_images(
        dataset.train,
        dataset.identities,
        request.val_percent,
        keep=per_class,
        every_class=request.val_every_class,
        needs_score=not dataset.test,
    )
    dataset = _holding_out(dataset, val)
    if not hides_labels:
        return replace(dataset, split=_with_every_label(dataset.split))
    split = draw_split(
        dataset.train, dataset.class_names, per_class, request.seed, allow_short=not request.needs_labels
    )
    if file:
        store_split(file, split)
    return replace(dataset, split=split)


def _with_stored_split(dataset: Dataset, stored: Split, val_share: float) -> Dataset:
    """The file decides what is trained on, copies of the target aside. The labeled images that it omits are scored."""
    allowed, identities = set(dataset.train), dataset.identities
    labeled, unlabeled = ([item for item in part if item in allowed] for part in (stored.labeled, stored.unlabeled))
    split = replace(_with_every_label(Split(labeled, unlabeled, "")), origin=stored.origin)
    used = {*labeled, *unlabeled}
    omitted = dataset.val or [item for item in with_labels(dataset.train) if item not in used and val_share]
    unseen, linked = leakage.split_by_overlap(omitted, used, identities)
    val = list({identities.image(item.path): item for item in unseen}.values())
    copies = replace(dataset.duplicates, of_held_out=linked + sorted(set(unseen) - set(val)))
    return replace(dataset, split=split, val=val, duplicates=copies)


def choose_validation_images(
    pool: list[Item], identities: Identities, share: float, *, keep: int, every_class: bool, needs_score: bool
) -> list[Item]:
    """A share of each domain's classes, rounded down: the same images for every seed.

    A cluster leaves training whole, and each of its images is held out once. `keep` images stay in each domain's class.
    With `every_class`, a class that rounds to none gives its share of all its images, and at least one: if any other
    class is scored, or if the run `needs_score` and some class can give a whole image.
    """
    labeled = with_labels(pool)
    files: defaultdict[str, list[Item]] = defaultdict(list)  # by cluster
    distinct: defaultdict[str, dict[str, Item]] = defaultdict(dict)  # by cluster, the first file of each image
    cells: defaultdict[tuple[str, int], list[Item]] = defaultdict(list)
    classes: defaultdict[int, list[Item]] = defaultdict(list)
    for item in sorted(labeled, key=lambda item: hashlib.sha256(item.path.encode(errors="surrogateescape")).digest()):
        cluster = identities.cluster(item.path)
        files[cluster].append(item)
        if distinct[cluster].setdefault(identities.image(item.path), item) is item:
            cells[item.domain, item.label].append(item)
            classes[item.label].append(item)
    left = Counter((item.domain, item.label) for item in labeled)
    held: set[Item] = set()

    def take(candidates: list[Item], count: int) -> None:
        count -= sum(item in held for item in candidates)
        sizes = Counter(identities.cluster(item.path) for item in candidates if item not in held)
        for cluster, size in sizes.items():
            if count <= 0:
                return
            leaving = Counter((item.domain, item.label) for item in files[cluster])
            is_too_large = size > max(1, len(candidates) / 2)  # as a patient with most of a class is
            if not is_too_large and all(left[cell] - number >= keep for cell, number in leaving.items()):
                left.subtract(leaving)
                held.update(distinct[cluster].values())
                count -= size

    def share_of(items: list[Item]) -> int:
        return int(len(items) * share + 1e-9)

    for items in cells.values():
        take(items, share_of(items))
    if every_class and (held or (needs_score and any(map(share_of, classes.values())))):
        scored = {item.label for item in held}
        for label, items in classes.items():
            if label not in scored and len(items) >= _FEWEST_TO_SPARE_ONE:
                take(items, max(1, share_of(items)))
    return [item for item in labeled if item in held]
