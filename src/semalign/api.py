"""The Python interface: `semalign.fit`, `semalign.train` and `semalign.load`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from semalign.config.tree import flatten, read_dataset_settings, read_settings
from semalign.data.benchmarks import dataset_config
from semalign.devices import choose_device
from semalign.engine import builtin
from semalign.engine.configure import run_config
from semalign.engine.runtime import callers_state_kept
from semalign.fitting import distilling, run
from semalign.fitting.config import class_settings, table_settings
from semalign.inference.loading import load_model
from semalign.inference.prediction import Model
from semalign.log import transcript
from semalign.runs.run import STUDENT, Run


def fit(
    root: str | Path,
    output_dir: str | Path,
    *,
    table: str | Path | None = None,
    labels: str | Path | Sequence[str | Path] | None = None,
    classes: str | Path | Sequence[str] | None = None,
    source_domains: Sequence[str] | None = None,
    target_domains: Sequence[str] | None = None,
    labels_per_class: int | None = None,
    seed: int | None = None,
    backbone: str | Path | None = None,
    distill: str | None = None,
    dataset: str | Path = "folder",
    settings: Mapping[str, Any] | None = None,
) -> Model:
    """Fit a model on frozen features as `semalign fit` does, and return it; with `distill`, return its student.

    The arguments are the command's flags, and `settings` takes config keys. What is left out takes its default, or
    its stored value in a fit's folder. Bad input raises `SemAlignError`.
    """
    arguments = {
        "DATASET.ROOT": root,
        "OUTPUT_DIR": output_dir,
        "DATASET.SOURCE_DOMAINS": source_domains,
        "DATASET.TARGET_DOMAINS": target_domains,
        "SEED": seed,
        "MODEL.BACKBONE.NAME": backbone,
    }
    given = flatten(settings or {})
    with transcript(), callers_state_kept():
        layers = [
            read_dataset_settings(dataset_config(str(dataset))),
            {key: value for key, value in arguments.items() if value is not None},
            class_settings(_words(classes)),
            table_settings(str(root), str(table or ""), _words(labels)),
            distilling.teachers_settings(given) if distill else given,
        ]
        fitted = run.fit(layers, labels_per_class, distill, given)
    if distill:
        return load(Path(fitted.cfg.OUTPUT_DIR, STUDENT[0]), use_cuda=fitted.cfg.USE_CUDA)
    return Model(fitted.classifier, Run(fitted.cfg.OUTPUT_DIR).result_json)


def _words(given: str | Path | Sequence[str | Path] | None) -> list[str]:
    return [str(given)] if isinstance(given, str | Path) else [str(each) for each in given or ()]


def train(
    root: str | Path,
    output_dir: str | Path,
    *,
    trainer: str | None = None,
    dataset: str | Path = "folder",
    source_domains: Sequence[str] | None = None,
    target_domains: Sequence[str] | None = None,
    seed: int | None = None,
    config_file: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Model:
    """Train as `semalign train --engine builtin` does, and return the model. The same call resumes a broken run.

    `dataset` is "folder", a benchmark such as "pacs", or a dataset's config file. `settings` takes any config
    key, as in `{"OPTIM.MAX_EPOCH": 5}`. What is left out takes its default, or its stored value in a run's folder.
    Bad input raises `SemAlignError`.
    """
    arguments = {
        "DATASET.ROOT": root,
        "OUTPUT_DIR": output_dir,
        "TRAINER.NAME": trainer,
        "DATASET.SOURCE_DOMAINS": source_domains,
        "DATASET.TARGET_DOMAINS": target_domains,
        "SEED": seed,
    }
    with transcript(), callers_state_kept():
        cfg = run_config(
            read_settings(dataset_config(str(dataset))),
            read_settings(config_file) if config_file else {},
            {key: value for key, value in arguments.items() if value is not None},
            flatten(settings or {}),
        )
        builtin.train(cfg)
    return load(cfg.OUTPUT_DIR, use_cuda=cfg.USE_CUDA)


def load(run: str | Path, *, epoch: int | None = None, use_cuda: bool = True) -> Model:
    """The model of a run folder, or of an exported `.safetensors` file. Nothing else is needed, and no code is run.

    `epoch` chooses a checkpoint that TRAIN.CHECKPOINT_FREQ has kept.
    """
    return load_model(run, epoch, choose_device(use_cuda))
