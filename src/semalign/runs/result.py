"""The parts of result.json that trace a run's figures to its task, its images and its libraries."""

import platform
from importlib.metadata import version
from typing import Any

from semalign.data.dataset import Dataset
from semalign.data.request import DataRequest


def describe_task(request: DataRequest, dataset: Dataset) -> dict[str, Any]:
    split = dataset.split
    return {
        "dataset": request.name,
        "sources": dataset.sources,
        "targets": dataset.targets,
        "num_labeled": request.num_labeled if request.num_labeled >= 0 else len(split.labeled),
        "all_labels": request.num_labeled < 0 and not dataset.is_benchmark,
        "split_seed": request.seed,
        "classes": dataset.class_names,
        "split": {
            "sha256": split.digest,
            "origin": split.origin,
            "labeled": len(split.labeled),
            "unlabeled": len(split.unlabeled),
        },
    }


def versions() -> dict[str, str]:
    packages = ("semalign", "torch", "timm", "numpy", "pillow")
    return {"python": platform.python_version()} | {name: version(name) for name in packages}


def describe_images(dataset: Dataset, far_outside: list[str], *, is_format_1: bool) -> dict[str, Any]:
    """What became of the files that are not plainly trained on or scored."""
    copies = dataset.copies
    described = {
        "skipped": [item.path for item in dataset.skipped],
        "passed_over": len(dataset.passed_over),
        "far_outside": far_outside,
        "copies": {
            "of_target": len(copies.of_target),
            "of_held_out": len(copies.of_held_out),
            "two_labels": len(copies.two_labels),
            "not_scored": len(copies.trained_on),
        },
    }
    # A run of format 1 goes by its root, as the finished ones beside it do.
    if dataset.content and not is_format_1:
        described["folder"] = {"name": dataset.image_dir.resolve().name, "sha256": dataset.content}
    return described
