"""What an earlier model has been trained on, which a run that starts from it must not be scored on."""

from dataclasses import replace
from pathlib import Path

from semalign.data.dataset import Dataset
from semalign.errors import SemAlignError
from semalign.log import logger
from semalign.runs.earlier_run import EarlierRun


def with_inherited(dataset: Dataset, first_weights: str, root: str) -> Dataset:
    """`first_weights` is a checkpoint, which its run folder knows the images of, or an export."""
    path = Path(first_weights).expanduser()
    earlier = EarlierRun.behind(str(path.parent)) if path.suffix == ".pt" else None
    pictures, unknowable = earlier.trained_pictures(dataset, root) if earlier else (set(), 1)
    if unknowable:
        logger.warning(f"{path} does not tell all that it was trained on, so the scores may include such images.")
    dataset = replace(dataset, inherited=dataset.inherited | pictures)
    unseen = dataset.unseen_at_the_start()
    if dataset.test and not unseen.test:
        raise SemAlignError(
            f"{path} was trained on all {len(dataset.test):,} images of the target, so none of them is unseen.\n"
            "Name another target, or other MODEL.INIT_WEIGHTS."
        )
    if seen := len(dataset.val) - len(unseen.val):
        logger.info(f"{seen:,} held-out images are not scored, as {path} was trained on them.")
    return dataset
