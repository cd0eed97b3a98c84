"""Checks that a command may resume a stored run, which needs the same settings and the same training images."""

from semalign.config.config import Config
from semalign.config.keys import FOLDER
from semalign.data.dataset import Dataset
from semalign.data.leakage import mark_seen_images
from semalign.data.request import DataRequest
from semalign.errors import join_names
from semalign.runs.identity import SOURCES, TRAINING_IMAGES, changes_from
from semalign.runs.manifest import training_digest
from semalign.runs.run import Run
from semalign.runs.seen_images import seen_by_initial_weights


def check_settings(run: Run, cfg: Config) -> None:
    """Raise `SemAlignError` if the config differs from the stored run's in a setting that can change the result."""
    if changes := list(changes_from(run.record.identity, cfg).values()):
        raise run.refusal(f"other settings: {'; '.join(changes[:8])}")


def restore_dataset(run: Run, dataset: Dataset, request: DataRequest) -> Dataset:
    """Return the dataset split as the stored run had it, even if its images have been moved or renamed.

    Args:
        run: The stored run.
        dataset: The dataset as it has just been read.
        request: The settings that it was read with.

    Raises:
        SemAlignError: If the source domains, the classes or the training images have changed. The message names them.
    """
    if (sources := run.record.identity[SOURCES]) != dataset.sources:
        raise run.refusal(f"other settings: {SOURCES} was {sources}, now {dataset.sources}")
    manifest = run.manifest(dataset)
    changes = []
    if differing := sorted(set(manifest.classes) ^ set(dataset.class_names)):
        changes = [f"classes were added or removed ({join_names(differing)})"]
    elif not has_same_training_images(run, dataset):
        has_split_file = request.name != FOLDER or bool(request.split_dir)
        # Older releases trained on table rows that this one reads as test rows. Such a run keeps training on them, and
        # is not evaluated on them.
        dataset, changes = manifest.restore_split(
            dataset, split_is_given=has_split_file, also_in_test=request.uses_legacy_split
        )
    if changes:
        table = f" and {request.table}" if request.table else ""
        raise run.refusal(f"other training images than those in {dataset.image_dir}{table}: {'; '.join(changes)}")
    return mark_seen_images(dataset, seen_by_initial_weights(run, dataset), request)


def has_same_training_images(run: Run, dataset: Dataset) -> bool:
    """Return whether the dataset's training images have the stored run's content, labels, domains and order."""
    if (stored := run.record.identity.get(TRAINING_IMAGES)) is None:
        manifest = run.manifest(dataset)
        stored = training_digest(manifest.split, manifest.digests)
    return stored == training_digest(dataset.split, dataset.digests)


def check_same_run(run: Run, cfg: Config, dataset: Dataset) -> None:
    """Check the settings and the images once more, after every `auto` is resolved and unreadable images are skipped."""
    check_settings(run, cfg)
    if not has_same_training_images(run, dataset):
        raise run.refusal(f"other training images than those that can be read in {dataset.image_dir}")
