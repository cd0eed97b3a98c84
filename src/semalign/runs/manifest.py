"""images.json, the manifest of a run: its source images, their content digests, and what each was used for."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from semalign.data.dataset import Dataset, Item, Split, with_labels
from semalign.errors import SemAlignError, join_names
from semalign.utils import limits
from semalign.utils.files import FORMATS, check_format, json_digest, read_json, write_json

# The fields of `Manifest` that list images.
IMAGE_LISTS = ("labeled", "unlabeled", "held_out", "copies", "skipped")


@dataclass(frozen=True)
class Manifest:
    """The source images of a run. The field names are keys of images.json; see docs/formats.md.

    Attributes:
        classes: The class names, in the order of their labels.
        labeled: The images that were trained on with their labels.
        unlabeled: The images that were trained on without labels.
        held_out: The validation images.
        copies: The images that were left out as duplicates of a target or validation image, or as part of its group.
        skipped: The images that could not be read.
        digests: The digest of each image's bytes, by path.
        groups: The group, such as a patient, of each image that has one, by path.
        inherited: The digests of the images that the model in MODEL.INIT_WEIGHTS was trained on.
        inherited_groups: The groups of those images.
        inherited_is_complete: False if that model was also trained on images that nothing lists.
    """

    classes: list[str]
    labeled: list[Item]
    unlabeled: list[Item]
    held_out: list[Item]
    copies: list[Item]
    skipped: list[Item]
    digests: Mapping[str, str]
    groups: Mapping[str, str] = field(default_factory=dict)
    inherited: frozenset[str] = frozenset()
    inherited_groups: frozenset[str] = frozenset()
    inherited_is_complete: bool = True

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> "Manifest":
        """Return the manifest of a run that trains on this dataset."""
        return cls(
            classes=dataset.class_names,
            labeled=dataset.split.labeled,
            unlabeled=dataset.split.unlabeled,
            held_out=dataset.val,
            copies=dataset.duplicates.of_target + dataset.duplicates.of_held_out,
            skipped=dataset.skipped,
            digests=dataset.digests,
            groups=dataset.identities.groups,
            inherited=dataset.seen.digests,
            inherited_groups=dataset.seen.groups,
            inherited_is_complete=dataset.seen.is_complete,
        )

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        """Read an images.json, or raise `SemAlignError` if it is damaged or from a newer release."""
        content = read_json(path, 4 * limits.LIST_BYTES)
        check_format("run folder", content.get("format"), path)
        try:
            return cls(
                content["classes"],
                **{name: [Item(*row[:3]) for row in content[name]] for name in IMAGE_LISTS},
                digests={row[0]: row[3] for name in IMAGE_LISTS for row in content[name]},
                groups=content.get("groups", {}),
                inherited=frozenset(content.get("inherited", ())),
                inherited_groups=frozenset(content.get("inherited_groups", ())),
                inherited_is_complete=content.get("inherited_is_complete", True),
            )
        except (KeyError, TypeError, IndexError):
            raise SemAlignError(f"{path} is damaged. Get a fresh copy of the run folder.") from None

    def write(self, path: Path) -> None:
        """Write the manifest as JSON, with each image as `[path, label, domain, digest]`."""
        rows = {name: [(*item, self.digests[item.path]) for item in getattr(self, name)] for name in IMAGE_LISTS}
        image_paths = [item.path for name in IMAGE_LISTS for item in getattr(self, name)]
        content = {
            "format": FORMATS["run folder"],
            "classes": self.classes,
            "inherited": sorted(self.inherited),
            "inherited_groups": sorted(self.inherited_groups),
            "inherited_is_complete": self.inherited_is_complete,
            "groups": {image: self.groups[image] for image in image_paths if image in self.groups},
        }
        write_json(path, content | rows, indent=None)

    @property
    def split(self) -> Split:
        """The labeled and unlabeled training images, as a `Split`."""
        return Split(self.labeled, self.unlabeled, "found")

    @property
    def trained(self) -> list[Item]:
        """All training images: the labeled ones, then the unlabeled ones."""
        return self.labeled + self.unlabeled

    def restore_split(self, dataset: Dataset, *, split_is_given: bool, also_in_test: bool) -> tuple[Dataset, list[str]]:
        """Split a dataset as the run had it, matching images by content if their files have been renamed.

        Args:
            dataset: The dataset as it has just been read.
            split_is_given: Whether its split comes from a split file, which must then label the same images.
            also_in_test: Whether to look for the run's images among the dataset's test images too.

        Returns:
            The dataset with the run's split and an empty list; or, if the training images have changed, the dataset
            as it was given and a description of each kind of change.
        """
        unmatched = {*dataset.train, *dataset.val, *dataset.left_out, *(dataset.test if also_in_test else ())}
        trained = self._match(self.trained, unmatched, dataset.digests)
        held_out = self._match(self.held_out, unmatched, dataset.digests)
        self._match(self.copies, unmatched, dataset.digests)  # so that they do not count as new images
        skipped = self._match(self.skipped, unmatched, dataset.digests)

        lost = [item for item in self.trained if item not in trained]
        held_out_paths = {item.path for item in self.held_out}  # These may change, as they are only evaluated on.
        added = [item for item in dataset.train if item in unmatched and item.path not in held_out_paths]
        if lost or added:
            return dataset, self._describe_changes(lost, added, dataset)
        split = Split([trained[i] for i in self.labeled], [trained[i] for i in self.unlabeled], dataset.split.origin)
        if split_is_given and set(split.labeled) != set(dataset.split.labeled) - set(skipped.values()):
            return dataset, ["the split file labels other images"]

        newly_held_out = with_labels(item for item in dataset.val + dataset.train if item in unmatched)
        val = [*held_out.values(), *newly_held_out, *(item for item in dataset.val if item in skipped.values())]
        in_training = set(trained.values())
        of_target = [item for item in dataset.duplicates.of_target if item not in in_training]
        duplicates = replace(dataset.duplicates, of_target=of_target)
        return replace(dataset, split=split, val=sorted(val), duplicates=duplicates, skipped=[*skipped.values()]), []

    def _match(self, stored: list[Item], unmatched: set[Item], digests: dict[str, str]) -> dict[Item, Item]:
        """Map stored images to current ones, which are removed from `unmatched`.

        An image is matched by its path if that file is unchanged, and otherwise by its content, label and domain.
        """
        matches = {item: item for item in stored if item in unmatched and digests[item.path] == self.digests[item.path]}
        unmatched.difference_update(matches)
        by_content = defaultdict(list)
        for item in sorted(unmatched, reverse=True):
            by_content[digests[item.path], item.label, item.domain].append(item)
        for item in stored:
            if item not in matches and (renamed := by_content.get((self.digests[item.path], item.label, item.domain))):
                matches[item] = renamed.pop()
                unmatched.remove(matches[item])
        return matches

    def _describe_changes(self, lost: list[Item], added: list[Item], dataset: Dataset) -> list[str]:
        """Count and name the images of each kind of change, as in "2 missing (a/cat/0.png, a/cat/1.png)"."""
        current_paths = {item.path for item in dataset.train + dataset.val + dataset.left_out}
        current_digests = set(dataset.digests.values()) - {""}
        changed, relabeled, missing = [], [], []
        for item in lost:
            if self.digests[item.path] in current_digests:
                relabeled.append(item.path)
            elif item.path in current_paths:
                changed.append(item.path)
            else:
                missing.append(item.path)
        lost_paths = {item.path for item in lost}
        lost_digests = {self.digests[item.path] for item in lost}
        new = [i.path for i in added if i.path not in lost_paths and dataset.digests[i.path] not in lost_digests]
        kinds = {"changed": changed, "under another label or domain": relabeled, "missing": missing, "new": new}
        return [f"{len(paths):,} {kind} ({join_names(sorted(paths), 3)})" for kind, paths in kinds.items() if paths]


def training_digest(split: Split, digests: Mapping[str, str]) -> str:
    """Return one digest of the training images' bytes, labels, domains and order. Their paths do not count."""
    image_lists = (split.labeled, split.unlabeled)
    return json_digest([[f"{digests[path]} {label} {domain}" for path, label, domain in each] for each in image_lists])
