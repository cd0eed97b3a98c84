"""What a dataset holds, and what is wrong with it, before anything trains on it."""

import hashlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tqdm import tqdm

from semalign.data.dataset import NO_LABEL, Dataset, Item
from semalign.data.images import UnreadableImageError, read_image

COUNTS_HEADER = ("Domain", "Class", "Labeled", "Unlabeled", "Held out", "Test")


@dataclass(frozen=True)
class Faults:
    unreadable: dict[str, str]  # path and reason
    leaks: list[tuple[str, str]]  # a source image, and the target image with the same pixels


def counts(dataset: Dataset) -> list[list[object]]:
    """A row for each domain and class, with the domain's unlabeled images of unknown class last."""
    parts = [dataset.split.labeled, dataset.split.unlabeled, dataset.val, dataset.test]
    tallies = [Counter((item.domain, item.label) for item in part) for part in parts]
    return [
        [domain, name, *numbers]
        for domain in dataset.sources + dataset.targets
        for label, name in [*enumerate(dataset.class_names), (NO_LABEL, "(no label)")]
        if any(numbers := [tally[domain, label] for tally in tallies]) or label != NO_LABEL
    ]


def find_faults(dataset: Dataset, workers: int) -> Faults:
    """Pixels are compared, not bytes, so a copy is found under any name or lossless format."""
    unreadable = {}

    def digest(item: Item) -> bytes | None:
        try:
            image = read_image(dataset.image_dir / item.path)
        except UnreadableImageError as error:
            unreadable[item.path] = error.reason
            return None
        return hashlib.sha256(str(image.size).encode() + image.tobytes()).digest()

    sources = dataset.train + dataset.val
    items = sources + dataset.test
    with ThreadPoolExecutor(max(1, workers)) as threads:
        bar = tqdm(threads.map(digest, items), "Reading", len(items), leave=False, unit="image", disable=None)
        digests = dict(zip(items, bar, strict=True))
    in_target = {digests[item]: item.path for item in dataset.test if digests[item]}
    leaks = [(item.path, in_target[digests[item]]) for item in sources if digests[item] in in_target]
    return Faults(dict(sorted(unreadable.items())), sorted(leaks))
