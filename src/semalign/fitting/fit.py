"""One fit, from its config to its run folder.

What a fit says of itself at its end.
"""

import itertools
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from semalign.config.config import Config, Origin, Settings
from semalign.config.keys import FIT
from semalign.config.merging import last_given
from semalign.data.dataset import Dataset, Item
from semalign.data.leakage import scorable
from semalign.data.loading.cache import training_value_range
from semalign.data.loading.store import drop_unreadable
from semalign.data.registry import read_dataset
from semalign.errors import SemAlignError, join_names
from semalign.evaluation.evaluator import Evaluation
from semalign.evaluation.metrics import Scores, log_scores
from semalign.fitting.calibration import calibrate, calibration_scale
from semalign.fitting.config import fit_config, fit_overrides
from semalign.fitting.cross_validation import accuracy_by_domain, is_near_chance
from semalign.fitting.distillation import Student
from semalign.fitting.ensemble import fit_ensemble
from semalign.fitting.feature_set import FeatureSet
from semalign.fitting.features import build_feature_extractor, feature_precision
from semalign.fitting.storage import refuse_another_experiment, refuse_losing_data, store_fit
from semalign.fitting.zero_shot import embed_class_names
from semalign.models.classifier import Classifier
from semalign.models.heads import Readout
from semalign.runs.result import Result, describe_images, describe_task
from semalign.runs.run import Run
from semalign.setup.build import initial_weights
from semalign.setup.resolve import Layer, log_stored_choices
from semalign.training.trainer import train_builtin
from semalign.utils.devices import choose_device, device_name
from semalign.utils.fingerprints import name_with_fingerprint
from semalign.utils.log import capture_log, logger
from semalign.utils.tables import format_table

_LABELS = "DATASET.MORE_LABELS"

_PARTS = {"labels": "the labels' probe", "names": "the names", "images": "all source images"}


def run_fit(
    layers: Sequence[Layer],
    distill: str | None = None,
    student_settings: Settings | None = None,
) -> "Fit":
    """Fit a model, store it, and with `distill` train that backbone on it. A refusal changes nothing."""
    run = Run(last_given(layers, "OUTPUT_DIR"), layers)
    with capture_log() as log, run.locked():
        started, cfg = time.monotonic(), fit_config(*layers)
        run.refuse_foreign_files()
        if run.is_started:
            refuse_another_experiment(run, cfg)
            _log_what_is_kept(cfg, run)
        student = Student(cfg, distill, student_settings or {}) if distill else None
        dataset = read_dataset(cfg)
        if run.is_started:
            refuse_losing_data(run, dataset)
        if student and len({item.label for item in dataset.split.labeled}) < 2:
            raise SemAlignError("--distill needs labels of two classes or more. Fit without it, and run `suggest`.")
        fitted = Fit(cfg, dataset)
        if run.is_started and fitted.dataset.skipped:
            refuse_losing_data(run, fitted.dataset)
        result = fitted.result(started)
        store_fit(run, fitted.cfg, fitted.dataset, fitted.classifier, result)
        log_fit_summary(result.extras)
        log.flush_to(run.log)
        if student:
            logits = fitted.classifier.logits_of(fitted.sources.features.to(fitted.device))
            student.hand_over(fitted.dataset, logits, result)
            train_builtin(student.config(cfg.with_values({_LABELS: run.settings[_LABELS]})))
    return fitted


def _log_what_is_kept(cfg: Config, run: Run) -> None:
    log_stored_choices(cfg, run)
    if cfg.DATASET.TARGET_DOMAINS and cfg.origin("DATASET.TARGET_DOMAINS") is Origin.STORED:
        logger.info(
            f"So {join_names(cfg.DATASET.TARGET_DOMAINS)} stays out of the fit. To use every domain, choose another "
            f"--output-dir; --labels {run.path} brings along the labels that this fit was given."
        )


def check_can_fit(dataset: Dataset) -> None:
    names = dataset.class_names
    if len(names) < 2:
        found = f"only the class {join_names(names)}" if names else "no labels"
        raise SemAlignError(f"{dataset.image_dir} has {found}. Label two classes or more, or name them in --classes.")
    if len(dataset.train) < 2:
        raise SemAlignError(f"The sources in {dataset.image_dir} need two readable images or more.")


def classes_without_labels(dataset: Dataset) -> list[str]:
    labels = {item.label for item in dataset.split.labeled}
    return [name for label, name in enumerate(dataset.class_names) if label not in labels]


class Fit:
    """Building one fits it. The images that are scored are always read in fp32, as `predict` reads them."""

    def __init__(self, cfg: Config, dataset: Dataset) -> None:
        self.device, self._given = choose_device(cfg.USE_CUDA), cfg
        self.precision = feature_precision(self.device, cfg.TRAIN.PRECISION)
        self._text = self._read_names(dataset)
        self.cfg = cfg = cfg.with_choices(
            {"INPUT.VALUE_RANGE": training_value_range(dataset, use_cache=bool(cfg.DATASET.CACHE))}
        )
        self._features = features = build_feature_extractor(cfg, cfg.INPUT.VALUE_RANGE)

        images = scorable(dataset)
        of_sources, scored = features.of(dataset, dataset.train, self.precision), images.val + images.test
        self._of_scored = dict(zip(scored, features.of(dataset, scored), strict=True))
        self.dataset = drop_unreadable(dataset, features.problems, skip_unreadable=cfg.DATASET.SKIP_UNREADABLE)
        if self.dataset.skipped:
            of_sources = of_sources[[item.path not in features.problems.unreadable for item in dataset.train]]
            self._text = self._read_names(self.dataset)
        if not of_sources.isfinite().all():
            raise SemAlignError(
                f"The backbone's features are not finite in {self.precision}. Add TRAIN.PRECISION fp32."
            )
        self.sources = FeatureSet.of(self.dataset, self.dataset.split.labeled, self.dataset.split.unlabeled, of_sources)
        self.classifier, self._findings = self._learn()

    def _learn(self) -> tuple[Classifier, dict[str, Any]]:
        """With what its trial found, under their keys in the result. No image that is scored plays a part."""
        dataset, ensemble = self.dataset, fit_ensemble(self.sources, self._text)
        scale = calibration_scale(ensemble)
        head, doubt = calibrate(ensemble, self.sources, scale)
        images, readout = self.cfg.INPUT, Readout(head.weight, head.bias, unit_features=True)
        classifier = Classifier(
            self._features.backbone,
            readout,
            dataset.class_names,
            images.FIT,
            images.VALUE_RANGE,
            doubt,
            images.INTERPOLATION,
        )
        findings = {
            "shares": ensemble.shares,
            "unknown_classes": list(itertools.compress(dataset.class_names, ~ensemble.is_known)),
            "calibrated": scale is not None,
            "trial": "domains" if ensemble.cross_validation.leaves_out_domains else "images",
            "left_out": {
                name: each._asdict()
                for name, each in accuracy_by_domain(ensemble.cross_validation, dataset.sources).items()
            },
            "features_failed": is_near_chance(ensemble.cross_validation),
        }
        return classifier.to(self.device).eval(), findings

    def result(self, started: float) -> Result:
        cfg, dataset, classifier, weights = self.cfg, self.dataset, self.classifier, initial_weights(self.cfg)

        def score(items: Sequence[Item]) -> Scores:
            return Scores.of(classifier, self._features_of(items), items)

        evaluation = Evaluation(dataset, score, cfg.TEST.SPLIT)
        figures = evaluation.metrics()
        if evaluation.items:
            log_scores(evaluation.scores, dataset.class_names, cfg.TEST.PER_CLASS_RESULT)
        model = name_with_fingerprint(weights) if weights else "random"
        return Result(
            label=cfg.LABEL or FIT,
            engine="builtin",
            **describe_task(cfg, dataset),
            **describe_images(cfg, dataset, sorted(self._features.problems.out_of_range)),
            **figures,
            backbone=classifier.backbone.spec.name,
            weights=model,
            text_encoder=None if self._text is None else model,
            precision=self.precision,
            departures=fit_overrides(self._given),
            device=device_name(self.device),
            seconds=time.monotonic() - started,
            extras=self._findings,
            history=[],
        )

    def _read_names(self, dataset: Dataset) -> Tensor | None:
        check_can_fit(dataset)
        return embed_class_names(self._given, dataset.class_names, classes_without_labels(dataset))

    def _features_of(self, items: Sequence[Item]) -> Tensor:
        if not items or items[0] not in self._of_scored:
            return self._features.of(self.dataset, items, self.precision)
        return torch.stack([self._of_scored[item] for item in items])


def log_fit_summary(result: dict[str, Any]) -> None:
    shares = ", ".join(f"{title} {result['shares'].get(part, 0):.0%}" for part, title in _PARTS.items())
    logger.info(f"The model rests on {shares}.")
    if unknown := result["unknown_classes"]:
        logger.warning(f"No label and no useful name tells of {join_names(unknown)}, so it will never be predicted.")
    if not result["calibrated"]:
        logger.warning(
            "No label could be left out and predicted from the others, so the probabilities are not calibrated."
        )
    if not result["left_out"]:
        logger.warning("Too few labels to try the fit on. `semalign suggest` picks the images to label.")
        return
    if result["trial"] == "domains":
        logger.info("Each source, as a fit without it scores it. A new domain can do worse than any of these.")
    else:
        logger.info("No source could be left out whole. These are left-out labels, which say little of a new domain.")
    rows = [
        (name, f"{each['labels']:,}", f"{each['accuracy']:.1f}%", f"{each['probe_accuracy']:.1f}%")
        for name, each in result["left_out"].items()
    ]
    logger.info(format_table(["Left out", "Labels", "Fit", "Plain probe"], rows))
    if result["features_failed"]:
        logger.warning(
            "Frozen features have failed here: that is nearer to chance than to being right. "
            "`semalign train`, which learns features, is the better tool; or try another --backbone."
        )
