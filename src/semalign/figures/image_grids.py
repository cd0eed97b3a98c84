"""Figures that are grids of images: examples of the augmentations, and Grad-CAM heat maps."""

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

_NUM_AUGMENTED_IMAGES = 4
_MAX_GRAD_CAM_CLASSES = 7
_MAX_GRAD_CAM_DOMAINS = 5


def plot_augmentations(run: StoredRun) -> Figure | None:
    """Show each augmentation on a few of the run's training images, as in the paper's Fig. 4. Return None for a fit.

    Whatever the run's method, the figure also shows the augmentations in `method_augmentations`.
    """
    if run.is_fit:
        return None
    cfg = run.cfg
    rng = np.random.default_rng(0)
    items = _sample_across_domains(run.dataset.split.labeled or run.evaluation.items, _NUM_AUGMENTED_IMAGES)
    files = ImageFiles(run.dataset, [item.path for item in items], replace(run.classifier.preprocessing, fit="whole"))
    images = torch.from_numpy(files[range(len(items))]).permute(0, 3, 1, 2)
    views = {
        "Original": images,
        "Weak": View.from_node(cfg.INPUT.TRANSFORMS, cfg.INPUT).draw(images, rng),
        "Strong": View.from_node(run.method_settings["STRONG_TRANSFORMS"], cfg.INPUT).draw(images, rng),
    }
    for method in shipped_methods().values():
        views |= {title: augment(images) for title, augment in method.page_views.items()}
    figure, axes = canvas(len(items), len(views), 1.6, 1.65)
    for column, (title, view) in zip(axes.T, views.items(), strict=True):
        column[0].set_title(title, fontsize=10)
        for panel, image in zip(column, view, strict=True):
            _show_image(panel, image)
    for panel, item in zip(axes[:, 0], items, strict=True):
        panel.set_ylabel(figure_text(item.domain))
    return figure


def method_augmentations() -> dict[str, list[str]]:
    """Return the titles of the augmentations that only one shipped method trains on, by the name of that method."""
    return {name: list(method.page_views) for name, method in shipped_methods().items() if method.page_views}


def plot_grad_cam(run: StoredRun) -> Figure | None:
    """Show Grad-CAM heat maps with a row for each domain and a column for each class, as in the paper's Fig. 6.

    It uses only target and held-out images. It returns None if there are none, or if `grad_cam` does.
    """
    names = run.dataset.class_names
    pool = run.evaluation.images.test + run.evaluation.images.val
    examples = {(item.domain, item.label): item for item in random.Random(0).sample(pool, len(pool))}
    domains = list(dict.fromkeys(item.domain for item in pool))[:_MAX_GRAD_CAM_DOMAINS]
    labels = sorted({item.label for item in pool})[:_MAX_GRAD_CAM_CLASSES]
    if not domains:
        return None
    figure, axes = canvas(len(domains), len(labels), 1.45, 1.65)
    for domain, row in zip(domains, axes, strict=True):
        for label, panel in zip(labels, row, strict=True):
            panel.set(xticks=[], yticks=[], frame_on=False)
            if (domain, label) not in examples:
                continue
            pixels = run.load([examples[domain, label]])
            if (explanation := grad_cam(run.classifier, pixels)) is None:
                return None
            (heat_map,), (prediction,) = explanation
            _show_image(panel, pixels[0])
            panel.imshow(heat_map.cpu().numpy(), cmap="turbo", alpha=0.45, vmin=0, vmax=1)
            title = figure_text(names[label], 12)
            if prediction == label:
                panel.set_title(title, fontsize=8, color="black")
            else:
                panel.set_title(f"{title} as {figure_text(names[prediction], 12)}", fontsize=8, color="crimson")
        name = figure_text(domain, 14)
        row[0].set_ylabel(f"{name}\n(unseen)" if domain in run.dataset.targets else name)
    return figure


def grad_cam(classifier: Classifier, pixels: Tensor) -> tuple[Tensor, Tensor] | None:
    """Compute Grad-CAM (Selvaraju et al., 2017) for each image's predicted class.

    Args:
        classifier: The model to explain.
        pixels: Images with values from 0 to 255, of shape (images, 3, H, W).

    Returns:
        Heat maps from 0 to 1, of shape (images, H, W), and the predicted classes, of shape (images,). None if the
        backbone has neither a last feature map nor a grid of patch tokens.
    """
    backbone = classifier.backbone
    network: Any = backbone.network  # timm's interface has no type
    grid = getattr(getattr(network, "patch_embed", None), "grid_size", None)
    is_vit = grid is not None and hasattr(network, "blocks")
    # The class token's output does not depend on the last block's patch outputs, so a ViT is read before that block.
    block_inputs: list[Tensor] = []
    hook = (
        network.blocks[-1].register_forward_pre_hook(lambda _, args: block_inputs.append(args[0])) if is_vit else None
    )
    with torch.enable_grad():
        last_layer = network.forward_features(backbone.standardize(pixels).requires_grad_())
        features = network.forward_head(last_layer)
        predictions = classifier.logits_of(features).argmax(1)
        activations = block_inputs[0] if is_vit else last_layer
        # Skip a cosine head's normalisation: through it the map would sum to zero, and miss the object.
        (gradients,) = torch.autograd.grad((features * classifier.weight[predictions]).sum(), activations)
    if hook is not None:
        hook.remove()

    # Bring both to the shape (images, channels, height, width).
    stacked = torch.stack([activations.detach(), gradients])
    if is_vit and grid and activations.ndim == 3 and activations.shape[1] >= grid[0] * grid[1]:
        stacked = stacked[:, :, -grid[0] * grid[1] :].unflatten(2, grid).movedim(-1, 2)  # patch tokens come last
    elif activations.ndim != 4:
        return None
    elif getattr(network, "output_fmt", "NCHW") == "NHWC":
        stacked = stacked.movedim(-1, 2)
    activations, gradients = stacked

    heat_maps = (activations * gradients.mean((2, 3), keepdim=True)).sum(1, keepdim=True).relu()
    heat_maps = F.interpolate(heat_maps, pixels.shape[2:], mode="bilinear")[:, 0]
    return heat_maps / heat_maps.amax((1, 2), keepdim=True).clamp(min=1e-12), predictions


def _sample_across_domains(items: Sequence[Item], count: int) -> list[Item]:
    """Return a fixed random sample that takes one image of each domain before a second of any."""
    shuffled = random.Random(0).sample(items, len(items))
    one_per_domain = list({item.domain: item for item in shuffled}.values())
    return list(dict.fromkeys(one_per_domain + shuffled))[:count]


def _show_image(panel: Any, image: Tensor) -> None:
    panel.imshow(image.permute(1, 2, 0).cpu().numpy())
    panel.set(xticks=[], yticks=[])
