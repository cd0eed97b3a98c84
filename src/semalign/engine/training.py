"""One run, in the stages that a host calls in order: `opened`, `run_epoch` and `save` for each epoch, `finish`."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from yacs.config import CfgNode

from semalign.config.tree import Settings, flatten
from semalign.data.dataset import Dataset, Item
from semalign.data.splits import write_split
from semalign.engine import runtime
from semalign.engine.batches import Batches
from semalign.engine.checkpoint import checkpoint_path, read_checkpoint, write_checkpoint
from semalign.engine.evaluation import Scores, reported_images, score
from semalign.engine.identity import data_identity, departures, resolved, settings_identity
from semalign.engine.meter import EpochMeter
from semalign.engine.optimization import Optimizers, learning_rate
from semalign.engine.pixels import DatasetPixels
from semalign.engine.progress import Progress
from semalign.engine.result import describe_result
from semalign.engine.run_folder import RunFolder, read_result
from semalign.errors import SemAlignError, some
from semalign.files import write_json
from semalign.log import logger, transcript
from semalign.methods import find_method
from semalign.models.classifier import Classifier
from semalign.models.weights import build_backbone

_FEW_STEPS = 100


class Training:
    """Building one makes every check that can be made, and writes nothing into the run folder."""

    def __init__(self, cfg: CfgNode, dataset: Dataset, engine: str) -> None:
        self.cfg = cfg = resolved(cfg)
        self.engine = engine
        self.folder = RunFolder(cfg.OUTPUT_DIR)
        self.device = runtime.choose_device(cfg.USE_CUDA)
        runtime.prepare_device(self.device, cfg)

        runtime.seed_globals(cfg.SEED)
        self.method = find_method(cfg.TRAINER.NAME)(build_backbone(cfg), dataset.class_names, cfg).to(self.device)
        self.method.backbone.accelerate(cfg.TRAIN.PRECISION, cfg.TRAIN.COMPILE)
        self.optimizers = Optimizers(self.method, cfg)
        self.method.backpropagate = self.optimizers.backpropagate

        self.pixels = DatasetPixels(dataset, cfg, self.device)
        self.pixels.train.keep_on_gpu()
        self.dataset = self.pixels.dataset
        self.batches = Batches(self.dataset, self.pixels.train, cfg, self.device)
        scheduled: int = len(self.batches) * cfg.OPTIM.MAX_EPOCH
        self.total_steps = min(scheduled, cfg.TRAIN.MAX_STEPS or scheduled)
        self.epochs = math.ceil(self.total_steps / len(self.batches))
        self.history: list[dict[str, Any]] = []
        self.step_seconds: list[float] = []
        self._introduce()

    @property
    def classifier(self) -> Classifier:
        return Classifier(self.method.backbone, self.method.head.readout(), self.dataset.class_names)

    @contextmanager
    def opened(self, *, write_log: bool = True) -> Iterator[None]:
        """Take the run folder, and carry on from its checkpoint if it has one."""
        identity = settings_identity(self.cfg) | data_identity(self.dataset)
        found: Settings = {"DATASET.ROOT": str(Path(self.cfg.DATASET.ROOT).expanduser().absolute())}
        found |= {"DATASET.SOURCE_DOMAINS": self.dataset.sources} if self.dataset.targets else {}
        checkpoint = self._read_other_checkpoint(identity)
        with transcript() as log, self.folder.locked(), ExitStack() as stack:
            self.folder.begin(identity, flatten(self.cfg) | found)
            write_split(self.folder.split, self.dataset.split)
            if write_log:
                stack.enter_context(log.appending_to(self.folder.log))
            if checkpoint_path(self.folder.path).exists():
                self._resume(read_checkpoint(self.folder.path))
            elif checkpoint:
                self._resume(checkpoint)
                self.save()
            self._progress = Progress(self.folder.path, self.epochs, self.total_steps, len(self.step_seconds))
            stack.callback(self._progress.close)
            yield

    def run_epoch(self, epoch: int) -> None:
        runtime.seed_globals(runtime.stream_seed(self.cfg.SEED, epoch, "globals"))
        self.optimizers.set_epoch(epoch)
        self.method.train()
        self.method.before_epoch(self.batches.labeled_pass(epoch))
        steps = min(len(self.batches), self.total_steps - epoch * len(self.batches))
        meter = EpochMeter()
        batches = itertools.islice(self.batches.of_epoch(epoch, self.method), steps)
        for number, (batch, true_labels) in enumerate(batches, start=1):
            meter.data_arrived()
            step = self.method.step(batch)
            loss = torch.stack(list(step.losses.values())).sum()
            self.optimizers.minimize(loss)
            meter.add(batch, step, loss, true_labels)
            self._progress.advance()
            is_reported = number % self.cfg.TRAIN.PRINT_FREQ == 0 or number == steps
            if is_reported or self.device.type == "cpu":  # reading a GPU's results would stall it
                meter.read()
                self._require_finite(meter.is_finite, "loss")
            if is_reported:
                self._progress.report(epoch, steps, meter)
        self.step_seconds += meter.step_seconds
        rate = learning_rate(self.cfg.OPTIM, epoch)
        self.history.append({"epoch": epoch + 1, **meter.summary(), "lr": rate, "seconds": sum(meter.step_seconds)})

    def save(self) -> None:
        epoch, every = len(self.history), self.cfg.TRAIN.CHECKPOINT_FREQ
        classifier = self.classifier
        self._require_finite(all(tensor.isfinite().all() for tensor in classifier.state_dict().values()), "model")
        kept = [checkpoint_path(self.folder.path, epoch)] if every > 0 and epoch % every == 0 else []
        state = {
            "epoch": epoch,
            "method": self.method.state_dict(),
            "optimizers": self.optimizers.state_dict(),
            "history": self.history,
            "step_seconds": self.step_seconds,
        }
        write_checkpoint([*kept, checkpoint_path(self.folder.path)], classifier, state)

    def finish(self, show: Callable[[Scores], object]) -> None:
        """Evaluate the last model, have the host show its scores, and write the result."""
        if self.folder.result.exists():
            accuracy = read_result(self.folder.result)["accuracy"]
            logger.info(
                "This run is already complete." + (f"\n* accuracy: {accuracy:.1f}%" if accuracy is not None else "")
            )
            return
        logger.info("Finish training")
        if self.cfg.TEST.NO_TEST:
            return
        items, name = reported_images(self.dataset, self.cfg)
        val_scores = self._score(self.dataset.val)
        scores = val_scores if items is self.dataset.val else self._score(items)
        logger.info(f"Evaluate on {name}")
        if scores:
            show(scores)
        result = describe_result(self, scores, val_scores, name)
        self._progress.plot("test", {key: result[key] for key in ("accuracy", "val_accuracy")})
        write_json(self.folder.result, result)

    def _score(self, items: list[Item]) -> Scores | None:
        batch_size = self.cfg.DATALOADER.TEST.BATCH_SIZE
        return score(self.classifier, self.pixels.evaluation, items, batch_size) if items else None

    def _introduce(self) -> None:
        cfg, dataset, split = self.cfg, self.dataset, self.dataset.split
        device = runtime.device_name(self.device)
        logger.info(
            f"{self.method.title} on {cfg.DATASET.NAME}: {', '.join(dataset.sources)} -> "
            f"{', '.join(dataset.targets) or 'no target'}, {len(dataset.class_names)} classes, seed {cfg.SEED}\n"
            f"Split: {len(split.labeled):,} labeled, {len(split.unlabeled):,} unlabeled "
            f"({split.origin}, {split.digest[:12]})\n"
            f"Engine: {self.engine}, {cfg.TRAIN.PRECISION} on {device}; {self.total_steps:,} steps"
        )
        if changed := departures(cfg):
            logger.info(f"Not at the paper's settings: {some(changed, 12)}")
        if self.total_steps < _FEW_STEPS and not cfg.TRAIN.MAX_STEPS:
            logger.warning(
                f"{self.total_steps} steps are few: the smallest domain sets an epoch. Raise OPTIM.MAX_EPOCH."
            )

    def _read_other_checkpoint(self, identity: Settings) -> dict[str, Any] | None:
        other = RunFolder(self.cfg.RESUME)
        if not self.cfg.RESUME or other.path.resolve() == self.folder.path.resolve():
            return None
        other.check_same_run(identity)
        return read_checkpoint(other.path)

    def _resume(self, checkpoint: dict[str, Any]) -> None:
        self.method.load_state_dict(checkpoint["method"])
        self.optimizers.load_state_dict(checkpoint["optimizers"])
        self.history, self.step_seconds = checkpoint["history"], checkpoint["step_seconds"]
        logger.info(f"Resuming from epoch {checkpoint['epoch']}")

    def _require_finite(self, is_finite: bool, what: str) -> None:
        if not is_finite:
            raise SemAlignError(
                f"The {what} is no longer finite, so the run has failed; any checkpoint is from before that.\n"
                "Lower OPTIM.LR, or use TRAIN.PRECISION fp32, in a new --output-dir."
            )
