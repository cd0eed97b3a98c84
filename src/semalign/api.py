"""`semalign.fit` and `semalign.train`, the Python forms of those two commands."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from semalign.arguments import Arguments
from semalign.config.config import flatten
from semalign.fitting.fit import run_fit
from semalign.inference.predictor import Model, load
from semalign.runs.run import STUDENT, Run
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
    dataset: str | Path | None = None,
    config_file: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Model:
    """Fit a linear classifier on the features of a frozen backbone, as `semalign fit` does.

    An argument that you leave out takes its stored value if `output_dir` holds a fit, and otherwise its default.

    Args:
        root: The folder of your images, or the folder that a benchmark was downloaded to.
        output_dir: The run folder, which receives the model and its result.
        table: A CSV file or workbook of paths and labels, read in place of the folder names.
        labels: Tables of extra labels, such as those of `semalign suggest`, or run folders that keep some.
        classes: All class names, a text file of them, or a YAML file with a description of each.
        source_domains: The domains to fit on. The default is all but the target.
        target_domains: The domains to leave out and test on.
        labels_per_class: Keep this many labels of each class in each source, and hide the others.
        seed: Draws the labels that are kept. The default is 1.
        backbone: A timm name, or a Hugging Face id or folder. The default is SigLIP B/16.
        distill: A backbone, such as "resnet18", to train on the fit's probabilities afterwards.
        dataset: A benchmark such as "pacs", or a dataset's config file. The default is "folder": your own images.
        config_file: A YAML file of config keys.
        settings: Config keys, as in `{"TRAIN.PRECISION": "fp32"}`. With `distill`, the training keys are the student's.

    Returns:
        The fitted model, or with `distill` its student.

    Raises:
        SemAlignError: If the input is refused. The message names the cause and the cure.
    """
    arguments = Arguments(
        root=root,
        output_dir=output_dir,
        table=table,
        labels=labels,
        classes=classes,
        source_domains=source_domains,
        target_domains=target_domains,
        labels_per_class=labels_per_class,
        seed=seed,
        backbone=backbone,
        dataset=dataset,
        config_file=config_file,
        settings=flatten(settings or {}),
    )
    with capture_log(), preserve_random_state():
        fitted = run_fit(arguments.fit_layers(distill), distill, arguments.student_settings)
    if distill:
        return load(Path(fitted.cfg.OUTPUT_DIR, STUDENT[0]), use_cuda=fitted.cfg.USE_CUDA)
    return Model(fitted.classifier, Run(fitted.cfg.OUTPUT_DIR).result_json)


def train(
    root: str | Path,
    output_dir: str | Path,
    *,
    trainer: str | None = None,
    table: str | Path | None = None,
    labels: str | Path | Sequence[str | Path] | None = None,
    classes: str | Path | Sequence[str] | None = None,
    source_domains: Sequence[str] | None = None,
    target_domains: Sequence[str] | None = None,
    labels_per_class: int | None = None,
    seed: int | None = None,
    backbone: str | Path | None = None,
    dataset: str | Path | None = None,
    config_file: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Model:
    """Train a whole network with SemAlign or a baseline, as `semalign train --engine builtin` does.

    The same call resumes an interrupted run. An argument that you leave out takes its stored value if `output_dir`
    holds a run, and otherwise its default.

    Args:
        root: The folder of your images, or the folder that a benchmark was downloaded to.
        output_dir: The run folder, which receives the checkpoint, the log and the result.
        trainer: "SemAlign" (the default), a baseline such as "FixMatch", or your own class as "FILE.py:Name".
        table: A CSV file or workbook of paths and labels, read in place of the folder names.
        labels: Tables of extra labels, such as those of `semalign suggest`, or run folders that keep some.
        classes: All class names, a text file of them, or a YAML file with a description of each.
        source_domains: The domains to train on. The default is all but the target.
        target_domains: The domains to leave out and test on.
        labels_per_class: Keep this many labels of each class in each source, and hide the others.
        seed: Draws the labels that are kept, the batches and the head's initial weights. The default is 1.
        backbone: A timm name, or a Hugging Face id or folder. The default is "resnet18".
        dataset: A benchmark such as "pacs", or a dataset's config file. The default is "folder": your own images.
        config_file: A YAML file of config keys.
        settings: Config keys, as in `{"OPTIM.MAX_EPOCH": 5}`.

    Returns:
        The trained model.

    Raises:
        SemAlignError: If the input is refused. The message names the cause and the cure.
    """
    arguments = Arguments(
        root=root,
        output_dir=output_dir,
        trainer=trainer,
        table=table,
        labels=labels,
        classes=classes,
        source_domains=source_domains,
        target_domains=target_domains,
        labels_per_class=labels_per_class,
        seed=seed,
        backbone=backbone,
        dataset=dataset,
        config_file=config_file,
        settings=flatten(settings or {}),
    )
    with capture_log(), preserve_random_state():
        cfg = run_config(*arguments.train_layers())
        train_builtin(cfg)
    return load(cfg.OUTPUT_DIR, use_cuda=cfg.USE_CUDA)
