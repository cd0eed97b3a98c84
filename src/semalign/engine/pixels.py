"""A dataset's images, decoded and checked before anything trains on them."""

from dataclasses import replace

from semalign.data.cache import Findings
from semalign.data.dataset import Dataset
from semalign.data.leakage import scorable
from semalign.data.preprocessing import Preprocessing
from semalign.data.store import ImageStore, Storage
from semalign.errors import SemAlignError, some
from semalign.log import logger


class DatasetPixels:
    """The stores of training and of evaluation images. The target is only ever in the second, and that
    holds only what may be scored.
    """

    def __init__(
        self,
        dataset: Dataset,
        preprocessing: Preprocessing,
        storage: Storage,
        *,
        skip_unreadable: bool,
        for_training: bool = True,
    ) -> None:
        whole, scored = replace(preprocessing, fit="whole"), scorable(dataset)
        self.train = ImageStore(dataset, dataset.train if for_training else [], whole, storage)
        self.evaluation = ImageStore(dataset, scored.val + scored.test, preprocessing, storage)
        findings = self.train.findings | self.evaluation.findings
        self.dataset = readable_part(dataset, findings, skip_unreadable=skip_unreadable)
        self.far_outside = sorted(findings.far_outside)


def readable_part(dataset: Dataset, findings: Findings, *, skip_unreadable: bool) -> Dataset:
    """Says what decoding found, and refuses what cannot be passed over."""
    unreadable = findings.unreadable
    message = f"Cannot read {len(unreadable):,} of the images in {dataset.image_dir}: {_examples(unreadable)}."
    if unreadable and not skip_unreadable:
        raise SemAlignError(f"{message}\n`semalign check` lists all. Repair them, or add DATASET.SKIP_UNREADABLE True.")
    readable = dataset.without(unreadable)
    if emptied := {item.domain for item in dataset.test} - {item.domain for item in readable.test}:
        raise SemAlignError(f"{message}\nThat leaves no image of {some(sorted(emptied))} to test on. Repair them.")
    if unreadable:
        logger.warning(f"{message} They are left out.")
    if findings.far_outside:
        logger.warning(
            f"Images far outside the model's range, which it sees as dark or clipped: {len(findings.far_outside):,}. "
            f"{_examples(findings.far_outside)}."
        )
    return readable


def _examples(reasons: dict[str, str]) -> str:
    return some(f"{path} ({reason})" for path, reason in sorted(reasons.items()))
