"""Divide a dataset into labeled, unlabeled, validation and test images, without leakage between them.

This covers folder datasets and Dassl's datasets; a benchmark comes with its own splits. The validation images are
chosen here, and `splits.py` draws the labeled/unlabeled split.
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
    split_file_name,
    store_split,
    warn_about_missing_classes,
)
from semalign.errors import SemAlignError, count_of, join_names
from semalign.utils.log import logger

_MIN_IMAGES_TO_HOLD_OUT = 4  # distinct images that a class needs before DATASET.VAL_EVERY_CLASS takes one


def partition_dataset(found: UnsplitDataset, request: DataRequest) -> Dataset:
    """Split the images that a reader found.

    An image, its duplicates and the rest of its group end up in only one of training, validation and test.

    Args:
        found: The reader's result.
        request: The dataset settings, such as the number of labels, the validation fraction and the seed.

    Raises:
        SemAlignError: If the sources have too few labels, or the target has none.
    """
    dataset = found.dataset
    if request.uses_legacy_split:
        # The run must get the split that it began with, which linked only files with equal bytes. The full identities
        # are restored below, so `leakage.scorable` still sees every link.
        digests = dataset.digests if request.separate_copies else {}
        dataset = replace(dataset, identities=Identities(digests, digests))
    dataset = leakage.remove_leaks(dataset)
    _check_enough_labels(dataset, found.dataset, request)

    # Labels from DATASET.MORE_LABELS are added after the split is drawn, so that none of them is held out or hidden.
    relabeled = {item.path: item for item in with_labels(dataset.split.labeled) if item.path in found.relabeled}
    pool = [
        item._replace(label=NO_LABEL) if item.path in found.newly_labeled else item for item in dataset.split.labeled
    ]
    dataset = replace(dataset, split=replace(dataset.split, labeled=pool))
    if request.name == FOLDER:
        dataset = _split_folder_dataset(dataset, found, request)
    else:
        dataset = _split_dassl_dataset(dataset, request)
    leakage.log_duplicates(dataset)
    added = [relabeled[item.path] for item in dataset.split.unlabeled if item.path in relabeled]
    unlabeled = [item for item in dataset.split.unlabeled if item.path not in relabeled]
    split = Split(dataset.split.labeled + added, unlabeled, dataset.split.origin)
    return replace(dataset, split=split, added_labels=len(added), identities=found.dataset.identities)


def choose_validation_images(
    pool: list[Item], identities: Identities, fraction: float, *, min_train: int, every_class: bool, needs_score: bool
) -> list[Item]:
    """Choose a stratified validation set. It depends on a hash of the paths, so it is the same for every seed.

    A cluster of duplicates and group members is held out as a whole, with one file for each distinct image.

    Args:
        pool: The training images. Only those with a label are candidates.
        identities: The duplicates and groups among them.
        fraction: The fraction to hold out of each class in each domain. The count is rounded down.
        min_train: The number of images of each class in each domain that must stay in training.
        every_class: Whether a class whose counts all round to 0 gives `fraction` of its images across all domains
            instead, and at least one. This applies only if some other class has a validation image, or as
            `needs_score` says.
        needs_score: Whether the run has no test images. Then `every_class` also applies if `fraction` of any class,
            across all domains, comes to a whole image.

    Returns:
        The validation images, in the order of `pool`.
    """
    labeled = with_labels(pool)
    cluster_files: defaultdict[str, list[Item]] = defaultdict(list)
    cluster_images: defaultdict[str, dict[str, Item]] = defaultdict(dict)  # the first file of each distinct image
    by_domain_and_class: defaultdict[tuple[str, int], list[Item]] = defaultdict(list)
    by_class: defaultdict[int, list[Item]] = defaultdict(list)
    for item in sorted(labeled, key=lambda item: hashlib.sha256(item.path.encode(errors="surrogateescape")).digest()):
        cluster = identities.cluster(item.path)
        cluster_files[cluster].append(item)
        if cluster_images[cluster].setdefault(identities.image(item.path), item) is item:
            by_domain_and_class[item.domain, item.label].append(item)
            by_class[item.label].append(item)
    train_counts = Counter((item.domain, item.label) for item in labeled)
    held_out: set[Item] = set()

    def hold_out(candidates: list[Item], count: int) -> None:
        """Hold out whole clusters until `count` of the candidates are held out, or no other cluster can be spared."""
        count -= sum(item in held_out for item in candidates)
        cluster_sizes = Counter(identities.cluster(item.path) for item in candidates if item not in held_out)
        for cluster, size in cluster_sizes.items():
            if count <= 0:
                return
            leaving = Counter((item.domain, item.label) for item in cluster_files[cluster])
            is_too_large = size > max(1, len(candidates) / 2)  # such as one patient who has most images of a class
            if not is_too_large and all(train_counts[key] - number >= min_train for key, number in leaving.items()):
                train_counts.subtract(leaving)
                held_out.update(cluster_images[cluster].values())
                count -= size

    def quota(items: list[Item]) -> int:
        return int(len(items) * fraction + 1e-9)

    for items in by_domain_and_class.values():
        hold_out(items, quota(items))
    if every_class and (held_out or (needs_score and any(map(quota, by_class.values())))):
        covered_labels = {item.label for item in held_out}
        for label, items in by_class.items():
            if label not in covered_labels and len(items) >= _MIN_IMAGES_TO_HOLD_OUT:
                hold_out(items, max(1, quota(items)))
    return [item for item in labeled if item in held_out]


def _check_enough_labels(dataset: Dataset, original: Dataset, request: DataRequest) -> None:
    """Refuse a dataset with too few labels to train or test on. `original` is the dataset before leaks were removed."""
    num_classes = len({item.label for item in with_labels(dataset.split.labeled)})
    original_num_classes = len({item.label for item in with_labels(original.split.labeled)})
    num_leaked = len(dataset.duplicates.of_target)
    if num_classes < 2 and (request.needs_labels or (num_leaked and original_num_classes >= 2)):
        message = f"The source domains in {dataset.image_dir} need labeled images of two classes or more."
        leaked = count_of(num_leaked, "source image")
        if num_leaked and dataset.identities.groups:
            message += (
                f" That does not count {leaked} left out as duplicates or group members of target images.\n"
                "If each domain numbers its own groups, give the groups distinct names."
            )
        elif num_leaked:
            message += f" That does not count {leaked} left out as duplicates of target images."
        raise SemAlignError(message)
    if dataset.targets and not dataset.test:
        raise SemAlignError(
            f"The target {join_names(dataset.targets)} has no labeled image to test on. Leave out --target-domains."
        )
    if num_unlabeled := len(original.test) - len(dataset.test):
        logger.info(f"Ignoring {count_of(num_unlabeled, 'test image')} without a label, in training and in evaluation.")
    warn_about_missing_classes(dataset.split.labeled + dataset.test, dataset.class_names)


def _split_folder_dataset(dataset: Dataset, found: UnsplitDataset, request: DataRequest) -> Dataset:
    """Hold out validation images, unless the data has its own, and hide all but DATASET.NUM_LABELED other labels."""
    hides_labels = request.num_labeled >= 0
    per_class = 1
    split_file = None
    if hides_labels:
        num_labeled_domains = len({item.domain for item in with_labels(dataset.train)})
        if not num_labeled_domains:
            raise SemAlignError(
                f"The source domains in {dataset.image_dir} have no labels to draw from. "
                "Leave out --labels-per-class and DATASET.NUM_LABELED."
            )
        per_class = labels_per_class(request.num_labeled, num_labeled_domains, len(dataset.class_names))
        # The split is stored only on request: a file left in the dataset would exclude the images that are added later.
        if request.split_dir:
            name = split_file_name(found.domains, dataset.sources, dataset.targets, request.num_labeled, request.seed)
            split_file = Path(request.split_dir).expanduser().absolute() / name

    if split_file and split_file.exists():
        given_val = set(found.dataset.val)
        pool = dataset.train + [item for item in dataset.duplicates.of_target if item not in given_val]
        stored = read_split(
            split_file, pool, dataset.targets, {item.path for item in dataset.duplicates.conflicting_labels}
        )
        return _apply_stored_split(dataset, stored, request.val_percent)

    val = dataset.val or choose_validation_images(
        dataset.train,
        dataset.identities,
        request.val_percent,
        min_train=per_class,
        every_class=request.val_every_class,
        needs_score=not dataset.test,
    )
    dataset = _hold_out(dataset, val)
    if not hides_labels:
        return replace(dataset, split=_keep_all_labels(dataset.split))
    split = draw_split(
        dataset.train, dataset.class_names, per_class, request.seed, allow_short=not request.needs_labels
    )
    if split_file:
        store_split(split_file, split)
    return replace(dataset, split=split)


def _split_dassl_dataset(dataset: Dataset, request: DataRequest) -> Dataset:
    """Keep the dataset's own validation images. If it has no unlabeled images, DATASET.NUM_LABELED hides labels."""
    dataset = _hold_out(dataset, dataset.val)
    pool = dataset.split.labeled
    if dataset.split.unlabeled or not 0 <= request.num_labeled < len(pool):
        return replace(dataset, split=_keep_all_labels(dataset.split))
    per_class = labels_per_class(request.num_labeled, len(dataset.sources), len(dataset.class_names))
    return replace(dataset, split=draw_split(sorted(pool), dataset.class_names, per_class, request.seed))


def _apply_stored_split(dataset: Dataset, stored: Split, val_fraction: float) -> Dataset:
    """Train on the images of a split file, except those that overlap with the target.

    The labeled images that the file omits become the validation set, unless the data has its own or `val_fraction`
    is 0.
    """
    identities = dataset.identities
    allowed = set(dataset.train)
    labeled = [item for item in stored.labeled if item in allowed]
    unlabeled = [item for item in stored.unlabeled if item in allowed]
    split = replace(_keep_all_labels(Split(labeled, unlabeled, "")), origin=stored.origin)
    trained = {*labeled, *unlabeled}
    candidates = dataset.val
    if not candidates and val_fraction:
        candidates = [item for item in with_labels(dataset.train) if item not in trained]
    unseen, overlapping = leakage.split_by_overlap(candidates, trained, identities)
    val = list({identities.image(item.path): item for item in unseen}.values())  # one file for each distinct image
    duplicates = replace(dataset.duplicates, of_held_out=overlapping + sorted(set(unseen) - set(val)))
    return replace(dataset, split=split, val=val, duplicates=duplicates)


def _hold_out(dataset: Dataset, val: list[Item]) -> Dataset:
    """Make `val` the validation set, and remove its images, their duplicates and their groups from training."""
    held_out = set(val)
    labeled = [item for item in dataset.split.labeled if item not in held_out]
    unlabeled = [item for item in dataset.split.unlabeled if item not in held_out]
    labeled, leaked_labeled = leakage.split_by_overlap(labeled, val, dataset.identities)
    unlabeled, leaked_unlabeled = leakage.split_by_overlap(unlabeled, val, dataset.identities)
    duplicates = replace(dataset.duplicates, of_held_out=leaked_labeled + leaked_unlabeled)
    return replace(dataset, split=Split(labeled, unlabeled, dataset.split.origin), val=val, duplicates=duplicates)


def _keep_all_labels(split: Split) -> Split:
    """Return the split that hides no label: only the images without one move to the unlabeled side."""
    unlabeled = split.unlabeled + [item for item in split.labeled if item.label == NO_LABEL]
    return Split(with_labels(split.labeled), unlabeled, "found")
