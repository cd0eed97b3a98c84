"""SSDGFolder: the reader of the user's own images, with their classes, sources and targets."""

import logging
from dataclasses import replace

from semalign.config.option import AUTO
from semalign.data.dataset import NO_LABEL, ONE_DOMAIN, Dataset, Item, Split, UnsplitDataset
from semalign.data.duplicates.identities import Identities, find_identities
from semalign.data.folder.contents import FolderContents, read_contents
from semalign.data.folder.label_names import ImageEntry, check_spellings, clean_name, split_mentioned, split_named
from semalign.data.folder.relabeling import Relabeling, read_contents_to_relabel
from semalign.data.images.listing import warn_about_non_images
from semalign.data.request import DataRequest
from semalign.data.splits import leave_domains_out
from semalign.errors import SemAlignError, join_names
from semalign.utils.files import json_digest
from semalign.utils.log import log_level, logger


def read_folder(request: DataRequest) -> UnsplitDataset:
    contents = read_contents_to_relabel(request)
    sources, targets = _sources_and_targets(contents, request)
    class_names = _class_names(contents, sources, targets, request)
    _introduce(contents, class_names)
    identities = identities_of(contents, request)
    relabeling = Relabeling(contents, identities, request, class_names)
    entries, relabeled = relabeling.entries, relabeling.by_path.keys()
    pool, val, test = (as_items(part, class_names) for part in _divide(entries, sources, targets))
    dataset = Dataset(
        contents.root,
        class_names,
        sources,
        targets,
        Split(pool, [], "found"),
        val,
        test,
        contents.digests,
        layout=contents.layout,
        content=json_digest(
            sorted(f"{contents.digests[e.path]}/{e.class_name}/{e.domain}/{e.split_name}" for e in entries)
        ),
        non_images=contents.non_images,
        identities=identities,
        extra_labels=relabeling.to_keep,
    )
    newly_labeled = {entry.path for entry in contents.entries if entry.path in relabeled and not entry.class_name}
    return UnsplitDataset(dataset, contents.domains, relabeled, newly_labeled)


def identities_of(contents: FolderContents, request: DataRequest) -> Identities:
    groups = {entry.path: entry.group for entry in contents.entries if entry.group}
    possible = {entry.path: entry.possible_groups for entry in contents.entries if entry.possible_groups}
    return replace(find_identities(contents.root, contents.digests, groups, request), possible_groups=possible)


def count_class_domain_pairs(request: DataRequest) -> int:
    """How many classes there are, times the sources that have labels."""
    with log_level(logging.ERROR):  # `read_folder` says it all
        contents = read_contents(request)
    sources, targets = _sources_and_targets(contents, request)
    labeled = {entry.domain for entry in _divide(contents.entries, sources, targets)[0] if entry.class_name}
    return len(labeled) * len(_class_names(contents, sources, targets, request))


def as_items(entries: list[ImageEntry], class_names: list[str]) -> list[Item]:
    labels = {name: label for label, name in enumerate(class_names)}
    items = [Item(entry.path, labels.get(entry.class_name, NO_LABEL), entry.domain) for entry in entries]
    return sorted(items, key=lambda item: (item.domain, item.label, item.path))


def _sources_and_targets(contents: FolderContents, request: DataRequest) -> tuple[list[str], list[str]]:
    domains = contents.domains
    sources = [clean_name(name) for name in request.source_domains]
    targets = [clean_name(name) for name in request.target_domains]
    if any(entry.split_name for entry in contents.entries):
        # Naming the parts as domains asks for what is done anyway.
        sources = [name for name in sources if name in domains or split_mentioned(name) != "train"]
        targets = [name for name in targets if name in domains or split_mentioned(name) != "test"]
        if parts := [name for name in sources + targets if name not in domains and split_mentioned(name)]:
            raise SemAlignError(
                f"{parts[0]} is a part of the data, not a domain. To make it one, add DATASET.LAYOUT domain/class."
            )
        trainable = {entry.domain for entry in contents.entries if entry.split_name in ("train", None)}
        chosen, targets = leave_domains_out(domains, sources, targets)
        return [name for name in chosen if name in trainable], targets
    chosen, targets = leave_domains_out(domains, sources, targets)
    is_guessed = request.layout == AUTO and not (sources or request.columns)
    if is_guessed and (parts := [name for name in chosen if split_named(name) in ("val", "test")]):
        raise SemAlignError(
            f"'{parts[0]}' is named like images that are not to be trained on, but stands among the domains.\n"
            f"Choose the sources from {join_names(domains, 10)} with --source-domains, or make it the target."
        )
    return chosen, targets


def _class_names(contents: FolderContents, sources: list[str], targets: list[str], request: DataRequest) -> list[str]:
    """Those that have a label, and those that were named. Where each has names of its own, one is a slip."""
    found = {entry.class_name for part in _divide(contents.entries, sources, targets) for entry in part} - {""}
    named = {clean_name(name) for name in request.classes} - {""}
    if found - named and named - found:
        cure = "If its folders are domains of unlabeled images, add DATASET.LAYOUT domain. Else name"
        raise SemAlignError(
            f"{contents.root} has the classes {join_names(sorted(found - named))}, but not {join_names(sorted(named - found))}.\n"
            f"{cure if contents.layout == 'class' else 'Name'} all the classes, spelt as they are there."
        )
    check_spellings(found | named, "classes", contents.root, only_case=request.literal_labels)
    return sorted(found | named)


def _divide(entries: list[ImageEntry], sources: list[str], targets: list[str]) -> tuple[list[ImageEntry], ...]:
    """Training, held-out and test images. A target is tested whole, and takes the place of any test part."""
    train = [entry for entry in entries if entry.domain in sources and entry.split_name in ("train", None)]
    val = [entry for entry in entries if entry.split_name == "val" and entry.domain not in targets]
    test = [entry for entry in entries if (entry.domain in targets if targets else entry.split_name == "test")]
    return train, val, test


def _introduce(contents: FolderContents, class_names: list[str]) -> None:
    domains = contents.domains
    lines = [
        f"Domains: {'none' if domains == [ONE_DOMAIN] else join_names(domains, 20)}",
        f"Classes: {join_names(class_names, 40)}",
    ]
    if contents.layout:
        lines.append(f"The folders are read as {contents.layout}; DATASET.LAYOUT chooses another reading.")
    logger.info("\n".join(lines))
    warn_about_non_images(contents.root, contents.non_images)
