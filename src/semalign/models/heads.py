"""Classifier heads, which map the backbone's features to logits."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from semalign.errors import SemAlignError


class Readout(NamedTuple):
    """A head as the one linear layer that testing uses, so that a checkpoint can predict without its method's code.

    Attributes:
        weight: The weights, (classes, width).
        bias: The bias, (classes,), or None.
        unit_features: Whether features are scaled to unit length first, as in a cosine classifier.
    """

    weight: Tensor
    bias: Tensor | None = None
    unit_features: bool = False


class Head(nn.Module):
    """The base class of classifier heads. A subclass defines `weight` and `forward`.

    `forward` maps features, (..., width), to logits, (..., classes), and is deterministic: it gives the pseudo-labels.
    `sample` gives the logits for losses, and may be random. `readout` gives the linear layer that is stored and tested.

    Attributes:
        weight: The class weights, (classes, width).
        forward_is_training_only: Set it to True if `readout` is meant to leave out something that `forward` does.
            Otherwise a run is refused when the two disagree.
    """

    weight: Tensor
    forward_is_training_only = False

    def sample(self, features: Tensor) -> Tensor:
        """Return the logits to compute a loss on. By default they are those of `forward`.

        Args:
            features: The features of one group, (images, width).

        Returns:
            The logits, (images, classes).
        """
        return self(features)

    def sample_groups(self, features: Tensor) -> Tensor:
        """Apply `sample` to each group, with a separate random draw for each.

        Args:
            features: The features, (groups, images, width).

        Returns:
            The logits, (groups, images, classes).
        """
        return torch.stack([self.sample(group) for group in features])

    def readout(self) -> Readout:
        """Return the linear layer that is stored, tested and exported for this head.

        Returns:
            By default, `weight` without a bias. Override this if `forward` does anything else.

        Raises:
            SemAlignError: The head has no `weight`.
        """
        if not hasattr(self, "weight"):
            raise SemAlignError(
                f"{type(self).__name__} has no `weight`, and a checkpoint stores a head as one linear layer.\n"
                "Subclass LinearHead, or define a `readout` that returns the weight and bias that `forward` applies."
            )
        return Readout(self.weight)

    @torch.no_grad()
    def start_from(self, known: Readout, rows: list[int]) -> bool:
        """Initialise some classes from the weights of a trained model.

        Args:
            known: The trained weights of those classes, (len(rows), width), and their bias.
            rows: The class of this head that each row of `known` goes to.

        Returns:
            True if the weights were copied. A cosine head's weights are not copied into a head of another kind, because
            their scale would be far off.
        """
        own = self.readout()
        if known.unit_features and not own.unit_features:
            return False
        self.weight[rows] = F.normalize(known.weight, dim=1) if own.unit_features else known.weight
        if own.bias is not None and known.bias is not None:
            own.bias[rows] = known.bias
        return True


class LinearHead(nn.Linear, Head):
    """A plain linear head. Build it as `LinearHead(width, classes)`, with the arguments of `nn.Linear`."""

    def readout(self) -> Readout:
        """Return the layer's weight, (classes, width), and its bias, (classes,), if it has one."""
        return Readout(self.weight, self.bias)


class StochasticHead(Head):
    """StyleMatch's stochastic cosine classifier, whose weights are Gaussians with learned means and scales.

    Args:
        width: The length of a feature vector.
        classes: The number of classes.
        temperature: The cosine similarities are divided by this to give logits.
        test_samples: The number of sampled weights that testing averages. With 0 it uses the means.

    Attributes:
        weight: The means, (classes, width).
        rho: The scales, (classes, width). A standard deviation is softplus(rho - 4).
    """

    def __init__(self, width: int, classes: int, temperature: float = 0.05, test_samples: int = 0) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.01 * torch.randn(classes, width))
        self.rho = nn.Parameter(torch.zeros(classes, width))
        self.temperature = temperature
        self.test_samples = test_samples

    def forward(self, features: Tensor) -> Tensor:
        """Return the logits, (..., classes), of features, (..., width), under the mean weights."""
        return self._logits(features, self.weight)

    def sample(self, features: Tensor) -> Tensor:
        """Return the logits, (images, classes), of features, (images, width), under one random draw of the weights."""
        return self._logits(features, self._perturbed(torch.randn_like(self.weight)))

    def sample_groups(self, features: Tensor) -> Tensor:
        """Return the logits, (groups, images, classes), of features, (groups, images, width), with a draw for each."""
        weights = self._perturbed(torch.stack([torch.randn_like(self.weight) for _ in features]))
        return self._logits(features, weights)

    def readout(self) -> Readout:
        """Return the cosine classifier of the mean weights, or the mean of `test_samples` draws from a fixed seed."""
        weights = self.weight[None]
        if self.test_samples:  # averaging the samples' unit weights averages their logits
            noise = torch.randn(self.test_samples, *self.weight.shape, generator=torch.Generator().manual_seed(0))
            weights = self._perturbed(noise.to(self.weight))
        return Readout(F.normalize(weights, dim=2).mean(0) / self.temperature, unit_features=True)

    def _perturbed(self, noise: Tensor) -> Tensor:
        return self.weight + F.softplus(self.rho - 4) * noise

    def _logits(self, features: Tensor, weight: Tensor) -> Tensor:
        return F.normalize(features, dim=-1) @ F.normalize(weight, dim=-1).mT / self.temperature
