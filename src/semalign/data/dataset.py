"""The data types that describe a dataset: its images, their labels and the split that each belongs to.

Every reader returns a `Dataset`. It lists files and holds no pixels; `semalign.data.loading` decodes those.
"""

import hashlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from semalign.data.duplicates.identities import Identities
from semalign.errors import SemAlignError
from semalign.utils import limits
from semalign.utils.files import FORMATS, check_format, read_json, write_json

NO_LABEL = -1  # the label of an image whose class is unknown or hidden
ONE_DOMAIN = "all"  # the domain of every image in a dataset that has no domains
LABELS_FILE = "labels.json"  # holds a run's `ExtraLabels`, in the run folder

LabelsByPath = dict[str, str]  # the rows of a label table that have a label: path -> label, both as written there


class Item(NamedTuple):
    """One image file of a dataset.

    Attributes:
        path: The path relative to the dataset's image folder, with forward slashes.
        label: The index of the class, or `NO_LABEL`.
        domain: The name of the domain.
    """

    path: str
    label: int
    domain: str


def with_labels(items: Iterable[Item]) -> list[Item]:
    """Return the items that have a label."""
    return [item for item in items if item.label != NO_LABEL]


@dataclass(frozen=True)
class Split:
    """The training images, divided into labeled and unlabeled ones.

    Attributes:
        labeled: The images whose labels are trained on.
        unlabeled: The other training images. Their true labels, where known, are used for statistics only.
        origin: "generated" if SemAlign drew the split at random, or "found" if it came with the data.
    """

    labeled: list[Item]
    unlabeled: list[Item]
    origin: str

    @property
    def digest(self) -> str:
        """Return the SHA-256 of the sorted paths of the labeled images, which identifies the split."""
        paths = "\n".join(sorted(item.path for item in self.labeled))
        return hashlib.sha256(paths.encode(errors="surrogateescape")).hexdigest()


@dataclass(frozen=True)
class Duplicates:
    """The files that were removed or lost their label because they duplicate another image or are in its group.

    Attributes:
        of_target: Source images that were removed because they overlap with the test images.
        of_held_out: Source images that were removed because they overlap with the validation images.
        conflicting_labels: Files that are treated as unlabeled because a duplicate has a different label.
    """

    of_target: list[Item] = field(default_factory=list)
    of_held_out: list[Item] = field(default_factory=list)
    conflicting_labels: list[Item] = field(default_factory=list)


@dataclass(frozen=True)
class SeenImages:
    """The images that a stored model was trained on. They are identified by content, as their files may be gone.

    `a | b` is the union of two such records.

    Attributes:
        digests: The digest of each image file.
        groups: The groups, such as patients, that the images belong to.
        signatures: A function that loads the near-duplicate signatures by digest. It is called only when needed.
        is_complete: False if the model was also trained on images that are not listed anywhere.
    """

    digests: frozenset[str] = frozenset()
    groups: frozenset[str] = frozenset()
    signatures: Callable[[], dict[str, bytes]] = dict
    is_complete: bool = True

    def __or__(self, other: "SeenImages") -> "SeenImages":
        return SeenImages(
            self.digests | other.digests,
            self.groups | other.groups,
            lambda: self.signatures() | other.signatures(),
            self.is_complete and other.is_complete,
        )


class ExtraLabel(NamedTuple):
    """A label that DATASET.MORE_LABELS gave to one image.

    Attributes:
        path: Where the image was when it got the label.
        digest: The digest of the image file.
        label: The class name, or "" if the image's label was removed.
        replaces: The labels that the folders or the main table gave the image at that time.
        signature: The near-duplicate signature in Base64, to recognise the image after it is resized or saved again.
    """

    path: str
    digest: str
    label: str
    replaces: list[str]
    signature: str


@dataclass(frozen=True)
class ExtraLabels:
    """All labels that a run got through DATASET.MORE_LABELS. The run folder stores them in `LABELS_FILE`.

    Attributes:
        labels: The labels, one for each image.
        tables: The rows of each label table when it was last read, by the table's absolute path.
    """

    labels: list[ExtraLabel] = field(default_factory=list)
    tables: dict[str, LabelsByPath] = field(default_factory=dict)

    def write(self, file: Path, run: Path, root: Path) -> None:
        """Write the labels to `file`, with the run folder and dataset root so that `read` can follow a move."""
        folders = {"run": str(run.absolute()), "root": str(root)}
        content = {"format": FORMATS["run folder"], **folders, "labels": self.labels, "tables": self.tables}
        write_json(file, content, None)

    @classmethod
    def read(cls, file: Path, root: Path) -> "ExtraLabels":
        """Read the labels that `write` stored.

        The path of a table that was inside the run folder or the dataset is updated to where that folder is today.

        Args:
            file: The `LABELS_FILE` of a run folder.
            root: The current root folder of the dataset.

        Raises:
            SemAlignError: If the file is damaged.
        """
        content = read_json(file, limits.LIST_BYTES)
        check_format("run folder", content.get("format"), file)

        def current_path(table: Path) -> Path:
            if table.is_relative_to(content["run"]):
                return file.parent.absolute() / table.relative_to(content["run"])
            if table.is_relative_to(content["root"]):
                return root / table.relative_to(content["root"])
            return table

        try:
            tables = {str(current_path(Path(table))): dict(rows) for table, rows in content["tables"].items()}
            return cls([ExtraLabel(*row) for row in content["labels"]], tables)
        except (KeyError, TypeError, ValueError, AttributeError):
            raise SemAlignError(
                f"{file} is damaged. Move it away, and pass the run's label tables again with --labels."
            ) from None


@dataclass(frozen=True)
class Dataset:
    """A dataset whose images are divided into labeled, unlabeled, validation and test splits.

    Attributes:
        image_dir: The folder that every `Item.path` is relative to.
        class_names: The name of each class, in label order.
        sources: The names of the source domains.
        targets: The names of the target domains.
        split: The labeled and unlabeled training images.
        val: The validation images, which are held out from the source domains.
        test: The test images: those of the target domains, or the data's own test split.
        digests: The digest of each file's bytes, by path.
        is_benchmark: Whether this is a built-in benchmark, whose protocol fixes the splits and the decoding.
        layout: For a folder dataset, the layout that it was read with.
        content: For a folder dataset, one digest of all its images and labels, whichever domains are the sources.
        duplicates: The files that were removed or lost their label to prevent data leakage.
        non_images: The paths of the files that were skipped because they are not images.
        skipped: The images that were skipped because they cannot be read.
        identities: Which files are duplicates of each other, and which are in the same group.
        extra_labels: The labels from DATASET.MORE_LABELS.
        added_labels: How many of the extra labels were added to the labeled split after it was drawn.
        seen: The images that the stored model, or the run's initial weights, were trained on.
        seen_paths: The files of this dataset that are among `seen`, duplicate one of those, or are in its group.
        scored_name: A description of the evaluation images, if a stored model is evaluated on others than its run's.
    """

    image_dir: Path
    class_names: list[str]
    sources: list[str]
    targets: list[str]
    split: Split
    val: list[Item]
    test: list[Item]
    digests: dict[str, str] = field(default_factory=dict)
    is_benchmark: bool = False
    layout: str = ""
    content: str = ""
    duplicates: Duplicates = field(default_factory=Duplicates)
    non_images: list[str] = field(default_factory=list)
    skipped: list[Item] = field(default_factory=list)
    identities: Identities = field(default_factory=Identities)
    extra_labels: ExtraLabels = field(default_factory=ExtraLabels)
    added_labels: int = 0
    seen: SeenImages = SeenImages()
    seen_paths: frozenset[str] = frozenset()
    scored_name: str = ""

    @property
    def train(self) -> list[Item]:
        """Return all training images: the labeled ones, then the unlabeled ones."""
        return self.split.labeled + self.split.unlabeled

    @property
    def left_out(self) -> list[Item]:
        """Return the images that are in no split, because they would leak or cannot be read."""
        return self.duplicates.of_target + self.duplicates.of_held_out + self.skipped

    def without(self, unreadable: Collection[str]) -> "Dataset":
        """Return the dataset with the images at these paths removed from every split and listed in `skipped`."""

        def readable(items: list[Item]) -> list[Item]:
            return [item for item in items if item.path not in unreadable]

        if not unreadable:
            return self
        split = Split(readable(self.split.labeled), readable(self.split.unlabeled), self.split.origin)
        removed = [item for item in self.train + self.val + self.test if item.path in unreadable]
        skipped = sorted({*self.skipped, *removed})
        return replace(self, split=split, val=readable(self.val), test=readable(self.test), skipped=skipped)


@dataclass(frozen=True)
class UnsplitDataset:
    """The images that a reader found, before `partition.partition_dataset` splits them. Benchmarks come split.

    Attributes:
        dataset: The images. All training images are in `dataset.split.labeled`, with or without a label, except
            those that the data itself marks as unlabeled.
        domains: All domains of a folder dataset, including those that the run does not use.
        relabeled: The paths whose label comes from DATASET.MORE_LABELS.
        newly_labeled: The paths among `relabeled` that had no label before.
    """

    dataset: Dataset
    domains: Sequence[str] = ()
    relabeled: Collection[str] = ()
    newly_labeled: Collection[str] = ()
