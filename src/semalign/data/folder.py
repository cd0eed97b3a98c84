"""SSDGFolder: the user's own images, divided into what is trained on, held out and tested."""

from dataclasses import replace
from pathlib import Path

from semalign.config.option import AUTO
from semalign.data.contents import Contents, read_contents
from semalign.data.copies import one_label_each, pictures_in, report_copies, set_apart
from semalign.data.dataset import NO_LABEL, Copies, Dataset, Item, Split, choose_domains, report_gaps, with_labels
from semalign.data.holdout import hold_out
from semalign.data.listing import report_passed_over
from semalign.data.more_labels import read_more_labels
from semalign.data.names import ONE_DOMAIN, Entry, check_spellings, clean_name, part_mentioned, part_named
from semalign.data.request import DataRequest
from semalign.data.splits import draw_split, labels_per_class, read_split, split_name, store_split
from semalign.errors import SemAlignError, some
from semalign.files import digest_of
from semalign.log import logger


def read_folder(request: DataRequest) -> Dataset:
    contents = read_contents(request)
    sources, targets = _sources_and_targets(contents, request)
    class_names = _class_names(contents, sources, targets, request)
    _introduce(contents, class_names)
    more = read_more_labels(request.more_labels, contents.root, contents.entries, class_names)
    newly_labeled = {entry.path for entry in contents.entries if entry.path in more and not entry.class_name}
    entries = [
        entry._replace(class_name=more[entry.path]) if entry.path in more else entry for entry in contents.entries
    ]
    train, val, test = _divide(entries, sources, targets)

    pool, given_val, target = (as_items(entries, class_names) for entries in (train, val, test))
    # Without digests, no file is a copy of another.
    pictures = contents.digests if request.separate_copies else dict.fromkeys(contents.digests, "")
    settled, disputed = one_label_each(pool + given_val, pictures)
    pool, given_val = settled[: len(pool)], with_labels(settled[len(pool) :])
    target, disputed_in_target = one_label_each(target, pictures)
    # Labels that were added later join once the split is drawn, so that none is held out or hidden.
    added = {item.path: item for item in with_labels(pool) if item.path in more}
    pool = [item._replace(label=NO_LABEL) if item.path in newly_labeled else item for item in pool]
    listed = pool  # a stored split may name any of these
    scored, in_target = with_labels(target), pictures_in(target, pictures)
    pool, leaked = set_apart(pool, in_target, pictures)
    given_val, leaked_val = set_apart(given_val, in_target, pictures)
    if request.needs_labels and len({item.label for item in with_labels([*pool, *added.values()])}) < 2:
        beside = f", besides the {len(leaked):,} that are copies of target images" if leaked else ""
        raise SemAlignError(f"The sources in {contents.root} need labeled images of two classes or more{beside}.")
    if targets and not scored:
        raise SemAlignError(f"The target {some(targets)} has no labeled image to test on. Leave out --target-domains.")
    if unscored := len(target) - len(scored):
        logger.info(f"Test images without a label, which are neither trained on nor scored: {unscored:,}.")
    report_gaps(pool + target, class_names)

    dataset = Dataset(
        contents.root,
        class_names,
        sources,
        targets,
        Split(pool, [], "found"),
        given_val,
        scored,
        contents.digests,
        layout=contents.layout,
        content=digest_of(sorted(f"{contents.digests[e.path]}/{e.class_name}/{e.domain}/{e.part}" for e in entries)),
        copies=Copies(of_target=leaked + leaked_val, two_labels=disputed + disputed_in_target),
        passed_over=contents.passed_over,
    )
    dataset = _with_split(dataset, listed, pictures, contents.domains, request)
    report_copies(dataset.copies, contents.digests)
    labeled = dataset.split.labeled + [added[item.path] for item in dataset.split.unlabeled if item.path in added]
    unlabeled = [item for item in dataset.split.unlabeled if item.path not in added]
    return replace(dataset, split=replace(dataset.split, labeled=labeled, unlabeled=unlabeled))


def cells_of(request: DataRequest) -> int:
    """How many classes there are, times the sources that have labels."""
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


def _with_split(
    dataset: Dataset, listed: list[Item], pictures: dict[str, str], domains: list[str], request: DataRequest
) -> Dataset:
    """Hold images out, unless the data names its own, and hide all but DATASET.NUM_LABELED of the other labels."""
    pool, val = dataset.train, dataset.val
    hides_labels = request.num_labeled >= 0
    labeled_domains = len({item.domain for item in with_labels(pool)})
    if hides_labels and not labeled_domains:
        raise SemAlignError(
            f"The sources in {dataset.image_dir} have no labels to draw from. Ask for no number of them."
        )
    per_class = labels_per_class(request.num_labeled, labeled_domains, len(dataset.class_names)) if hides_labels else 1
    val = val or hold_out(
        pool,
        pictures,
        request.val_percent,
        keep=per_class,
        every_class=request.val_every_class,
        needs_score=not dataset.test,
    )
    # Stored only on request: a file left among the images would hide those added later.
    name = split_name(domains, dataset.sources, dataset.targets, request.num_labeled, request.seed)
    file = Path(request.split_dir).expanduser().absolute() / name if request.split_dir and hides_labels else None
    if file and file.exists():
        stored = read_split(file, listed, dataset.targets, {item.path for item in dataset.copies.two_labels})
        return _with_stored_split(dataset, stored, pictures, request.val_percent)

    held = set(val)
    pool, twins = set_apart([item for item in pool if item not in held], pictures_in(val, pictures), pictures)
    split = Split(with_labels(pool), [item for item in pool if item.label == NO_LABEL], "found")
    if hides_labels:
        split = draw_split(pool, dataset.class_names, per_class, request.seed, allow_short=not request.needs_labels)
    if file:
        store_split(file, split)
    return replace(dataset, split=split, val=val, copies=replace(dataset.copies, of_held_out=twins))


def _with_stored_split(dataset: Dataset, stored: Split, pictures: dict[str, str], val_share: float) -> Dataset:
    """The file decides what is trained on, copies of the target aside. The labeled images that it omits are scored."""
    allowed = set(dataset.train)
    labeled = [item for item in stored.labeled if item in allowed and item.label != NO_LABEL]
    unlabeled = [item for item in stored.unlabeled if item in allowed]
    unlabeled += [item for item in stored.labeled if item in allowed and item.label == NO_LABEL]
    used = {*labeled, *unlabeled}
    omitted = dataset.val or [item for item in with_labels(dataset.train) if item not in used and val_share]
    unseen, twins = set_apart(omitted, pictures_in(used, pictures), pictures)
    val = list({pictures[item.path] or item.path: item for item in unseen}.values())
    twins += sorted(set(unseen) - set(val))
    copies = replace(dataset.copies, of_held_out=twins)
    return replace(dataset, split=Split(labeled, unlabeled, stored.origin), val=val, copies=copies)
