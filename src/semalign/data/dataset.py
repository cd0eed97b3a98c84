"""What every reader returns."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from semalign.data.duplicates.identities import Identities
from semalign.errors import SemAlignError
from semalign.utils import limits
from semalign.utils.files import FORMATS, check_format, read_json, write_json

LABELS_FILE = "labels.json"  # in a run folder

LabelsByPath = dict[str, str]  # a table's filled rows: the label by the path, both as they are written

NO_LABEL = -1
ONE_DOMAIN = "all"


class ExtraLabel(NamedTuple):
    path: str  # where the image was when it got the label
    digest: str
    label: str  # empty: the label was taken away
    replaces: list[str]  # the labels that the folders or the table gave the image then
    signature: str  # in Base64, to know the image when it has been resized or saved again


@dataclass(frozen=True)
class ExtraLabels:
    labels: list[ExtraLabel] = field(default_factory=list)
    tables: dict[str, LabelsByPath] = field(default_factory=dict)  # by absolute path, each as it was last read

    def write(self, file: Path, run: Path, root: Path) -> None:
        places = {"run": str(run.absolute()), "root": str(root)}
        write_json(
            file, {"format": FORMATS["run folder"], **places, "labels": self.labels, "tables": self.tables}, None
        )

    @classmethod
    def read(cls, file: Path, root: Path) -> "ExtraLabels":
        """A table that lay in the run folder, or among the images, is sought where those are now."""
        content = read_json(file, limits.LIST_BYTES)
        check_format("run folder", content.get("format"), file)

        def moved(table: Path) -> Path:
            if table.is_relative_to(content["run"]):
                return file.parent.absolute() / table.relative_to(content["run"])
            return root / table.relative_to(content["root"]) if table.is_relative_to(content["root"]) else table

        try:
            tables = {str(moved(Path(table))): dict(rows) for table, rows in content["tables"].items()}
            return cls([ExtraLabel(*row) for row in content["labels"]], tables)
        except (KeyError, TypeError, ValueError, AttributeError):
            raise SemAlignError(f"{file} is damaged. Move it away, and give its tables again.") from None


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
class Duplicates:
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
    duplicates: Duplicates = field(default_factory=Duplicates)
    non_images: list[str] = field(default_factory=list)  # files that are no images
    skipped: list[Item] = field(default_factory=list)  # images that cannot be read
    identities: Identities = field(default_factory=Identities)
    extra_labels: ExtraLabels = field(default_factory=ExtraLabels)  # from DATASET.MORE_LABELS
    added_labels: int = 0  # how many of those joined the split's labeled images after it was drawn
    seen: SeenImages = SeenImages()  # what the stored model, or the run's first weights, have learnt from
    seen_paths: frozenset[str] = frozenset()  # the files here that are such an image, a copy, or of such a group
    scored_name: str = ""  # of the images that a stored model is scored on, where they are not its run's

    @property
    def train(self) -> list[Item]:
        return self.split.labeled + self.split.unlabeled

    @property
    def left_out(self) -> list[Item]:
        return self.duplicates.of_target + self.duplicates.of_held_out + self.skipped

    def without(self, unreadable: Collection[str]) -> "Dataset":
        def kept(items: list[Item]) -> list[Item]:
            return [item for item in items if item.path not in unreadable]

        if not unreadable:
            return self
        split = Split(kept(self.split.labeled), kept(self.split.unlabeled), self.split.origin)
        skipped = sorted({*self.skipped, *(i for i in self.train + self.val + self.test if i.path in unreadable)})
        return replace(self, split=split, val=kept(self.val), test=kept(self.test), skipped=skipped)


@dataclass(frozen=True)
class UnsplitDataset:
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
