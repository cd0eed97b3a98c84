"""Which source images keep their labels: ssdg-benchmark's rule, and its split files."""

import hashlib
import os
import random
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from semalign.data.dataset import NO_LABEL, Item, Split
from semalign.data.images.listing import clean_path
from semalign.errors import SemAlignError, join_names, unknown_name
from semalign.utils import limits
from semalign.utils.files import FORMATS, check_format, file_lock, read_json, write_json
from semalign.utils.log import logger


def leave_domains_out(
    domains: Sequence[str], sources: Sequence[str], targets: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Sources and targets in the dataset's own order, so that the order typed changes nothing."""
    for name in [*sources, *targets]:
        if name not in domains:
            raise unknown_name("domain", name, domains)
    others = [name for name in domains if name not in targets]
    if both := [name for name in targets if name in sources]:
        raise SemAlignError(
            f"{join_names(both)} is both a source and the target. Choose sources from: {join_names(others, 20)}."
        )
    if not others:
        raise SemAlignError("Every domain is a target, so none is left to train on. Name fewer --target-domains.")
    return [name for name in others if name in sources or not sources], [name for name in domains if name in targets]


def warn_about_missing_classes(items: Iterable[Item], class_names: Sequence[str]) -> None:
    """Say which classes a domain lacks; they keep their numbers."""
    present: dict[str, set[int]] = {}
    for item in items:
        if item.label != NO_LABEL:
            present.setdefault(item.domain, set()).add(item.label)
    for domain, labels in present.items():
        if missing := [name for label, name in enumerate(class_names) if label not in labels]:
            logger.warning(f"{domain} has no image of class {join_names(missing)}.")


def labels_per_class(num_labeled: int, domains: int, classes: int) -> int:
    """DATASET.NUM_LABELED counts all labels; upstream shares them out and rounds down."""
    per_class, left_over = divmod(num_labeled, domains * classes)
    shares = f"{classes} classes in {domains} source {'domains' if domains > 1 else 'domain'}"
    if per_class < 1:
        raise SemAlignError(
            f"DATASET.NUM_LABELED {num_labeled} is too few for {shares}. Give {domains * classes} or more."
        )
    if left_over:
        logger.warning(f"DATASET.NUM_LABELED {num_labeled} does not divide among {shares}; each gets {per_class}.")
    return per_class


def draw_split(
    pool: Sequence[Item], class_names: Sequence[str], per_class: int, seed: int, *, allow_short: bool = False
) -> Split:
    """Shuffle each domain's classes, in order of first appearance, and label the first `per_class` of each."""
    cells: dict[tuple[str, int], list[Item]] = {}
    for item in pool:
        cells.setdefault((item.domain, item.label), []).append(item)
    rng = random.Random(seed)
    split = Split([], [], "generated")
    for (domain, label), items in cells.items():
        if label == NO_LABEL:
            split.unlabeled.extend(items)
            continue
        if len(items) < per_class and not allow_short:
            raise SemAlignError(
                f"Class {class_names[label]} in {domain} has {len(items)} training images, but {per_class} labels "
                "were asked for. Add images, or lower DATASET.NUM_LABELED."
            )
        rng.shuffle(items)
        split.labeled.extend(items[:per_class])
        split.unlabeled.extend(items[per_class:])
    return split


def split_name(domains: Sequence[str], sources: Sequence[str], targets: Sequence[str], labels: int, seed: int) -> str:
    """Upstream's name where the sources are all the other domains; any other choice has a name of its own."""
    name = "+".join(targets) or "none"
    if len(targets) != 1 or len(sources) + 1 != len(domains):
        name += "_from_" + "+".join(sources)
    if len(name) > 100 or "/" in name:
        name = hashlib.sha256(name.encode()).hexdigest()[:16]
    return f"{name}_nlab{labels}_seed{seed}.json"


def write_split(path: Path, split: Split) -> None:
    content = {"format": FORMATS["split"], "origin": split.origin}
    write_json(path, content | {"train_x": split.labeled, "train_u": split.unlabeled}, indent=None)


def store_split(path: Path, split: Split) -> None:
    """Keep a drawn split where the baselines' own code looks for it, unless that place is read-only."""
    nearest = next(folder for folder in path.parents if folder.exists())
    # The mode bits count too: root may write anywhere, but was not asked to.
    if not (nearest.stat().st_mode & 0o222 and os.access(nearest, os.W_OK)):
        logger.info(f"Generated the split; {nearest} is read-only, so only the run folder keeps it.")
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with file_lock(path.parent / ".lock"):
        if not path.exists():
            write_split(path, split)
    logger.info(f"Generated the split {path}")


def read_split(path: Path, pool: Sequence[Item], targets: Sequence[str], disputed: Collection[str] = ()) -> Split:
    """A split file, held against the sources' training images so that nothing else can enter by it.

    The `disputed` paths have lost their labels, whatever the file says.
    """
    content = read_json(path, limits.LIST_BYTES)
    check_format("split", content.get("format", 1), path)  # upstream's files carry no number
    known = {item.path: item for item in pool}
    sources = {item.domain for item in pool}
    cure = "Repair the file, or move it away to have a split drawn."

    def checked(row: Any) -> Item:
        if not (isinstance(row, list) and len(row) == 3 and isinstance(row[0], str) and isinstance(row[2], str)):
            raise SemAlignError(f"{path}: expected [path, label, domain], found {str(row)[:80]}. {cure}")
        image = clean_path(row[0])
        # Older Office-Home files number their folders: 000_Alarm_Clock.
        item = known.get(image) or known.get(re.sub(r"/\d{3}_([^/]+/[^/]+)$", r"/\1", image))
        if item is None:
            fault = "a target image" if row[2] in targets else f"not a training image of {', '.join(sorted(sources))}"
            raise SemAlignError(f"{path} lists {image}, which is {fault}. {cure}")
        if row[2] != item.domain or (str(row[1]) != str(item.label) and item.path not in disputed):
            raise SemAlignError(f"{path} has {row}, but that image is label {item.label} of {item.domain}. {cure}")
        return item

    if not all(isinstance(content.get(key), list) for key in ("train_x", "train_u")):
        raise SemAlignError(f"{path} must have the lists train_x and train_u. {cure}")
    labeled, unlabeled = ([checked(row) for row in content[key]] for key in ("train_x", "train_u"))
    if len({*labeled, *unlabeled}) < len(labeled) + len(unlabeled):
        raise SemAlignError(f"{path} lists an image twice. {cure}")
    origin = "generated" if content.get("origin") == "generated" else "found"
    logger.info(f"Read the split {path}")
    return Split(labeled, unlabeled, origin)
