"""The leave-one-domain-out split and the labeled/unlabeled split.

- `leave_domains_out` divides the domains into sources and targets.
- `draw_split` divides the source images into labeled and unlabeled ones, exactly as ssdg-benchmark does.
- `read_split`, `write_split` and `store_split` handle split files, in ssdg-benchmark's JSON format.

`partition.py` holds out the validation images, and `leakage.py` keeps duplicates from crossing the splits.
"""

import hashlib
import os
import random
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from semalign.data.dataset import NO_LABEL, Item, Split
from semalign.data.images.listing import clean_path
from semalign.errors import SemAlignError, count_of, join_names, unknown_name
from semalign.utils import limits
from semalign.utils.files import FORMATS, check_format, file_lock, read_json, write_json
from semalign.utils.log import logger


def leave_domains_out(
    domains: Sequence[str], sources: Sequence[str], targets: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Divide a dataset's domains into sources and targets. With one target, this is leave-one-domain-out.

    Args:
        domains: All domains of the dataset.
        sources: The domains to train on. If empty, all that are not targets.
        targets: The domains to leave out for testing.

    Returns:
        The sources and the targets, both in the order of `domains`, so that the order typed changes nothing.

    Raises:
        SemAlignError: If a name is unknown or in both lists, or if no domain is left to train on.
    """
    for name in [*sources, *targets]:
        if name not in domains:
            raise unknown_name("domain", name, domains)
    others = [name for name in domains if name not in targets]
    if both := [name for name in targets if name in sources]:
        raise SemAlignError(
            f"{join_names(both)} cannot be both a source and the target. Choose sources from: {join_names(others, 20)}."
        )
    if not others:
        raise SemAlignError("Every domain is a target, so none is left to train on. Name fewer --target-domains.")
    return [name for name in others if name in sources or not sources], [name for name in domains if name in targets]


def draw_split(
    pool: Sequence[Item], class_names: Sequence[str], per_class: int, seed: int, *, allow_short: bool = False
) -> Split:
    """Draw the labeled/unlabeled split: `per_class` random images of each class in each domain keep their labels.

    Args:
        pool: The training images. Their order matters: each domain's classes are shuffled in order of first appearance.
        class_names: The name of each class, for the error message.
        per_class: The number of labeled images for each class in each domain.
        seed: The seed of the shuffle.
        allow_short: Whether a class with fewer than `per_class` images keeps all its labels, with a warning.

    Raises:
        SemAlignError: If a class has too few images and `allow_short` is False.
    """
    by_domain_and_class: dict[tuple[str, int], list[Item]] = {}
    for item in pool:
        by_domain_and_class.setdefault((item.domain, item.label), []).append(item)
    rng = random.Random(seed)
    split = Split([], [], "generated")
    shortfalls = []
    for (domain, label), items in by_domain_and_class.items():
        if label == NO_LABEL:
            split.unlabeled.extend(items)
            continue
        if len(items) < per_class:
            shortfalls.append(
                f"Class {class_names[label]} in {domain} has {count_of(len(items), 'training image')}, but {per_class} "
                "labels were asked for."
            )
        rng.shuffle(items)
        split.labeled.extend(items[:per_class])
        split.unlabeled.extend(items[per_class:])
    if shortfalls and not allow_short:
        raise SemAlignError(f"{shortfalls[0]} Add images, or lower --labels-per-class or DATASET.NUM_LABELED.")
    if shortfalls:
        logger.warning(
            f"{shortfalls[0]} Every such class keeps all its labels, so the split has {len(split.labeled):,} in all."
        )
    return split


def labels_per_class(num_labeled: int, num_domains: int, num_classes: int) -> int:
    """Divide DATASET.NUM_LABELED, the total number of labels, evenly among the classes of all source domains.

    The result is rounded down, as in ssdg-benchmark, with a warning if there is a remainder.

    Raises:
        SemAlignError: If a class would get no label.
    """
    per_class, remainder = divmod(num_labeled, num_domains * num_classes)
    classes = f"{count_of(num_classes, 'class', 'classes')} in {count_of(num_domains, 'source domain')}"
    if per_class < 1:
        raise SemAlignError(
            f"DATASET.NUM_LABELED {num_labeled} is too few for {classes}. Give {num_domains * num_classes} or more."
        )
    if remainder:
        logger.warning(
            f"DATASET.NUM_LABELED {num_labeled} does not divide evenly among {classes}. "
            f"Each class gets {count_of(per_class, 'label')} per domain."
        )
    return per_class


def warn_about_missing_classes(items: Iterable[Item], class_names: Sequence[str]) -> None:
    """Log a warning for each labeled domain that lacks a class. The class keeps its label index."""
    labels_by_domain: dict[str, set[int]] = {}
    for item in items:
        if item.label != NO_LABEL:
            labels_by_domain.setdefault(item.domain, set()).add(item.label)
    for domain, labels in labels_by_domain.items():
        if missing := [name for label, name in enumerate(class_names) if label not in labels]:
            logger.warning(f"Domain {domain} has no image of class {join_names(missing)}.")


def split_file_name(
    domains: Sequence[str], sources: Sequence[str], targets: Sequence[str], num_labeled: int, seed: int
) -> str:
    """Return the name of a split file, such as "photo_nlab210_seed1.json".

    A leave-one-domain-out split gets ssdg-benchmark's name. Any other choice of domains names the sources too.
    """
    name = "+".join(targets) or "none"
    if len(targets) != 1 or len(sources) + 1 != len(domains):
        name += "_from_" + "+".join(sources)
    if len(name) > 100 or "/" in name:
        name = hashlib.sha256(name.encode()).hexdigest()[:16]
    return f"{name}_nlab{num_labeled}_seed{seed}.json"


def read_split(path: Path, pool: Sequence[Item], targets: Sequence[str], conflicting: Collection[str] = ()) -> Split:
    """Read a split file, and check that it lists only training images of the source domains.

    Args:
        path: The JSON file, with rows of [path, label, domain] under "train_x" (labeled) and "train_u" (unlabeled).
        pool: The images that the file may list.
        targets: The target domains, for the error message.
        conflicting: The paths that lost their labels to a conflict between duplicates. They stay unlabeled, whatever
            the file says.

    Raises:
        SemAlignError: If the file is malformed, or lists an image twice, outside `pool` or with another label.
    """
    content = read_json(path, limits.LIST_BYTES)
    check_format("split", content.get("format", 1), path)  # ssdg-benchmark's files have no format number
    items_by_path = {item.path: item for item in pool}
    sources = {item.domain for item in pool}
    cure = "Repair the file, or move it away so that a new split is drawn."

    def parse_row(row: Any) -> Item:
        if not (isinstance(row, list) and len(row) == 3 and isinstance(row[0], str) and isinstance(row[2], str)):
            raise SemAlignError(f"{path}: expected [path, label, domain], found {str(row)[:80]}. {cure}")
        image, label, domain = clean_path(row[0]), row[1], row[2]
        # Older Office-Home split files number the class folders, as in 000_Alarm_Clock.
        item = items_by_path.get(image) or items_by_path.get(re.sub(r"/\d{3}_([^/]+/[^/]+)$", r"/\1", image))
        if item is None:
            fault = "a target image" if domain in targets else f"not a training image of {', '.join(sorted(sources))}"
            raise SemAlignError(f"{path} lists {image}, which is {fault}. {cure}")
        if domain != item.domain or (str(label) != str(item.label) and item.path not in conflicting):
            raise SemAlignError(f"{path} lists {row}, but that image has label {item.label} in {item.domain}. {cure}")
        return item

    if not all(isinstance(content.get(key), list) for key in ("train_x", "train_u")):
        raise SemAlignError(f"{path} must have the lists train_x and train_u. {cure}")
    labeled = [parse_row(row) for row in content["train_x"]]
    unlabeled = [parse_row(row) for row in content["train_u"]]
    if len({*labeled, *unlabeled}) < len(labeled) + len(unlabeled):
        raise SemAlignError(f"{path} lists an image twice. {cure}")
    origin = "generated" if content.get("origin") == "generated" else "found"
    logger.info(f"Read the split {path}")
    return Split(labeled, unlabeled, origin)


def write_split(path: Path, split: Split) -> None:
    """Write a split file in ssdg-benchmark's format."""
    content = {"format": FORMATS["split"], "origin": split.origin}
    write_json(path, content | {"train_x": split.labeled, "train_u": split.unlabeled}, indent=None)


def store_split(path: Path, split: Split) -> None:
    """Save a newly drawn split where later runs and the baselines' official code look for it.

    Nothing is written if the folder is read-only or the file exists.
    """
    existing_folder = next(folder for folder in path.parents if folder.exists())
    # Check the mode bits too: root can write anywhere, but should respect a folder that is marked read-only.
    if not (existing_folder.stat().st_mode & 0o222 and os.access(existing_folder, os.W_OK)):
        logger.info(f"Generated the split. It is saved only in the run folder, because {existing_folder} is read-only.")
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with file_lock(path.parent / ".lock"):
        if not path.exists():
            write_split(path, split)
    logger.info(f"Generated the split {path}")
