"""The class prototypes that SemAlign pulls features towards."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from yacs.config import CfgNode

from semalign.errors import SemAlignError, some
from semalign.log import logger
from semalign.models.prompts import class_prompts
from semalign.models.text import class_embeddings


def has_prototypes(options: CfgNode) -> bool:
    return any(options.get(switch) for switch in ("APPLY_SA", "APPLY_CON", "APPLY_ORTH"))


def reads_text(options: CfgNode | None) -> bool:
    return options is not None and has_prototypes(options) and options.get("PROTOTYPES") in ("text", "shuffled")


def initial_prototypes(class_names: Sequence[str], width: int, options: CfgNode, seed: int) -> Tensor:
    """The text embeddings, or one of two controls that take the language away."""
    classes, generator = len(class_names), torch.Generator().manual_seed(seed)
    if options.PROTOTYPES == "random":
        return torch.linalg.qr(torch.randn(max(width, classes), classes, generator=generator)).Q.T.contiguous()
    logger.info(f"Text encoder: {options.TEXT_ENCODER}")
    embeddings = class_embeddings(
        options.TEXT_ENCODER, class_prompts(class_names, options.TEMPLATES, options.DESCRIPTIONS)
    )
    if options.PROTOTYPES == "shuffled":  # one cycle, so that no class keeps its own name
        order = torch.randperm(classes, generator=generator)
        embeddings[order] = embeddings[order.roll(1)]
    return embeddings


def refuse_equal_prototypes(embeddings: Tensor, class_names: Sequence[str], encoder: str) -> None:
    """An encoder reads the words that it lacks all alike, and the losses would then pull those classes together."""
    unit = F.normalize(embeddings.cpu().double(), dim=1)
    has_a_twin = (unit @ unit.T > 1 - 1e-8).sum(1) > 1
    if twins := [name for name, is_twin in zip(class_names, has_a_twin, strict=True) if is_twin]:
        raise SemAlignError(
            f"The text encoder {encoder} cannot tell the classes {some(twins)} apart.\n"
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
