"""Prevent data leakage: never evaluate a model on a training image, a duplicate of one, or an image of its group.

There are two lines of defence. `remove_leaks` takes such images out of the training data while a dataset is split.
`scorable` filters the evaluation images once more, and every reported metric gets its images from it, whichever
reader made the dataset and whatever the model was trained on before.

A "cluster" is a set of files that are linked as duplicates or by a group; see `Identities`.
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
from semalign.errors import count_of, join_names
from semalign.utils.files import json_digest
from semalign.utils.log import logger

# What an accuracy is measured on: an unseen domain, the data's own test split, or held-out source images.
Measure = Literal["target", "test", "held_out"]


@dataclass(frozen=True)
class ScorableImages:
    """The images that a model may be evaluated on.

    Attributes:
        val: The validation images that do not overlap with the model's training data.
        test: The test images that do not overlap with it.
        measure: Which kind of images gives the headline accuracy.
        name: A description of those images or, if there are none, the reason. Results store it as `evaluated_on`.
        not_scored: The images that were removed from the headline split because they overlap with the training data.
        overlap_unknown: Whether the model was trained on unlisted images, which may include `val` and `test`.
    """

    val: list[Item]
    test: list[Item]
    measure: Measure
    name: str
    not_scored: list[Item]
    overlap_unknown: bool

    @property
    def reported(self) -> list[Item]:
        """Return the images that give the headline accuracy: `val` or `test`."""
        return self.val if self.measure == "held_out" else self.test


def scorable(dataset: Dataset, test_split: str = "test") -> ScorableImages:
    """Return the validation and test images, without any that overlap with what the model was trained on.

    Args:
        dataset: The dataset. Its training images and its `seen_paths` both count as trained on.
        test_split: The value of TEST.SPLIT, "test" or "val": the split that gives the headline accuracy. Without test
            images, the validation images give it.
    """
    identities = dataset.identities
    trained_paths = [*dataset.seen_paths, *(item.path for item in dataset.train)]
    trained_clusters = {identities.cluster(path) for path in trained_paths}
    val, seen_val = _split_by_clusters(dataset.val, trained_clusters, identities)
    test, seen_test = _split_by_clusters(dataset.test, trained_clusters, identities)

    measure: Measure
    if dataset.test and test_split == "test":
        measure = "target" if dataset.targets else "test"
        not_scored = seen_test
        name = ", ".join(dataset.targets) or "the test images"
    else:
        measure = "held_out"
        not_scored = seen_val
        name = "held-out source images"
    name = dataset.scored_name or name
    if measure == "held_out" and not dataset.val:
        name = "nothing: there is no target, and no class has enough labels to hold out DATASET.VAL_PERCENT of them"
    if not_scored:
        name += f", less {len(not_scored):,} that the model trained on"
    if not dataset.seen.is_complete:
        name += ", which may include training images: the overlap with them is unknown"
    return ScorableImages(val, test, measure, name, not_scored, overlap_unknown=not dataset.seen.is_complete)


def remove_leaks(dataset: Dataset) -> Dataset:
    """Remove the source images that overlap with the test images, and the labels that conflict between duplicates.

    A source image overlaps if it is a duplicate of a test image or is in the same group as one. Validation and test
    images without a label are dropped too. The result's `duplicates` lists the overlaps and the conflicts.
    """
    identities = dataset.identities
    sources = [dataset.split.labeled, dataset.split.unlabeled, dataset.val]
    (labeled, unlabeled, val), source_conflicts = drop_conflicting_labels(sources, identities)
    (test,), test_conflicts = drop_conflicting_labels([dataset.test], identities)
    labeled, leaked_labeled = split_by_overlap(labeled, test, identities)
    unlabeled, leaked_unlabeled = split_by_overlap(unlabeled, test, identities)
    val, leaked_val = split_by_overlap(val, test, identities)
    duplicates = Duplicates(
        of_target=leaked_labeled + leaked_unlabeled + leaked_val, conflicting_labels=source_conflicts + test_conflicts
    )
    split = Split(labeled, unlabeled, dataset.split.origin)
    return replace(dataset, split=split, val=with_labels(val), test=with_labels(test), duplicates=duplicates)


def drop_conflicting_labels(splits: list[list[Item]], identities: Identities) -> tuple[list[list[Item]], list[Item]]:
    """Remove the label of every image whose duplicates have different labels, in one split or across several.

    Returns:
        The splits, with `NO_LABEL` on every file of such an image; and the items that lost a label, with that label.
    """
    labeled = with_labels(item for split in splits for item in split)
    first_label: dict[str, int] = {}
    conflicting = set()
    for item in labeled:
        image = identities.image(item.path)
        if first_label.setdefault(image, item.label) != item.label:
            conflicting.add(image)
    if not conflicting:
        return splits, []

    def has_conflict(item: Item) -> bool:
        return identities.image(item.path) in conflicting

    cleaned = [[item._replace(label=NO_LABEL) if has_conflict(item) else item for item in split] for split in splits]
    return cleaned, [item for item in labeled if has_conflict(item)]


def split_by_overlap(
    items: list[Item], others: Iterable[Item], identities: Identities
) -> tuple[list[Item], list[Item]]:
    """Divide `items` by whether they are a duplicate of one of `others` or in the same group as one.

    Returns:
        The items that do not overlap with `others`, and the items that do. Both keep their order.
    """
    return _split_by_clusters(items, {identities.cluster(item.path) for item in others}, identities)


def without_hidden_labels(dataset: Dataset) -> Dataset:
    """Return the dataset with `NO_LABEL` on all its unlabeled training images.

    Code that trains a model or chooses a setting must get this version. The true labels of the unlabeled images may
    be used for metrics only.
    """
    unlabeled = [Item(path, NO_LABEL, domain) for path, _, domain in dataset.split.unlabeled]
    return replace(dataset, split=replace(dataset.split, unlabeled=unlabeled))


def mark_seen_images(dataset: Dataset, seen: SeenImages, request: DataRequest) -> Dataset:
    """Record which files of the dataset a stored model was trained on, so that `scorable` excludes them.

    Files are matched by their bytes and by their group, whatever their names. Validation and test images are also
    matched as near-duplicates, except in a benchmark or with DATASET.SEPARATE_COPIES exact.

    Returns:
        The dataset, with `seen` added to its `seen` and the matching files added to its `seen_paths`.
    """
    identities = dataset.identities
    seen_digests = set(seen.digests)
    if seen_digests and request.separate_copies != EXACT and not dataset.is_benchmark:
        evaluated = {item.path: dataset.digests[item.path] for item in dataset.val + dataset.test}
        unmatched = {path: digest for path, digest in evaluated.items() if digest not in seen_digests}
        signatures = signatures_by_digest(dataset.image_dir, unmatched, request)
        seen_digests.update(match_duplicates(signatures, seen.signatures()))
    paths = {
        path
        for path, digest in dataset.digests.items()
        if digest in seen_digests or identities.groups.get(path) in seen.groups
    }
    paths |= {path for path, groups in identities.possible_groups.items() if seen.groups.intersection(groups)}
    return replace(dataset, seen=dataset.seen | seen, seen_paths=dataset.seen_paths | paths)


def scored_on(dataset: Dataset, test_split: str) -> dict[str, Any]:
    """Return a fingerprint of the evaluation data. A stored result is valid for as long as this is unchanged.

    Returns:
        "images", the number of images behind the headline accuracy; and "sha256", a digest of all data that a
        finished model's metrics depend on.
    """
    images = scorable(dataset, test_split)
    contents = [image_contents(images.test, dataset), image_contents(images.val, dataset)]
    return {"images": len(images.reported), "sha256": json_digest([contents, dataset.content])}


def image_contents(items: Iterable[Item], dataset: Dataset) -> list[tuple[str, int]]:
    """Return each item's (digest, label), in an order that does not depend on the file names."""
    return sorted((dataset.digests[item.path], item.label) for item in items)


def exact_duplicates_in_training(items: Iterable[Item], dataset: Dataset) -> list[tuple[Item, Item]]:
    """Return (item, training image) for each of the items that has the same bytes as a training image.

    Only a benchmark, or DATASET.SEPARATE_COPIES False, leaves such pairs. In both cases `dataset.identities` links no
    duplicates, so this compares the digests.
    """
    trained = {digest: item for item in dataset.train if (digest := dataset.digests[item.path])}
    return [(item, trained[dataset.digests[item.path]]) for item in items if dataset.digests[item.path] in trained]


def log_duplicates(dataset: Dataset) -> None:
    """Log how many files were removed or lost their label to prevent data leakage, with a few examples."""
    duplicates, identities = dataset.duplicates, dataset.identities
    relation = "duplicates or group members" if identities.groups else "duplicates"

    def describe(removed: list[Item], split_name: str) -> str:
        examples = join_names((item.path for item in removed), 3)
        return f"Left out {count_of(len(removed), 'source image')} as {relation} of {split_name} images: {examples}."

    if duplicates.of_target:
        logger.warning(describe(duplicates.of_target, "target"))
    if duplicates.of_held_out:
        logger.info(describe(duplicates.of_held_out, "held-out"))
    if duplicates.conflicting_labels:
        paths_by_image = defaultdict(list)
        for item in duplicates.conflicting_labels:
            paths_by_image[identities.image(item.path)].append(item.path)
        examples = join_names((" = ".join(paths[:3]) for paths in paths_by_image.values()), 5)
        logger.warning(
            f"Treating {count_of(len(paths_by_image), 'image')} with conflicting labels as unlabeled: {examples}."
        )


def _split_by_clusters(
    items: list[Item], clusters: Collection[str], identities: Identities
) -> tuple[list[Item], list[Item]]:
    """Return the items outside these clusters, and the items inside them."""
    inside = [item for item in items if identities.cluster(item.path) in clusters]
    if not inside:
        return items, []
    return [item for item in items if identities.cluster(item.path) not in clusters], inside
