"""One fit, from its config to its run folder."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from semalign.config.config import Config, Origin
from semalign.config.keys import FIT
from semalign.config.layers import last_given
from semalign.config.tree import Settings
from semalign.data.cache import training_range
from semalign.data.dataset import Dataset, Item
from semalign.data.leakage import scorable
from semalign.data.readers import labels_in_all, read_dataset
from semalign.devices import choose_device
from semalign.engine import builtin, runtime
from semalign.engine.backbones import first_weights
from semalign.engine.configure import Layer, log_stored_choices
from semalign.engine.evaluation import Evaluation
from semalign.engine.pixels import readable_part
from semalign.engine.scores import Scores, log_scores
from semalign.errors import SemAlignError, some
from semalign.fingerprints import name_with_fingerprint
from semalign.fitting import storing, trust
from semalign.fitting.config import departures_of_fit, fit_config
from semalign.fitting.distilling import Student
from semalign.fitting.features import features_for, quickest_precision
from semalign.fitting.learning import learn
from semalign.fitting.names import embedded_names
from semalign.fitting.sources import Sources
from semalign.fitting.verdict import tell_verdict
from semalign.log import logger, transcript
from semalign.models.classifier import Classifier
from semalign.models.heads import Readout
from semalign.runs.result import Result, describe_images, describe_task
from semalign.runs.run import Run

_LABELS = "DATASET.MORE_LABELS"


def fit(
    layers: Sequence[Layer],
    labels_per_class: int | None = None,
    distill: str | None = None,
    student_settings: Settings | None = None,
) -> "Fit":
    """Fit a model, store it, and with `distill` train that backbone on it. A refusal changes nothing."""
    run = Run(last_given(layers, "OUTPUT_DIR"), layers)
    with transcript() as log, run.locked():
        started, cfg = time.monotonic(), fit_config(*layers)
        if labels_per_class is not None:
            cfg = fit_config(*layers, {"DATASET.NUM_LABELED": labels_in_all(cfg, labels_per_class)})
        run.refuse_strays()
        if run.is_begun:
            storing.refuse_another_experiment(run, cfg)
            _log_what_is_kept(cfg, run)
        student = Student(cfg, distill, student_settings or {}) if distill else None
        dataset = read_dataset(cfg)
        if run.is_begun:
            storing.refuse_losing_data(run, dataset)
        if student and len({item.label for item in dataset.split.labeled}) < 2:
            raise SemAlignError("--distill needs labels of two classes or more. Fit without it, and run `suggest`.")
        fitted = Fit(cfg, dataset)
        if run.is_begun and fitted.dataset.skipped:
            storing.refuse_losing_data(run, fitted.dataset)
        result = fitted.result(started)
        storing.store_fit(run, fitted.cfg, fitted.dataset, fitted.classifier, result)
        tell_verdict(result.extras)
        log.flush_to(run.log)
        if student:
            logits = fitted.classifier.logits_of(fitted.sources.features.to(fitted.device))
            student.hand_over(fitted.dataset, logits, result)
            builtin.train(student.config(cfg.with_values({_LABELS: run.settings[_LABELS]})))
    return fitted


def _log_what_is_kept(cfg: Config, run: Run) -> None:
    log_stored_choices(cfg, run)
    if cfg.DATASET.TARGET_DOMAINS and cfg.origin("DATASET.TARGET_DOMAINS") is Origin.STORED:
        logger.info(
            f"So {some(cfg.DATASET.TARGET_DOMAINS)} stays out of the fit. To use every domain, choose another "
            f"--output-dir; --labels {run.path} brings along the labels that this fit was given."
        )


class Fit:
    """Building one fits it. The images that are scored are always read in fp32, as `predict` reads them."""

    def __init__(self, cfg: Config, dataset: Dataset) -> None:
        self.device, self._given = choose_device(cfg.USE_CUDA), cfg
        self.precision = quickest_precision(self.device, cfg.TRAIN.PRECISION)
        self._text = self._read_names(dataset)
        self.cfg = cfg = cfg.with_choices(
            {"INPUT.VALUE_RANGE": training_range(dataset, use_cache=bool(cfg.DATASET.CACHE))}
        )
        self._features = features = features_for(cfg, cfg.INPUT.VALUE_RANGE)

        images = scorable(dataset)
        of_sources, scored = features.of(dataset, dataset.train, self.precision), images.val + images.test
        self._of_scored = dict(zip(scored, features.of(dataset, scored), strict=True))
        self.dataset = readable_part(dataset, features.findings, skip_unreadable=cfg.DATASET.SKIP_UNREADABLE)
        if self.dataset.skipped:
            of_sources = of_sources[[item.path not in features.findings.unreadable for item in dataset.train]]
            self._text = self._read_names(self.dataset)
        if not of_sources.isfinite().all():
            raise SemAlignError(
                f"The backbone's features are not finite in {self.precision}. Add TRAIN.PRECISION fp32."
            )
        self.sources = Sources.of(self.dataset, self.dataset.split.labeled, self.dataset.split.unlabeled, of_sources)
        self.classifier, self._findings = self._learn()

    def _learn(self) -> tuple[Classifier, dict[str, Any]]:
        """With what its trial found, under their keys in the result. No image that is scored plays a part."""
        dataset, learnt = self.dataset, learn(self.sources, self._text)
        scale = trust.scale_for(learnt)
        head, doubt = trust.calibrated(learnt, self.sources, scale)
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
            "shares": learnt.shares,
            "unknown_classes": list(itertools.compress(dataset.class_names, ~learnt.is_known)),
            "calibrated": scale is not None,
            "trial": "domains" if learnt.trial.leaves_out_domains else "images",
            "left_out": {name: each._asdict() for name, each in trust.left_out(learnt.trial, dataset.sources).items()},
            "features_failed": trust.has_failed(learnt.trial),
        }
        return classifier.to(self.device).eval(), findings

    def result(self, started: float) -> Result:
        cfg, dataset, classifier, weights = self.cfg, self.dataset, self.classifier, first_weights(self.cfg)

        def score(items: Sequence[Item]) -> Scores:
            return Scores.of(classifier, self._features_of(items), items)

        evaluation = Evaluation(dataset, score, cfg.TEST.SPLIT)
        figures = evaluation.figures()
        if evaluation.items:
            log_scores(evaluation.scores, dataset.class_names, cfg.TEST.PER_CLASS_RESULT)
        model = name_with_fingerprint(weights) if weights else "random"
        return Result(
            label=cfg.LABEL or FIT,
            engine="builtin",
            **describe_task(cfg, dataset),
            **describe_images(cfg, dataset, sorted(self._features.findings.far_outside)),
            **figures,
            backbone=classifier.backbone.spec.name,
            weights=model,
            text_encoder=None if self._text is None else model,
            precision=self.precision,
            departures=departures_of_fit(self._given),
            device=runtime.device_name(self.device),
            seconds=time.monotonic() - started,
            extras=self._findings,
            history=[],
        )

    def _read_names(self, dataset: Dataset) -> Tensor | None:
        names, labels = dataset.class_names, {item.label for item in dataset.split.labeled}
        if len(names) < 2:
            found = f"only the class {some(names)}" if names else "no labels"
            raise SemAlignError(
                f"{dataset.image_dir} has {found}. Label two classes or more, or name them in --classes."
            )
        if len(dataset.train) < 2:
            raise SemAlignError(f"The sources in {dataset.image_dir} need two readable images or more.")
        return embedded_names(self._given, names, [name for label, name in enumerate(names) if label not in labels])

    def _features_of(self, items: Sequence[Item]) -> Tensor:
        if not items or items[0] not in self._of_scored:
            return self._features.of(self.dataset, items, self.precision)
        return torch.stack([self._of_scored[item] for item in items])
