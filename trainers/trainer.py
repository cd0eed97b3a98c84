"""A library method inside Dassl's trainer life cycle."""

import io
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import ClassVar

from dassl.engine import TrainerXU
from torch import Tensor
from yacs.config import CfgNode

from semalign.config.config import Config
from semalign.config.option import Scope
from semalign.data.dataset import Dataset
from semalign.errors import SemAlignError
from semalign.evaluation.metrics import Scores
from semalign.evaluation.stored_model import StoredModel
from semalign.methods import find_method
from semalign.setup.dassl_config import given_and_defaults
from semalign.setup.resolve import run_config, translator_for
from semalign.trainers.dassl_datasets import read_any_dataset
from semalign.training.trainer import Trainer, check_settings
from semalign.utils.log import capture_log, logger


class MethodTrainer(TrainerXU):
    """Dassl calls the stages; `Training` does them, exactly as it does for the built-in loop."""

    method_name: ClassVar[str]
    _loaded: StoredModel | None = None

    def __init__(self, cfg: CfgNode) -> None:
        with capture_log():
            super().__init__(cfg)

    def our_config(self, cfg: CfgNode) -> Config:
        given, defaults = given_and_defaults(cfg, translator_for(find_method(self.method_name)).accepted_options)
        return run_config(given, {"TRAINER.NAME": self.method_name}, defaults=defaults)

    def read_dataset(self, settings: Config) -> Dataset:
        return read_any_dataset(settings, self.cfg)

    def check_cfg(self, cfg: CfgNode) -> None:
        self.settings = self.our_config(cfg)
        check_settings(self.settings)

    def build_data_loader(self) -> None:
        self.dataset = self.read_dataset(self.settings)
        self.num_classes = len(self.dataset.class_names)
        self.num_source_domains = len(self.dataset.sources)
        self.lab2cname = dict(enumerate(self.dataset.class_names))

    def build_model(self) -> None:
        self.training = Trainer(self.settings, self.dataset, "dassl")
        self.model = self.training.method
        self.register_model("model", self.model, self.training.loop.optimizers.by_node.get("OPTIM"))
        self.max_epoch = self.training.loop.timeline.epochs

    def train(self) -> None:
        # Dassl's own train.py may be copying stdout into the same log.txt.
        copy = getattr(sys.stdout, "file", None)
        is_copied = copy is not None and Path(copy.name).resolve() == self.training.run.log.resolve()
        with self.training.opened(write_log=not is_copied):
            super().train()

    def before_train(self) -> None:
        self.start_epoch = len(self.training.loop.history)

    def run_epoch(self) -> None:
        self.training.run_epoch()

    def after_epoch(self) -> None:
        """The epoch has saved itself."""

    def after_train(self) -> None:
        self.training.finish(self._show)

    def load_model(self, directory: str, epoch: int | None = None) -> None:
        settings = self.settings
        keys = [key for key, option in settings.options.items() if Scope.EVALUATE in option.scope]
        given = {key: settings[key] for key in keys if settings.is_given(key)}
        with capture_log():
            self._loaded = StoredModel(Path(directory or self.output_dir), given, self.read_dataset, epoch)
        trained_for = self._loaded.classifier.class_names, self._loaded.classifier.preprocessing.size
        if trained_for != (self.dataset.class_names, self.settings.INPUT.SIZE):
            raise SemAlignError(f"{directory} was trained on other classes or at another INPUT.SIZE. Use its settings.")

    def model_inference(self, input: Tensor) -> Tensor:
        """Logits for pixels on the scale 0 to 255."""
        return (self._loaded or self.training).classifier(input)

    def test(self, split: str | None = None) -> float:
        evaluation = (self._loaded or self.training).evaluation
        with capture_log():
            if self._loaded:
                self._loaded.introduce()
            scores = evaluation.held_out_scores if split == "val" else evaluation.logged_scores()
            self._show(scores)
        return scores.accuracy

    def _show(self, scores: Scores) -> None:
        """As Dassl's evaluator prints them."""
        self.evaluator.reset()
        self.evaluator.process(scores.logits, scores.labels)
        with redirect_stdout(io.StringIO()) as printed:
            self.evaluator.evaluate()
        logger.info(printed.getvalue().rstrip())
