"""DGWM (Galappaththige et al., 2025): FixMatch, with the head's weights masked for each domain."""

import torch
from torch import Tensor, nn

from semalign.config.option import without
from semalign.methods.fixmatch import FixMatch
from semalign.models.heads import Head


class DGWM(FixMatch):
    """FixMatch with domain-guided weight modulation: the head's weights are masked for each source domain."""

    options = without(FixMatch.options, "CLASSIFIER")
    needs_domains = True

    def build_head(self) -> Head:
        """Build the head that masks its weights."""
        return ModulatedHead(self.backbone.width, self.num_classes)


class ModulatedHead(Head):
    """A linear head whose weights are soft-masked in training, by a mask computed from each group's mean feature.

    Testing uses the weights without a mask.
    """

    forward_is_training_only = True

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        half, quarter, code = width // 2, width // 4, width // 8
        self.weight = nn.Parameter(torch.empty(classes, width).uniform_(-(width**-0.5), width**-0.5))
        self.encoder = nn.Sequential(
            nn.Linear(width, half),
            nn.ReLU(),
            nn.Linear(half, quarter),
            nn.ReLU(),
            nn.Linear(quarter, code),
            nn.Sigmoid(),
        )
        self.decoder = nn.Sequential(nn.Linear(2 * code, half), nn.ReLU(), nn.Linear(half, width), nn.ReLU())
        self.to_columns = nn.Linear(width, width)
        self.to_rows = nn.Linear(width, classes)

    def forward(self, features: Tensor, noisy: bool = False) -> Tensor:
        """Return the logits under each group's mask.

        Args:
            features: The features of one domain, (images, width), or of several, (groups, images, width).
            noisy: Whether to give the mask's decoder Gaussian noise, rather than zeros, beside the domain's code.

        Returns:
            The logits, (..., images, classes).
        """
        code = self.encoder(features.mean(-2, keepdim=True))
        noise = torch.randn_like(code) if noisy else torch.zeros_like(code)
        domain = self.decoder(torch.cat([code, noise], dim=-1))
        mask = (self.to_rows(domain).mT @ self.to_columns(domain)).sigmoid()
        return features @ (self.weight * mask).mT

    def sample(self, features: Tensor) -> Tensor:
        """Return the logits under a noisy mask, which the losses are computed on."""
        return self(features, noisy=True)
