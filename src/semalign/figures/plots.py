"""A run folder, opened to be looked at.

Figures of numbers. Each is None where a run has nothing to draw it from.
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

_CURVES = {"loss": "Loss", "keep_rate": "Keep rate (%)", "pl_accuracy": "Pseudo-label accuracy (%)", "edu": "EDU (%)"}
_MOST_POINTS = 2000
_MOST_NAMED = 70  # classes, on an axis
_MOST_NUMBERED = 12  # classes, with a number in each cell


class StoredRun(StoredModel):
    def __init__(self, path: Path, given: Settings, read: Reader) -> None:
        super().__init__(path, given, read)
        self.result: dict[str, Any] = self.run.result_json or {}
        self.name: str = self.result.get("label") or self.cfg.LABEL or self.run.record.identity["TRAINER.NAME"]
        self.history: list[dict[str, Any]] = self.checkpoint["history"]

    @property
    def is_fit(self) -> bool:
        return self.classifier.ood_detector is not None

    def load(self, items: list[Item]) -> Tensor:
        """Held-out or target images, as the model sees them."""
        return self.pixels.evaluation.load(items)

    @property
    def method_settings(self) -> Mapping[str, Any]:
        """The one trainer's node that a run stores."""
        return next((node for node in self.cfg.TRAINER.values() if isinstance(node, Mapping)), {})

    def prototypes(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for method in shipped_methods().values():
            found |= method.page_prototypes(
                self.method_settings, self.checkpoint["method"], self.classifier.backbone.width
            )
        return found


def plot_curves(runs: Sequence[StoredRun]) -> Figure | None:
    """Fig. 2."""
    known = [key for key in _CURVES if any(epoch[key] is not None for run in runs for epoch in run.history)]
    if not known:  # no epoch has ended yet
        return None
    figure, (axes,) = canvas(1, len(known), 3, 2.8)
    for key, panel in zip(known, axes, strict=True):
        for run in runs:
            values = np.array([epoch[key] for epoch in run.history], dtype=float)
            panel.plot(range(1, len(values) + 1), values, marker="o", markersize=3)
        panel.set(title=_CURVES[key], xlabel="Epoch")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        panel.grid(alpha=0.3)
    if len(runs) > 1:
        figure.legend(axes[0].lines, [figure_text(run.name, 60) for run in runs], loc="outside lower center", ncols=3)
    return figure


def plot_tsne(runs: Sequence[StoredRun]) -> Figure | None:
    """Fig. 5a."""
    runs = [run for run in runs if len(run.evaluation.items) >= 5]
    if not runs:
        return None
    columns = min(3, len(runs))
    figure, axes = canvas(math.ceil(len(runs) / columns), columns, 5.2, 4.2)
    for panel in axes.flat:
        panel.set_axis_off()
    for run, panel in zip(runs, axes.flat, strict=False):
        names, scores = run.dataset.class_names, run.evaluation.scores
        shown = torch.randperm(len(run.evaluation.items), generator=torch.Generator().manual_seed(0))[:_MOST_POINTS]
        tsne = TSNE(perplexity=min(30, (len(shown) - 1) / 3), init="random", random_state=0)
        points, labels = tsne.fit_transform(scores.features[shown].numpy()), scores.labels[shown].numpy()
        palette = matplotlib.colormaps["tab10" if len(names) <= 10 else "tab20"]
        dots = [panel.scatter(*points[labels == k].T, s=9, color=palette(k % 20), lw=0) for k in range(len(names))]
        ratio = torch.tensor(fisher_ratio(scores.features, scores.labels))
        panel.set_title(f"{figure_text(run.name, 50)}\nFisher ratio {ratio:.2f} (log {ratio.log():.2f})")
        if len(names) <= 20:
            panel.legend(dots, map(figure_text, names), loc="center left", bbox_to_anchor=(1, 0.5), markerscale=2)
    return figure


def plot_prototype_similarity(run: StoredRun) -> Figure | None:
    """Fig. 5b."""
    if not (prototypes := run.prototypes()):
        return None
    names = run.dataset.class_names
    figure, (axes,) = canvas(1, len(prototypes), _side(names), _side(names))
    cosines = [(rows @ rows.T).numpy() for rows in prototypes.values()]
    for panel, title, values in zip(axes, prototypes, cosines, strict=True):
        between = values[~np.eye(len(names), dtype=bool)].mean()
        _draw_matrix(panel, values, [[f"{v:.2f}" for v in row] for row in values], names, min(0, np.min(cosines)))
        panel.set_title(f"{title}: mean cosine {between:.2f}")
    figure.colorbar(axes[-1].images[0], ax=axes, shrink=0.7)
    return figure


def plot_confusion_matrix(run: StoredRun) -> Figure | None:
    if not run.evaluation.items:
        return None
    names, scores = run.dataset.class_names, run.evaluation.scores
    counts = confusion_matrix(scores.labels, scores.logits.argmax(1), labels=range(len(names)))
    figure, ((panel,),) = canvas(1, 1, _side(names) + 0.8, _side(names))
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    _draw_matrix(panel, shares, [[str(count or "") for count in row] for row in counts], names, 0)
    panel.set(xlabel="Predicted", ylabel="True", title=f"Accuracy {scores.accuracy:.1f}%")
    figure.colorbar(panel.images[0], shrink=0.7, label="Share of the true class")
    return figure


def _side(names: Sequence[str]) -> float:
    return min(10, 3.8 + 0.1 * len(names))


def _draw_matrix(panel: Any, values: Any, texts: list[list[str]], names: Sequence[str], lowest: float) -> None:
    panel.imshow(values, cmap="Blues", vmin=lowest, vmax=1)
    if len(names) <= _MOST_NAMED:
        labels, size = [figure_text(name) for name in names], 8 if len(names) <= 30 else 6
        slant = {"rotation": 90} if max(map(len, names)) > 2 else {}
        panel.set_xticks(range(len(names)), labels, fontsize=size, **slant)
        panel.set_yticks(range(len(names)), labels, fontsize=size)
    if len(names) <= _MOST_NUMBERED:
        for (row, column), value in np.ndenumerate(values):
            colour = "white" if value > (1 + lowest) * 0.55 else "black"
            panel.text(column, row, texts[row][column], ha="center", va="center", fontsize=7, color=colour)


def fisher_ratio(features: Tensor, labels: Tensor) -> float:
    """The trace of the between-class scatter over that of the within-class scatter."""
    features = features.double()
    members = F.one_hot(labels.unique(return_inverse=True)[1]).double()
    class_means = members @ (members.T @ features / members.sum(0)[:, None])
    return float((class_means - features.mean(0)).square().sum() / (features - class_means).square().sum())
