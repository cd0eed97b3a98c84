"""One run, in the stages that a host calls in order: `opened`, `run_epoch` for each epoch, `finish`.

The host that needs no Dassl.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from semalign.config.config import Config, Settings
from semalign.config.merging import check_for_ignored_settings
from semalign.data.dataset import Dataset
from semalign.data.images.preprocessing import Preprocessing
from semalign.data.leakage import scored_on
from semalign.data.loading.cache import training_value_range
from semalign.data.loading.store import DatasetImages, StorageOptions
from semalign.data.registry import read_dataset
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError
from semalign.evaluation.evaluator import Evaluation
from semalign.evaluation.metrics import Scores, log_scores
from semalign.evaluation.unseen_images import mark_inherited_images
from semalign.inference.checkpoint import describe_position, read_checkpoint, write_checkpoint
from semalign.methods.registry import title_of
from semalign.models.classifier import Classifier
from semalign.models.speedups.winograd import use_winograd
from semalign.runs import migration, resuming
from semalign.runs.identity import method_files, resolve_precision
from semalign.runs.recording import record_run, write_record
from semalign.runs.result import Result, describe_images, describe_task
from semalign.runs.run import EXPORTS, FIGURES, RECORD, RESULT, Run
from semalign.setup.build import build_method, initial_weights
from semalign.setup.defaults import choose_sampler, data_dependent_defaults
from semalign.setup.resolve import find_overrides
from semalign.training.logging import Progress, log_run_summary
from semalign.training.logit_adjustment import logit_adjustments
from semalign.training.loop import build_loop
from semalign.training.model_check import ModelCheck
from semalign.training.runtime import defer_interrupts, prepare_device, should_use_winograd
from semalign.utils.devices import check_precision, choose_device, device_name
from semalign.utils.files import write_json
from semalign.utils.fingerprints import name_with_fingerprint
from semalign.utils.log import capture_log, logger

_FIGURES = ("accuracy", "val_accuracy", "per_class_accuracy")


def check_settings(cfg: Config) -> None:
    """The checks that need no images. A run that has been begun keeps the settings that it was begun with."""
    if earlier := Run.first_of(cfg.OUTPUT_DIR, cfg.RESUME, given=[cfg.values]):
        resuming.check_settings(earlier, cfg)
    else:
        check_for_ignored_settings(cfg)


class Trainer:
    """Building one makes every check that can be made, and writes nothing into the run folder."""

    def __init__(self, cfg: Config, dataset: Dataset, engine: str, device: torch.device | None = None) -> None:
        self.engine = engine
        self.run = Run(cfg.OUTPUT_DIR, [cfg.values])
        self.run.refuse_foreign_files()
        self.earlier = Run.first_of(cfg.OUTPUT_DIR, cfg.RESUME, given=[cfg.values])
        if self.earlier:
            dataset = resuming.find_images(self.earlier, dataset, DataRequest.from_config(cfg))
        if cfg.MODEL.INIT_WEIGHTS:
            dataset = mark_inherited_images(dataset, cfg.MODEL.INIT_WEIGHTS, DataRequest.from_config(cfg))
        self._scored_on = scored_on(dataset, cfg.TEST.SPLIT)  # before decoding, as a sweep works it out
        self.device = device or choose_device(cfg.USE_CUDA)
        cfg = resolve_precision(cfg)
        check_precision(self.device, cfg.TRAIN.PRECISION)

        self.method = build_method(cfg, dataset.class_names)
        self.title = title_of(self.method, cfg.TRAINER.NAME)
        self.method_files = method_files(cfg)  # now, for a file may be edited while the run goes on
        if not self.earlier:
            self.method.check_start()
        self.method.to(self.device).backbone.accelerate(cfg.TRAIN.PRECISION, cfg.TRAIN.COMPILE)
        if should_use_winograd(self.device, cfg.TRAIN.WINOGRAD):
            use_winograd(self.method)

        self._read_images(cfg, dataset)
        prepare_device(self.device)
        self.loop = build_loop(self.cfg, self.method, self.dataset, self.pixels.train)
        self.model_check = ModelCheck(self.method, self.pixels.train, self.dataset.train, self.loop.batches.groups)
        self.model_check.before_training()
        self._has_trained = False
        self._offsets: torch.Tensor | None = None
        log_run_summary(
            self.cfg, self.dataset, self.title, engine, self.device, self.loop.timeline.steps, self.departures
        )

    def _read_images(self, cfg: Config, dataset: Dataset) -> None:
        """Decode them, and decide the settings that follow from them."""
        choices: Settings = {"INPUT.VALUE_RANGE": training_value_range(dataset, use_cache=bool(cfg.DATASET.CACHE))}
        cfg = cfg.with_choices(choices | ({"DATASET.LAYOUT": dataset.layout} if dataset.layout else {}))
        images, needs_domains = cfg.INPUT, self.method.needs_domains
        preprocessing = Preprocessing(images.SIZE, images.FIT, images.VALUE_RANGE, images.INTERPOLATION)
        storage = StorageOptions(self.device, cfg.DATASET.CACHE, cfg.DATALOADER.NUM_WORKERS)
        self.pixels = DatasetImages(dataset, preprocessing, storage, skip_unreadable=cfg.DATASET.SKIP_UNREADABLE)
        self.pixels.train.keep_on_gpu()
        self.dataset = self.pixels.dataset
        if not self.earlier:
            cfg = choose_sampler(cfg, self.dataset, self.title, needs_domains=needs_domains)
        own = data_dependent_defaults(self.dataset, cfg.DATALOADER.TRAIN_X.BATCH_SIZE, needs_domains=needs_domains)
        self.cfg = cfg.with_choices(own)
        self.departures = find_overrides(self.cfg, choices | (own if cfg.DATASET.PROTOCOL == "own" else {}))
        if self.earlier:
            self.departures = migration.overrides_as_first_stored(self.departures, self.earlier.record)

    @property
    def classifier(self) -> Classifier:
        images, tested, names = self.cfg.INPUT, self.method.tested_model(), self.dataset.class_names
        model = Classifier(
            tested.backbone, tested.head.readout(), names, images.FIT, images.VALUE_RANGE, None, images.INTERPOLATION
        )
        if self.cfg.DATALOADER.TRAIN_X.BALANCED and self.loop.is_finished:
            if self._offsets is None:
                labeled, batch_size = self.dataset.split.labeled, self.cfg.DATALOADER.TEST.BATCH_SIZE
                self._offsets = logit_adjustments(model, self.pixels.train, labeled, batch_size).to(self.device)
            model.bias = model.bias + self._offsets
        return model

    @property
    def evaluation(self) -> Evaluation:
        """Of the model as it is now."""
        return Evaluation.of_pixels(
            self.classifier, self.pixels, self.cfg.TEST.SPLIT, self.cfg.DATALOADER.TEST.BATCH_SIZE
        )

    @contextmanager
    def opened(self, *, write_log: bool = True) -> Iterator[None]:
        """Take the run folder, and carry on from its checkpoint if it has one."""
        checkpoint = self._read_other_checkpoint()
        with capture_log() as log, self.run.locked(), ExitStack() as stack:
            if self.run.is_started:  # perhaps by another process, since the first check
                resuming.check_same_run(self.run, self.cfg, self.dataset)
            with self.run.replacing() as staging:
                record_run(self.run, staging, self.cfg, self.dataset, self.run if self.run.is_started else self.earlier)
            if write_log:
                stack.enter_context(log.appending_to(self.run.log))
            if self.run.checkpoint().exists():
                self._resume(read_checkpoint(self.run.path))
            elif checkpoint:
                self._resume(checkpoint)
                self.save()
            self._progress = Progress(self.run.path, self.loop.timeline, self.loop.step)
            stack.callback(self._progress.close)
            yield

    def run_epoch(self) -> None:
        """What is left of the epoch under way. It ends with a checkpoint."""
        if self.earlier and not self._has_trained:  # they are of a model that is about to change, or has gone
            self.run.set_aside([RESULT, *EXPORTS, *FIGURES])
        self._has_trained = True
        finished = len(self.loop.history)
        while len(self.loop.history) == finished:  # more than once if a signal's handler lets the run go on
            self._run_until_stopped()

    def _run_until_stopped(self) -> None:
        epoch, may_pause = self.loop.epoch, self.method.resumes_within_epochs()
        steps, seconds = len(self.loop.timeline.steps_of(epoch)), self.cfg.TRAIN.CHECKPOINT_SECONDS or math.inf
        saved_at = time.monotonic()
        with defer_interrupts(enabled=may_pause) as stops:
            for done in self.model_check.watching(self.loop.rest_of_epoch(), last=steps):
                self._progress.advance()
                is_reported = done % self.cfg.TRAIN.PRINT_FREQ == 0 or done == steps
                is_saved = may_pause and done < steps and (stops or time.monotonic() - saved_at >= seconds)
                if is_reported or is_saved or self.device.type == "cpu":  # reading a GPU's results would stall it
                    self.loop.meter.read()
                    self._require_finite(self.loop.meter.is_finite, "loss")
                if is_reported:
                    self._progress.report(epoch, self.loop.meter)
                if is_saved:
                    self.save()
                    if stops:
                        return
                    self.loop.meter.restart_clock()
                    saved_at = time.monotonic()
            self.save()

    def save(self) -> None:
        state, classifier, every = self.loop.state_dict(), self.classifier, self.cfg.TRAIN.CHECKPOINT_FREQ
        are_finite = [tensor.isfinite().all() for tensor in classifier.state_dict().values()]
        self._require_finite(bool(torch.stack(are_finite).all()), "model")
        self.model_check.before_checkpoint()
        is_kept = every > 0 and state["epoch"] % every == 0 and not state["epoch_so_far"]
        kept = [self.run.checkpoint(state["epoch"])] if is_kept else []
        write_checkpoint([*kept, self.run.checkpoint()], classifier, state)

    def finish(self, show: Callable[[Scores], object]) -> None:
        """Evaluate the last model, have the host show its scores, and write the result, unless that still stands."""
        before, was_scored_on = self.run.result, self.run.scored_on
        if before and was_scored_on == self._scored_on:
            self._keep(before)
            return
        logger.info(
            "The images to score have changed, so the result is computed again." if was_scored_on else "Finish training"
        )
        if self._has_trained:  # another command has made them of a checkpoint on the way
            self.run.set_aside([*EXPORTS, *FIGURES], made_after=self.run.file(RECORD))
        if self.cfg.TEST.NO_TEST:
            return
        evaluation = self.evaluation
        figures = evaluation.metrics()
        if before and not was_scored_on and all(getattr(before, key) == figures[key] for key in _FIGURES):
            write_record(self.run.path, replace(self.run.record, scored_on=self._scored_on))
            self._keep(before)
            return
        if evaluation.items:
            show(evaluation.scores)
        self._progress.plot("test", {key: figures[key] for key in ("accuracy", "val_accuracy")})
        scores = describe_images(self.cfg, self.dataset, self.pixels.out_of_range) | figures
        scores["scored_on"] = self._scored_on
        if before:
            self.run.set_aside(FIGURES)
        result = replace(before, **scores, label=self.cfg.LABEL or before.label) if before else self._result(scores)
        write_json(self.run.file(RESULT), result.as_json())

    def _keep(self, result: Result) -> None:
        """The result stands. Only its row in tables can change."""
        if self.cfg.LABEL not in ("", result.label):
            write_json(self.run.file(RESULT), (self.run.result_json or {}) | {"label": self.cfg.LABEL})
        logger.info("This run is already complete.")
        if result.accuracy is not None:
            logger.info(f"* accuracy: {result.accuracy:.1f}%")

    def _result(self, scores: dict[str, Any]) -> Result:
        cfg, weights, entries = self.cfg, initial_weights(self.cfg), dict(self.method.result_entries())
        return Result(
            label=cfg.LABEL or self.title,
            engine=self.engine,
            **describe_task(cfg, self.dataset),
            **scores,
            backbone=self.method.backbone.spec.name,
            weights=name_with_fingerprint(weights) if weights else "random",
            text_encoder=entries.pop("text_encoder", None),
            method_files=self.method_files,
            precision=cfg.TRAIN.PRECISION,
            compiled=cfg.TRAIN.COMPILE,
            departures=self.departures,
            device=device_name(self.device),
            steps=self.loop.step,
            seconds_per_step=statistics.median(self.loop.step_seconds),
            extras=entries,
            history=self.loop.history,
        )

    def _read_other_checkpoint(self) -> dict[str, Any] | None:
        other = Run(self.cfg.RESUME, [self.cfg.values])
        if not self.cfg.RESUME or other.path.resolve() == self.run.path.resolve():
            return None
        resuming.check_same_run(other, self.cfg, self.dataset)
        return read_checkpoint(other.path)

    def _resume(self, checkpoint: dict[str, Any]) -> None:
        self.loop.load_state_dict(checkpoint)
        logger.info(f"Resuming from {describe_position(checkpoint)}")

    def _require_finite(self, is_finite: bool, what: str) -> None:
        if not is_finite:
            raise SemAlignError(
                f"The {what} is no longer finite, so the run has failed; any checkpoint is from before that.\n"
                "Lower OPTIM.LR, or use TRAIN.PRECISION fp32, in a new --output-dir."
            )


def train_builtin(cfg: Config, *, only_build: bool = False) -> None:
    with capture_log():
        check_settings(cfg)  # before any split is drawn
        run = Trainer(cfg, read_dataset(cfg), "builtin")
        if only_build:
            return
        with run.opened():
            while not run.loop.is_finished:
                run.run_epoch()
            run.finish(lambda scores: log_scores(scores, run.dataset.class_names, cfg.TEST.PER_CLASS_RESULT))
