"""The tables that `semalign check` prints: image counts, duplicates, and files that cannot be decoded."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

from semalign.data.dataset import NO_LABEL, Dataset, Item
from semalign.data.images.bit_depth import ValueRange
from semalign.data.images.decode import UnreadableImageError, open_image
from semalign.data.leakage import exact_duplicates_in_training
from semalign.data.loading.cache import DecodeProblems

COUNTS_HEADER = ("Domain", "Class", "Labeled", "Unlabeled", "Held out", "Test")


def count_images(dataset: Dataset) -> list[list[object]]:
    """Count the images in each split, and return a row of `COUNTS_HEADER` for each domain and class.

    A domain that has images of unknown class ends with a "(no label)" row.
    """
    splits = [dataset.split.labeled, dataset.split.unlabeled, dataset.val, dataset.test]
    counters = [Counter((item.domain, item.label) for item in split) for split in splits]
    domains = dict.fromkeys([*dataset.sources, *dataset.targets, *(item.domain for item in dataset.val + dataset.test)])
    rows: list[list[object]] = []
    for domain in domains:
        for label, name in [*enumerate(dataset.class_names), (NO_LABEL, "(no label)")]:
            counts = [counter[domain, label] for counter in counters]
            if label != NO_LABEL or any(counts):
                rows.append([domain, name, *counts])
    return rows


def list_duplicates(dataset: Dataset) -> list[tuple[str, str]]:
    """Return (path, what training does with it and why) for each file that could leak or has conflicting labels.

    This only describes what `semalign.data.leakage` has found. It searches for nothing.
    """
    identities, duplicates = dataset.identities, dataset.duplicates
    evaluated = dataset.val + dataset.test
    path_by_image = {identities.image(item.path): item.path for item in evaluated}
    path_by_cluster = {identities.cluster(item.path): item.path for item in evaluated}

    def reason(path: str) -> str:
        if other := path_by_image.get(identities.image(path)):
            return f"duplicate of {other}"
        if other := path_by_cluster.get(identities.cluster(path)):
            return f"in the same group as {other}"
        return "also in the target"

    rows = [(item.path, f"left out: {reason(item.path)}") for item in duplicates.of_target + duplicates.of_held_out]
    rows += [(item.path, "unlabeled: a duplicate has another label") for item in duplicates.conflicting_labels]
    for item, trained in exact_duplicates_in_training(evaluated, dataset):
        rows.append((trained.path, f"kept by this protocol: duplicate of {item.path}"))
    return rows


def find_decode_problems(dataset: Dataset, value_range: ValueRange, workers: int) -> DecodeProblems:
    """Decode every image in `workers` threads, and return those that are unreadable or far outside `value_range`."""
    problems = DecodeProblems()

    def decode(item: Item) -> None:
        try:
            with open_image(dataset.image_dir / item.path, value_range) as decoded:
                if decoded.range_warning:
                    problems.out_of_range[item.path] = decoded.range_warning
        except UnreadableImageError as error:
            problems.unreadable[item.path] = error.reason

    items = dataset.train + dataset.val + dataset.test
    with ThreadPoolExecutor(max(1, workers)) as threads:
        list(tqdm(threads.map(decode, items), "Reading", len(items), leave=False, unit="image", disable=None))
    return problems
