"""images.json: the source images of a run, by content, and what each was used for."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from semalign import limits
from semalign.data.copies import pictures_in, set_apart
from semalign.data.dataset import Dataset, Item, Split, with_labels
from semalign.errors import some
from semalign.files import FORMATS, check_format, digest_of, read_json, write_json

_USES = ("labeled", "unlabeled", "held_out", "copies", "skipped")


def training_digest(dataset: Dataset) -> str:
    """Of the images' bytes, labels and order. Their names and their place do not count."""
    parts = (dataset.split.labeled, dataset.split.unlabeled)
    return digest_of([[f"{dataset.digests[path]} {label} {domain}" for path, label, domain in part] for part in parts])


def changes_in_words(paths_by_kind: Mapping[str, Collection[str]]) -> list[str]:
    return [f"{len(paths):,} {kind} ({some(sorted(paths), 3)})" for kind, paths in paths_by_kind.items() if paths]


def write_manifest(path: Path, dataset: Dataset) -> None:
    copies = dataset.copies.of_target + dataset.copies.of_held_out
    parts = (dataset.split.labeled, dataset.split.unlabeled, dataset.val, copies, dataset.skipped)
    rows = {use: [(*i, dataset.digests[i.path]) for i in part] for use, part in zip(_USES, parts, strict=True)}
    content = {"format": FORMATS["run folder"], "classes": dataset.class_names, "inherited": sorted(dataset.inherited)}
    write_json(path, content | rows, indent=None)


@dataclass(frozen=True)
class Manifest:
    classes: list[str]
    labeled: list[Item]
    unlabeled: list[Item]
    held_out: list[Item]
    copies: list[Item]
    skipped: list[Item]
    digests: dict[str, str]
    inherited: frozenset[str]

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        content = read_json(path, 4 * limits.LIST_BYTES)
        check_format("run folder", content.get("format"), path)
        items = {use: [Item(*row[:3]) for row in content[use]] for use in _USES}
        digests = {row[0]: row[3] for use in _USES for row in content[use]}
        return cls(content["classes"], digests=digests, inherited=frozenset(content.get("inherited", ())), **items)

    @property
    def trained_pictures(self) -> set[str]:
        return pictures_in(self.labeled + self.unlabeled, self.digests)

    def find_in(self, dataset: Dataset, *, split_is_given: bool, separates_copies: bool) -> tuple[Dataset, list[str]]:
        """The dataset divided as the run had it, whatever its files are called now; or else what has changed."""
        if differing := sorted(set(self.classes) ^ set(dataset.class_names)):
            return dataset, [f"classes that are new or gone: {some(differing)}"]
        others = {*dataset.train, *dataset.val, *dataset.left_out}
        trained, held_out, _, skipped = (
            self._take(items, others, dataset.digests)
            for items in (self.labeled + self.unlabeled, self.held_out, self.copies, self.skipped)
        )
        lost = [item for item in self.labeled + self.unlabeled if item not in trained]
        held_paths = {item.path for item in self.held_out}  # such an image may change: it is only scored
        added = [item for item in dataset.train if item in others and item.path not in held_paths]
        if lost or added:
            return dataset, self._describe(lost, added, dataset)
        split = Split([trained[i] for i in self.labeled], [trained[i] for i in self.unlabeled], dataset.split.origin)
        if split_is_given and set(split.labeled) != set(dataset.split.labeled) - set(skipped.values()):
            return dataset, ["the split file labels other images"]

        newly_held = with_labels(item for item in dataset.val + dataset.train if item in others)
        val, test, trained_on = [*held_out.values(), *newly_held], dataset.test, list[Item]()
        val += [item for item in dataset.val if item in skipped.values()]
        if separates_copies:
            val = set_apart(val, self.trained_pictures, dataset.digests)[0]
            test, trained_on = set_apart(test, self.trained_pictures, dataset.digests)
        in_training = set(trained.values())
        of_target = [item for item in dataset.copies.of_target if item not in in_training]
        copies = replace(dataset.copies, of_target=of_target, trained_on=trained_on)
        return replace(dataset, split=split, val=sorted(val), test=test, copies=copies, skipped=[*skipped.values()]), []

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
        pictures = set(dataset.digests.values())
        kinds: dict[str, list[str]] = {"changed": [], "under another label or domain": [], "missing": []}
        for item in lost:
            if self.digests[item.path] in pictures:
                kinds["under another label or domain"].append(item.path)
            else:
                kinds["changed" if item.path in today else "missing"].append(item.path)
        lost_paths, lost_pictures = {item.path for item in lost}, pictures_in(lost, self.digests)
        kinds["new"] = [
            i.path for i in added if i.path not in lost_paths and dataset.digests[i.path] not in lost_pictures
        ]
        return changes_in_words(kinds)
