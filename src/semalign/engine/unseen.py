"""The images that a stored model may be scored on: those that it has not trained on, known by content."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from yacs.config import CfgNode

from semalign.config.keys import SHARED_OPTIONS
from semalign.config.tree import Settings, flatten, frozen
from semalign.data.contents import Contents, read_contents
from semalign.data.copies import one_label_each, report_copies, set_apart
from semalign.data.dataset import Copies, Dataset, Split, with_labels
from semalign.data.folder import as_items
from semalign.data.listing import report_passed_over
from semalign.data.names import FOLDER, Entry, clean_name, part_mentioned
from semalign.data.readers import Reader
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError, some, unknown
from semalign.log import only_from
from semalign.runs import format1
from semalign.runs.earlier_run import EarlierRun
from semalign.runs.scored_images import reported_images

_DOMAINS = ("DATASET.SOURCE_DOMAINS", "DATASET.TARGET_DOMAINS")
_READING = ("DATASET.TABLE", "DATASET.COLUMNS", "DATASET.LAYOUT")


def unseen_images(
    run: EarlierRun, cfg: CfgNode, given: Settings, class_names: list[str], read: Reader
) -> tuple[Dataset, str]:
    """A dataset with the model's classes, and the name of its reported images. `cfg` is the run's, under `given`."""
    request, test_split = DataRequest.from_config(cfg), cfg.TEST.SPLIT
    is_same_task = run.identity["DATASET.NAME"] == request.name and all(
        set(given[key]) == set(run.identity[key]) for key in _DOMAINS if given.get(key)
    )
    if is_same_task:
        with suppress(SemAlignError), only_from(logging.ERROR):
            dataset = run.find_images(read(cfg), request)
            return dataset, reported_images(dataset.unseen_at_the_start(), test_split)[1]

    if request.name == FOLDER:
        contents = _read_as_stored_or_afresh(run, request, given, class_names)
        sources, targets = (run.identity[key] for key in _DOMAINS)
        dataset, name = labeled_folder(contents, class_names, given, test_split, sources, targets)
    else:
        dataset = read(frozen(flatten(cfg) | {_DOMAINS[0]: given.get(_DOMAINS[0], ())}))
        name = reported_images(dataset, test_split)[1]
        if dataset.class_names != class_names:
            raise SemAlignError(
                f"The model knows {some(class_names)}, but the dataset has {some(dataset.class_names)}."
            )
        if dataset.is_benchmark and is_same_task and test_split == "test":
            return dataset, name  # its own target, with the duplicates that the protocol has
    return _without_trained(run, dataset, name, request.root, test_split)


def _without_trained(run: EarlierRun, dataset: Dataset, name: str, root: str, test_split: str) -> tuple[Dataset, str]:
    trained, unknowable = run.trained_pictures(dataset, root)
    before = reported_images(dataset, test_split)[0]
    unseen, seen = set_apart(before, trained, dataset.digests)
    if seen and not unseen:
        raise SemAlignError(
            f"The model has trained on all {len(seen):,} images of {name}, so none of them is unseen.\n"
            "Name other images with --root or --target-domains; `semalign predict` labels any."
        )
    if seen:
        name += f", less {len(seen):,} that the model trained on"
    if unknowable:
        name += f", which may include training images: {unknowable:,} of those are no longer where they were"
    val, test = (set_apart(part, trained, dataset.digests)[0] for part in (dataset.val, dataset.test))
    return replace(dataset, val=val, test=test, copies=replace(dataset.copies, trained_on=seen)), name


def labeled_folder(
    contents: Contents, class_names: list[str], given: Settings, test_split: str, sources: list[str], targets: list[str]
) -> tuple[Dataset, str]:
    """Any folder or table whose classes the model knows. It need not have them all, nor anything to train on.

    `sources` and `targets` are those that the model had.
    """
    entries, name = _choose(contents, targets, test_split, given)
    _refuse_other_classes(entries, class_names, contents.root)
    report_passed_over(contents.root, contents.passed_over)
    items, disputed = one_label_each(as_items(entries, class_names), contents.digests)
    report_copies(Copies(two_labels=disputed), contents.digests)
    labeled = with_labels(items)
    if not labeled:
        raise SemAlignError(f"There is no labeled image to score in {name}. `semalign predict` needs no labels.")
    scored_domains = sorted({item.domain for item in labeled} - set(sources))
    val, test = (labeled, []) if test_split == "val" else ([], labeled)
    no_split = Split([], [], "found")
    return Dataset(contents.root, class_names, sources, scored_domains, no_split, val, test, contents.digests), name


def _read_as_stored_or_afresh(
    run: EarlierRun, request: DataRequest, given: Settings, class_names: list[str]
) -> Contents:
    """Under another root, the run's table or layout holds only if it fits."""
    if request.suffixes == format1.SUFFIXES:
        request = replace(request, suffixes=())
    is_elsewhere = Path(request.root).expanduser().resolve() != Path(run.settings()["DATASET.ROOT"]).resolve()
    if not (is_elsewhere or given.keys() & _READING):
        return read_contents(request)
    with suppress(SemAlignError):
        contents = read_contents(request)
        _refuse_other_classes(contents.entries, class_names, contents.root)
        if all(contents.digests.values()) or not request.table:
            return contents
    table, columns, layout = (given.get(key, SHARED_OPTIONS[key].default) for key in _READING)
    return read_contents(replace(request, table=table, columns=columns, layout=layout))


def _choose(contents: Contents, usual_targets: list[str], test_split: str, given: Settings) -> tuple[list[Entry], str]:
    """The domains that were asked for; else the run's target, or a test part, if the folder has one; else all."""
    entries, domains = contents.entries, contents.domains
    has_parts = any(entry.part == "test" for entry in entries)
    sources, targets = ([clean_name(name) for name in given.get(key, ())] for key in _DOMAINS)
    targets = [name for name in targets if name in domains or not (has_parts and part_mentioned(name) == "test")]
    for name in targets or sources:
        if name not in domains:
            raise unknown("domain", name, domains)
    if not (targets or sources) and set(usual_targets) <= set(domains):
        targets = usual_targets
    if test_split == "val":
        sources, targets = sources or [name for name in domains if name not in targets], []
    if named := targets or sources:
        return [entry for entry in entries if entry.domain in named], ", ".join(named)
    if has_parts:
        return [entry for entry in entries if entry.part == "test"], "the test images"
    return entries, f"the labeled images in {contents.root}"


def _refuse_other_classes(entries: list[Entry], class_names: list[str], root: Path) -> None:
    if others := sorted({entry.class_name for entry in entries} - {"", *class_names}):
        raise SemAlignError(
            f"The model knows {some(class_names)}, but {root} also has {some(others)}.\n"
            "Rename those classes or move them away; DATASET.LAYOUT says which level of folders is the class."
        )
