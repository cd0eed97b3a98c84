"""The `semalign fit` pipeline: check the inputs, extract features, fit and calibrate, evaluate, store and report."""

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
from semalign.errors import SemAlignError, count_of, join_names
from semalign.evaluation.evaluator import Evaluation
from semalign.evaluation.metrics import Scores, log_scores
from semalign.fitting.calibration import calibrate, calibration_scale
from semalign.fitting.config import fit_config, fit_overrides
from semalign.fitting.cross_validation import accuracy_by_domain, balanced_accuracy, is_near_chance
from semalign.fitting.distillation import Student
from semalign.fitting.ensemble import LDA, LINEAR_PROBE, ZERO_SHOT, fit_ensemble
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

_HEAD_TITLES = {LINEAR_PROBE: "linear probe", ZERO_SHOT: "zero-shot head", LDA: "LDA head"}


def run_fit(
    layers: Sequence[Layer],
    distill: str | None = None,
    student_settings: Settings | None = None,
) -> "Fit":
    """Fit a model on frozen features, store it in OUTPUT_DIR, and optionally distill it into a smaller network.

    Args:
        layers: Settings by dotted key. Later layers override earlier ones.
        distill: The backbone of a student to train on the fit's probabilities, or None for no student.
        student_settings: The student's training settings.

    Returns:
        The fit itself, even if a student was trained.

    Raises:
        SemAlignError: If the settings or the images cannot be used, or the new fit may not replace the stored one. A
            fit that is refused leaves the folder as it was.
    """
    run = Run(last_given(layers, "OUTPUT_DIR"), layers)
    with capture_log() as log, run.locked():
        started = time.monotonic()
        cfg = fit_config(*layers)
        run.refuse_foreign_files()
        if run.is_started:
            refuse_another_experiment(run, cfg)
            _log_stored_settings(cfg, run)
        student = Student(cfg, distill, student_settings or {}) if distill else None
        dataset = read_dataset(cfg)
        run.refuse_hiding_images(dataset)
        if run.is_started:
            refuse_losing_data(run, dataset)
        if student and len({item.label for item in dataset.split.labeled}) < 2:
            raise SemAlignError(
                "--distill needs labels of two classes or more. "
                "Fit without it, and run `semalign suggest` to choose images to label."
            )
        fitted = Fit(cfg, dataset)
        if run.is_started and fitted.dataset.skipped:  # unreadable images are only found while fitting
            refuse_losing_data(run, fitted.dataset)
        result = fitted.evaluate(started)
        store_fit(run, fitted.cfg, fitted.dataset, fitted.classifier, result)
        fitted.log_summary()
        log.flush_to(run.log)
        if student:
            logits = fitted.classifier.logits_of(fitted.sources.features.to(fitted.device))
            student.write_probabilities(fitted.dataset, logits, result)
            stored_labels = {"DATASET.MORE_LABELS": run.settings["DATASET.MORE_LABELS"]}
            train_builtin(student.config(cfg.with_values(stored_labels)))
    return fitted


def check_can_fit(dataset: Dataset) -> None:
    """Raise a `SemAlignError` unless the dataset has at least two classes and two source images."""
    names = dataset.class_names
    if len(names) < 2:
        found = f"only the class {join_names(names)}" if names else "no labels"
        raise SemAlignError(f"{dataset.image_dir} has {found}. Label two classes or more, or name them in --classes.")
    if len(dataset.train) < 2:
        raise SemAlignError(f"The sources in {dataset.image_dir} need two readable images or more.")


def classes_without_labels(dataset: Dataset) -> list[str]:
    """Return the names of the classes that have no labeled training image."""
    labels = {item.label for item in dataset.split.labeled}
    return [name for label, name in enumerate(dataset.class_names) if label not in labels]


class Fit:
    """A model fitted on frozen features. The constructor does the fitting, and writes nothing to the run folder.

    Held-out and target images are only scored, never fitted on. Their features are computed in fp32, as in `predict`.

    Attributes:
        cfg: The given config, with INPUT.VALUE_RANGE resolved from the images.
        dataset: The given dataset, without any images that were skipped as unreadable.
        precision: The precision in which the features of the training images were computed.
        sources: The features, labels and domains of `dataset.train`.
        classifier: The backbone with the calibrated head and the OOD detector.
    """

    def __init__(self, cfg: Config, dataset: Dataset) -> None:
        self._given_cfg = cfg
        self.device = choose_device(cfg.USE_CUDA)
        self.precision = feature_precision(self.device, cfg.TRAIN.PRECISION)
        # This comes first because it can refuse, and feature extraction takes minutes.
        self._text_embeddings = self._check_and_embed_classes(dataset)
        value_range = training_value_range(dataset, use_cache=bool(cfg.DATASET.CACHE))
        self.cfg = cfg = cfg.resolve_auto({"INPUT.VALUE_RANGE": value_range})
        self._extractor = extractor = build_feature_extractor(cfg, cfg.INPUT.VALUE_RANGE)

        scorable_images = scorable(dataset)
        eval_items = scorable_images.val + scorable_images.test
        features = extractor.extract(dataset, dataset.train, self.precision)
        self._eval_features = dict(zip(eval_items, extractor.extract(dataset, eval_items), strict=True))
        self.dataset = drop_unreadable(dataset, extractor.problems, skip_unreadable=cfg.DATASET.SKIP_UNREADABLE)
        if self.dataset.skipped:
            features = features[[item.path not in extractor.problems.unreadable for item in dataset.train]]
            self._text_embeddings = self._check_and_embed_classes(self.dataset)  # a class may have lost its labels
        if not features.isfinite().all():
            raise SemAlignError(
                f"The backbone's features are not finite in {self.precision}. Add TRAIN.PRECISION fp32."
            )
        split = self.dataset.split
        self.sources = FeatureSet.from_items(self.dataset, split.labeled, split.unlabeled, features)

        self._ensemble = fit_ensemble(self.sources, self._text_embeddings)
        self._logit_scale = calibration_scale(self._ensemble)
        self.classifier = self._build_classifier()

    def evaluate(self, started: float) -> Result:
        """Score the model on the held-out and target images, log the scores, and return the content of result.json.

        Args:
            started: The value of `time.monotonic()` at the start of the command.
        """
        cfg, dataset, classifier = self.cfg, self.dataset, self.classifier
        weights = initial_weights(cfg)

        def score(items: Sequence[Item]) -> Scores:
            return Scores.from_features(classifier, self._features_of(items), items)

        evaluation = Evaluation(dataset, score, cfg.TEST.SPLIT)
        metrics = evaluation.metrics()
        if evaluation.items:
            log_scores(evaluation.scores, dataset.class_names, cfg.TEST.PER_CLASS_RESULT)
        weights_name = name_with_fingerprint(weights) if weights else "random"
        return Result(
            label=cfg.LABEL or FIT,
            engine="builtin",
            **describe_task(cfg, dataset),
            **describe_images(cfg, dataset, sorted(self._extractor.problems.out_of_range)),
            **metrics,
            backbone=classifier.backbone.spec.name,
            weights=weights_name,
            text_encoder=None if self._text_embeddings is None else weights_name,
            precision=self.precision,
            departures=fit_overrides(self._given_cfg),
            device=device_name(self.device),
            seconds=time.monotonic() - started,
            extras=self._result_extras(),
            history=[],
        )

    def log_summary(self) -> None:
        """Log the ensemble weights and the cross-validated accuracies, with a warning for each weakness of the fit."""
        weights = self._ensemble.weights
        listed = ", ".join(f"{title} {weights.get(key, 0):.0%}" for key, title in _HEAD_TITLES.items())
        logger.info(f"Ensemble weights: {listed}.")
        if unknown := self._unknown_classes():
            logger.warning(
                f"The model will never predict {count_of(len(unknown), 'class', 'classes')} with no labels and no "
                f"usable name: {join_names(unknown)}. Label an image of each."
            )
        if self._logit_scale is None:
            logger.warning("The probabilities are not calibrated, because no label could be cross-validated.")
        self._log_cross_validation()

    def _log_cross_validation(self) -> None:
        cross_validation = self._ensemble.cross_validation
        accuracies = accuracy_by_domain(cross_validation, self.dataset.sources)
        if not accuracies:
            logger.warning("There are too few labels for cross-validation. `semalign suggest` picks images to label.")
            return
        if cross_validation.leaves_out_domains:
            logger.info("Leave-one-domain-out accuracy on each source. A new domain can do worse than any of these.")
        else:
            logger.info(
                "No source could be left out whole, so these accuracies are cross-validated over images. "
                "They say little about a new domain."
            )
        rows = [
            (name, f"{domain.labels:,}", f"{domain.accuracy:.1f}%", f"{domain.probe_accuracy:.1f}%")
            for name, domain in accuracies.items()
        ]
        logger.info(format_table(["Source", "Labels", "Fit", "Linear probe"], rows))
        if is_near_chance(cross_validation):
            logger.warning(
                f"Cross-validated balanced accuracy is only {float(balanced_accuracy(cross_validation)):.0%} "
                f"(chance is {1 / self.sources.num_classes:.0%}). "
                "Try another --backbone, or `semalign train`, which learns its own features."
            )

    def _result_extras(self) -> dict[str, Any]:
        """Return the keys of result.json that only a fit has. docs/formats.md lists them."""
        cross_validation = self._ensemble.cross_validation
        accuracies = accuracy_by_domain(cross_validation, self.dataset.sources)
        return {
            "shares": self._ensemble.weights,  # the ensemble weights
            "unknown_classes": self._unknown_classes(),
            "calibrated": self._logit_scale is not None,
            "trial": "domains" if cross_validation.leaves_out_domains else "images",  # what cross-validation left out
            "left_out": {name: domain._asdict() for name, domain in accuracies.items()},  # cross-validated accuracies
            "features_failed": is_near_chance(cross_validation),
        }

    def _unknown_classes(self) -> list[str]:
        return list(itertools.compress(self.dataset.class_names, ~self._ensemble.is_known))

    def _build_classifier(self) -> Classifier:
        head, ood_detector = calibrate(self._ensemble, self.sources, self._logit_scale)
        classifier = Classifier(
            self._extractor.backbone,
            Readout(head.weight, head.bias, unit_features=True),
            self.dataset.class_names,
            self.cfg.INPUT.FIT,
            self.cfg.INPUT.VALUE_RANGE,
            ood_detector,
            self.cfg.INPUT.INTERPOLATION,
        )
        return classifier.to(self.device).eval()

    def _check_and_embed_classes(self, dataset: Dataset) -> Tensor | None:
        check_can_fit(dataset)
        return embed_class_names(self._given_cfg, dataset.class_names, classes_without_labels(dataset))

    def _features_of(self, items: Sequence[Item]) -> Tensor:
        if not items or items[0] not in self._eval_features:
            return self._extractor.extract(self.dataset, items, self.precision)
        return torch.stack([self._eval_features[item] for item in items])


def _log_stored_settings(cfg: Config, run: Run) -> None:
    """Log the settings that carry over from the stored fit, and how to use a target domain that carries over."""
    log_stored_choices(cfg, run)
    if cfg.DATASET.TARGET_DOMAINS and cfg.origin("DATASET.TARGET_DOMAINS") is Origin.STORED:
        logger.info(
            f"The fit still leaves out {join_names(cfg.DATASET.TARGET_DOMAINS)} as its target. To use every domain, "
            f"choose another --output-dir; --labels {run.path} brings along the labels that this fit was given."
        )
