"""The labeled images alone, for as many steps as the other methods take."""

from semalign.config.option import without
from semalign.methods.base import Method
from semalign.methods.step import Batch, Step


class ERM(Method):
    options = without(Method.options, "CONF_THRE")
    uses_unlabeled = False
    views = ("weak",)

    def step(self, batch: Batch) -> Step:
        return Step({"supervised": self.supervised_loss(batch, self.features(batch.weak))})
