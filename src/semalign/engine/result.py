"""result.json: a run's figures, and all that it takes to trace them."""

import platform
import statistics
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from semalign.engine.evaluation import Scores
from semalign.engine.identity import departures
from semalign.engine.runtime import device_name
from semalign.files import FORMATS, traceable
from semalign.models.prototypes import reads_text
from semalign.models.weights import weights_name

if TYPE_CHECKING:
    from semalign.engine.training import Training


def describe_result(
    run: "Training", scores: Scores | None, val_scores: Scores | None, evaluated_on: str
) -> dict[str, Any]:
    cfg, dataset, settings = run.cfg, run.dataset, run.method.settings
    split = dataset.split
    return {
        "format": FORMATS["result"],
        "trainer": cfg.TRAINER.NAME,
        "label": cfg.LABEL or run.method.title,
        "engine": run.engine,
        "dataset": cfg.DATASET.NAME,
        "sources": dataset.sources,
        "targets": dataset.targets,
        "num_labeled": cfg.DATASET.NUM_LABELED if cfg.DATASET.NUM_LABELED >= 0 else len(split.labeled),
        "seed": cfg.SEED,
        "accuracy": scores.accuracy if scores else None,
        "evaluated_on": evaluated_on,
        "val_accuracy": val_scores.accuracy if val_scores else None,
        "classes": dataset.class_names,
        "per_class_accuracy": scores.per_class(dataset.class_names) if scores else {},
        "steps": len(run.step_seconds),
        "seconds_per_step": statistics.median(run.step_seconds),
        "split": {
            "sha256": split.digest,
            "origin": split.origin,
            "labeled": len(split.labeled),
            "unlabeled": len(split.unlabeled),
        },
        "skipped": dataset.skipped,
        "backbone": cfg.MODEL.BACKBONE.NAME,
        "weights": traceable(weights_name(cfg)),
        "text_encoder": traceable(settings.TEXT_ENCODER) if reads_text(settings) else None,
        "precision": cfg.TRAIN.PRECISION,
        "compiled": cfg.TRAIN.COMPILE,
        "departures": departures(cfg),
        "device": device_name(run.device),
        "versions": {"python": platform.python_version()}
        | {name: version(name) for name in ("semalign", "torch", "timm", "numpy", "pillow")},
        "history": run.history,
    }
