"""The images that a stored model is to be scored on: those of its own run, or any others of its classes."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from semalign.config.config import Config
from semalign.data import leakage
from semalign.data.contents import Contents, read_contents
from semalign.data.dataset import Copies, Dataset, SeenImages, Split, with_labels
from semalign.data.folder import as_items, identities_of
from semalign.data.given_labels import GivenLabels, Relabeling
from semalign.data.listing import report_passed_over
from semalign.data.names import FOLDER, Entry, clean_name, part_mentioned
from semalign.data.readers import Reader
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError, some, unknown
from semalign.log import only_from
from semalign.runs.migration import FORMAT_1_SUFFIXES
from semalign.runs.resuming import find_images
from semalign.runs.run import Run
from semalign.runs.seen import seen_by

_DOMAINS = ("DATASET.SOURCE_DOMAINS", "DATASET.TARGET_DOMAINS")
_LABELS = "DATASET.MORE_LABELS"
_NO_SPLIT = Split([], [], "found")


def images_of_run(run: Run, cfg: Config, class_names: list[str], read: Reader) -> Dataset:
    """A dataset with the model's classes, which knows what the model has learnt from."""
    request, identity = DataRequest.from_config(cfg), run.record.identity
    is_same_task = identity["DATASET.NAME"] == request.name and all(
        set(_given(cfg, key)) == set(identity[key]) for key in _DOMAINS if _given(cfg, key)
    )
    if is_same_task:
        with suppress(SemAlignError), only_from(logging.ERROR):
            return find_images(run, read(cfg), request)

    if request.name == FOLDER:
        is_elsewhere = Path(request.root).expanduser().resolve() != run.stored_root.resolve()
        contents = _read_as_stored_or_afresh(cfg, class_names, is_elsewhere)
        sources, targets = (identity[key] for key in _DOMAINS)
        kept = None
        if is_elsewhere and run.settings[_LABELS]:  # its labels hold for their images, but its tables' paths do not
            kept = run.given_labels()
            cfg = cfg.with_values({_LABELS: tuple(name for name in cfg[_LABELS] if name not in run.settings[_LABELS])})
        dataset = labeled_folder(contents, cfg, class_names, sources, targets, kept)
    else:
        dataset = replace(read(cfg.with_values({_DOMAINS[0]: _given(cfg, _DOMAINS[0])})), split=_NO_SPLIT)
        if dataset.class_names != class_names:
            raise SemAlignError(
                f"The model knows {some(class_names)}, but the dataset has {some(dataset.class_names)}."
            )
        if dataset.is_benchmark and is_same_task and cfg["TEST.SPLIT"] == "test":
            return dataset  # its own target, with the duplicates that the protocol has
    return without_seen(dataset, seen_by(run, dataset, request), cfg)


def without_seen(dataset: Dataset, seen: SeenImages, cfg: Config) -> Dataset:
    """Refused if that leaves nothing to score."""
    name = leakage.scorable(dataset, cfg["TEST.SPLIT"]).name
    dataset = leakage.with_seen(dataset, seen, DataRequest.from_config(cfg))
    images = leakage.scorable(dataset, cfg["TEST.SPLIT"])
    if images.not_scored and not images.reported:
        groups = ", or on others of their groups" if seen.groups else ""
        raise SemAlignError(
            f"The model has trained on all {len(images.not_scored):,} images of {name}{groups}, so none of them is "
            "unseen.\nName other images with --root or --target-domains; `semalign predict` labels any."
        )
    return dataset


def labeled_folder(
    contents: Contents,
    cfg: Config,
    class_names: list[str],
    sources: list[str],
    targets: list[str],
    kept: GivenLabels | None = None,
) -> Dataset:
    """Any folder or table whose classes the model knows. It need not have them all, nor anything to train on.

    `sources` and `targets` are those that the model had. `kept` has the labels that it was given elsewhere.
    """
    request = DataRequest.from_config(cfg)
    identities = identities_of(contents, request)
    relabeled = Relabeling(contents, identities, request, class_names, kept).entries
    entries, name = _choose(replace(contents, entries=relabeled), targets, cfg)
    _refuse_other_classes(entries, class_names, contents.root)
    report_passed_over(contents.root, contents.passed_over)
    (items,), disputed = leakage.one_label_each([as_items(entries, class_names)], identities)
    if not (labeled := with_labels(items)):
        raise SemAlignError(f"There is no labeled image to score in {name}. `semalign predict` needs no labels.")
    scored_domains = sorted({item.domain for item in labeled} - set(sources))
    val, test = (labeled, []) if cfg["TEST.SPLIT"] == "val" else ([], labeled)
    dataset = Dataset(contents.root, class_names, sources, scored_domains, _NO_SPLIT, val, test, contents.digests)
    dataset = replace(dataset, identities=identities, copies=Copies(two_labels=disputed), scored_name=name)
    leakage.report_copies(dataset)
    return dataset


def _given(cfg: Config, key: str) -> tuple[str, ...]:
    return cfg[key] if cfg.is_given(key) else ()


def _read_as_stored_or_afresh(cfg: Config, class_names: list[str], is_elsewhere: bool) -> Contents:
    """Under another root, or with another table, the way in which the run read its own holds only if it fits."""
    if cfg["DATASET.SUFFIXES"] == FORMAT_1_SUFFIXES:
        cfg = cfg.with_values({"DATASET.SUFFIXES": ()})
    reading = {key: cfg.options[key] for key in ("DATASET.TABLE", "DATASET.COLUMNS", "DATASET.GROUP", "DATASET.LAYOUT")}
    request = DataRequest.from_config(cfg.with_values({"DATASET.UNLISTED": "ignore"}))  # they have no label to score
    if not (is_elsewhere or any(map(cfg.is_given, reading))):
        return read_contents(request)
    with suppress(SemAlignError):
        contents = read_contents(request)
        _refuse_other_classes(contents.entries, class_names, contents.root)
        if all(contents.digests.values()) or not request.table:
            return contents
    afresh = {key: option.default for key, option in reading.items() if not cfg.is_given(key)}
    return read_contents(DataRequest.from_config(cfg.with_values(afresh | {"DATASET.UNLISTED": "ignore"})))


def _choose(contents: Contents, usual_targets: list[str], cfg: Config) -> tuple[list[Entry], str]:
    """The domains that were asked for; else the run's target, or a test part, if the folder has one; else all."""
    entries, domains = contents.entries, contents.domains
    has_parts = any(entry.part == "test" for entry in entries)
    sources, targets = ([clean_name(name) for name in _given(cfg, key)] for key in _DOMAINS)
    targets = [name for name in targets if name in domains or not (has_parts and part_mentioned(name) == "test")]
    for name in targets or sources:
        if name not in domains:
            raise unknown("domain", name, domains)
    if not (targets or sources) and set(usual_targets) <= set(domains):
        targets = usual_targets
    if cfg["TEST.SPLIT"] == "val":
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
