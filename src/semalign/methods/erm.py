"""Empirical risk minimisation (ERM): the supervised baseline."""

from semalign.config.option import without
from semalign.methods.base import Method
from semalign.methods.step import Batch, Step


class ERM(Method):
    """Trains on the labeled images alone, for as many steps as the other methods take."""

    options = without(Method.options, "CONF_THRE")
    uses_unlabeled = False
    views = ("weak",)

    def step(self, batch: Batch) -> Step:
        """Return the cross-entropy of the labeled images' weak view."""
        return Step({"supervised": self.supervised_loss(batch, self.features(batch.weak))})
