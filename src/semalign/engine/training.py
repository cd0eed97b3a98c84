"""One run, in the stages that a host calls in order: `opened`, `run_epoch` for each epoch, `finish`."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from yacs.config import CfgNode

from semalign.config.layers import refuse_unheeded
from semalign.config.tree import Settings, flatten, frozen
from semalign.data.cache import training_range
from semalign.data.dataset import Dataset
from semalign.data.preprocessing import Preprocessing
from semalign.data.request import DataRequest
from semalign.data.store import Storage
from semalign.devices import choose_device
from semalign.engine import runtime
from semalign.engine.backbones import first_weights
from semalign.engine.choices import decided, own_choices
from semalign.engine.configure import setup_of
from semalign.engine.departures import departures
from semalign.engine.evaluation import Evaluation
from semalign.engine.introduction import introduce
from semalign.engine.margins import margin_offsets
from semalign.engine.model_check import ModelCheck, check_method
from semalign.engine.parts import loop_of, method_of
from semalign.engine.pixels import DatasetPixels
from semalign.engine.progress import Progress
from semalign.engine.scores import Scores
from semalign.engine.signals import stops_held_back
from semalign.errors import SemAlignError
from semalign.files import FORMATS, write_json
from semalign.fingerprints import name_with_fingerprint
from semalign.inference.checkpoint import position_of, read_checkpoint, write_checkpoint
from semalign.log import logger, transcript
from semalign.methods.lookup import title_of
from semalign.models.classifier import Classifier
from semalign.models.winograd import use_winograd
from semalign.runs.ancestry import with_inherited
from semalign.runs.earlier_run import EarlierRun
from semalign.runs.folder import RunFolder, read_result
from semalign.runs.identity import resolved
from semalign.runs.recording import record_run
from semalign.runs.result import describe_images, describe_task, versions
from semalign.runs.scored_images import scored_on

_FIGURES = ("accuracy", "val_accuracy", "per_class_accuracy")


def check_settings(cfg: CfgNode) -> None:
    """The checks that need no images. A run that has been begun keeps the settings that it was begun with."""
    earlier = EarlierRun.behind(cfg.OUTPUT_DIR, cfg.RESUME)
    if earlier is None:
        refuse_unheeded(flatten(cfg))
    elif earlier.folder.config.exists():
        earlier.check_settings(setup_of(cfg))


class Training:
    """Building one makes every check that can be made, and writes nothing into the run folder."""

    def __init__(self, cfg: CfgNode, dataset: Dataset, engine: str, device: torch.device | None = None) -> None:
        self.engine = engine
        self.folder = RunFolder(cfg.OUTPUT_DIR)
        self.earlier = EarlierRun.behind(cfg.OUTPUT_DIR, cfg.RESUME)
        if self.earlier:
            dataset = self.earlier.find_images(dataset, DataRequest.from_config(cfg))
        if cfg.MODEL.INIT_WEIGHTS:
            dataset = with_inherited(dataset, cfg.MODEL.INIT_WEIGHTS, cfg.DATASET.ROOT)
        self._scored_on = scored_on(dataset, cfg.TEST.SPLIT)
        self.device = device or choose_device(cfg.USE_CUDA)
        cfg = frozen(resolved(flatten(cfg)))
        runtime.check_precision(self.device, cfg.TRAIN.PRECISION)

        self.method = method_of(cfg, dataset.class_names)
        check_method(self.method)
        self.title = title_of(self.method, cfg.TRAINER.NAME)
        self.method_files = setup_of(cfg).method_files()  # now, for a file may be edited while the run goes on
        if not self.earlier:
            self.method.check_start()
        self.method.to(self.device).backbone.accelerate(cfg.TRAIN.PRECISION, cfg.TRAIN.COMPILE)
        if runtime.wants_winograd(self.device, cfg.TRAIN.WINOGRAD):
            use_winograd(self.method)

        self._read_images(cfg, dataset)
        runtime.prepare_device(self.device)
        self.loop = loop_of(self.cfg, self.method, self.dataset, self.pixels.train)
        self.model_check = ModelCheck(self.method, self.pixels.train, self.dataset.train, self.loop.batches.groups)
        self.model_check.before_training()
        self._has_trained = False
        self._offsets: torch.Tensor | None = None
        introduce(self.cfg, self.dataset, self.title, engine, self.device, self.loop.timeline.steps, self.departures)

    def _read_images(self, cfg: CfgNode, dataset: Dataset) -> None:
        """Decode them, and decide the settings that follow from them."""
        choices: Settings = {"INPUT.VALUE_RANGE": training_range(dataset, use_cache=bool(cfg.DATASET.CACHE))}
        cfg = decided(cfg, choices | ({"DATASET.LAYOUT": dataset.layout} if dataset.layout else {}))
        preprocessing = Preprocessing(cfg.INPUT.SIZE, cfg.INPUT.FIT, cfg.INPUT.VALUE_RANGE)
        storage = Storage(self.device, cfg.DATASET.CACHE, cfg.DATALOADER.NUM_WORKERS)
        self.pixels = DatasetPixels(dataset, preprocessing, storage, skip_unreadable=cfg.DATASET.SKIP_UNREADABLE)
        self.pixels.train.keep_on_gpu()
        self.dataset = self.pixels.dataset
        own = own_choices(self.dataset, cfg.DATALOADER.TRAIN_X.BATCH_SIZE)
        self.cfg = decided(cfg, own)
        self.setup = setup_of(self.cfg)
        choices |= own if cfg.DATASET.PROTOCOL == "own" else {}
        if self.earlier:  # in its own format's terms, so that it shares a table with the runs beside it
            self.departures = departures(self.setup, choices | self.earlier.implied, self.earlier.fingerprint_bytes)
        else:
            self.departures = departures(self.setup, choices)

    @property
    def classifier(self) -> Classifier:
        images, tested, names = self.cfg.INPUT, self.method.tested_model(), self.dataset.class_names
        model = Classifier(tested.backbone, tested.head.readout(), names, images.FIT, images.VALUE_RANGE)
        if self.cfg.DATALOADER.TRAIN_X.BALANCED and self.loop.is_finished:
            if self._offsets is None:
                labeled, batch_size = self.dataset.split.labeled, self.cfg.DATALOADER.TEST.BATCH_SIZE
                self._offsets = margin_offsets(model, self.pixels.train, labeled, batch_size).to(self.device)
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
        with transcript() as log, self.folder.locked(), ExitStack() as stack:
            record_run(self.folder, self.setup, self.dataset)
            if write_log:
                stack.enter_context(log.appending_to(self.folder.log))
            if self.folder.checkpoint().exists():
                self._resume(read_checkpoint(self.folder.path))
            elif checkpoint:
                self._resume(checkpoint)
                self.save()
            self._progress = Progress(self.folder.path, self.loop.timeline, self.loop.step)
            stack.callback(self._progress.close)
            yield

    def run_epoch(self) -> None:
        """What is left of the epoch under way. It ends with a checkpoint."""
        self._has_trained = True
        finished = len(self.loop.history)
        while len(self.loop.history) == finished:  # more than once if a signal's handler lets the run go on
            self._run_until_stopped()

    def _run_until_stopped(self) -> None:
        epoch, may_pause = self.loop.epoch, self.method.resumes_within_epochs()
        steps, seconds = len(self.loop.timeline.steps_of(epoch)), self.cfg.TRAIN.CHECKPOINT_SECONDS or math.inf
        saved_at = time.monotonic()
        with stops_held_back(enabled=may_pause) as stops:
            for done in self.model_check.watching(self.loop.rest_of_epoch()):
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
        kept = [self.folder.checkpoint(state["epoch"])] if is_kept else []
        write_checkpoint([*kept, self.folder.checkpoint()], classifier, state)

    def finish(self, show: Callable[[Scores], object]) -> None:
        """Evaluate the last model, have the host show its scores, and write the result, unless that still stands."""
        has_result = self.folder.result.exists() and not self._has_trained  # else it is of a model that has gone
        before = read_result(self.folder.result) if has_result else {}
        was_scored_on = self.folder.scored_on() if has_result else None
        if was_scored_on == self._scored_on:
            _say_complete(before)
            return
        logger.info(
            "The images to score have changed, so the result is computed again." if was_scored_on else "Finish training"
        )
        if self.cfg.TEST.NO_TEST:
            return
        evaluation = self.evaluation
        figures = evaluation.figures()
        if before and not was_scored_on and all(before[key] == figures[key] for key in _FIGURES):
            write_json(self.folder.confirmation, self._scored_on)
            _say_complete(before)
            return
        if evaluation.items:
            show(evaluation.scores)
        self._progress.plot("test", {key: figures[key] for key in ("accuracy", "val_accuracy")})
        is_format_1 = self.earlier is not None and self.earlier.is_format_1
        images = describe_images(self.dataset.unseen_at_the_start(), self.pixels.far_outside, is_format_1=is_format_1)
        result = (before or self._describe()) | images | figures | {"scored_on": self._scored_on}
        result["history"] = result.pop("history")  # the long part goes last
        write_json(self.folder.result, result)

    def _describe(self) -> dict[str, Any]:
        """The part of a result that scoring again leaves as it is."""
        cfg, weights = self.cfg, first_weights(self.cfg)
        described = {
            "format": FORMATS["result"],
            "trainer": type(self.method).__name__,
            "label": cfg.LABEL or self.title,
            "engine": self.engine,
            **describe_task(DataRequest.from_config(cfg), self.dataset),
            "seed": cfg.SEED,
            "steps": self.loop.step,
            "seconds_per_step": statistics.median(self.loop.step_seconds),
            "backbone": self.method.backbone.spec.name,
            "weights": name_with_fingerprint(weights) if weights else "random",
            "method_files": self.method_files,
            "precision": cfg.TRAIN.PRECISION,
            "compiled": cfg.TRAIN.COMPILE,
            "departures": self.departures,
            "device": runtime.device_name(self.device),
            "versions": versions(),
            "history": self.loop.history,
        }
        entries = {"text_encoder": None} | self.method.result_entries()  # every result has that key
        return described | {key: value for key, value in entries.items() if key not in described}

    def _read_other_checkpoint(self) -> dict[str, Any] | None:
        if not self.cfg.RESUME or RunFolder(self.cfg.RESUME).path.resolve() == self.folder.path.resolve():
            return None
        other = EarlierRun(self.cfg.RESUME)
        other.check_settings(self.setup)
        other.check_digest(self.dataset)
        return read_checkpoint(other.folder.path)

    def _resume(self, checkpoint: dict[str, Any]) -> None:
        self.loop.load_state_dict(checkpoint)
        logger.info(f"Resuming from {position_of(checkpoint)}")

    def _require_finite(self, is_finite: bool, what: str) -> None:
        if not is_finite:
            raise SemAlignError(
                f"The {what} is no longer finite, so the run has failed; any checkpoint is from before that.\n"
                "Lower OPTIM.LR, or use TRAIN.PRECISION fp32, in a new --output-dir."
            )


def _say_complete(result: dict[str, Any]) -> None:
    logger.info("This run is already complete.")
    if result["accuracy"] is not None:
        logger.info(f"* accuracy: {result['accuracy']:.1f}%")
