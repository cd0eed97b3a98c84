"""What the model in a checkpoint or an export has learnt from. It lists no images, but the run beside it does."""

from pathlib import Path

from semalign.data.dataset import Dataset, SeenImages
from semalign.data.leakage import scorable, with_seen
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError
from semalign.inference.loading import is_model_of, stored_classifier
from semalign.log import logger
from semalign.runs.run import Run
from semalign.runs.seen import seen_by

_UNKNOWN = SeenImages(is_complete=False)


def seen_by_file(file: Path, today: Dataset, request: DataRequest) -> SeenImages:
    """If the file may be of another model than the run's, the run's images count, but not as all."""
    run = Run(file.parent)
    if not run.is_begun:
        return _UNKNOWN
    seen = seen_by(run, today, request)
    is_the_runs = file.match("checkpoint.pt") or file.match("checkpoint-[0-9]*.pt")
    return seen if is_the_runs or is_model_of(run, stored_classifier(str(file))) else seen | _UNKNOWN


def with_inherited(dataset: Dataset, first_weights: str, request: DataRequest) -> Dataset:
    """The dataset of a run that starts from MODEL.INIT_WEIGHTS, and must not be scored on what those have learnt."""
    path = Path(first_weights).expanduser()
    dataset = with_seen(dataset, seen_by_file(path, dataset, request), request)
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
