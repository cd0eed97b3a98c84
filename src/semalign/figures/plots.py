"""Plots of a stored run: training curves, t-SNE, prototype similarity and the confusion matrix.

Each `plot_*` function returns None if the run lacks the data for that figure.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.manifold import TSNE
from sklearn.metrics import confusion_matrix
from torch import Tensor
from torch.nn import functional as F

from semalign.config.config import Settings
from semalign.data.dataset import Item
from semalign.data.registry import Reader
from semalign.evaluation.stored_model import StoredModel
from semalign.figures.canvas import canvas, figure_text
from semalign.methods.registry import shipped_methods

_CURVE_TITLES = {
    "loss": "Loss",
    "keep_rate": "Keep rate (%)",
    "pl_accuracy": "Pseudo-label accuracy (%)",
    "edu": "EDU (%)",
}
_MIN_TSNE_POINTS = 5
_MAX_TSNE_POINTS = 2000
_MAX_CLASSES_WITH_TICK_LABELS = 70
_MAX_CLASSES_WITH_CELL_TEXT = 12


class StoredRun(StoredModel):
    """A run folder, opened for plotting: its model and images, with its result and its training history.

    Args:
        path: The run folder.
        given: Settings that override the run's, such as DATASET.ROOT if the images have moved.
        read: The function that reads the run's dataset.

    Attributes:
        result: The content of result.json, or an empty dict if there is none.
        name: The run's title in figures.
        history: The metrics of each finished epoch.
    """

    def __init__(self, path: Path, given: Settings, read: Reader) -> None:
        super().__init__(path, given, read)
        self.result: dict[str, Any] = self.run.result_json or {}
        self.name: str = self.result.get("label") or self.cfg.LABEL or self.run.record.identity["TRAINER.NAME"]
        self.history: list[dict[str, Any]] = self.checkpoint["history"]

    @property
    def is_fit(self) -> bool:
        """Whether the model comes from `semalign fit`, and not from training."""
        return self.classifier.ood_detector is not None

    @property
    def method_settings(self) -> Mapping[str, Any]:
        """The settings of the run's method, TRAINER.<METHOD>.*. A run stores those of no other method."""
        return next((node for node in self.cfg.TRAINER.values() if isinstance(node, Mapping)), {})

    def load(self, items: list[Item]) -> Tensor:
        """Load held-out or target images as the model sees them, in a tensor of shape (images, 3, H, W)."""
        return self.pixels.evaluation.load(items)

    def prototypes(self) -> dict[str, Tensor]:
        """Return each set of class prototypes that the run's method has, by title, with a unit row for each class."""
        prototypes: dict[str, Tensor] = {}
        for method in shipped_methods().values():
            prototypes |= method.page_prototypes(
                self.method_settings, self.checkpoint["method"], self.classifier.backbone.width
            )
        return prototypes


def plot_curves(runs: Sequence[StoredRun]) -> Figure | None:
    """Plot the loss and the pseudo-label metrics by epoch, with a line for each run, as in the paper's Fig. 2."""
    keys = [key for key in _CURVE_TITLES if any(epoch[key] is not None for run in runs for epoch in run.history)]
    if not keys:  # a fit, or a run in its first epoch
        return None
    figure, (axes,) = canvas(1, len(keys), 3, 2.8)
    for key, panel in zip(keys, axes, strict=True):
        for run in runs:
            values = np.array([epoch[key] for epoch in run.history], dtype=float)
            panel.plot(range(1, len(values) + 1), values, marker="o", markersize=3)
        panel.set(title=_CURVE_TITLES[key], xlabel="Epoch")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        panel.grid(alpha=0.3)
    if len(runs) > 1:
        figure.legend(axes[0].lines, [figure_text(run.name, 60) for run in runs], loc="outside lower center", ncols=3)
    return figure


def plot_tsne(runs: Sequence[StoredRun]) -> Figure | None:
    """Plot a t-SNE of the evaluated images' features, with a panel for each run, as in the paper's Fig. 5a."""
    runs = [run for run in runs if len(run.evaluation.items) >= _MIN_TSNE_POINTS]
    if not runs:
        return None
    columns = min(3, len(runs))
    figure, axes = canvas(math.ceil(len(runs) / columns), columns, 5.2, 4.2)
    for panel in axes.flat:
        panel.set_axis_off()
    for run, panel in zip(runs, axes.flat, strict=False):
        names, scores = run.dataset.class_names, run.evaluation.scores
        rows = torch.randperm(len(run.evaluation.items), generator=torch.Generator().manual_seed(0))[:_MAX_TSNE_POINTS]
        tsne = TSNE(perplexity=min(30, (len(rows) - 1) / 3), init="random", random_state=0)
        points = tsne.fit_transform(scores.features[rows].numpy())
        labels = scores.labels[rows].numpy()
        palette = matplotlib.colormaps["tab10" if len(names) <= 10 else "tab20"]
        dots = [panel.scatter(*points[labels == k].T, s=9, color=palette(k % 20), lw=0) for k in range(len(names))]
        ratio = torch.tensor(fisher_ratio(scores.features, scores.labels))
        panel.set_title(f"{figure_text(run.name, 50)}\nFisher ratio {ratio:.2f} (log {ratio.log():.2f})")
        if len(names) <= 20:  # beyond that the colours repeat
            panel.legend(dots, map(figure_text, names), loc="center left", bbox_to_anchor=(1, 0.5), markerscale=2)
    return figure


def plot_prototype_similarity(run: StoredRun) -> Figure | None:
    """Plot the cosine similarity of each pair of class prototypes, as in the paper's Fig. 5b."""
    if not (prototypes := run.prototypes()):
        return None
    names = run.dataset.class_names
    figure, (axes,) = canvas(1, len(prototypes), _matrix_inches(names), _matrix_inches(names))
    similarities = [(rows @ rows.T).numpy() for rows in prototypes.values()]
    for panel, title, cosines in zip(axes, prototypes, similarities, strict=True):
        cell_texts = [[f"{cosine:.2f}" for cosine in row] for row in cosines]
        _draw_matrix(panel, cosines, cell_texts, names, min_value=min(0, np.min(similarities)))
        off_diagonal = cosines[~np.eye(len(names), dtype=bool)]
        panel.set_title(f"{title}: mean cosine {off_diagonal.mean():.2f}")
    figure.colorbar(axes[-1].images[0], ax=axes, shrink=0.7)
    return figure


def plot_confusion_matrix(run: StoredRun) -> Figure | None:
    """Plot the confusion matrix of the evaluated images. Cells show counts, and their colours are row-normalised."""
    if not run.evaluation.items:
        return None
    names, scores = run.dataset.class_names, run.evaluation.scores
    counts = confusion_matrix(scores.labels, scores.logits.argmax(1), labels=range(len(names)))
    figure, ((panel,),) = canvas(1, 1, _matrix_inches(names) + 0.8, _matrix_inches(names))
    fractions = counts / counts.sum(1, keepdims=True).clip(min=1)
    _draw_matrix(panel, fractions, [[str(count or "") for count in row] for row in counts], names, min_value=0)
    panel.set(xlabel="Predicted", ylabel="True", title=f"Accuracy {scores.accuracy:.1f}%")
    figure.colorbar(panel.images[0], shrink=0.7, label="Fraction of the true class")
    return figure


def fisher_ratio(features: Tensor, labels: Tensor) -> float:
    """Return the trace of the between-class scatter over that of the within-class scatter. Higher is better separated.

    Args:
        features: Of shape (images, width).
        labels: Of shape (images,).
    """
    features = features.double()
    one_hot = F.one_hot(labels.unique(return_inverse=True)[1]).double()
    own_class_means = one_hot @ (one_hot.T @ features / one_hot.sum(0)[:, None])  # a row for each image
    between = (own_class_means - features.mean(0)).square().sum()
    within = (features - own_class_means).square().sum()
    return float(between / within)


def _matrix_inches(names: Sequence[str]) -> float:
    return min(10, 3.8 + 0.1 * len(names))


def _draw_matrix(panel: Any, values: Any, cell_texts: list[list[str]], names: Sequence[str], min_value: float) -> None:
    """Draw a class-by-class matrix, coloured from `min_value` to 1. Names and cell texts appear only if they fit."""
    panel.imshow(values, cmap="Blues", vmin=min_value, vmax=1)
    if len(names) <= _MAX_CLASSES_WITH_TICK_LABELS:
        labels = [figure_text(name) for name in names]
        font_size = 8 if len(names) <= 30 else 6
        rotation = {"rotation": 90} if max(map(len, names)) > 2 else {}
        panel.set_xticks(range(len(names)), labels, fontsize=font_size, **rotation)
        panel.set_yticks(range(len(names)), labels, fontsize=font_size)
    if len(names) <= _MAX_CLASSES_WITH_CELL_TEXT:
        for (row, column), value in np.ndenumerate(values):
            colour = "white" if value > (1 + min_value) * 0.55 else "black"
            panel.text(column, row, cell_texts[row][column], ha="center", va="center", fontsize=7, color=colour)
