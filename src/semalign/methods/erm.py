"""The labeled images alone, for as many steps as the other methods take."""

from semalign.config.option import fixed, unused
from semalign.methods.base import Method
from semalign.methods.fixmatch import NO_STYLE_OPTIONS
from semalign.methods.step import Batch, Step


class ERM(Method):
    options = Method.options | NO_STYLE_OPTIONS
    options |= {"APPLY_AUG": fixed(False, "for the strong view, use FixMatch"), "CONF_THRE": unused(0.95)}
    node_aliases = ("STYLEMATCH",)
    uses_unlabeled = False
    views = ("weak",)

    def step(self, batch: Batch) -> Step:
        return Step({"supervised": self.supervised_loss(batch, self.features(batch.weak))})
