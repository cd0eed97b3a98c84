"""A fit's run folder. A new fit takes the place of the one before it, if it is the same experiment on newer data.

A fit's folder, opened with the features of its source images. Those of the target are never read.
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
from semalign.errors import SemAlignError, join_names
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

_NO_TRAINING: dict[str, Any] = {"epoch": 0, "step": 0, "history": [], "method": {}}
_FEWEST_TO_LOSE = 5  # labels; to drop fewer is tidying up


def refuse_another_experiment(run: Run, cfg: Config) -> None:
    """Only the labels, the class names and the images may differ from the stored fit's."""
    changes = changes_from(run.record.identity, cfg)
    if others := [change for key, change in changes.items() if not cfg.options[key].refit_may_change]:
        raise _refusal(run, f"other settings: {'; '.join(others[:8])}")


def refuse_losing_data(run: Run, dataset: Dataset) -> None:
    """A folder that is not mounted, or a table that is cut short, must not cost the user the model that it gave."""
    if gone := [name for name in run.record.identity[SOURCES] if name not in dataset.sources]:
        raise _refusal(run, f"the source {join_names(gone)} too, which this one lacks")
    manifest = run.manifest()
    if {manifest.digests[item.path] for item in manifest.trained}.isdisjoint(dataset.digests.values()):
        raise _refusal(run, f"none of the source images of {dataset.image_dir}")

    def counts(items: list[Item], classes: list[str]) -> Counter[str]:
        return Counter(part for i in items for part in ("in all", f"in {i.domain}", f"of class {classes[i.label]}"))

    before, now = with_labels(manifest.trained + manifest.held_out), with_labels(dataset.train + dataset.val)
    still_labeled = {dataset.digests[item.path] for item in now}  # under whatever class
    kept = counts([item for item in before if manifest.digests[item.path] in still_labeled], manifest.classes)
    left = kept | counts(now, dataset.class_names)
    for part, count in counts(before, manifest.classes).items():
        if count - left[part] >= _FEWEST_TO_LOSE and left[part] < count / 2:
            raise _refusal(run, f"{count:,} labels {part}, where this one would have {left[part]:,}")


def store_fit(run: Run, cfg: Config, dataset: Dataset, classifier: Classifier, result: Result) -> None:
    """Call it under the run's lock. A full disk or a kill leaves the earlier fit whole, or else this one."""
    outdated = _made_outdated(run, cfg, dataset, classifier, result) if run.is_started else []
    with run.replacing() as staging:
        record_run(run, staging, cfg, dataset)
        write_checkpoint([staging / CHECKPOINT], classifier, _NO_TRAINING)
        write_json(staging / RESULT, result.as_json())
        if outdated:
            run.set_aside(outdated)


def _made_outdated(run: Run, cfg: Config, dataset: Dataset, classifier: Classifier, result: Result) -> list[str]:
    """The names of what was made from the earlier fit, and does not hold for this one."""
    names = []
    if not _is_stored(classifier, run):
        names += [*EXPORTS, *FIGURES]
    elif run.scored_on != result.scored_on:
        names += FIGURES
    # A student goes by the teacher's inputs: it must not lose hours to the rounding of another machine or release.
    student = Run(run.path / STUDENT[0])
    is_same_teacher = not changes_from(run.record.identity, cfg) and run.manifest().classes == dataset.class_names
    if not (is_same_teacher and has_same_training_images(student if student.is_started else run, dataset)):
        names += STUDENT
    return names


def _is_stored(classifier: Classifier, run: Run) -> bool:
    try:
        stored = read_checkpoint(run.path)
    except SemAlignError:  # it is missing or damaged, and the new one mends that
        return False
    tensors = {name: tensor.cpu() for name, tensor in classifier.state_dict().items()}
    is_alike = tensors.keys() == stored["weights"].keys() and stored["model"]["classes"] == classifier.class_names
    return is_alike and all(torch.equal(tensor, stored["weights"][name]) for name, tensor in tensors.items())


def _refusal(run: Run, what: str) -> SemAlignError:
    carry = (
        f"; --labels {run.path} brings along the labels that it was given"
        if run.settings["DATASET.MORE_LABELS"]
        else ""
    )
    return SemAlignError(f"{run.path} holds a fit with {what}.\nTo fit this too, choose another --output-dir{carry}.")


class StoredFit:
    """`items` are the rows of `sources` and `logits`. Held-out images count as labeled, unless the fit hides labels."""

    def __init__(self, path: Path, root: str = "") -> None:
        self.run = run = Run(path, [{"DATASET.ROOT": root}])
        if not run.is_fit:
            trainer = run.record.identity["TRAINER.NAME"]
            raise SemAlignError(f"{path} holds a run of {trainer}. Run `semalign fit` on its images.")
        settings = run.settings
        device = choose_device(settings["USE_CUDA"])
        self.classifier = classifier = load_classifier(run.path).to(device)
        self.dataset = dataset = _sources_now(run)
        storage = StorageOptions(device, settings["DATASET.CACHE"], settings["DATALOADER.NUM_WORKERS"])
        features = FeatureExtractor(classifier.backbone, classifier.preprocessing, storage)
        precision = feature_precision(device, settings["TRAIN.PRECISION"])
        labeled, unlabeled = dataset.split.labeled + dataset.val, dataset.split.unlabeled
        self.items: list[Item] = labeled + unlabeled
        first_with: dict[str, int] = {}
        # For each row, the first that is the same image.
        self.originals = torch.tensor(
            [first_with.setdefault(dataset.identities.image(item.path), row) for row, item in enumerate(self.items)]
        )
        parts = [(dataset.split.labeled, precision), (dataset.val, "fp32"), (unlabeled, precision)]
        rows = torch.cat([features.of(dataset, *part) for part in parts])
        self.sources = FeatureSet.of(dataset, labeled, unlabeled, rows)
        self.logits = classifier.logits_of(rows.to(device)).cpu()


def _sources_now(run: Run) -> Dataset:
    """Less the files that have changed or gone."""
    manifest, request = run.manifest(), DataRequest.from_config(Config(run.settings, SHARED_OPTIONS))
    image_dir, is_benchmark = run.image_dir(Path(request.root).expanduser().absolute()), request.name in BENCHMARKS
    val = [] if is_benchmark or request.num_labeled >= 0 else manifest.held_out
    sources, digests = run.record.identity[SOURCES], dict(manifest.digests)
    dataset = Dataset(image_dir, manifest.classes, sources, [], manifest.split, val, [], digests, is_benchmark)
    today = file_digests(image_dir, (item.path for item in dataset.train + val), use_cache=bool(request.cache))
    gone = {path for path, digest in today.items() if digest != manifest.digests[path]}
    if len(gone) == len(today):
        raise SemAlignError(f"None of the fit's images is in {image_dir}. Say where they are with --root.")
    if gone:
        logger.warning(f"Left out, as changed or gone since the fit: {len(gone):,} ({join_names(sorted(gone), 3)}).")
    # An audit lists the copies, whatever the fit has done about them.
    request = replace(request, separate_copies=request.separate_copies or True)
    unchanged = {path: digest for path, digest in today.items() if path not in gone}
    return replace(dataset.without(gone), identities=find_identities(image_dir, unchanged, manifest.groups, request))
