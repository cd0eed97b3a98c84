"""UPCSC (Lee et al., 2025): FixMatch or StyleMatch, with a contrastive loss that uses unconfident images too."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from yacs.config import CfgNode

from semalign.config.keys import optimizer_options
from semalign.config.option import Option, under
from semalign.methods.base import classifier_option
from semalign.methods.step import Batch, Step
from semalign.methods.stylematch import StyleMatch
from semalign.models.backbone import Backbone
from semalign.models.heads import Head, LinearHead


class UPCSC(StyleMatch):
    """FixMatch, or StyleMatch if APPLY_STY is on, with a proxy-based contrastive loss on all unlabeled images."""

    options = StyleMatch.options | {
        "CLASSIFIER": classifier_option("normal"),
        "APPLY_STY": replace(StyleMatch.options["APPLY_STY"], default=False),
        "DIM": Option(
            512,
            "Width of the space that features and class weights are projected to for the contrastive loss.",
            minimum=1,
            maximum=65536,
        ),
        **under("P_OPTIM", optimizer_options(0.0005)),
    }

    def __init__(self, backbone: Backbone, class_names: Sequence[str], cfg: CfgNode) -> None:
        super().__init__(backbone, class_names, cfg)
        self.project_features = nn.Linear(backbone.width, self.settings.DIM)
        self.project_weights = nn.Linear(backbone.width, self.settings.DIM, bias=False)

    @property
    def title(self) -> str:
        """The method's name in result tables, which says if it builds on StyleMatch."""
        return "UPCSC on StyleMatch" if self.settings.APPLY_STY else "UPCSC"

    def build_head(self) -> Head:
        """Build a linear head without a bias, or the stochastic head."""
        if self.settings.CLASSIFIER == "normal":
            return LinearHead(self.backbone.width, self.num_classes, bias=False)
        return super().build_head()

    def optimizer_node(self, parameter_name: str) -> str:
        """Return P_OPTIM for the two projections, and C_OPTIM for the head."""
        return "P_OPTIM" if parameter_name.startswith("project_") else "C_OPTIM"

    def step(self, batch: Batch) -> Step:
        """Return StyleMatch's losses, and the contrastive loss on every view of the unlabeled images."""
        views = self.perturbed_views(batch)
        base = self.step_on(batch, views)
        assert base.pseudo_labels is not None
        losses = self.settled(base.losses)
        # Unlike StyleMatch's passes, each of these has all domains in one BatchNorm batch.
        features = self.features(batch.unlabeled(view).flatten(0, 1) for view in [batch.weak, *views.values()])
        probabilities = batch.unlabeled(base.pseudo_labels.probabilities).flatten(0, 1).repeat(len(features), 1)
        return replace(base, losses=losses | {"contrastive": self._contrastive(features.flatten(0, 1), probabilities)})

    def _contrastive(self, features: Tensor, probabilities: Tensor) -> Tensor:
        """Return the contrastive loss of features, (images, width), with their probabilities, (images, classes).

        A confident image's positive is its class's proxy. For any other, it is a weighted sum of the proxies of the
        classes that are more probable than chance.
        """
        points = F.normalize(self.project_features(features), dim=1)
        proxies = F.normalize(self.project_weights(self.head.weight), dim=1)
        confidence, labels = probabilities.max(1, keepdim=True)
        certain = torch.zeros_like(probabilities).scatter(1, labels, 1)
        plausible = probabilities * (probabilities > 1 / self.num_classes)
        class_weights = torch.where(confidence >= self.settings.CONF_THRE, certain, plausible)
        positive = (points * (class_weights @ proxies)).sum(1, keepdim=True)
        cosines = points @ points.T
        is_negative = (class_weights @ class_weights.T == 0) & (cosines >= 1e-6)  # no class in common
        scores = torch.cat([positive, cosines.masked_fill(~is_negative, -torch.inf)], dim=1)
        return -scores.log_softmax(1)[:, 0].mean()
