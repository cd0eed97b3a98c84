"""Figures of images.

What the figures compute from a model.
"""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn import functional as F

from semalign.augment.views import View
from semalign.data.dataset import Item
from semalign.data.loading.cache import ImageFiles
from semalign.figures.canvas import canvas, figure_text
from semalign.figures.plots import StoredRun
from semalign.methods.registry import shipped_methods
from semalign.models.classifier import Classifier

_AUGMENTED = 4
_EXPLAINED_CLASSES, _EXPLAINED_DOMAINS = 7, 5


def plot_augmentations(run: StoredRun) -> Figure | None:
    """Fig. 4, on the run's own training images."""
    if run.is_fit:
        return None
    cfg, rng = run.cfg, np.random.default_rng(0)
    items = _from_each_domain(run.dataset.split.labeled or run.evaluation.items, _AUGMENTED)
    files = ImageFiles(run.dataset, [item.path for item in items], replace(run.classifier.preprocessing, fit="whole"))
    images = torch.from_numpy(files[range(len(items))]).permute(0, 3, 1, 2)
    views = {
        "Original": images,
        "Weak": View.from_node(cfg.INPUT.TRANSFORMS, cfg.INPUT).draw(images, rng),
        "Strong": View.from_node(run.method_settings["STRONG_TRANSFORMS"], cfg.INPUT).draw(images, rng),
    }
    for method in shipped_methods().values():
        views |= {title: view(images) for title, view in method.page_views.items()}
    figure, axes = canvas(len(items), len(views), 1.6, 1.65)
    for column, (title, view) in zip(axes.T, views.items(), strict=True):
        column[0].set_title(title, fontsize=10)
        for panel, image in zip(column, view, strict=True):
            _show(panel, image)
    for panel, item in zip(axes[:, 0], items, strict=True):
        panel.set_ylabel(figure_text(item.domain))
    return figure


def whose_augmentations() -> str:
    """For the reader of that figure, which is the same for every method."""
    return " ".join(
        f"{', '.join(method.page_views)}: these are {name}'s own; other methods do not train on them."
        for name, method in shipped_methods().items()
        if method.page_views
    )


def plot_grad_cam(run: StoredRun) -> Figure | None:
    """Fig. 6: a class in each column and a domain in each row. No image is one that the model trained on."""
    images, names = run.evaluation.images, run.dataset.class_names
    pool = images.test + images.val
    cells = {(item.domain, item.label): item for item in random.Random(0).sample(pool, len(pool))}
    domains = list(dict.fromkeys(item.domain for item in pool))[:_EXPLAINED_DOMAINS]
    labels = sorted({item.label for item in pool})[:_EXPLAINED_CLASSES]
    if not domains:
        return None
    figure, axes = canvas(len(domains), len(labels), 1.45, 1.65)
    for domain, row in zip(domains, axes, strict=True):
        for label, panel in zip(labels, row, strict=True):
            panel.set(xticks=[], yticks=[], frame_on=False)
            if item := cells.get((domain, label)):
                image = run.load([item])
                if not (explained := grad_cam(run.classifier, image)):
                    return None
                (heat,), (guess,) = explained
                _show(panel, image[0])
                panel.imshow(heat.cpu().numpy(), cmap="turbo", alpha=0.45, vmin=0, vmax=1)
                wrong = f" as {figure_text(names[guess], 12)}" if guess != label else ""
                panel.set_title(
                    figure_text(names[label], 12) + wrong, fontsize=8, color="crimson" if wrong else "black"
                )
        name = figure_text(domain, 14)
        row[0].set_ylabel(f"{name}\n(unseen)" if domain in run.dataset.targets else name)
    return figure


def _from_each_domain(items: Sequence[Item], count: int) -> list[Item]:
    shuffled = random.Random(0).sample(items, len(items))
    firsts = list({item.domain: item for item in shuffled}.values())
    return list(dict.fromkeys(firsts + shuffled))[:count]


def _show(panel: Any, image: Tensor) -> None:
    panel.imshow(image.permute(1, 2, 0).cpu().numpy())
    panel.set(xticks=[], yticks=[])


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
