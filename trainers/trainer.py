"""The Dassl trainer that runs any SemAlign method."""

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
from semalign.inference.checkpoint import is_export
from semalign.methods import find_method
from semalign.setup.dassl_config import given_and_defaults
from semalign.setup.resolve import run_config, translator_for
from semalign.trainers.dassl_datasets import read_any_dataset
from semalign.training.trainer import Trainer, check_settings
from semalign.utils.log import capture_log, logger


class MethodTrainer(TrainerXU):
    """A `TrainerXU` that delegates each stage of Dassl's life cycle to `semalign.training.trainer.Trainer`.

    The built-in engine drives the same class, so the two engines train identically.

    Attributes:
        method_name: The method's name in SemAlign. `register_trainers` creates a subclass that sets it for each method.
        settings: SemAlign's config for the run. Dassl's own config is `cfg`.
        dataset: The dataset, as SemAlign reads it.
        training: The `Trainer` that does the work.
        model: The method, which holds the backbone and the head.
    """

    method_name: ClassVar[str]
    _loaded: StoredModel | None = None

    def __init__(self, cfg: CfgNode) -> None:
        with capture_log():
            super().__init__(cfg)

    def resolve_config(self, cfg: CfgNode) -> Config:
        """Return SemAlign's config for the run that Dassl's config describes."""
        given, defaults = given_and_defaults(cfg, translator_for(find_method(self.method_name)).accepted_options)
        return run_config(given, {"TRAINER.NAME": self.method_name}, defaults=defaults)

    def read_dataset(self, settings: Config) -> Dataset:
        """Read the dataset that `settings` names, which may be any that is registered with Dassl."""
        return read_any_dataset(settings, self.cfg)

    def check_cfg(self, cfg: CfgNode) -> None:
        """Resolve `settings` from Dassl's config, and make the checks that need no images."""
        self.settings = self.resolve_config(cfg)
        check_settings(self.settings)

    def build_data_loader(self) -> None:
        """Read the dataset. No Dassl data loader is built, since `Trainer` makes its own batches."""
        self.dataset = self.read_dataset(self.settings)
        self.num_classes = len(self.dataset.class_names)
        self.num_source_domains = len(self.dataset.sources)
        self.lab2cname = dict(enumerate(self.dataset.class_names))

    def build_model(self) -> None:
        """Build the `Trainer`, and register its method and the backbone's optimiser with Dassl."""
        self.training = Trainer(self.settings, self.dataset, "dassl")
        self.model = self.training.method
        self.register_model("model", self.model, self.training.loop.optimizers.by_node.get("OPTIM"))
        self.max_epoch = self.training.loop.timeline.epochs

    def train(self) -> None:
        """Open the run folder, resume from any checkpoint there, and run Dassl's training loop."""
        # Dassl's own train.py may already be copying stdout into the same log.txt.
        dassl_log = getattr(sys.stdout, "file", None)
        dassl_writes_log = dassl_log is not None and Path(dassl_log.name).resolve() == self.training.run.log.resolve()
        with self.training.opened(write_log=not dassl_writes_log):
            super().train()

    def before_train(self) -> None:
        """Tell Dassl the epoch to start from."""
        self.start_epoch = len(self.training.loop.history)

    def run_epoch(self) -> None:
        """Train for one epoch, and save a checkpoint."""
        self.training.run_epoch()

    def after_epoch(self) -> None:
        """Do nothing, since `run_epoch` has already saved the checkpoint."""

    def after_train(self) -> None:
        """Evaluate the final model, and write result.json."""
        self.training.finish(self._show_scores)

    def load_model(self, directory: str, epoch: int | None = None) -> None:
        """Load a stored model for `test` and `model_inference`. It is not used for further training.

        Args:
            directory: The run folder, or "" for the output folder.
            epoch: The epoch whose checkpoint to load, or None for the latest.

        Raises:
            SemAlignError: If there is no such checkpoint, or if its classes or input size differ from this config's.
        """
        folder = Path(directory or self.output_dir)
        if is_export(folder):
            raise SemAlignError(
                f"{folder} is not a run folder. Name the --output-dir of a run, or use `semalign evaluate`."
            )
        settings = self.settings
        keys = [key for key, option in settings.options.items() if Scope.EVALUATE in option.scope]
        given = {key: settings[key] for key in keys if settings.is_given(key)}
        with capture_log():
            self._loaded = StoredModel(folder, given, self.read_dataset, epoch)
        classifier = self._loaded.classifier
        if classifier.class_names != self.dataset.class_names or classifier.preprocessing.size != settings.INPUT.SIZE:
            raise SemAlignError(
                f"The model in {folder} was trained on other classes or at another INPUT.SIZE. Use that run's settings."
            )

    def model_inference(self, input: Tensor) -> Tensor:
        """Return logits (images, classes) for pixels (images, 3, height, width) from 0 to 255, not normalised."""
        return (self._loaded or self.training).classifier(input)

    def test(self, split: str | None = None) -> float:
        """Evaluate the loaded model, or else the one being trained, and print the scores in Dassl's form.

        Args:
            split: "val" for the held-out source images. Any other value scores the images that TEST.SPLIT chooses.

        Returns:
            The accuracy, in percent.
        """
        evaluation = (self._loaded or self.training).evaluation
        with capture_log():
            if self._loaded:
                self._loaded.log_description()
            scores = evaluation.held_out_scores if split == "val" else evaluation.logged_scores()
            self._show_scores(scores)
        return scores.accuracy

    def _show_scores(self, scores: Scores) -> None:
        """Log the scores through Dassl's evaluator."""
        self.evaluator.reset()
        self.evaluator.process(scores.logits, scores.labels)
        with redirect_stdout(io.StringIO()) as printed:
            self.evaluator.evaluate()
        logger.info(printed.getvalue().rstrip())
