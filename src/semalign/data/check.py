"""What a dataset holds, and what is wrong with it, before anything trains on it."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

from semalign.data.dataset import NO_LABEL, Dataset, Item
from semalign.data.images.bit_depth import ValueRange
from semalign.data.images.decode import UnreadableImageError, open_image
from semalign.data.leakage import kept_duplicates
from semalign.data.loading.cache import DecodeProblems

COUNTS_HEADER = ("Domain", "Class", "Labeled", "Unlabeled", "Held out", "Test")


def count_images(dataset: Dataset) -> list[list[object]]:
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


def list_duplicates(dataset: Dataset) -> list[tuple[str, str]]:
    """Each file that is a copy of a scored image or shares its group, and what becomes of it."""
    identities, found, scored = dataset.identities, dataset.duplicates, dataset.val + dataset.test
    twins = {identities.image(item.path): f"it is also {item.path}" for item in scored}
    mates = {identities.cluster(item.path): f"it shares a group with {item.path}" for item in scored}

    def reason(path: str) -> str:
        return twins.get(identities.image(path)) or mates.get(identities.cluster(path), "it is also in the target")

    return [
        *((item.path, f"left out: {reason(item.path)}") for item in found.of_target + found.of_held_out),
        *((item.path, "unlabeled: it also has another label") for item in found.two_labels),
        *(
            (twin.path, f"kept by this protocol: it is also {item.path}")
            for item, twin in kept_duplicates(scored, dataset)
        ),
    ]


def find_decode_problems(dataset: Dataset, value_range: ValueRange, workers: int) -> DecodeProblems:
    """Decode every image, and note those that cannot be read or lie far outside the range."""
    problems = DecodeProblems()

    def decode(item: Item) -> None:
        try:
            with open_image(dataset.image_dir / item.path, value_range) as (_, remark):
                if remark:
                    problems.out_of_range[item.path] = remark
        except UnreadableImageError as error:
            problems.unreadable[item.path] = error.reason

    items = dataset.train + dataset.val + dataset.test
    with ThreadPoolExecutor(max(1, workers)) as threads:
        list(tqdm(threads.map(decode, items), "Reading", len(items), leave=False, unit="image", disable=None))
    return problems
