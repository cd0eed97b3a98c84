"""Classifiers over features. Calling a head is deterministic; `sample` is what the losses see."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from semalign.errors import SemAlignError


class Readout(NamedTuple):
    """A head at test time. All are affine, so a checkpoint predicts without its method's code."""

    weight: Tensor
    bias: Tensor | None = None
    unit_features: bool = False


class Head(nn.Module):
    weight: Tensor  # (classes, width)
    forward_is_training_only = False  # True if `readout` is meant to leave out something that `forward` does

    def sample(self, features: Tensor) -> Tensor:
        return self(features)

    def sample_groups(self, features: Tensor) -> Tensor:
        """With a draw for each group."""
        return torch.stack([self.sample(group) for group in features])

    def readout(self) -> Readout:
        if not hasattr(self, "weight"):
            raise SemAlignError(
                f"{type(self).__name__} has no `weight`, and a checkpoint stores a head as one linear layer.\n"
                "Subclass LinearHead, or define a `readout` that returns the weight and bias that `forward` applies."
            )
        return Readout(self.weight)

    @torch.no_grad()
    def start_from(self, known: Readout, rows: list[int]) -> bool:
        """Set these rows, unless the readout is a cosine head's and this is none: its scale would be far off."""
        own = self.readout()
        if known.unit_features and not own.unit_features:
            return False
        self.weight[rows] = F.normalize(known.weight, dim=1) if own.unit_features else known.weight
        if own.bias is not None and known.bias is not None:
            own.bias[rows] = known.bias
        return True


class LinearHead(nn.Linear, Head):
    def readout(self) -> Readout:
        return Readout(self.weight, self.bias)


class StochasticHead(Head):
    """StyleMatch's cosine classifier, whose weights are Gaussians with learned means and scales."""

    def __init__(self, width: int, classes: int, temperature: float = 0.05, test_samples: int = 0) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.01 * torch.randn(classes, width))
        self.rho = nn.Parameter(torch.zeros(classes, width))
        self.temperature = temperature
        self.test_samples = test_samples

    def forward(self, features: Tensor) -> Tensor:
        return self._logits(features, self.weight)

    def sample(self, features: Tensor) -> Tensor:
        return self._logits(features, self._perturbed(torch.randn_like(self.weight)))

    def sample_groups(self, features: Tensor) -> Tensor:
        weights = self._perturbed(torch.stack([torch.randn_like(self.weight) for _ in features]))
        return self._logits(features, weights)

    def readout(self) -> Readout:
        weights = self.weight[None]
        if self.test_samples:  # the mean of the samples' logits is that of their unit weights
            noise = torch.randn(self.test_samples, *self.weight.shape, generator=torch.Generator().manual_seed(0))
            weights = self._perturbed(noise.to(self.weight))
        return Readout(F.normalize(weights, dim=2).mean(0) / self.temperature, unit_features=True)

    def _perturbed(self, noise: Tensor) -> Tensor:
        return self.weight + F.softplus(self.rho - 4) * noise

    def _logits(self, features: Tensor, weight: Tensor) -> Tensor:
        return F.normalize(features, dim=-1) @ F.normalize(weight, dim=-1).mT / self.temperature
