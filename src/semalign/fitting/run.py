"""One fit, from its config to its run folder."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from yacs.config import CfgNode

from semalign.config.keys import FIT
from semalign.data.cache import training_range
from semalign.data.dataset import Dataset, Item
from semalign.data.readers import read_dataset
from semalign.data.request import DataRequest
from semalign.devices import choose_device
from semalign.engine import runtime
from semalign.engine.backbones import first_weights
from semalign.engine.choices import decided
from semalign.engine.evaluation import Evaluation
from semalign.engine.pixels import readable_part
from semalign.engine.scores import Scores, log_scores
from semalign.errors import SemAlignError, some
from semalign.files import FORMATS
from semalign.fingerprints import name_with_fingerprint
from semalign.fitting import trust
from semalign.fitting.config import departures_of_fit, setup_of_fit
from semalign.fitting.features import features_for, quickest_precision
from semalign.fitting.learning import learn
from semalign.fitting.names import embedded_names
from semalign.fitting.sources import Sources
from semalign.fitting.storing import check_folder, store_fit
from semalign.fitting.verdict import tell_verdict
from semalign.log import transcript
from semalign.models.classifier import Classifier
from semalign.models.heads import Readout
from semalign.runs.folder import RunFolder
from semalign.runs.result import describe_images, describe_task, versions
from semalign.runs.scored_images import scored_on


def fit(cfg: CfgNode, *, is_teacher: bool = False) -> "Fit":
    """Nothing is written until the model and its result are there."""
    with transcript() as log:
        started, dataset = time.monotonic(), read_dataset(cfg)
        check_folder(cfg, dataset)
        if is_teacher and len({item.label for item in dataset.split.labeled}) < 2:
            raise SemAlignError("--distill needs labels of two classes or more. Fit without it, and run `suggest`.")
        run = Fit(cfg, dataset)
        result = run.result() | {"seconds": time.monotonic() - started, "history": []}
        store_fit(setup_of_fit(run.cfg), run.dataset, run.classifier, result)
        tell_verdict(result)
        log.flush_to(RunFolder(cfg.OUTPUT_DIR).log)
    return run


class Fit:
    """Building one fits it. The images that are scored are always read in fp32, as `predict` reads them."""

    def __init__(self, cfg: CfgNode, dataset: Dataset) -> None:
        self.device, self._given = choose_device(cfg.USE_CUDA), cfg
        self.precision = quickest_precision(self.device, cfg.TRAIN.PRECISION)
        self._text = self._read_names(dataset)
        self.cfg = cfg = decided(cfg, {"INPUT.VALUE_RANGE": training_range(dataset, use_cache=bool(cfg.DATASET.CACHE))})
        self._features = features = features_for(cfg, cfg.INPUT.VALUE_RANGE)

        of_sources, scored = features.of(dataset, dataset.train, self.precision), dataset.val + dataset.test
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
        """With what its trial found, under their keys in the result. No image of the target plays a part."""
        dataset, learnt = self.dataset, learn(self.sources, self._text)
        held_out = Sources.of(dataset, dataset.val, [], self._features_of(dataset.val))
        scale = trust.scale_for(learnt, held_out)
        head, doubt = trust.calibrated(learnt, self.sources, scale)
        images, readout = self.cfg.INPUT, Readout(head.weight, head.bias, unit_features=True)
        classifier = Classifier(
            self._features.backbone, readout, dataset.class_names, images.FIT, images.VALUE_RANGE, doubt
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

    def result(self) -> dict[str, Any]:
        cfg, dataset, classifier, weights = self.cfg, self.dataset, self.classifier, first_weights(self.cfg)

        def score(items: Sequence[Item]) -> Scores:
            return Scores.of(classifier, self._features_of(items), items)

        evaluation = Evaluation(dataset, score, cfg.TEST.SPLIT)
        figures = evaluation.figures()
        if evaluation.items:
            log_scores(evaluation.scores, dataset.class_names, cfg.TEST.PER_CLASS_RESULT)
        model = name_with_fingerprint(weights) if weights else "random"
        return {
            "format": FORMATS["result"],
            "trainer": FIT,
            "label": cfg.LABEL or FIT,
            "engine": "builtin",
            **describe_task(DataRequest.from_config(cfg), dataset),
            "seed": cfg.SEED,
            "backbone": classifier.backbone.spec.name,
            "weights": model,
            "text_encoder": None if self._text is None else model,
            "precision": self.precision,
            "departures": departures_of_fit(self._given),
            "device": runtime.device_name(self.device),
            "versions": versions(),
            **describe_images(dataset, sorted(self._features.findings.far_outside), is_format_1=False),
            **figures,
            **self._findings,
            "scored_on": scored_on(dataset, cfg.TEST.SPLIT),
        }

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
