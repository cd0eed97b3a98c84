"""Build the SSDGFolder dataset from a user's own images: choose the sources, the targets and the classes."""

import logging
from dataclasses import replace

from semalign.config.option import AUTO
from semalign.data.dataset import NO_LABEL, ONE_DOMAIN, Dataset, Item, Split, UnsplitDataset
from semalign.data.duplicates.identities import Identities, find_identities
from semalign.data.folder.contents import FolderContents, read_contents
from semalign.data.folder.label_names import ImageEntry, check_spellings, clean_name, first_split_mentioned, split_named
from semalign.data.folder.relabeling import Relabeling, read_contents_to_relabel
from semalign.data.images.listing import warn_about_non_images
from semalign.data.request import DataRequest
from semalign.data.splits import leave_domains_out
from semalign.errors import SemAlignError, join_names
from semalign.utils.files import json_digest
from semalign.utils.log import log_level, logger


def read_folder(request: DataRequest) -> UnsplitDataset:
    """Read a user's images and labels, apply any extra labels, and log the domains and classes that were found.

    Args:
        request: The DATASET settings.

    Returns:
        A dataset with every training image in `split.labeled`, whether it has a label or not. `partition_dataset`
        then removes data leakage, holds out validation images and draws the labeled subset.

    Raises:
        SemAlignError: The folders or the table are ambiguous, or do not match the named domains or classes.
    """
    contents = read_contents_to_relabel(request)
    sources, targets = _sources_and_targets(contents, request)
    class_names = _class_names(contents, sources, targets, request)
    _log_summary(contents, class_names)
    identities = find_folder_identities(contents, request)
    relabeling = Relabeling(contents, identities, request, class_names)
    entries = relabeling.entries
    train, val, test = (as_items(split, class_names) for split in _train_val_test(entries, sources, targets))
    dataset = Dataset(
        contents.root,
        class_names,
        sources,
        targets,
        Split(train, [], "found"),
        val,
        test,
        contents.digests,
        layout=contents.layout,
        content=json_digest(
            sorted(f"{contents.digests[e.path]}/{e.class_name}/{e.domain}/{e.split_name}" for e in entries)
        ),
        non_images=contents.non_images,
        identities=identities,
        extra_labels=relabeling.to_store,
    )
    relabeled = relabeling.by_path.keys()
    newly_labeled = {entry.path for entry in contents.entries if entry.path in relabeled and not entry.class_name}
    return UnsplitDataset(dataset, contents.domains, relabeled, newly_labeled)


def count_class_domain_pairs(request: DataRequest) -> int:
    """Return the number of classes times the number of source domains that have labeled training images."""
    with log_level(logging.ERROR):  # `read_folder` logs the same lines later
        contents = read_contents(request)
    sources, targets = _sources_and_targets(contents, request)
    train, _, _ = _train_val_test(contents.entries, sources, targets)
    labeled_domains = {entry.domain for entry in train if entry.class_name}
    return len(labeled_domains) * len(_class_names(contents, sources, targets, request))


def find_folder_identities(contents: FolderContents, request: DataRequest) -> Identities:
    """Find which of the folder's images are duplicates of each other, and which are in the same group."""
    groups = {entry.path: entry.group for entry in contents.entries if entry.group}
    possible = {entry.path: entry.possible_groups for entry in contents.entries if entry.possible_groups}
    return replace(find_identities(contents.root, contents.digests, groups, request), possible_groups=possible)


def as_items(entries: list[ImageEntry], class_names: list[str]) -> list[Item]:
    """Convert entries to dataset items, sorted by domain, label and path.

    An item's label is the index of its class in `class_names`, or `NO_LABEL` if the class is not there.
    """
    labels = {name: label for label, name in enumerate(class_names)}
    items = [Item(entry.path, labels.get(entry.class_name, NO_LABEL), entry.domain) for entry in entries]
    return sorted(items, key=lambda item: (item.domain, item.label, item.path))


def _sources_and_targets(contents: FolderContents, request: DataRequest) -> tuple[list[str], list[str]]:
    domains = contents.domains
    named_sources = [clean_name(name) for name in request.source_domains]
    named_targets = [clean_name(name) for name in request.target_domains]
    if any(entry.split_name for entry in contents.entries):
        # Naming the train split as a source, or the test split as the target, asks for what happens anyway.
        named_sources = [name for name in named_sources if name in domains or first_split_mentioned(name) != "train"]
        named_targets = [name for name in named_targets if name in domains or first_split_mentioned(name) != "test"]
        for name in named_sources + named_targets:
            if name not in domains and first_split_mentioned(name):
                raise _split_is_not_a_domain(name, contents.layout)
        trainable = {entry.domain for entry in contents.entries if entry.split_name in ("train", None)}
        sources, targets = leave_domains_out(domains, named_sources, named_targets)
        return [name for name in sources if name in trainable], targets

    sources, targets = leave_domains_out(domains, named_sources, named_targets)
    are_inferred = request.layout == AUTO and not (named_sources or request.columns)
    if are_inferred and (suspects := [name for name in sources if split_named(name) in ("val", "test")]):
        raise SemAlignError(
            f"The domain '{suspects[0]}' is named like a validation or test split, but would be trained on.\n"
            f"Make it the target with --target-domains, or choose the sources from {join_names(domains, 10)} with "
            "--source-domains."
        )
    return sources, targets


def _split_is_not_a_domain(name: str, layout: str) -> SemAlignError:
    if layout:
        levels = [{"split": "domain", "domain": "any"}.get(level, level) for level in layout.split("/")]
        cure = f"add DATASET.LAYOUT {'/'.join(levels)}"
    else:
        cure = "name the table's split column third in DATASET.COLUMNS, after the path and the label"
    return SemAlignError(
        f"'{name}' is a split of the data (train, val or test), not a domain.\n"
        f"Remove it from --source-domains or --target-domains. To treat the splits as domains, {cure}."
    )


def _class_names(contents: FolderContents, sources: list[str], targets: list[str], request: DataRequest) -> list[str]:
    """Return the classes that occur as labels or are named in DATASET.CLASSES, sorted.

    Either set may contain the other. If each has a name that the other lacks, one is probably misspelt.
    """
    found = {entry.class_name for split in _train_val_test(contents.entries, sources, targets) for entry in split}
    found -= {""}
    named = {clean_name(name) for name in request.classes} - {""}
    if found - named and named - found:
        cure = "Name all the classes with --classes, spelt as in the data."
        if contents.layout == "class":
            cure += " If the folders are domains of unlabeled images, add DATASET.LAYOUT domain."
        raise SemAlignError(
            f"The classes in {contents.root} do not match --classes. Only in the data: "
            f"{join_names(sorted(found - named))}. Only in --classes: {join_names(sorted(named - found))}.\n{cure}"
        )
    check_spellings(found | named, "classes", contents.root, only_case=request.literal_labels)
    return sorted(found | named)


def _train_val_test(
    entries: list[ImageEntry], sources: list[str], targets: list[str]
) -> tuple[list[ImageEntry], list[ImageEntry], list[ImageEntry]]:
    """Split the entries. If there are targets, all their images are the test set, in place of any test split."""
    train = [entry for entry in entries if entry.domain in sources and entry.split_name in ("train", None)]
    val = [entry for entry in entries if entry.split_name == "val" and entry.domain not in targets]
    if targets:
        test = [entry for entry in entries if entry.domain in targets]
    else:
        test = [entry for entry in entries if entry.split_name == "test"]
    return train, val, test


def _log_summary(contents: FolderContents, class_names: list[str]) -> None:
    domains = contents.domains
    lines = [
        f"Domains: {'none' if domains == [ONE_DOMAIN] else join_names(domains, 20)}",
        f"Classes: {join_names(class_names, 40)}",
    ]
    if contents.layout:
        ignored = ", where 'any' is a level whose names are ignored" if "any" in contents.layout.split("/") else ""
        lines.append(f"The folders are read as {contents.layout}{ignored}. If that is wrong, set DATASET.LAYOUT.")
    logger.info("\n".join(lines))
    warn_about_non_images(contents.root, contents.non_images)
