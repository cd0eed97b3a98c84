"""SSDGFolder: the reader of the user's own images, with their classes, sources and targets."""

import logging
from dataclasses import replace

from semalign.config.option import AUTO
from semalign.data.contents import Contents, read_contents
from semalign.data.dataset import NO_LABEL, Dataset, Item, Split, Undivided, choose_domains
from semalign.data.given_labels import Relabeling, read_contents_to_relabel
from semalign.data.identities import Identities, identify
from semalign.data.listing import report_passed_over
from semalign.data.names import ONE_DOMAIN, Entry, check_spellings, clean_name, part_mentioned, part_named
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError, some
from semalign.files import digest_of
from semalign.log import logger, only_from


def read_folder(request: DataRequest) -> Undivided:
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
        content=digest_of(sorted(f"{contents.digests[e.path]}/{e.class_name}/{e.domain}/{e.part}" for e in entries)),
        passed_over=contents.passed_over,
        identities=identities,
        given_labels=relabeling.to_keep,
    )
    newly_labeled = {entry.path for entry in contents.entries if entry.path in relabeled and not entry.class_name}
    return Undivided(dataset, contents.domains, relabeled, newly_labeled)


def identities_of(contents: Contents, request: DataRequest) -> Identities:
    groups = {entry.path: entry.group for entry in contents.entries if entry.group}
    possible = {entry.path: entry.possible_groups for entry in contents.entries if entry.possible_groups}
    return replace(identify(contents.root, contents.digests, groups, request), possible_groups=possible)


def cells_of(request: DataRequest) -> int:
    """How many classes there are, times the sources that have labels."""
    with only_from(logging.ERROR):  # `read_folder` says it all
        contents = read_contents(request)
    sources, targets = _sources_and_targets(contents, request)
    labeled = {entry.domain for entry in _divide(contents.entries, sources, targets)[0] if entry.class_name}
    return len(labeled) * len(_class_names(contents, sources, targets, request))


def as_items(entries: list[Entry], class_names: list[str]) -> list[Item]:
    labels = {name: label for label, name in enumerate(class_names)}
    items = [Item(entry.path, labels.get(entry.class_name, NO_LABEL), entry.domain) for entry in entries]
    return sorted(items, key=lambda item: (item.domain, item.label, item.path))


def _sources_and_targets(contents: Contents, request: DataRequest) -> tuple[list[str], list[str]]:
    domains = contents.domains
    sources = [clean_name(name) for name in request.source_domains]
    targets = [clean_name(name) for name in request.target_domains]
    if any(entry.part for entry in contents.entries):
        # Naming the parts as domains asks for what is done anyway.
        sources = [name for name in sources if name in domains or part_mentioned(name) != "train"]
        targets = [name for name in targets if name in domains or part_mentioned(name) != "test"]
        if parts := [name for name in sources + targets if name not in domains and part_mentioned(name)]:
            raise SemAlignError(
                f"{parts[0]} is a part of the data, not a domain. To make it one, add DATASET.LAYOUT domain/class."
            )
        trainable = {entry.domain for entry in contents.entries if entry.part in ("train", None)}
        chosen, targets = choose_domains(domains, sources, targets)
        return [name for name in chosen if name in trainable], targets
    chosen, targets = choose_domains(domains, sources, targets)
    is_guessed = request.layout == AUTO and not (sources or request.columns)
    if is_guessed and (parts := [name for name in chosen if part_named(name) in ("val", "test")]):
        raise SemAlignError(
            f"'{parts[0]}' is named like images that are not to be trained on, but stands among the domains.\n"
            f"Choose the sources from {some(domains, 10)} with --source-domains, or make it the target."
        )
    return chosen, targets


def _class_names(contents: Contents, sources: list[str], targets: list[str], request: DataRequest) -> list[str]:
    """Those that have a label, and those that were named. Where each has names of its own, one is a slip."""
    found = {entry.class_name for part in _divide(contents.entries, sources, targets) for entry in part} - {""}
    named = {clean_name(name) for name in request.classes} - {""}
    if found - named and named - found:
        cure = "If its folders are domains of unlabeled images, add DATASET.LAYOUT domain. Else name"
        raise SemAlignError(
            f"{contents.root} has the classes {some(sorted(found - named))}, but not {some(sorted(named - found))}.\n"
            f"{cure if contents.layout == 'class' else 'Name'} all the classes, spelt as they are there."
        )
    check_spellings(found | named, "classes", contents.root, only_case=request.literal_labels)
    return sorted(found | named)


def _divide(entries: list[Entry], sources: list[str], targets: list[str]) -> tuple[list[Entry], ...]:
    """Training, held-out and test images. A target is tested whole, and takes the place of any test part."""
    train = [entry for entry in entries if entry.domain in sources and entry.part in ("train", None)]
    val = [entry for entry in entries if entry.part == "val" and entry.domain not in targets]
    test = [entry for entry in entries if (entry.domain in targets if targets else entry.part == "test")]
    return train, val, test


def _introduce(contents: Contents, class_names: list[str]) -> None:
    domains = contents.domains
    lines = [
        f"Domains: {'none' if domains == [ONE_DOMAIN] else some(domains, 20)}",
        f"Classes: {some(class_names, 40)}",
    ]
    if contents.layout:
        lines.append(f"The folders are read as {contents.layout}; DATASET.LAYOUT chooses another reading.")
    logger.info("\n".join(lines))
    report_passed_over(contents.root, contents.passed_over)
