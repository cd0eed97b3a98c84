"""result.json: a run's figures, and all that it takes to trace them."""

import platform
import statistics
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from semalign.engine.runtime import device_name
from semalign.files import FORMATS
from semalign.fingerprints import name_with_fingerprint
from semalign.models.weights import weights_name

if TYPE_CHECKING:
    from semalign.engine.training import Training


def describe_run(run: "Training") -> dict[str, Any]:
    """The part of a result that scoring again leaves as it is."""
    cfg, dataset = run.cfg, run.dataset
    split = dataset.split
    return {
        "format": FORMATS["result"],
        "trainer": type(run.method).__name__,
        "label": cfg.LABEL or run.title,
        "engine": run.engine,
        "dataset": cfg.DATASET.NAME,
        "sources": dataset.sources,
        "targets": dataset.targets,
        "num_labeled": cfg.DATASET.NUM_LABELED if cfg.DATASET.NUM_LABELED >= 0 else len(split.labeled),
        "all_labels": cfg.DATASET.NUM_LABELED < 0 and not dataset.is_benchmark,
        "seed": cfg.SEED,
        "classes": dataset.class_names,
        "steps": len(run.step_seconds),
        "seconds_per_step": statistics.median(run.step_seconds),
        "split": {
            "sha256": split.digest,
            "origin": split.origin,
            "labeled": len(split.labeled),
            "unlabeled": len(split.unlabeled),
        },
        "backbone": cfg.MODEL.BACKBONE.NAME,
        "weights": name_with_fingerprint(weights_name(cfg)),
        "text_encoder": None,
        **run.method.result_entries(),
        "method_files": run.method_files,
        "precision": cfg.TRAIN.PRECISION,
        "compiled": cfg.TRAIN.COMPILE,
        "departures": run.departures,
        "device": device_name(run.device),
        "versions": {"python": platform.python_version()}
        | {name: version(name) for name in ("semalign", "torch", "timm", "numpy", "pillow")},
        "history": run.history,
    }


def describe_images(run: "Training") -> dict[str, Any]:
    """What became of the files that are not plainly trained on or scored."""
    dataset, copies = run.dataset, run.dataset.copies
    described = {
        "skipped": [item.path for item in dataset.skipped],
        "passed_over": len(dataset.passed_over),
        "far_outside": run.pixels.far_outside,
        "copies": {
            "of_target": len(copies.of_target),
            "of_held_out": len(copies.of_held_out),
            "two_labels": len(copies.two_labels),
            "not_scored": len(copies.trained_on),
        },
    }
    # A run of format 1 goes by its root, as the finished ones beside it do.
    if dataset.content and not (run.earlier and run.earlier.is_format_1):
        described["folder"] = {"name": dataset.image_dir.resolve().name, "sha256": dataset.content}
    return described
