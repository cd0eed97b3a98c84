"""images.json: the source images of a run, by content, and what each was used for."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from semalign.data.dataset import Dataset, Item, Split, with_labels
from semalign.errors import SemAlignError, join_names
from semalign.utils import limits
from semalign.utils.files import FORMATS, check_format, json_digest, read_json, write_json

_USES = ("labeled", "unlabeled", "held_out", "copies", "skipped")


def training_digest(split: Split, digests: Mapping[str, str]) -> str:
    """Of the training images' bytes, labels and order. Their names and their place do not count."""
    parts = (split.labeled, split.unlabeled)
    return json_digest([[f"{digests[path]} {label} {domain}" for path, label, domain in part] for part in parts])


def changes_in_words(paths_by_kind: Mapping[str, Collection[str]]) -> list[str]:
    return [f"{len(paths):,} {kind} ({join_names(sorted(paths), 3)})" for kind, paths in paths_by_kind.items() if paths]


@dataclass(frozen=True)
class Manifest:
    """The fields from `inherited` on describe what MODEL.INIT_WEIGHTS had learnt from."""

    classes: list[str]
    labeled: list[Item]
    unlabeled: list[Item]
    held_out: list[Item]
    copies: list[Item]
    skipped: list[Item]
    digests: Mapping[str, str]  # by path
    groups: Mapping[str, str] = field(default_factory=dict)  # by path
    inherited: frozenset[str] = frozenset()  # digests
    inherited_groups: frozenset[str] = frozenset()
    inherited_is_complete: bool = True

    @classmethod
    def of(cls, dataset: Dataset) -> "Manifest":
        split, seen, copies = dataset.split, dataset.seen, dataset.duplicates.of_target + dataset.duplicates.of_held_out
        parts = (split.labeled, split.unlabeled, dataset.val, copies, dataset.skipped)
        groups = dataset.identities.groups
        return cls(dataset.class_names, *parts, dataset.digests, groups, seen.digests, seen.groups, seen.is_complete)

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        content = read_json(path, 4 * limits.LIST_BYTES)
        check_format("run folder", content.get("format"), path)
        try:
            return cls(
                content["classes"],
                **{use: [Item(*row[:3]) for row in content[use]] for use in _USES},
                digests={row[0]: row[3] for use in _USES for row in content[use]},
                groups=content.get("groups", {}),
                inherited=frozenset(content.get("inherited", ())),
                inherited_groups=frozenset(content.get("inherited_groups", ())),
                inherited_is_complete=content.get("inherited_is_complete", True),
            )
        except (KeyError, TypeError, IndexError):
            raise SemAlignError(f"{path} is damaged. Get a fresh copy of the run folder.") from None

    def write(self, path: Path) -> None:
        rows = {use: [(*item, self.digests[item.path]) for item in getattr(self, use)] for use in _USES}
        content = {
            "format": FORMATS["run folder"],
            "classes": self.classes,
            "inherited": sorted(self.inherited),
            "inherited_groups": sorted(self.inherited_groups),
            "inherited_is_complete": self.inherited_is_complete,
            "groups": {row[0]: self.groups[row[0]] for use in _USES for row in rows[use] if row[0] in self.groups},
        }
        write_json(path, content | rows, indent=None)

    @property
    def split(self) -> Split:
        return Split(self.labeled, self.unlabeled, "found")

    @property
    def trained(self) -> list[Item]:
        return self.labeled + self.unlabeled

    def find_in(self, dataset: Dataset, *, split_is_given: bool, also_in_test: bool) -> tuple[Dataset, list[str]]:
        """The dataset divided as the run had it, whatever its files are called now; or else what has changed.

        With `also_in_test`, the run's images may be among those that are now read as test images.
        """
        others = {*dataset.train, *dataset.val, *dataset.left_out, *(dataset.test if also_in_test else ())}
        trained, held_out, _, skipped = (
            self._take(items, others, dataset.digests)
            for items in (self.trained, self.held_out, self.copies, self.skipped)
        )
        lost = [item for item in self.trained if item not in trained]
        held_paths = {item.path for item in self.held_out}  # such an image may change: it is only scored
        added = [item for item in dataset.train if item in others and item.path not in held_paths]
        if lost or added:
            return dataset, self._describe(lost, added, dataset)
        split = Split([trained[i] for i in self.labeled], [trained[i] for i in self.unlabeled], dataset.split.origin)
        if split_is_given and set(split.labeled) != set(dataset.split.labeled) - set(skipped.values()):
            return dataset, ["the split file labels other images"]

        newly_held = with_labels(item for item in dataset.val + dataset.train if item in others)
        val = [*held_out.values(), *newly_held, *(item for item in dataset.val if item in skipped.values())]
        in_training = set(trained.values())
        copies = replace(
            dataset.duplicates, of_target=[i for i in dataset.duplicates.of_target if i not in in_training]
        )
        return replace(dataset, split=split, val=sorted(val), duplicates=copies, skipped=[*skipped.values()]), []

    def _take(self, stored: list[Item], others: set[Item], digests: dict[str, str]) -> dict[Item, Item]:
        """Each stored image with today's, which leaves `others`: by its path if that still fits, else by content."""
        found = {item: item for item in stored if item in others and digests[item.path] == self.digests[item.path]}
        others.difference_update(found)
        spare = defaultdict(list)
        for item in sorted(others, reverse=True):
            spare[digests[item.path], item.label, item.domain].append(item)
        for item in stored:
            if item not in found and (renamed := spare.get((self.digests[item.path], item.label, item.domain))):
                found[item] = renamed.pop()
                others.remove(found[item])
        return found

    def _describe(self, lost: list[Item], added: list[Item], dataset: Dataset) -> list[str]:
        today = {item.path for item in dataset.train + dataset.val + dataset.left_out}
        pictures = set(dataset.digests.values()) - {""}
        kinds: dict[str, list[str]] = {"changed": [], "under another label or domain": [], "missing": []}
        for item in lost:
            if self.digests[item.path] in pictures:
                kinds["under another label or domain"].append(item.path)
            else:
                kinds["changed" if item.path in today else "missing"].append(item.path)
        lost_paths, lost_pictures = {item.path for item in lost}, {self.digests[item.path] for item in lost}
        kinds["new"] = [
            i.path for i in added if i.path not in lost_paths and dataset.digests[i.path] not in lost_pictures
        ]
        return changes_in_words(kinds)
