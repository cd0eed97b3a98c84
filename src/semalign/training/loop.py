"""Taking steps. Batches, generators and rates are functions of the step, so its number is the whole position.

From a run's config to the parts of its loop, none of which reads a config.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from semalign.augment.views import View
from semalign.config.config import Config
from semalign.data.dataset import Dataset
from semalign.data.loading.store import ImageStore
from semalign.methods import Batch, Method, RunSize
from semalign.training.batches import Batches, BatchRecipe
from semalign.training.logging import EpochMeter
from semalign.training.optim import BACKBONE, Optimizers, Timeline
from semalign.utils.seeding import derive_seed, seed_everything


class Loop:
    def __init__(self, method: Method, optimizers: Optimizers, batches: Batches, timeline: Timeline, seed: int) -> None:
        self.method, self.optimizers, self.batches, self.timeline = method, optimizers, batches, timeline
        self._seed = seed
        self.step = 0  # the number that have been taken
        self.meter = EpochMeter()  # of the epoch under way
        self.history: list[dict[str, Any]] = []  # of the finished epochs
        self.step_seconds: list[float] = []  # likewise

    @property
    def epoch(self) -> int:
        return self.timeline.epoch_of(self.step)

    @property
    def is_finished(self) -> bool:
        return self.step == self.timeline.steps

    def rest_of_epoch(self) -> Iterator[int]:
        """Take its steps one by one, and give the number that it has had so far. Then enter it in the history."""
        epoch, method = self.epoch, self.method
        steps = self.timeline.steps_of(epoch)
        method.train()
        if self.step == steps.start:
            seed_everything(derive_seed(self._seed, epoch, "before the epoch"))
            method.before_epoch(self.batches.labeled_pass(epoch, self.step))
        self.meter.restart_clock()
        batches = self.batches.of_epoch(epoch, range(self.step, steps.stop), skipped=self.step - steps.start)
        while self.step < steps.stop:
            self._take_step(batches)
            yield self.step - steps.start
        self._close_epoch(epoch)

    def _take_step(self, batches: Iterator[tuple[Batch, Tensor]]) -> None:
        """Nothing of it outlives the call: the scraps of a spent graph would cut up the memory that it has freed."""
        seed_everything(derive_seed(self._seed, self.step, "globals"))
        batch, true_labels = next(batches)
        self.meter.data_arrived()
        self.optimizers.set_learning_rates(self.step, self.timeline)
        outcome = self.method.step(batch)
        loss = torch.stack(list(outcome.losses.values())).sum()
        self.optimizers.minimize(loss)
        with torch.no_grad():
            self.method.after_step(batch)
        self.meter.add(batch, outcome, loss, true_labels)
        self.step += 1

    def _close_epoch(self, epoch: int) -> None:
        self.meter.read()
        rate = self.optimizers.schedules[BACKBONE].learning_rate(self.timeline.steps_of(epoch).start, self.timeline)
        seconds = self.meter.step_seconds
        self.history.append({"epoch": epoch + 1, **self.meter.summary(), "lr": rate, "seconds": sum(seconds)})
        self.step_seconds += seconds
        self.meter = EpochMeter()

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": len(self.history),
            "step": self.step,
            "method": self.method.state_dict(),
            "optimizers": self.optimizers.state_dict(),
            "history": self.history,
            "step_seconds": self.step_seconds,
            "epoch_so_far": self.meter.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        unstored = self.method.state_dict() if state.get("lacks_epoch_state") else {}  # `before_epoch` sets it again
        self.method.load_state_dict(unstored | state["method"])
        self.optimizers.load_state_dict(state["optimizers"])
        self.step, self.history, self.step_seconds = state["step"], state["history"], state["step_seconds"]
        self.meter = EpochMeter(state["epoch_so_far"])


def build_loop(cfg: Config, method: Method, dataset: Dataset, store: ImageStore) -> Loop:
    """`cfg` has no `auto` left."""
    batches = Batches(dataset, store, method, _recipe_of(cfg, method))
    epoch_steps = cfg.TRAIN.EPOCH_STEPS or batches.pass_steps(cfg.TRAIN.COUNT_ITER)
    scheduled = epoch_steps * cfg.OPTIM.MAX_EPOCH
    timeline = Timeline(epoch_steps, min(scheduled, cfg.TRAIN.MAX_STEPS or scheduled))
    digests = [dataset.digests[item.path] for item in dataset.train]
    method.before_training(RunSize(len(digests), batches.groups, timeline.steps, digests))
    method.to(store.device)
    is_fp16 = cfg.TRAIN.PRECISION == "fp16"
    optimizers = Optimizers(method, cfg.OPTIM, layer_decay=cfg.MODEL.BACKBONE.LAYER_DECAY, is_fp16=is_fp16)
    return Loop(method, optimizers, batches, timeline, cfg.SEED)


def _recipe_of(cfg: Config, method: Method) -> BatchRecipe:
    labeled, unlabeled = cfg.DATALOADER.TRAIN_X, cfg.DATALOADER.TRAIN_U
    return BatchRecipe(
        seed=cfg.SEED,
        labeled_size=labeled.BATCH_SIZE,
        unlabeled_size=labeled.BATCH_SIZE if unlabeled.SAME_AS_X else unlabeled.BATCH_SIZE,
        pools_sources=labeled.SAMPLER == "RandomSampler",
        balances_classes=labeled.BALANCED,
        labeled_as_unlabeled_too=cfg.DATASET.ALL_AS_UNLABELED,
        reveals_labels=labeled.EVERY_LABEL,
        weak=View.from_node(cfg.INPUT.TRANSFORMS, cfg.INPUT),
        strong=View.from_node(method.settings.get("STRONG_TRANSFORMS", ()), cfg.INPUT),
    )
