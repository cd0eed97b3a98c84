"""FixMatch (Sohn et al., 2020) as ssdg-benchmark runs it, which is the paper's baseline."""

from typing import ClassVar

import torch

from semalign.config.option import fixed, unused
from semalign.methods.base import Method
from semalign.methods.step import Batch, Step

# ssdg-benchmark's files set these even where no style is applied.
NO_STYLE_OPTIONS = {
    "APPLY_STY": fixed(False, "for style, use StyleMatch"),
    "INFERENCE_MODE": fixed("deterministic", "test with the head's mean weights"),
    "SAVE_SIGMA": fixed(False, "the checkpoint has the head's scales"),
    "N_ENSEMBLE": unused(10),
    "ADAIN_DECODER": unused(""),
    "ADAIN_VGG": unused(""),
}


class FixMatch(Method):
    options = Method.options | NO_STYLE_OPTIONS | {"APPLY_AUG": fixed(True, "without the strong view, use ERM")}
    node_aliases: ClassVar[tuple[str, ...]] = ("FIXMATCH", "STYLEMATCH")

    @property
    def title(self) -> str:
        return super().title + " + SC" * (self.settings.CLASSIFIER == "stochastic")

    def step(self, batch: Batch) -> Step:
        with torch.no_grad():
            pseudo = self.pseudo_label(self.features(batch.weak))
        losses = self.settled({"supervised": self.supervised_loss(batch, self.features(batch.labeled(batch.weak)))})
        unsupervised = self.consistency_loss(batch, self.sampled_logits(self.features(batch.strong)), pseudo)
        return Step(losses | {"unsupervised": unsupervised}, pseudo)
