"""The Python interface: `semalign.fit`, `semalign.train` and `semalign.load`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from semalign.config.config import flatten
from semalign.config.files import read_dataset_settings, read_settings
from semalign.data.benchmarks import dataset_config
from semalign.data.registry import total_labels
from semalign.fitting.config import fit_config
from semalign.fitting.distillation import teacher_settings
from semalign.fitting.fit import run_fit
from semalign.inference.predictor import Model, load
from semalign.runs.run import STUDENT, Run
from semalign.setup.data_arguments import class_settings, table_settings
from semalign.setup.resolve import run_config
from semalign.training.trainer import train_builtin
from semalign.utils.log import capture_log
from semalign.utils.seeding import preserve_random_state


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
    with capture_log(), preserve_random_state():
        layers = [
            read_dataset_settings(dataset_config(str(dataset))),
            {key: value for key, value in arguments.items() if value is not None},
            class_settings(_words(classes)),
            table_settings(str(root), str(table or ""), _words(labels)),
            teacher_settings(given) if distill else given,
        ]
        if labels_per_class is not None:
            layers.append({"DATASET.NUM_LABELED": total_labels(fit_config(*layers), labels_per_class)})
        fitted = run_fit(layers, distill, given)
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
    with capture_log(), preserve_random_state():
        cfg = run_config(
            read_settings(dataset_config(str(dataset))),
            read_settings(config_file) if config_file else {},
            {key: value for key, value in arguments.items() if value is not None},
            flatten(settings or {}),
        )
        train_builtin(cfg)
    return load(cfg.OUTPUT_DIR, use_cuda=cfg.USE_CUDA)
