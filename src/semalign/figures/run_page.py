"""The output of `semalign visualize`: a run's figures as PNG files, and a self-contained HTML page of them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from PIL import Image

from semalign.errors import count_of
from semalign.figures.canvas import as_png, fonts_for_names
from semalign.figures.html import Thumbnail, write_html
from semalign.figures.image_grids import method_augmentations, plot_augmentations, plot_grad_cam
from semalign.figures.plots import StoredRun, plot_confusion_matrix, plot_curves, plot_prototype_similarity, plot_tsne
from semalign.utils.files import atomic_file

_MAX_MISTAKES = 24


class Mistake(NamedTuple):
    """A misclassified image, as the page shows it."""

    thumbnail: Thumbnail
    label: str
    prediction: str
    probability: float  # of the prediction


def write_page(run: StoredRun, folder: Path) -> Path:
    """Write a run's figures and its index.html into `folder`, and return the path of that page."""
    dataset, evaluation = run.dataset, run.evaluation
    domains = sorted({item.domain for item in dataset.split.labeled + dataset.val + dataset.test})
    with fonts_for_names([*dataset.class_names, *domains, run.name]) as placeholders:
        figures = {
            "curves": plot_curves([run]),
            "confusion": plot_confusion_matrix(run),
            "tsne": plot_tsne([run]),
            "prototypes": plot_prototype_similarity(run),
            "gradcam": plot_grad_cam(run),
            "augmentations": plot_augmentations(run),
        }
        pngs = _write_figures(figures, folder)

    if evaluation.items:
        headline = f"{evaluation.scores.accuracy:.1f}% on {evaluation.evaluated_on}"
        accuracy_by_class = evaluation.scores.per_class(dataset.class_names)
        mistakes = _most_confident_mistakes(run)
    else:
        headline = f"Evaluated on {evaluation.evaluated_on}"
        accuracy_by_class = {}
        mistakes = []
    page = folder / "index.html"
    write_html(
        page,
        "run.html",
        run_name=run.name,
        headline=headline,
        facts=_facts(run),
        names_by_placeholder={placeholder: name for name, placeholder in placeholders.items()},
        figures=pngs,
        method_augmentations=method_augmentations(),
        has_scores=bool(evaluation.items),
        mistakes=mistakes,
        accuracy_by_class={name: f"{accuracy:.1f}%" for name, accuracy in accuracy_by_class.items()},
    )
    return page


def write_comparison(runs: Sequence[StoredRun], folder: Path) -> dict[str, str]:
    """Write curves.png and tsne.png, which compare several runs, into `folder`.

    Returns:
        For each name that no installed font can draw, the placeholder that the figures show, such as "#1".
    """
    with fonts_for_names(name for run in runs for name in [*run.dataset.class_names, run.name]) as placeholders:
        _write_figures({"curves": plot_curves(runs), "tsne": plot_tsne(runs)}, folder)
    return placeholders


def _write_figures(figures: dict[str, Figure | None], folder: Path) -> dict[str, bytes]:
    """Write each figure that is not None as <name>.png, and return the contents of those files by name."""
    folder.mkdir(parents=True, exist_ok=True)
    pngs = {name: as_png(figure) for name, figure in figures.items() if figure}
    for name, png in pngs.items():
        with atomic_file(folder / f"{name}.png") as file:
            file.write(png)
    return pngs


def _facts(run: StoredRun) -> dict[str, str]:
    """Return the rows of the table at the top of the page."""
    cfg, dataset, result = run.cfg, run.dataset, run.result
    facts = {"Sources": ", ".join(dataset.sources)}
    if dataset.train:
        facts["Images"] = f"{len(dataset.split.labeled):,} labeled, {len(dataset.split.unlabeled):,} unlabeled"
    if not run.is_fit:
        training = f"{count_of(len(run.history), 'epoch')}, {cfg.TRAIN.PRECISION}, seed {cfg.SEED}"
        facts["Training"] = training if result else f"{training}, no result"
    for name, domain in result.get("left_out", {}).items():
        facts[f"Cross-validated accuracy on {name}"] = (
            f"{domain['accuracy']:.1f}% (linear probe: {domain['probe_accuracy']:.1f}%)"
        )
    facts["Backbone"] = f"{cfg.MODEL.BACKBONE.NAME} at {' × '.join(map(str, cfg.INPUT.SIZE))} px"
    if result.get("text_encoder"):
        facts["Text encoder"] = result["text_encoder"]
    if run.evaluation.images.val and run.evaluation.images.test:
        facts["Accuracy on held-out source images"] = f"{run.evaluation.held_out_scores.accuracy:.1f}%"
    return facts


def _most_confident_mistakes(run: StoredRun) -> list[Mistake]:
    names, items = run.dataset.class_names, run.evaluation.items
    probabilities, predictions = run.evaluation.scores.logits.softmax(1).max(1)
    by_confidence = probabilities.argsort(descending=True, stable=True).tolist()
    wrong_rows = [row for row in by_confidence if predictions[row] != items[row].label]
    mistakes = []
    for row in wrong_rows[:_MAX_MISTAKES]:
        item = items[row]
        image = Image.fromarray(run.load([item])[0].permute(1, 2, 0).cpu().numpy())
        thumbnail = Thumbnail.from_image(image, item.path)
        mistakes.append(Mistake(thumbnail, names[item.label], names[predictions[row]], float(probabilities[row])))
    return mistakes
