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


def _weights_option(default: str, network: str) -> Option:
    return Option(
        default,
        f"The weights file of AdaIN's {network}, relative to the working directory or to `--root`.",
        is_location=True,
        under_root=True,
        only_if=("APPLY_STY", True),
    )


class StyleMatch(Method):
    """FixMatch with a stochastic head, and a second consistency loss on images in another domain's style (AdaIN)."""

    options = Method.options | {
        "CLASSIFIER": classifier_option("stochastic"),
        "APPLY_AUG": Option(True, "Whether to apply the consistency loss to the strong view."),
        "APPLY_STY": Option(True, "Whether to apply the consistency loss to a view in another domain's style."),
        "ADAIN_VGG": _weights_option("weights/vgg_normalised.pth", "VGG encoder"),
        "ADAIN_DECODER": _weights_option("weights/decoder.pth", "decoder"),
        "INFERENCE_MODE": Option(
            "deterministic",
            "How the stochastic head is evaluated: `deterministic` uses its mean weights, and `ensemble` averages "
            "`N_ENSEMBLE` sampled heads.",
            ("deterministic", "ensemble"),
        ),
        "N_ENSEMBLE": Option(
            10,
            "Number of sampled heads that `INFERENCE_MODE ensemble` averages.",
            minimum=1,
            maximum=1000,
            only_if=("INFERENCE_MODE", "ensemble"),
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
                raise SemAlignError(
                    f"AdaIN needs an INPUT.SIZE of 16 or more, but it is {tuple(cfg.INPUT.SIZE)}.\n"
                    f"Raise INPUT.SIZE, or train without the style view: {self.node()}.APPLY_STY False."
                )
            self.needs_domains = True
            self.adain = AdaIN()
            self.adain.load(self.settings.ADAIN_VGG, self.settings.ADAIN_DECODER, cfg.DATASET.ROOT)

    @property
    def title(self) -> str:
        """The method's name in result tables, which says if the style view is off."""
        return "StyleMatch" if self.settings.APPLY_STY else "StyleMatch, no style"

    def step(self, batch: Batch) -> Step:
        """Return the supervised loss, and a consistency loss for each of the strong and style views that is on."""
        return self.step_on(batch, self.perturbed_views(batch))

    def perturbed_views(self, batch: Batch) -> dict[str, Tensor]:
        """Return the views that are trained to match the pseudo-labels, keyed by the name of their loss."""
        views = {"unsupervised": batch.strong} if self.settings.APPLY_AUG else {}
        return views | ({"style": self._style_view(batch.plain)} if self.settings.APPLY_STY else {})

    def step_on(self, batch: Batch, views: dict[str, Tensor]) -> Step:
        """Return the losses of a step, given the result of `perturbed_views`, which a subclass may want to reuse."""
        with torch.no_grad():
            pseudo = self.pseudo_label(self.features(batch.weak))
        losses = {"supervised": self.supervised_loss(batch, self.features(batch.labeled(batch.weak)))}
        # Run all views of a domain in a row, as the official code does: the order affects BatchNorm's statistics.
        logits = [
            [self.head.sample(self.backbone(images)) for images in group] for group in zip(*views.values(), strict=True)
        ]
        for name, view_logits in zip(views, zip(*logits, strict=True), strict=True):
            losses[name] = self.consistency_loss(batch, torch.stack(view_logits), pseudo)
        return Step(losses, pseudo)

    def _style_view(self, plain: Tensor) -> Tensor:
        """Restyle each group with the images of a random other group, or with its own if it is the only one."""
        encoded = [self.adain.encode(images) for images in plain]  # each encoding serves as content and as style
        styles = encoded if len(plain) > 1 else [encoded[0].roll(1, 0)]
        styled = [self.adain.decode(content, styles[another_group(k, len(plain))]) for k, content in enumerate(encoded)]
        # The decoder rounds each side up to a multiple of 8.
        return torch.stack(styled)[..., : plain.shape[-2], : plain.shape[-1]]
