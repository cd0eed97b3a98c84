"""Choosing the images to score a stored model on, without data leakage.

A model can be scored on its own run's dataset, or on any other labeled images of its classes. Either way, the images
that it was trained on are marked, with their duplicates and groups, so that no score includes them. A checkpoint or
an export does not list its training images, but the run folder that it lies in does.
"""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from semalign.config.config import Config
from semalign.config.keys import FOLDER
from semalign.data import leakage
from semalign.data.dataset import Dataset, Duplicates, ExtraLabels, SeenImages, Split, with_labels
from semalign.data.folder.contents import FolderContents, read_contents
from semalign.data.folder.label_names import ImageEntry, clean_name, first_split_mentioned
from semalign.data.folder.reader import as_items, find_folder_identities
from semalign.data.folder.relabeling import Relabeling
from semalign.data.images.listing import warn_about_non_images
from semalign.data.leakage import mark_seen_images
from semalign.data.registry import Reader
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError, count_of, join_names, unknown_name
from semalign.inference.checkpoint import is_latest_model, load_classifier_file
from semalign.runs.migration import FORMAT_1_SUFFIXES
from semalign.runs.resuming import restore_dataset
from semalign.runs.run import Run
from semalign.runs.seen_images import seen_by
from semalign.utils.log import log_level, logger

_SOURCES = "DATASET.SOURCE_DOMAINS"
_TARGETS = "DATASET.TARGET_DOMAINS"
_MORE_LABELS = "DATASET.MORE_LABELS"
_LAYOUT_KEYS = ("DATASET.TABLE", "DATASET.COLUMNS", "DATASET.GROUP", "DATASET.LAYOUT")  # how a folder is read

_EMPTY_SPLIT = Split([], [], "found")
_UNKNOWN_TRAINING_IMAGES = SeenImages(is_complete=False)


def dataset_for_run(run: Run, cfg: Config, class_names: list[str], read: Reader) -> Dataset:
    """Return the dataset to score a run's model on, with the model's training images marked.

    If `cfg` still describes the run's own task and images, this is the dataset as the run had it. Otherwise the
    images that `cfg` names are read for scoring only.

    Args:
        run: The run that trained the model.
        cfg: The run's settings, with the command's over them.
        class_names: The model's classes, in the order of its logits.
        read: The function that reads a dataset from a config.

    Raises:
        SemAlignError: If the images have other classes than the model, or if it was trained on all of them.
    """
    request = DataRequest.from_config(cfg)
    identity = run.record.identity
    is_same_task = identity["DATASET.NAME"] == request.name and all(
        set(_given_domains(cfg, key)) == set(identity[key]) for key in (_SOURCES, _TARGETS) if _given_domains(cfg, key)
    )
    if is_same_task:
        with suppress(SemAlignError), log_level(logging.ERROR):
            return restore_dataset(run, read(cfg), request)

    if request.name == FOLDER:
        dataset = _folder_for_run(run, cfg, class_names)
    else:
        dataset = replace(read(cfg.with_values({_SOURCES: _given_domains(cfg, _SOURCES)})), split=_EMPTY_SPLIT)
        if dataset.class_names != class_names:
            raise SemAlignError(
                f"The model has the classes {join_names(class_names)}, but the dataset has "
                f"{join_names(dataset.class_names)}.\nScore it on a dataset with the same classes."
            )
        if dataset.is_benchmark and is_same_task and cfg["TEST.SPLIT"] == "test":
            return dataset  # This is the run's own target, whose duplicates the benchmark's protocol keeps.
    return _exclude_seen(dataset, seen_by(run, dataset, request), cfg)


def dataset_for_export(path: Path, cfg: Config, class_names: list[str]) -> Dataset:
    """Return the folder or table that `cfg` names, as the dataset to score a standalone export on.

    The export's training images are unknown. If a run lies beside it, that run's training images are marked.
    """
    request = DataRequest.from_config(cfg)
    dataset = _scoring_dataset(_read_listed_images(cfg), cfg, class_names, run_sources=[], run_targets=[])
    return _exclude_seen(dataset, _seen_by_file(path, dataset, request), cfg)


def mark_inherited_images(dataset: Dataset, init_weights: str, request: DataRequest) -> Dataset:
    """Mark the images that the model in MODEL.INIT_WEIGHTS was trained on, so that a new run is not scored on them.

    Raises:
        SemAlignError: If that model was trained on all the target images.
    """
    path = Path(init_weights).expanduser()
    dataset = mark_seen_images(dataset, _seen_by_file(path, dataset, request), request)
    unseen = leakage.scorable(dataset)
    if unseen.overlap_unknown:
        logger.warning(
            f"Not all the images that {path} was trained on are known, so the scores may include such images."
        )
    if dataset.test and not unseen.test:
        raise SemAlignError(
            f"{path} was trained on every image of the target, so nothing is left to score.\n"
            "Name another target, or other MODEL.INIT_WEIGHTS."
        )
    if seen := len(dataset.val) - len(unseen.val):
        logger.info(f"The scores leave out {count_of(seen, 'held-out image')} that {path} was trained on.")
    return dataset


def _seen_by_file(file: Path, dataset: Dataset, request: DataRequest) -> SeenImages:
    """Return the training images of the model in a checkpoint or an export, as the run in the same folder lists them.

    If the file may hold another model than that run's, the run's images still count, but the list is incomplete.
    """
    run = Run(file.parent)
    if not run.is_started:
        return _UNKNOWN_TRAINING_IMAGES
    seen = seen_by(run, dataset, request)
    is_runs_checkpoint = file.match("checkpoint.pt") or file.match("checkpoint-[0-9]*.pt")
    if is_runs_checkpoint or is_latest_model(run, load_classifier_file(str(file))):
        return seen
    return seen | _UNKNOWN_TRAINING_IMAGES


def _exclude_seen(dataset: Dataset, seen: SeenImages, cfg: Config) -> Dataset:
    """Mark the `seen` images in the dataset, and refuse it if that leaves nothing to score."""
    name = leakage.scorable(dataset, cfg["TEST.SPLIT"]).name
    dataset = leakage.mark_seen_images(dataset, seen, DataRequest.from_config(cfg))
    images = leakage.scorable(dataset, cfg["TEST.SPLIT"])
    if images.not_scored and not images.reported:
        or_groups = ", or on other images of their groups" if seen.groups else ""
        raise SemAlignError(
            f"The model has trained on every image of {name}{or_groups}, so nothing is left to score.\n"
            "Name other images with --root or --target-domains. `semalign predict` classifies any image."
        )
    return dataset


def _folder_for_run(run: Run, cfg: Config, class_names: list[str]) -> Dataset:
    """Read a folder or table for a run's model, when it differs from the one that the run was trained on."""
    is_other_root = Path(cfg["DATASET.ROOT"]).expanduser().resolve() != run.stored_root.resolve()
    contents = _read_with_stored_or_default_layout(cfg, class_names, is_other_root)
    stored_labels = None
    if is_other_root and (stored_tables := run.settings[_MORE_LABELS]):
        # The run's extra labels still apply to their images, by content, but the paths in their tables do not.
        stored_labels = run.extra_labels()
        cfg = cfg.with_values({_MORE_LABELS: tuple(name for name in cfg[_MORE_LABELS] if name not in stored_tables)})
    identity = run.record.identity
    return _scoring_dataset(contents, cfg, class_names, identity[_SOURCES], identity[_TARGETS], stored_labels)


def _read_with_stored_or_default_layout(cfg: Config, class_names: list[str], is_other_root: bool) -> FolderContents:
    """Read the images as the run read its own. If that does not suit another root or table, use the defaults."""
    if cfg["DATASET.SUFFIXES"] == FORMAT_1_SUFFIXES:
        cfg = cfg.with_values({"DATASET.SUFFIXES": ()})
    if not is_other_root and not any(cfg.is_given(key) for key in _LAYOUT_KEYS):
        return _read_listed_images(cfg)
    with suppress(SemAlignError):
        contents = _read_listed_images(cfg)
        _refuse_unknown_classes(contents.entries, class_names, contents.root)
        if all(contents.digests.values()) or not cfg["DATASET.TABLE"]:  # a missing file has no digest
            return contents
    defaults = {key: cfg.options[key].default for key in _LAYOUT_KEYS if not cfg.is_given(key)}
    return _read_listed_images(cfg.with_values(defaults))


def _read_listed_images(cfg: Config) -> FolderContents:
    """Read a folder or table. Images that the table omits are ignored, as they have no label to score against."""
    return read_contents(replace(DataRequest.from_config(cfg), unlisted="ignore"))


def _scoring_dataset(
    contents: FolderContents,
    cfg: Config,
    class_names: list[str],
    run_sources: list[str],
    run_targets: list[str],
    stored_labels: ExtraLabels | None = None,
) -> Dataset:
    """Turn a folder or table into a dataset for scoring only. It may lack some of the model's classes.

    Args:
        contents: The images and their labels.
        cfg: The settings, which may name the domains to score.
        class_names: The model's classes. Images of any other class are refused.
        run_sources: The source domains that the model was trained on.
        run_targets: The target domains of its run.
        stored_labels: The labels that the run got from DATASET.MORE_LABELS under another root.
    """
    request = DataRequest.from_config(cfg)
    identities = find_folder_identities(contents, request)
    relabeled = Relabeling(contents, identities, request, class_names, stored_labels).entries
    entries, name = _select_entries(replace(contents, entries=relabeled), run_targets, cfg)
    _refuse_unknown_classes(entries, class_names, contents.root)
    warn_about_non_images(contents.root, contents.non_images)
    (items,), conflicting = leakage.drop_conflicting_labels([as_items(entries, class_names)], identities)
    if not (labeled := with_labels(items)):
        raise SemAlignError(f"There is no labeled image to score in {name}. `semalign predict` needs no labels.")
    is_val = cfg["TEST.SPLIT"] == "val"
    dataset = Dataset(
        contents.root,
        class_names,
        sources=run_sources,
        targets=sorted({item.domain for item in labeled} - set(run_sources)),
        split=_EMPTY_SPLIT,
        val=labeled if is_val else [],
        test=[] if is_val else labeled,
        digests=contents.digests,
        identities=identities,
        duplicates=Duplicates(conflicting_labels=conflicting),
        scored_name=name,
    )
    leakage.log_duplicates(dataset)
    return dataset


def _select_entries(contents: FolderContents, run_targets: list[str], cfg: Config) -> tuple[list[ImageEntry], str]:
    """Return the images to score, and a description of them.

    The first of these that exists is taken: the domains that the command names, the run's target domains, the
    folder's test split, and all the images.
    """
    entries, domains = contents.entries, contents.domains
    has_test_split = any(entry.split_name == "test" for entry in entries)
    sources = [clean_name(name) for name in _given_domains(cfg, _SOURCES)]
    targets = [clean_name(name) for name in _given_domains(cfg, _TARGETS)]
    if has_test_split:  # Naming the test split as a target asks for what is done anyway.
        targets = [name for name in targets if name in domains or first_split_mentioned(name) != "test"]
    for name in targets or sources:
        if name not in domains:
            raise unknown_name("domain", name, domains)
    if not (targets or sources) and set(run_targets) <= set(domains):
        targets = run_targets

    if cfg["TEST.SPLIT"] == "val":
        selected = sources or [name for name in domains if name not in targets]
    else:
        selected = targets or sources
    if selected:
        return [entry for entry in entries if entry.domain in selected], ", ".join(selected)
    if has_test_split:
        return [entry for entry in entries if entry.split_name == "test"], "the test images"
    return entries, f"the labeled images in {contents.root}"


def _refuse_unknown_classes(entries: list[ImageEntry], class_names: list[str], root: Path) -> None:
    if unknown := sorted({entry.class_name for entry in entries} - {"", *class_names}):
        raise SemAlignError(
            f"The model has the classes {join_names(class_names)}, but {root} also has {join_names(unknown)}.\n"
            "Rename those classes or move them away. DATASET.LAYOUT sets which level of folders is the class."
        )


def _given_domains(cfg: Config, key: str) -> tuple[str, ...]:
    """Return the domains that the command itself names under `key`. Those stored with the run do not count."""
    return cfg[key] if cfg.is_given(key) else ()
