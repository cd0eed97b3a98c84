"""The images that a stored model is to be scored on: those of its own run, or any others of its classes.

What the model in a checkpoint or an export has learnt from. It lists no images, but the run beside it does.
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
from semalign.data.folder.label_names import ImageEntry, clean_name, split_mentioned
from semalign.data.folder.reader import as_items, identities_of
from semalign.data.folder.relabeling import Relabeling
from semalign.data.images.listing import warn_about_non_images
from semalign.data.leakage import mark_seen_images, scorable
from semalign.data.registry import Reader
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError, join_names, unknown_name
from semalign.inference.checkpoint import is_model_of, stored_classifier
from semalign.runs.migration import FORMAT_1_SUFFIXES
from semalign.runs.resuming import find_images
from semalign.runs.run import Run
from semalign.runs.seen_images import seen_by
from semalign.utils.log import log_level, logger

_DOMAINS = ("DATASET.SOURCE_DOMAINS", "DATASET.TARGET_DOMAINS")
_LABELS = "DATASET.MORE_LABELS"
_NO_SPLIT = Split([], [], "found")

_UNKNOWN = SeenImages(is_complete=False)


def images_of_run(run: Run, cfg: Config, class_names: list[str], read: Reader) -> Dataset:
    """A dataset with the model's classes, which knows what the model has learnt from."""
    request, identity = DataRequest.from_config(cfg), run.record.identity
    is_same_task = identity["DATASET.NAME"] == request.name and all(
        set(_given(cfg, key)) == set(identity[key]) for key in _DOMAINS if _given(cfg, key)
    )
    if is_same_task:
        with suppress(SemAlignError), log_level(logging.ERROR):
            return find_images(run, read(cfg), request)

    if request.name == FOLDER:
        is_elsewhere = Path(request.root).expanduser().resolve() != run.stored_root.resolve()
        contents = _read_as_stored_or_afresh(cfg, class_names, is_elsewhere)
        sources, targets = (identity[key] for key in _DOMAINS)
        kept = None
        if is_elsewhere and run.settings[_LABELS]:  # its labels hold for their images, but its tables' paths do not
            kept = run.extra_labels()
            cfg = cfg.with_values({_LABELS: tuple(name for name in cfg[_LABELS] if name not in run.settings[_LABELS])})
        dataset = labeled_folder(contents, cfg, class_names, sources, targets, kept)
    else:
        dataset = replace(read(cfg.with_values({_DOMAINS[0]: _given(cfg, _DOMAINS[0])})), split=_NO_SPLIT)
        if dataset.class_names != class_names:
            raise SemAlignError(
                f"The model knows {join_names(class_names)}, but the dataset has {join_names(dataset.class_names)}."
            )
        if dataset.is_benchmark and is_same_task and cfg["TEST.SPLIT"] == "test":
            return dataset  # its own target, with the duplicates that the protocol has
    return without_seen(dataset, seen_by(run, dataset, request), cfg)


def without_seen(dataset: Dataset, seen: SeenImages, cfg: Config) -> Dataset:
    """Refused if that leaves nothing to score."""
    name = leakage.scorable(dataset, cfg["TEST.SPLIT"]).name
    dataset = leakage.mark_seen_images(dataset, seen, DataRequest.from_config(cfg))
    images = leakage.scorable(dataset, cfg["TEST.SPLIT"])
    if images.not_scored and not images.reported:
        groups = ", or on others of their groups" if seen.groups else ""
        raise SemAlignError(
            f"The model has trained on all {len(images.not_scored):,} images of {name}{groups}, so none of them is "
            "unseen.\nName other images with --root or --target-domains; `semalign predict` labels any."
        )
    return dataset


def labeled_folder(
    contents: FolderContents,
    cfg: Config,
    class_names: list[str],
    sources: list[str],
    targets: list[str],
    kept: ExtraLabels | None = None,
) -> Dataset:
    """Any folder or table whose classes the model knows. It need not have them all, nor anything to train on.

    `sources` and `targets` are those that the model had. `kept` has the labels that it was given elsewhere.
    """
    request = DataRequest.from_config(cfg)
    identities = identities_of(contents, request)
    relabeled = Relabeling(contents, identities, request, class_names, kept).entries
    entries, name = _choose(replace(contents, entries=relabeled), targets, cfg)
    _refuse_other_classes(entries, class_names, contents.root)
    warn_about_non_images(contents.root, contents.non_images)
    (items,), disputed = leakage.drop_conflicting_labels([as_items(entries, class_names)], identities)
    if not (labeled := with_labels(items)):
        raise SemAlignError(f"There is no labeled image to score in {name}. `semalign predict` needs no labels.")
    scored_domains = sorted({item.domain for item in labeled} - set(sources))
    val, test = (labeled, []) if cfg["TEST.SPLIT"] == "val" else ([], labeled)
    dataset = Dataset(contents.root, class_names, sources, scored_domains, _NO_SPLIT, val, test, contents.digests)
    dataset = replace(dataset, identities=identities, duplicates=Duplicates(two_labels=disputed), scored_name=name)
    leakage.log_duplicates(dataset)
    return dataset


def _given(cfg: Config, key: str) -> tuple[str, ...]:
    return cfg[key] if cfg.is_given(key) else ()


def _read_as_stored_or_afresh(cfg: Config, class_names: list[str], is_elsewhere: bool) -> FolderContents:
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


def _choose(contents: FolderContents, usual_targets: list[str], cfg: Config) -> tuple[list[ImageEntry], str]:
    """The domains that were asked for; else the run's target, or a test part, if the folder has one; else all."""
    entries, domains = contents.entries, contents.domains
    has_parts = any(entry.split_name == "test" for entry in entries)
    sources, targets = ([clean_name(name) for name in _given(cfg, key)] for key in _DOMAINS)
    targets = [name for name in targets if name in domains or not (has_parts and split_mentioned(name) == "test")]
    for name in targets or sources:
        if name not in domains:
            raise unknown_name("domain", name, domains)
    if not (targets or sources) and set(usual_targets) <= set(domains):
        targets = usual_targets
    if cfg["TEST.SPLIT"] == "val":
        sources, targets = sources or [name for name in domains if name not in targets], []
    if named := targets or sources:
        return [entry for entry in entries if entry.domain in named], ", ".join(named)
    if has_parts:
        return [entry for entry in entries if entry.split_name == "test"], "the test images"
    return entries, f"the labeled images in {contents.root}"


def _refuse_other_classes(entries: list[ImageEntry], class_names: list[str], root: Path) -> None:
    if others := sorted({entry.class_name for entry in entries} - {"", *class_names}):
        raise SemAlignError(
            f"The model knows {join_names(class_names)}, but {root} also has {join_names(others)}.\n"
            "Rename those classes or move them away; DATASET.LAYOUT says which level of folders is the class."
        )


def seen_by_file(file: Path, today: Dataset, request: DataRequest) -> SeenImages:
    """If the file may be of another model than the run's, the run's images count, but not as all."""
    run = Run(file.parent)
    if not run.is_started:
        return _UNKNOWN
    seen = seen_by(run, today, request)
    is_the_runs = file.match("checkpoint.pt") or file.match("checkpoint-[0-9]*.pt")
    return seen if is_the_runs or is_model_of(run, stored_classifier(str(file))) else seen | _UNKNOWN


def mark_inherited_images(dataset: Dataset, first_weights: str, request: DataRequest) -> Dataset:
    """The dataset of a run that starts from MODEL.INIT_WEIGHTS, and must not be scored on what those have learnt."""
    path = Path(first_weights).expanduser()
    dataset = mark_seen_images(dataset, seen_by_file(path, dataset, request), request)
    unseen = scorable(dataset)
    if unseen.overlap_unknown:
        logger.warning(f"{path} does not tell all that it was trained on, so the scores may include such images.")
    if dataset.test and not unseen.test:
        raise SemAlignError(
            f"{path} was trained on all {len(dataset.test):,} images of the target, so none of them is unseen.\n"
            "Name another target, or other MODEL.INIT_WEIGHTS."
        )
    if seen := len(dataset.val) - len(unseen.val):
        logger.info(f"{seen:,} held-out images are not scored, as {path} was trained on them.")
    return dataset
