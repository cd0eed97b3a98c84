"""What a dataset holds, and what is wrong with it, before anything trains on it."""

import hashlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tqdm import tqdm

from semalign.data.cache import Findings
from semalign.data.dataset import NO_LABEL, Dataset, Item
from semalign.data.depth import Range
from semalign.data.images import UnreadableImageError, shown_image

COUNTS_HEADER = ("Domain", "Class", "Labeled", "Unlabeled", "Held out", "Test")


@dataclass(frozen=True)
class Faults:
    findings: Findings
    leaks: list[tuple[str, str]]  # a source image that is trained on or held out, and the target's of equal pixels


def counts(dataset: Dataset) -> list[list[object]]:
    """A row for each domain and class, with the domain's unlabeled images of unknown class last."""
    parts = [dataset.split.labeled, dataset.split.unlabeled, dataset.val, dataset.test]
    tallies = [Counter((item.domain, item.label) for item in part) for part in parts]
    domains = dict.fromkeys([*dataset.sources, *dataset.targets, *(item.domain for item in dataset.val + dataset.test)])
    return [
        [domain, name, *numbers]
        for domain in domains
        for label, name in [*enumerate(dataset.class_names), (NO_LABEL, "(no label)")]
        if any(numbers := [tally[domain, label] for tally in tallies]) or label != NO_LABEL
    ]


def copies(dataset: Dataset) -> list[tuple[str, str]]:
    """Each file that was set aside as a copy, and what becomes of it."""
    digests, found = dataset.digests, dataset.copies
    twins = {digests[item.path]: item.path for item in dataset.val + dataset.test}
    left_out = [
        (item.path, f"left out: it is also {twins.get(digests[item.path], 'in the target')}")
        for item in found.of_target + found.of_held_out
    ]
    return left_out + [(item.path, "unlabeled: it also has another label") for item in found.two_labels]


def find_faults(dataset: Dataset, value_range: Range, workers: int) -> Faults:
    """Pixels are compared, not bytes, so a copy is found in any lossless format."""
    findings = Findings()

    def digest(item: Item) -> bytes | None:
        try:
            with shown_image(dataset.image_dir / item.path, value_range) as (image, remark):
                if remark:
                    findings.far_outside[item.path] = remark
                return hashlib.sha256(str(image.size).encode() + image.tobytes()).digest()
        except UnreadableImageError as error:
            findings.unreadable[item.path] = error.reason
            return None

    sources = dataset.train + dataset.val
    items = sources + dataset.test
    with ThreadPoolExecutor(max(1, workers)) as threads:
        bar = tqdm(threads.map(digest, items), "Reading", len(items), leave=False, unit="image", disable=None)
        digests = dict(zip(items, bar, strict=True))
    in_target = {digests[item]: item.path for item in dataset.test if digests[item]}
    leaks = [(item.path, in_target[digests[item]]) for item in sources if digests[item] in in_target]
    return Faults(findings, sorted(leaks))
