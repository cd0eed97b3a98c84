"""The class prototypes that SemAlign pulls features towards."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from semalign.errors import SemAlignError, join_names
from semalign.models.text_encoder import class_embeddings, indistinguishable_classes

BETTER_TEXT = "Give better text in TRAINER.SEMALIGN.DESCRIPTIONS, or use none with TRAINER.SEMALIGN.PROTOTYPES random."


def text_prototypes(encoder: str, prompts: Mapping[str, Sequence[str]]) -> Tensor:
    """K of section 3.3."""
    return class_embeddings(encoder, prompts, key="TRAINER.SEMALIGN.TEXT_ENCODER", advice=BETTER_TEXT)


def random_prototypes(classes: int, width: int, seed: int) -> Tensor:
    """A control without language: orthonormal rows."""
    noise = torch.randn(max(width, classes), classes, generator=torch.Generator().manual_seed(seed))
    return torch.linalg.qr(noise).Q.T.contiguous()


def shuffled_prototypes(embeddings: Tensor, seed: int) -> Tensor:
    """A control with the wrong language. The rows move in one cycle, so that no class keeps its own."""
    order = torch.randperm(len(embeddings), generator=torch.Generator().manual_seed(seed))
    shuffled = embeddings.clone()
    shuffled[order] = embeddings[order.roll(1)]
    return shuffled


def refuse_equal_prototypes(embeddings: Tensor, class_names: Sequence[str], encoder: str) -> None:
    """The losses would pull such classes together."""
    if twins := indistinguishable_classes(embeddings, class_names):
        raise SemAlignError(
            f"The text encoder {encoder} cannot tell the classes {join_names(twins)} apart.\n"
            "Under TRAINER.SEMALIGN, give DESCRIPTIONS, a TEXT_ENCODER for their language, or PROTOTYPES random."
        )


class Prototypes(nn.Module):
    """K* of eq. 3: frozen embeddings K, with a small learned correction."""

    embeddings: Tensor

    def __init__(self, embeddings: Tensor, feature_width: int, *, alpha: float, reduction: int) -> None:
        super().__init__()
        self.register_buffer("embeddings", embeddings)
        self.alpha = alpha
        width = embeddings.shape[1]
        hidden = max(1, width // reduction)
        self.autoencoder = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))
        self.projection = nn.Identity() if feature_width == width else nn.Linear(feature_width, width, bias=False)

    def forward(self) -> Tensor:
        return F.normalize((1 - self.alpha) * self.autoencoder(self.embeddings) + self.alpha * self.embeddings, dim=1)

    def similarity(self, features: Tensor) -> Tensor:
        """z of eq. 5, as cosines."""
        return F.normalize(self.projection(features), dim=1) @ self().T
