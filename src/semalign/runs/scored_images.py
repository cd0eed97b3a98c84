"""Which images a run's figures are of. `test_split` is TEST.SPLIT."""

from typing import Any

from semalign.data.dataset import Dataset, Item
from semalign.files import digest_of


def reported_images(dataset: Dataset, test_split: str) -> tuple[list[Item], str]:
    """The images behind the headline accuracy, and their name; or none, and the reason."""
    if (dataset.test or dataset.copies.trained_on) and test_split == "test":
        name = ", ".join(dataset.targets) or "the test images"
        if dataset.copies.trained_on:
            name += f", less {len(dataset.copies.trained_on):,} that the model trained on"
        return dataset.test, name
    if dataset.val:
        return dataset.val, "held-out source images"
    return [], "nothing: there is no target, and no class has enough labels to hold out DATASET.VAL_PERCENT of them"


def scored_on(dataset: Dataset, test_split: str) -> dict[str, Any]:
    """All that a finished model's scores depend on. A result stands for as long as this does."""
    dataset = dataset.unseen_at_the_start()
    parts = [sorted((dataset.digests[item.path], item.label) for item in part) for part in (dataset.test, dataset.val)]
    return {"images": len(reported_images(dataset, test_split)[0]), "sha256": digest_of([parts, dataset.content])}
