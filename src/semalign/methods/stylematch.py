"""StyleMatch (Zhou et al., 2021): FixMatch with a stochastic head and a third view, in another domain's style."""

from collections.abc import Sequence

import torch
from torch import Tensor
from yacs.config import CfgNode

from semalign.config.option import Option
from semalign.errors import SemAlignError
from semalign.methods.base import Method, another_group, classifier_option
from semalign.methods.step import Batch, Step
from semalign.models.adain import AdaIN
from semalign.models.backbone import Backbone
from semalign.models.heads import StochasticHead


def _weights_option(default: str) -> Option:
    return Option(default, "here, or under `--root`", is_location=True, under_root=True, only_if=("APPLY_STY", True))


class StyleMatch(Method):
    options = Method.options | {
        "CLASSIFIER": classifier_option("stochastic"),
        "APPLY_AUG": Option(True, "the loss on the strong view"),
        "APPLY_STY": Option(True, "the loss on the style view"),
        "ADAIN_VGG": _weights_option("weights/vgg_normalised.pth"),
        "ADAIN_DECODER": _weights_option("weights/decoder.pth"),
        "INFERENCE_MODE": Option("deterministic", "ensemble averages sampled heads", ("deterministic", "ensemble")),
        "N_ENSEMBLE": Option(
            10, "heads in the ensemble", minimum=1, maximum=1000, only_if=("INFERENCE_MODE", "ensemble")
        ),
    }

    def __init__(self, backbone: Backbone, class_names: Sequence[str], cfg: CfgNode) -> None:
        super().__init__(backbone, class_names, cfg)
        is_needed = {"weak": True, "strong": self.settings.APPLY_AUG, "plain": self.settings.APPLY_STY}
        self.views = tuple(view for view in is_needed if is_needed[view])
        if isinstance(self.head, StochasticHead) and self.settings.INFERENCE_MODE == "ensemble":
            self.head.test_samples = self.settings.N_ENSEMBLE
        if self.settings.APPLY_STY:
            if min(cfg.INPUT.SIZE) < 16:
                raise SemAlignError("AdaIN needs an INPUT.SIZE of 16 or more.")
            self.needs_domains = True
            self.adain = AdaIN()
            self.adain.load(self.settings.ADAIN_VGG, self.settings.ADAIN_DECODER, cfg.DATASET.ROOT)

    @property
    def title(self) -> str:
        return "StyleMatch" if self.settings.APPLY_STY else "StyleMatch, no style"

    def step(self, batch: Batch) -> Step:
        return self.step_on(batch, self.perturbed_views(batch))

    def perturbed_views(self, batch: Batch) -> dict[str, Tensor]:
        """The views that must agree with the pseudo-labels, by the name of their loss."""
        views = {"unsupervised": batch.strong} if self.settings.APPLY_AUG else {}
        return views | ({"style": self._style_view(batch.plain)} if self.settings.APPLY_STY else {})

    def step_on(self, batch: Batch, views: dict[str, Tensor]) -> Step:
        with torch.no_grad():
            pseudo = self.pseudo_label(self.features(batch.weak))
        losses = {"supervised": self.supervised_loss(batch, self.features(batch.labeled(batch.weak)))}
        # A domain's views follow each other, as upstream: the order shapes BatchNorm's running statistics.
        logits = [
            [self.head.sample(self.backbone(images)) for images in group] for group in zip(*views.values(), strict=True)
        ]
        for name, of_view in zip(views, zip(*logits, strict=True), strict=True):
            losses[name] = self.consistency_loss(batch, torch.stack(of_view), pseudo)
        return Step(losses, pseudo)

    def _style_view(self, plain: Tensor) -> Tensor:
        encoded = [self.adain.encode(images) for images in plain]  # once, as content and as style
        styles = encoded if len(plain) > 1 else [encoded[0].roll(1, 0)]
        styled = [self.adain.decode(content, styles[another_group(k, len(plain))]) for k, content in enumerate(encoded)]
        return torch.stack(styled)[..., : plain.shape[-2], : plain.shape[-1]]  # the decoder rounds up to 8
