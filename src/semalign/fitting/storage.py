"""The run folder of a fit: storing a fit, deciding whether it may replace the stored one, and opening it again.

A new fit replaces the stored one only if it is the same experiment on newer data. docs/formats.md has the rules.
"""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from semalign.config.config import Config
from semalign.config.keys import SHARED_OPTIONS
from semalign.data.benchmarks import BENCHMARKS
from semalign.data.dataset import Dataset, Item, with_labels
from semalign.data.digests import file_digests
from semalign.data.duplicates.identities import find_identities
from semalign.data.loading.store import StorageOptions
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError, count_of, join_names
from semalign.fitting.feature_set import FeatureSet
from semalign.fitting.features import FeatureExtractor, feature_precision
from semalign.inference.checkpoint import load_classifier, read_checkpoint, write_checkpoint
from semalign.models.classifier import Classifier
from semalign.runs.identity import SOURCES, changes_from
from semalign.runs.recording import record_run
from semalign.runs.result import Result
from semalign.runs.resuming import has_same_training_images
from semalign.runs.run import CHECKPOINT, EXPORTS, FIGURES, RESULT, STUDENT, Run
from semalign.utils.devices import choose_device
from semalign.utils.files import write_json
from semalign.utils.log import logger

_EMPTY_TRAINING_STATE: dict[str, Any] = {"epoch": 0, "step": 0, "history": [], "method": {}}
_MIN_LOST_LABELS = 5  # dropping fewer labels than this is tidying up, not data loss


class StoredFit:
    """A stored fit, opened together with the features of its source images. Target images are never read.

    Held-out source images count as labeled, unless the fit hides labels (as on a benchmark, or with
    --labels-per-class): then they are skipped. So are images that have changed or gone since the fit.

    Args:
        path: The fit's run folder.
        root: Where the images are, if they have moved.

    Attributes:
        items: The images, labeled ones first. `sources`, `logits` and `original_rows` have a row for each.
        sources: Their features, labels and domains.
        logits: The model's logits, of shape (images, classes).
        original_rows: For each row, the first row that shows the same image. It differs only for a duplicate.

    Raises:
        SemAlignError: If the folder holds no fit, or none of the fit's images can be found.
    """

    def __init__(self, path: Path, root: str = "") -> None:
        self.run = run = Run(path, [{"DATASET.ROOT": root}])
        if not run.is_fit:
            trainer = run.record.identity["TRAINER.NAME"]
            raise SemAlignError(f"{path} holds a run of {trainer}, not a fit. Run `semalign fit` on its images first.")
        settings = run.settings
        device = choose_device(settings["USE_CUDA"])
        self.classifier = classifier = load_classifier(run.path).to(device)
        self.dataset = dataset = _unchanged_source_images(run)

        labeled, unlabeled = dataset.split.labeled + dataset.val, dataset.split.unlabeled
        self.items: list[Item] = labeled + unlabeled
        first_rows: dict[str, int] = {}
        self.original_rows = torch.tensor(
            [first_rows.setdefault(dataset.identities.image(item.path), row) for row, item in enumerate(self.items)]
        )

        storage = StorageOptions(device, settings["DATASET.CACHE"], settings["DATALOADER.NUM_WORKERS"])
        extractor = FeatureExtractor(classifier.backbone, classifier.preprocessing, storage)
        precision = feature_precision(device, settings["TRAIN.PRECISION"])
        # Each split has the precision that it had in the fit, so that its features are already cached.
        features = torch.cat(
            [
                extractor.extract(dataset, dataset.split.labeled, precision),
                extractor.extract(dataset, dataset.val, "fp32"),
                extractor.extract(dataset, unlabeled, precision),
            ]
        )
        self.sources = FeatureSet.from_items(dataset, labeled, unlabeled, features)
        self.logits = classifier.logits_of(features.to(device)).cpu()


def store_fit(run: Run, cfg: Config, dataset: Dataset, classifier: Classifier, result: Result) -> None:
    """Write a fit to its run folder, and move whatever it makes out of date to outdated/.

    The caller must hold the run's lock. After a full disk or a kill, the folder holds one whole fit, old or new.
    """
    outdated = _outdated_outputs(run, cfg, dataset, classifier, result) if run.is_started else []
    with run.replacing() as staging:
        record_run(run, staging, cfg, dataset)
        write_checkpoint([staging / CHECKPOINT], classifier, _EMPTY_TRAINING_STATE)
        write_json(staging / RESULT, result.as_json())
        if outdated:
            run.move_to_outdated(outdated)


def refuse_another_experiment(run: Run, cfg: Config) -> None:
    """Refuse to replace the fit in `run` if `cfg` describes another experiment.

    Raises:
        SemAlignError: If a setting has changed that a refit must keep, such as the target, the seed or the backbone.
            The labels, the class names and the images may change.
    """
    changes = changes_from(run.record.identity, cfg)
    if forbidden := [change for key, change in changes.items() if not cfg.options[key].refit_may_change]:
        raise _refusal(run, f"other settings: {'; '.join(forbidden[:8])}")


def refuse_losing_data(run: Run, dataset: Dataset) -> None:
    """Refuse to replace the fit in `run` if `dataset` lacks much of the data that it was fitted on.

    An unmounted folder or a truncated table must not cost the user their model.

    Raises:
        SemAlignError: If a source domain is gone, or every source image, or more than half of the labels (and at least
            five) of a domain, of a class or in total.
    """
    if missing := [name for name in run.record.identity[SOURCES] if name not in dataset.sources]:
        sources = "source" if len(missing) == 1 else "sources"
        raise _refusal(run, f"the {sources} {join_names(missing)} too, which this one lacks")
    manifest = run.manifest()
    if {manifest.digests[item.path] for item in manifest.trained}.isdisjoint(dataset.digests.values()):
        raise _refusal(run, f"none of the source images of {dataset.image_dir}")

    old_items = with_labels(manifest.trained + manifest.held_out)
    new_items = with_labels(dataset.train + dataset.val)
    # An image that has moved to another class or domain is not lost, so it also counts where it was.
    labeled_digests = {dataset.digests[item.path] for item in new_items}
    still_labeled = [item for item in old_items if manifest.digests[item.path] in labeled_digests]
    remaining = _count_labels(still_labeled, manifest.classes) | _count_labels(new_items, dataset.class_names)
    for subset, count in _count_labels(old_items, manifest.classes).items():
        if count - remaining[subset] >= _MIN_LOST_LABELS and remaining[subset] < count / 2:
            raise _refusal(run, f"{count:,} labels {subset}, where this one would have {remaining[subset]:,}")


def _count_labels(items: list[Item], class_names: list[str]) -> Counter[str]:
    """Count the labels in total, in each domain and of each class. The keys are phrases for a message."""
    counts: Counter[str] = Counter()
    for item in items:
        counts.update(["in total", f"in {item.domain}", f"of class {class_names[item.label]}"])
    return counts


def _refusal(run: Run, difference: str) -> SemAlignError:
    cure = "To fit this too, choose another --output-dir"
    if run.settings["DATASET.MORE_LABELS"]:
        cure += f"; --labels {run.path} brings along the labels that the stored fit was given"
    return SemAlignError(f"{run.path} holds a fit with {difference}.\n{cure}.")


def _outdated_outputs(run: Run, cfg: Config, dataset: Dataset, classifier: Classifier, result: Result) -> list[str]:
    """Return the names of the exports, figures and student files of the stored fit that do not match the new one."""
    names = []
    if not _equals_stored_model(classifier, run):
        names += [*EXPORTS, *FIGURES]
    elif run.scored_on != result.scored_on:
        names += FIGURES
    # For the student, compare the teacher's inputs and not its weights. Another machine or release can round those
    # differently, and that must not discard hours of training.
    student = Run(run.path / STUDENT[0])
    is_same_teacher = not changes_from(run.record.identity, cfg) and run.manifest().classes == dataset.class_names
    if not (is_same_teacher and has_same_training_images(student if student.is_started else run, dataset)):
        names += STUDENT
    return names


def _equals_stored_model(classifier: Classifier, run: Run) -> bool:
    try:
        stored = read_checkpoint(run.path)
    except SemAlignError:  # the checkpoint is missing or damaged, and the new fit replaces it
        return False
    tensors = {name: tensor.cpu() for name, tensor in classifier.state_dict().items()}
    if tensors.keys() != stored["weights"].keys() or stored["model"]["classes"] != classifier.class_names:
        return False
    return all(torch.equal(tensor, stored["weights"][name]) for name, tensor in tensors.items())


def _unchanged_source_images(run: Run) -> Dataset:
    """Rebuild the fit's source images from its manifest, without the files that have changed or gone."""
    manifest = run.manifest()
    request = DataRequest.from_config(Config(run.settings, SHARED_OPTIONS))
    image_dir = run.image_dir(Path(request.root).expanduser().absolute())
    is_benchmark = request.name in BENCHMARKS
    hides_labels = is_benchmark or request.num_labeled >= 0
    dataset = Dataset(
        image_dir=image_dir,
        class_names=manifest.classes,
        sources=run.record.identity[SOURCES],
        targets=[],
        split=manifest.split,
        val=[] if hides_labels else manifest.held_out,
        test=[],
        digests=dict(manifest.digests),
        is_benchmark=is_benchmark,
    )
    paths = (item.path for item in dataset.train + dataset.val)
    digests = file_digests(image_dir, paths, use_cache=bool(request.cache))
    changed = {path for path, digest in digests.items() if digest != manifest.digests[path]}
    if len(changed) == len(digests):
        raise SemAlignError(f"None of the fit's images is in {image_dir}. Say where they are with --root.")
    if changed:
        logger.warning(
            f"Skipped {count_of(len(changed), 'image')} that changed or disappeared after the fit: "
            f"{join_names(sorted(changed), 3)}."
        )
    # An audit lists duplicates even if the fit did not look for them.
    request = replace(request, separate_copies=request.separate_copies or True)
    unchanged = {path: digest for path, digest in digests.items() if path not in changed}
    return replace(dataset.without(changed), identities=find_identities(image_dir, unchanged, manifest.groups, request))
