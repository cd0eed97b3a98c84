"""A library method inside Dassl's trainer life cycle."""

import io
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import ClassVar

from dassl.engine import TrainerXU
from torch import Tensor
from yacs.config import CfgNode

from semalign.config.adopt import adopt
from semalign.engine.checkpoint import load_classifier
from semalign.engine.evaluation import Scores, reported_images, score
from semalign.engine.identity import settings_identity
from semalign.engine.run_folder import RunFolder
from semalign.engine.training import Training
from semalign.errors import SemAlignError
from semalign.log import logger, transcript
from semalign.methods import Method

from .foreign_data import read_any_dataset


class MethodHost(TrainerXU):
    """Dassl calls the stages; `Training` does them, exactly as it does for the built-in loop."""

    method: ClassVar[type[Method]]

    def __init__(self, cfg: CfgNode) -> None:
        with transcript():
            super().__init__(cfg)

    def check_cfg(self, cfg: CfgNode) -> None:
        self.settings = adopt(cfg, self.method)
        RunFolder(cfg.OUTPUT_DIR).check_same_run(settings_identity(self.settings))

    def build_data_loader(self) -> None:
        self.dataset = read_any_dataset(self.cfg)
        self.num_classes = len(self.dataset.class_names)
        self.num_source_domains = len(self.dataset.sources)
        self.lab2cname = dict(enumerate(self.dataset.class_names))

    def build_model(self) -> None:
        self.run = Training(self.settings, self.dataset, "dassl")
        self.model = self.run.method
        self.register_model("model", self.model, self.run.optimizers.by_node["OPTIM"])
        self.max_epoch = self.run.epochs

    def train(self) -> None:
        # Dassl's own train.py may be copying stdout into the same log.txt.
        copy = getattr(sys.stdout, "file", None)
        is_copied = copy is not None and Path(copy.name).resolve() == self.run.folder.log.resolve()
        with self.run.opened(write_log=not is_copied):
            super().train()

    def before_train(self) -> None:
        self.start_epoch = len(self.run.history)

    def run_epoch(self) -> None:
        self.run.run_epoch(self.epoch)

    def after_epoch(self) -> None:
        self.run.save()

    def after_train(self) -> None:
        self.run.finish(self._evaluate)

    def load_model(self, directory: str, epoch: int | None = None) -> None:
        self._loaded = load_classifier(Path(directory or self.output_dir), epoch).to(self.device)
        trained_for = self._loaded.class_names, self._loaded.backbone.spec.size
        if trained_for != (self.dataset.class_names, self.settings.INPUT.SIZE):
            raise SemAlignError(f"{directory} was trained on other classes or at another INPUT.SIZE. Use its settings.")

    def model_inference(self, input: Tensor) -> Tensor:
        """Logits for pixels on the scale 0 to 255."""
        return getattr(self, "_loaded", self.run.classifier)(input)

    def test(self, split: str | None = None) -> float:
        items = self.run.dataset.val if split == "val" else reported_images(self.run.dataset, self.settings)[0]
        if not items:
            raise SemAlignError("There are no images to evaluate on. Name --target-domains.")
        classifier = getattr(self, "_loaded", self.run.classifier)
        scores = score(classifier, self.run.pixels.evaluation, items, self.cfg.DATALOADER.TEST.BATCH_SIZE)
        with transcript():
            return self._evaluate(scores)

    def _evaluate(self, scores: Scores) -> float:
        self.evaluator.reset()
        self.evaluator.process(scores.logits, scores.labels)
        with redirect_stdout(io.StringIO()) as printed:
            results = self.evaluator.evaluate()
        logger.info(printed.getvalue().rstrip())
        return results["accuracy"]
