"""One training run, from its config to its result.json.

`Trainer` has the stages that an engine calls in order: `opened`, `run_epoch` for each epoch, and `finish`.
`train_builtin` is the engine that needs no Dassl; `semalign.trainers` calls the same stages from Dassl's.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from semalign.augment.views import View
from semalign.config.config import Config, Settings
from semalign.config.merging import check_for_ignored_settings
from semalign.data.dataset import Dataset
from semalign.data.images.preprocessing import Preprocessing
from semalign.data.leakage import scored_on
from semalign.data.loading.cache import training_value_range
from semalign.data.loading.store import DatasetImages, ImageStore, StorageOptions
from semalign.data.registry import read_dataset
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError
from semalign.evaluation.evaluator import Evaluation
from semalign.evaluation.metrics import Scores, log_scores
from semalign.evaluation.unseen_images import mark_inherited_images
from semalign.inference.checkpoint import describe_position, read_checkpoint, write_checkpoint
from semalign.methods import Method, RunSize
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
from semalign.training.batches import Batches, BatchOptions
from semalign.training.logging import Progress, log_run_summary
from semalign.training.logit_adjustment import logit_adjustments
from semalign.training.loop import Loop
from semalign.training.model_check import ModelCheck
from semalign.training.optim import Optimizers, Timeline
from semalign.training.runtime import defer_interrupts, prepare_device, should_use_winograd
from semalign.utils.devices import check_precision, choose_device, device_name
from semalign.utils.files import write_json
from semalign.utils.fingerprints import name_with_fingerprint
from semalign.utils.log import capture_log, logger

# An older result does not record which images it was scored on. It stays valid if these metrics come out the same.
_COMPARED_METRICS = ("accuracy", "val_accuracy", "per_class_accuracy")


def train_builtin(cfg: Config, *, only_build: bool = False) -> None:
    """Train with the built-in engine, evaluate, and write the run folder. A run that is already there is resumed.

    Args:
        cfg: The run's config, from `run_config`.
        only_build: Whether to stop after building and checking everything, as `--no-train` does.

    Raises:
        SemAlignError: If the settings, the images or the method are refused, or if training diverges.
    """
    with capture_log():
        check_settings(cfg)  # before reading the dataset, which may draw a split
        trainer = Trainer(cfg, read_dataset(cfg), "builtin")
        if only_build:
            return
        with trainer.opened():
            while not trainer.loop.is_finished:
                trainer.run_epoch()
            trainer.finish(lambda scores: log_scores(scores, trainer.dataset.class_names, cfg.TEST.PER_CLASS_RESULT))


def check_settings(cfg: Config) -> None:
    """Make the checks that need no images, and raise `SemAlignError` if one fails.

    A resumed run must keep the settings that it was started with. A new run must not have any that it would ignore.
    """
    if earlier := Run.resumed_by([cfg.values]):
        resuming.check_settings(earlier, cfg)
    else:
        check_for_ignored_settings(cfg)


class Trainer:
    """The stages of one training run, for an engine to call.

    Creating a trainer builds the method, decodes the images, and makes every check that is possible before training.
    It writes nothing into the run folder.

    Args:
        cfg: The run's config, in which the keys that depend on the data may still be `auto`.
        dataset: The dataset that `cfg` names.
        engine: "builtin" or "dassl", for the log and the result.
        device: The device to train on. By default, USE_CUDA chooses it.

    Attributes:
        cfg: The config, with the keys that depend on the data decided.
        dataset: The dataset, without any unreadable images that were skipped.
        pixels: Its decoded images.
        method: The method that is trained.
        title: The method's name in the log and in tables.
        loop: The training loop.
        model_check: The check that a checkpoint holds the model that was trained.
        overrides: The settings that differ from the paper's.
        run: The output folder.
        earlier: The run that is resumed, from OUTPUT_DIR or else from RESUME; None for a new run.
    """

    def __init__(self, cfg: Config, dataset: Dataset, engine: str, device: torch.device | None = None) -> None:
        self.engine = engine
        self.run = Run(cfg.OUTPUT_DIR, [cfg.values])
        self.run.refuse_foreign_files()
        self.run.refuse_hiding_images(dataset)
        self.earlier = Run.resumed_by([cfg.values])
        if self.earlier:
            dataset = resuming.restore_dataset(self.earlier, dataset, DataRequest.from_config(cfg))
        if cfg.MODEL.INIT_WEIGHTS:
            dataset = mark_inherited_images(dataset, cfg.MODEL.INIT_WEIGHTS, DataRequest.from_config(cfg))
        self._scored_on = scored_on(dataset, cfg.TEST.SPLIT)  # before decoding, since a sweep computes it that way too
        self.device = device or choose_device(cfg.USE_CUDA)
        cfg = resolve_precision(cfg)
        check_precision(self.device, cfg.TRAIN.PRECISION)

        self.method = build_method(cfg, dataset.class_names)
        self.title = title_of(self.method, cfg.TRAINER.NAME)
        self._method_files = method_files(cfg)  # Fingerprint them first: a file may be edited during training.
        if not self.earlier:
            self.method.check_start()
        self.method.to(self.device).backbone.accelerate(cfg.TRAIN.PRECISION, cfg.TRAIN.COMPILE)
        if should_use_winograd(self.device, cfg.TRAIN.WINOGRAD):
            use_winograd(self.method)

        self._load_images(cfg, dataset)
        prepare_device(self.device)
        self.loop = build_loop(self.cfg, self.method, self.dataset, self.pixels.train)
        self.model_check = ModelCheck(self.method, self.pixels.train, self.dataset.train, self.loop.batches.groups)
        self.model_check.before_training()
        self._has_trained = False
        self._logit_offsets: torch.Tensor | None = None
        log_run_summary(
            self.cfg, self.dataset, self.title, engine, self.device, self.loop.timeline.steps, self.overrides
        )

    @property
    def classifier(self) -> Classifier:
        """Return the current model as a checkpoint stores it.

        A run with class-balanced sampling gets its logit adjustment once all its steps have been taken.
        """
        tested = self.method.tested_model()
        classifier = Classifier(
            tested.backbone,
            tested.head.readout(),
            self.dataset.class_names,
            fit=self.cfg.INPUT.FIT,
            value_range=self.cfg.INPUT.VALUE_RANGE,
            interpolation=self.cfg.INPUT.INTERPOLATION,
        )
        if self.cfg.DATALOADER.TRAIN_X.BALANCED and self.loop.is_finished:
            if self._logit_offsets is None:
                batch_size = self.cfg.DATALOADER.TEST.BATCH_SIZE
                offsets = logit_adjustments(classifier, self.pixels.train, self.dataset.split.labeled, batch_size)
                self._logit_offsets = offsets.to(self.device)
            classifier.bias = classifier.bias + self._logit_offsets
        return classifier

    @property
    def evaluation(self) -> Evaluation:
        """Return a new evaluation of the current model."""
        return Evaluation.from_pixels(
            self.classifier, self.pixels, self.cfg.TEST.SPLIT, self.cfg.DATALOADER.TEST.BATCH_SIZE
        )

    @contextmanager
    def opened(self, *, write_log: bool = True) -> Iterator[None]:
        """Lock the run folder, record the run's settings and images in it, and resume from any checkpoint.

        Call `run_epoch` and `finish` inside this context.

        Args:
            write_log: Whether to append the log to the run's log.txt. Pass False if the engine does that itself.
        """
        resume_checkpoint = self._read_resume_checkpoint()
        with capture_log() as log, self.run.locked(), ExitStack() as stack:
            if self.run.is_started:  # Another process may have started a run here since the first check.
                resuming.check_same_run(self.run, self.cfg, self.dataset)
            with self.run.replacing() as staging:
                record_run(self.run, staging, self.cfg, self.dataset, self.run if self.run.is_started else self.earlier)
            if write_log:
                stack.enter_context(log.appending_to(self.run.log))
            if self.run.checkpoint().exists():
                self._resume(read_checkpoint(self.run.path))
            elif resume_checkpoint:
                self._resume(resume_checkpoint)
                self.save()
            self._progress = Progress(self.run.path, self.loop.timeline, self.loop.step)
            stack.callback(self._progress.close)
            yield

    def run_epoch(self) -> None:
        """Train for the rest of the current epoch, and save a checkpoint."""
        if self.earlier and not self._has_trained:  # Training makes any earlier result, export or figure out of date.
            self.run.move_to_outdated([RESULT, *EXPORTS, *FIGURES])
        self._has_trained = True
        finished_epochs = len(self.loop.history)
        while len(self.loop.history) == finished_epochs:  # This repeats if a signal's handler lets the run go on.
            self._train_until_epoch_end_or_signal()

    def save(self) -> None:
        """Write checkpoint.pt, and also a numbered checkpoint at the end of every TRAIN.CHECKPOINT_FREQ-th epoch.

        Raises:
            SemAlignError: If a weight is not finite, or if the checkpoint would not hold the model that was trained.
        """
        state = self.loop.state_dict()
        classifier = self.classifier
        are_finite = [tensor.isfinite().all() for tensor in classifier.state_dict().values()]
        if not torch.stack(are_finite).all():
            raise _divergence_error("A weight of the model")
        self.model_check.before_checkpoint()
        frequency = self.cfg.TRAIN.CHECKPOINT_FREQ
        keeps_epoch = frequency > 0 and state["epoch"] % frequency == 0 and not state["epoch_so_far"]
        numbered = [self.run.checkpoint(state["epoch"])] if keeps_epoch else []
        write_checkpoint([*numbered, self.run.checkpoint()], classifier, state)

    def finish(self, show_scores: Callable[[Scores], object]) -> None:
        """Evaluate the final model and write result.json, unless the run has a result for the same images already.

        Args:
            show_scores: The engine's function that prints the scores.
        """
        previous = self.run.result
        previously_scored_on = self.run.scored_on
        if previous and previously_scored_on == self._scored_on:
            self._keep_result(previous)
            return
        if previously_scored_on:
            logger.info("The images to score have changed, so the result is computed again.")
        else:
            logger.info("Finish training")  # Dassl's parse_test_res.py looks for this line.
        if self._has_trained:  # Another command may have made these from a checkpoint during training.
            self.run.move_to_outdated([*EXPORTS, *FIGURES], made_after=self.run.file(RECORD))
        if self.cfg.TEST.NO_TEST:
            return

        evaluation = self.evaluation
        metrics = evaluation.metrics()
        if previous and not previously_scored_on and _has_same_metrics(previous, metrics):
            write_record(self.run.path, replace(self.run.record, scored_on=self._scored_on))
            self._keep_result(previous)
            return
        if evaluation.items:
            show_scores(evaluation.scores)
        self._progress.write_scalars("test", {key: metrics[key] for key in ("accuracy", "val_accuracy")})
        fields = describe_images(self.cfg, self.dataset, self.pixels.out_of_range) | metrics
        fields["scored_on"] = self._scored_on
        if previous:
            self.run.move_to_outdated(FIGURES)
            result = replace(previous, **fields, label=self.cfg.LABEL or previous.label)
        else:
            result = self._new_result(fields)
        write_json(self.run.file(RESULT), result.as_json())

    def _load_images(self, cfg: Config, dataset: Dataset) -> None:
        """Decode the images, and decide the settings that depend on them. Sets pixels, dataset, cfg and overrides."""
        expected: Settings = {"INPUT.VALUE_RANGE": training_value_range(dataset, use_cache=bool(cfg.DATASET.CACHE))}
        cfg = cfg.resolve_auto(expected | ({"DATASET.LAYOUT": dataset.layout} if dataset.layout else {}))
        preprocessing = Preprocessing(cfg.INPUT.SIZE, cfg.INPUT.FIT, cfg.INPUT.VALUE_RANGE, cfg.INPUT.INTERPOLATION)
        storage = StorageOptions(self.device, cfg.DATASET.CACHE, cfg.DATALOADER.NUM_WORKERS)
        self.pixels = DatasetImages(dataset, preprocessing, storage, skip_unreadable=cfg.DATASET.SKIP_UNREADABLE)
        self.pixels.train.keep_on_gpu()
        self.dataset = self.pixels.dataset

        needs_domains = self.method.needs_domains
        if not self.earlier:
            cfg = choose_sampler(cfg, self.dataset, self.title, needs_domains=needs_domains)
        derived = data_dependent_defaults(self.dataset, cfg.DATALOADER.TRAIN_X.BATCH_SIZE, needs_domains=needs_domains)
        self.cfg = cfg.resolve_auto(derived)
        if cfg.DATASET.PROTOCOL == "own":
            expected |= derived
        self.overrides = find_overrides(self.cfg, expected)
        if self.earlier:
            self.overrides = migration.overrides_as_first_stored(self.overrides, self.earlier.record)

    def _train_until_epoch_end_or_signal(self) -> None:
        """Take steps until the epoch ends or Ctrl-C or SIGTERM arrives. Either way, save a checkpoint."""
        epoch = self.loop.epoch
        epoch_steps = len(self.loop.timeline.steps_of(epoch))
        can_resume_mid_epoch = self.method.resumes_within_epochs()
        save_interval = self.cfg.TRAIN.CHECKPOINT_SECONDS or math.inf
        saved_at = time.monotonic()
        with defer_interrupts(enabled=can_resume_mid_epoch) as signals:
            for done in self.model_check.tracing(self.loop.rest_of_epoch(), last=epoch_steps):
                self._progress.advance()
                should_log = done % self.cfg.TRAIN.PRINT_FREQ == 0 or done == epoch_steps
                is_save_due = bool(signals) or time.monotonic() - saved_at >= save_interval
                should_save = is_save_due and can_resume_mid_epoch and done < epoch_steps
                if should_log or should_save or self.device.type == "cpu":  # Reading in every step would stall a GPU.
                    self.loop.meter.read()
                    if not self.loop.meter.is_finite:
                        raise _divergence_error("The loss")
                if should_log:
                    self._progress.report(epoch, self.loop.meter)
                if should_save:
                    self.save()
                    if signals:
                        return
                    self.loop.meter.restart_clock()
                    saved_at = time.monotonic()
            self.save()

    def _keep_result(self, result: Result) -> None:
        """Keep a result that is still valid. Only its label, which names its row in tables, may change."""
        if self.cfg.LABEL not in ("", result.label):
            write_json(self.run.file(RESULT), (self.run.result_json or {}) | {"label": self.cfg.LABEL})
        logger.info("This run is already complete.")
        if result.accuracy is not None:
            logger.info(f"* accuracy: {result.accuracy:.1f}%")

    def _new_result(self, evaluation_fields: dict[str, Any]) -> Result:
        cfg = self.cfg
        weights = initial_weights(cfg)
        extras = dict(self.method.result_entries())
        text_encoder = extras.pop("text_encoder", None)
        return Result(
            label=cfg.LABEL or self.title,
            engine=self.engine,
            **describe_task(cfg, self.dataset),
            **evaluation_fields,
            backbone=self.method.backbone.spec.name,
            weights=name_with_fingerprint(weights) if weights else "random",
            text_encoder=text_encoder,
            method_files=self._method_files,
            precision=cfg.TRAIN.PRECISION,
            compiled=cfg.TRAIN.COMPILE,
            departures=self.overrides,
            device=device_name(self.device),
            steps=self.loop.step,
            seconds_per_step=statistics.median(self.loop.step_seconds),
            extras=extras,
            history=self.loop.history,
        )

    def _read_resume_checkpoint(self) -> dict[str, Any] | None:
        """Return the checkpoint of the RESUME folder, or None if that is unset or is the output folder itself."""
        other = Run(self.cfg.RESUME, [self.cfg.values])
        if not self.cfg.RESUME or other.path.resolve() == self.run.path.resolve():
            return None
        resuming.check_same_run(other, self.cfg, self.dataset)
        return read_checkpoint(other.path)

    def _resume(self, checkpoint: dict[str, Any]) -> None:
        self.loop.load_state_dict(checkpoint)
        logger.info(f"Resuming from {describe_position(checkpoint)}")


def build_loop(cfg: Config, method: Method, dataset: Dataset, store: ImageStore) -> Loop:
    """Assemble the training loop: its batches, its timeline and its optimisers.

    Args:
        cfg: The run's config, with the keys that depend on the data decided.
        method: The method. Its `before_training` is called, and it is moved to the device of `store`.
        dataset: The dataset.
        store: The decoded training images.
    """
    batches = Batches(dataset, store, method, _batch_options(cfg, method))
    epoch_steps = cfg.TRAIN.EPOCH_STEPS or batches.steps_per_pass(cfg.TRAIN.COUNT_ITER)
    scheduled_steps = epoch_steps * cfg.OPTIM.MAX_EPOCH
    timeline = Timeline(epoch_steps, min(scheduled_steps, cfg.TRAIN.MAX_STEPS or scheduled_steps))
    digests = [dataset.digests[item.path] for item in dataset.train]
    method.before_training(RunSize(len(digests), batches.groups, timeline.steps, digests))
    method.to(store.device)
    is_fp16 = cfg.TRAIN.PRECISION == "fp16"
    optimizers = Optimizers(method, cfg.OPTIM, layer_decay=cfg.MODEL.BACKBONE.LAYER_DECAY, is_fp16=is_fp16)
    return Loop(method, optimizers, batches, timeline, cfg.SEED)


def _batch_options(cfg: Config, method: Method) -> BatchOptions:
    labeled, unlabeled = cfg.DATALOADER.TRAIN_X, cfg.DATALOADER.TRAIN_U
    return BatchOptions(
        seed=cfg.SEED,
        labeled_size=labeled.BATCH_SIZE,
        unlabeled_size=labeled.BATCH_SIZE if unlabeled.SAME_AS_X else unlabeled.BATCH_SIZE,
        pool_sources=labeled.SAMPLER == "RandomSampler",
        balance_classes=labeled.BALANCED,
        labeled_as_unlabeled=cfg.DATASET.ALL_AS_UNLABELED,
        use_hidden_labels=labeled.EVERY_LABEL,
        weak=View.from_node(cfg.INPUT.TRANSFORMS, cfg.INPUT),
        strong=View.from_node(method.settings.get("STRONG_TRANSFORMS", ()), cfg.INPUT),
    )


def _has_same_metrics(result: Result, metrics: dict[str, Any]) -> bool:
    return all(getattr(result, key) == metrics[key] for key in _COMPARED_METRICS)


def _divergence_error(subject: str) -> SemAlignError:
    return SemAlignError(
        f"{subject} is no longer finite, so training has stopped. Any checkpoint is from before that.\n"
        "Lower OPTIM.LR, or use TRAIN.PRECISION fp32, in a new --output-dir."
    )
