"""What every reader returns."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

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
    """What was done about files with equal bytes."""

    of_target: list[Item] = field(default_factory=list)  # source images, left out
    of_held_out: list[Item] = field(default_factory=list)  # source images, left out
    two_labels: list[Item] = field(default_factory=list)  # taken as unlabeled
    trained_on: list[Item] = field(default_factory=list)  # not scored, as a stored model has seen them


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
    inherited: frozenset[str] = frozenset()  # digests of what the run's first weights were trained on

    @property
    def train(self) -> list[Item]:
        return self.split.labeled + self.split.unlabeled

    @property
    def left_out(self) -> list[Item]:
        return self.copies.of_target + self.copies.of_held_out + self.skipped

    def unseen_at_the_start(self) -> "Dataset":
        """With only those images left to score that the first weights had not been trained on."""
        if not self.inherited:
            return self
        val, test = ([i for i in part if self.digests[i.path] not in self.inherited] for part in (self.val, self.test))
        seen = [item for item in self.test if self.digests[item.path] in self.inherited]
        copies = replace(self.copies, trained_on=self.copies.trained_on + seen)
        return replace(self, val=val, test=test, copies=copies)

    def without(self, unreadable: Collection[str]) -> "Dataset":
        def kept(items: list[Item]) -> list[Item]:
            return [item for item in items if item.path not in unreadable]

        if not unreadable:
            return self
        split = Split(kept(self.split.labeled), kept(self.split.unlabeled), self.split.origin)
        skipped = sorted({*self.skipped, *(i for i in self.train + self.val + self.test if i.path in unreadable)})
        return replace(self, split=split, val=kept(self.val), test=kept(self.test), skipped=skipped)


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
