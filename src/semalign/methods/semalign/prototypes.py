"""The class prototypes that SemAlign pulls features towards."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from semalign.errors import SemAlignError, join_names
from semalign.models.text_encoder import class_embeddings, indistinguishable_classes

PROMPT_ADVICE = (
    "Describe the classes in TRAINER.SEMALIGN.DESCRIPTIONS, or use no text with TRAINER.SEMALIGN.PROTOTYPES random."
)


class Prototypes(nn.Module):
    """The refined class prototypes K* of eq. 3: frozen embeddings K, with a small learned correction.

    Args:
        embeddings: The frozen unit embeddings, (classes, text width).
        feature_width: The backbone's width. If it is not the text width, a learned linear map bridges the two.
        alpha: The weight of the embeddings in a prototype. The autoencoder's output has the weight 1 - alpha.
        reduction: The text width divided by the autoencoder's hidden width.
    """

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
        """Return the refined prototypes as unit vectors, (classes, text width)."""
        return F.normalize((1 - self.alpha) * self.autoencoder(self.embeddings) + self.alpha * self.embeddings, dim=1)

    def similarity(self, features: Tensor) -> Tensor:
        """Return the cosines, (images, classes), of features, (images, width), with the prototypes (z of eq. 5)."""
        return F.normalize(self.projection(features), dim=1) @ self().T


def text_prototypes(encoder: str, prompts: Mapping[str, Sequence[str]]) -> Tensor:
    """Return the unit text embedding of each class's prompts, (classes, text width). This is K of section 3.3."""
    return class_embeddings(encoder, prompts, key="TRAINER.SEMALIGN.TEXT_ENCODER", advice=PROMPT_ADVICE)


def random_prototypes(classes: int, width: int, seed: int) -> Tensor:
    """Return random orthonormal prototypes, (classes, max(width, classes)), as a control that uses no language."""
    noise = torch.randn(max(width, classes), classes, generator=torch.Generator().manual_seed(seed))
    return torch.linalg.qr(noise).Q.T.contiguous()


def shuffled_prototypes(embeddings: Tensor, seed: int) -> Tensor:
    """Give each class another class's embedding, as a control. The rows move in one cycle, so none stays in place."""
    order = torch.randperm(len(embeddings), generator=torch.Generator().manual_seed(seed))
    shuffled = embeddings.clone()
    shuffled[order] = embeddings[order.roll(1)]
    return shuffled


def refuse_equal_prototypes(embeddings: Tensor, class_names: Sequence[str], encoder: str) -> None:
    """Raise a `SemAlignError` if some classes have the same embedding, because the losses would pull them together."""
    if identical := indistinguishable_classes(embeddings, class_names):
        raise SemAlignError(
            f"The text encoder {encoder} cannot tell the classes {join_names(identical)} apart.\n"
            "Under TRAINER.SEMALIGN, give DESCRIPTIONS, a TEXT_ENCODER for their language, or PROTOTYPES random."
        )
