"""What the figures compute from a model."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from semalign.models.classifier import Classifier


def fisher_ratio(features: Tensor, labels: Tensor) -> float:
    """The trace of the between-class scatter over that of the within-class scatter."""
    features = features.double()
    members = F.one_hot(labels.unique(return_inverse=True)[1]).double()
    class_means = members @ (members.T @ features / members.sum(0)[:, None])
    return float((class_means - features.mean(0)).square().sum() / (features - class_means).square().sum())


def grad_cam(classifier: Classifier, pixels: Tensor) -> tuple[Tensor, Tensor] | None:
    """Grad-CAM (Selvaraju et al., 2017) from 0 to 1, and the predicted classes that it explains.

    None for a backbone that has neither a last feature map nor a grid of tokens.
    """
    backbone = classifier.backbone
    network: Any = backbone.network  # timm's interface has no type
    captured: list[Tensor] = []
    grid = getattr(getattr(network, "patch_embed", None), "grid_size", None)
    is_vit = grid is not None and hasattr(network, "blocks")
    # A class token's output ignores the last block's other outputs, so a ViT is read before that block.
    hooks = [network.blocks[-1].register_forward_pre_hook(lambda _, x: captured.append(x[0]))] if is_vit else []
    with torch.enable_grad():
        last = network.forward_features(backbone.standardize(pixels).requires_grad_())
        features = network.forward_head(last)
        guesses = classifier.logits_of(features).argmax(1)
        maps = captured[0] if is_vit else last
        # Before a cosine head's normalisation: through it the map would sum to zero, and miss the object.
        (gradients,) = torch.autograd.grad((features * classifier.weight[guesses]).sum(), maps)
    for hook in hooks:
        hook.remove()
    both = torch.stack([maps.detach(), gradients])
    if is_vit and grid and maps.ndim == 3 and maps.shape[1] >= grid[0] * grid[1]:
        both = both[:, :, -grid[0] * grid[1] :].unflatten(2, grid).movedim(-1, 2)
    elif maps.ndim != 4:
        return None
    elif getattr(network, "output_fmt", "NCHW") == "NHWC":
        both = both.movedim(-1, 2)
    heat = (both[0] * both[1].mean((2, 3), keepdim=True)).sum(1, keepdim=True).relu()
    heat = F.interpolate(heat, pixels.shape[2:], mode="bilinear")[:, 0]
    return heat / heat.amax((1, 2), keepdim=True).clamp(min=1e-12), guesses
