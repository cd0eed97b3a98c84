"""Whether a command is the same run as a stored one: by its settings, and by its training images."""

from semalign.config.config import Config
from semalign.config.keys import FOLDER
from semalign.data.dataset import Dataset
from semalign.data.leakage import mark_seen_images
from semalign.data.request import DataRequest
from semalign.errors import join_names
from semalign.runs.identity import SOURCES, TRAINING_IMAGES, changes_from
from semalign.runs.manifest import training_digest
from semalign.runs.run import Run
from semalign.runs.seen_images import inherited_by


def check_settings(run: Run, cfg: Config) -> None:
    if changes := list(changes_from(run.record.identity, cfg).values()):
        raise run.refusal(f"other settings: {'; '.join(changes[:8])}")


def find_images(run: Run, dataset: Dataset, request: DataRequest) -> Dataset:
    """The dataset as the run had it. Refused, by name, if what it trained on has changed."""
    if (sources := run.record.identity[SOURCES]) != dataset.sources:
        raise run.refusal(f"other settings: {SOURCES} was {sources}, now {dataset.sources}")
    manifest, changes = run.manifest(dataset), []
    if differing := sorted(set(manifest.classes) ^ set(dataset.class_names)):
        changes = [f"classes that are new or gone: {join_names(differing)}"]
    elif not has_same_training_images(run, dataset):
        is_drawn_here = request.name == FOLDER and not request.split_dir
        # Earlier releases trained on rows that are now read as reserved. Such a run goes on, unscored on them.
        dataset, changes = manifest.find_in(
            dataset, split_is_given=not is_drawn_here, also_in_test=request.uses_legacy_split
        )
    if changes:
        table = f" and {request.table}" if request.table else ""
        raise run.refusal(f"other training images than {dataset.image_dir}{table}: {'; '.join(changes)}")
    return mark_seen_images(dataset, inherited_by(run, dataset), request)


def has_same_training_images(run: Run, dataset: Dataset) -> bool:
    if (stored := run.record.identity.get(TRAINING_IMAGES)) is None:
        manifest = run.manifest(dataset)
        stored = training_digest(manifest.split, manifest.digests)
    return stored == training_digest(dataset.split, dataset.digests)


def check_same_run(run: Run, cfg: Config, dataset: Dataset) -> None:
    """The last word, once every setting is decided and the unreadable images are known."""
    check_settings(run, cfg)
    if not has_same_training_images(run, dataset):
        raise run.refusal(f"other training images than those that can be read in {dataset.image_dir}")
