"""What every reader returns."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from semalign.data.given_labels import GivenLabels
from semalign.data.identities import Identities
from semalign.errors import SemAlignError, some, unknown
from semalign.log import logger

NO_LABEL = -1


class Item(NamedTuple):
    path: str  # from the dataset's image folder, with forward slashes
    label: int
    domain: str


@dataclass(frozen=True)
class Split:
    labeled: list[Item]
    unlabeled: list[Item]  # their labels, where known, serve the statistics only
    origin: str  # "found" or "generated"

    @property
    def digest(self) -> str:
        paths = "\n".join(sorted(item.path for item in self.labeled))
        return hashlib.sha256(paths.encode(errors="surrogateescape")).hexdigest()


@dataclass(frozen=True)
class Copies:
    """What was done about the files that are a copy of another, or share a group with one."""

    of_target: list[Item] = field(default_factory=list)  # source images, left out
    of_held_out: list[Item] = field(default_factory=list)  # source images, left out
    two_labels: list[Item] = field(default_factory=list)  # taken as unlabeled


@dataclass(frozen=True)
class SeenImages:
    """The images that a stored model has learnt from. They are known by content, as their files may have gone."""

    digests: frozenset[str] = frozenset()
    groups: frozenset[str] = frozenset()
    signatures: Callable[[], dict[str, bytes]] = dict  # by digest; they are read only when they are needed
    is_complete: bool = True  # False: the model has also learnt from images that nothing lists

    def __or__(self, other: "SeenImages") -> "SeenImages":
        return SeenImages(
            self.digests | other.digests,
            self.groups | other.groups,
            lambda: self.signatures() | other.signatures(),
            self.is_complete and other.is_complete,
        )


@dataclass(frozen=True)
class Dataset:
    image_dir: Path
    class_names: list[str]
    sources: list[str]
    targets: list[str]
    split: Split
    val: list[Item]  # held out from the sources
    test: list[Item]  # the targets
    digests: dict[str, str] = field(default_factory=dict)  # of each image's bytes, by path
    is_benchmark: bool = False
    layout: str = ""  # of a folder, as it was read
    content: str = ""  # of a folder: one digest of all its images and labels, whichever are sources
    copies: Copies = field(default_factory=Copies)
    passed_over: list[str] = field(default_factory=list)  # files that are no images
    skipped: list[Item] = field(default_factory=list)  # images that cannot be read
    identities: Identities = field(default_factory=Identities)
    given_labels: GivenLabels = field(default_factory=GivenLabels)  # from DATASET.MORE_LABELS
    added_labels: int = 0  # how many of those joined the split's labeled images after it was drawn
    seen: SeenImages = SeenImages()  # what the stored model, or the run's first weights, have learnt from
    seen_paths: frozenset[str] = frozenset()  # the files here that are such an image, a copy, or of such a group
    scored_name: str = ""  # of the images that a stored model is scored on, where they are not its run's

    @property
    def train(self) -> list[Item]:
        return self.split.labeled + self.split.unlabeled

    @property
    def left_out(self) -> list[Item]:
        return self.copies.of_target + self.copies.of_held_out + self.skipped

    def without(self, unreadable: Collection[str]) -> "Dataset":
        def kept(items: list[Item]) -> list[Item]:
            return [item for item in items if item.path not in unreadable]

        if not unreadable:
            return self
        split = Split(kept(self.split.labeled), kept(self.split.unlabeled), self.split.origin)
        skipped = sorted({*self.skipped, *(i for i in self.train + self.val + self.test if i.path in unreadable)})
        return replace(self, split=split, val=kept(self.val), test=kept(self.test), skipped=skipped)


@dataclass(frozen=True)
class Undivided:
    """What a reader other than a benchmark's has found, before `division.divide` makes a dataset of it.

    All training images are in `dataset.split.labeled`, with a label or without, but for any that the data itself
    sets apart as unlabeled.
    """

    dataset: Dataset
    domains: Sequence[str] = ()  # all of a folder's, used or not
    relabeled: Collection[str] = ()  # the paths whose label comes from DATASET.MORE_LABELS
    newly_labeled: Collection[str] = ()  # those of them that had none before


def with_labels(items: Iterable[Item]) -> list[Item]:
    return [item for item in items if item.label != NO_LABEL]


def choose_domains(
    domains: Sequence[str], sources: Sequence[str], targets: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Sources and targets in the dataset's own order, so that the order typed changes nothing."""
    for name in [*sources, *targets]:
        if name not in domains:
            raise unknown("domain", name, domains)
    others = [name for name in domains if name not in targets]
    if both := [name for name in targets if name in sources]:
        raise SemAlignError(f"{some(both)} is both a source and the target. Choose sources from: {some(others, 20)}.")
    if not others:
        raise SemAlignError("Every domain is a target, so none is left to train on. Name fewer --target-domains.")
    return [name for name in others if name in sources or not sources], [name for name in domains if name in targets]


def report_gaps(items: Iterable[Item], class_names: Sequence[str]) -> None:
    """Say which classes a domain lacks; they keep their numbers."""
    present: dict[str, set[int]] = {}
    for item in items:
        if item.label != NO_LABEL:
            present.setdefault(item.domain, set()).add(item.label)
    for domain, labels in present.items():
        if missing := [name for label, name in enumerate(class_names) if label not in labels]:
            logger.warning(f"{domain} has no image of class {some(missing)}.")
