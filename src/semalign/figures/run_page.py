"""A run's figures as files, and as one HTML page that needs no other file."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

from semalign.figures import html
from semalign.figures.canvas import as_png, fonts_for_names
from semalign.figures.image_grids import plot_augmentations, plot_grad_cam, whose_augmentations
from semalign.figures.plots import StoredRun, plot_confusion_matrix, plot_curves, plot_prototype_similarity, plot_tsne
from semalign.utils.files import atomic_file

_MISTAKES = 24
_SECTIONS = {
    "curves": (
        "Training",
        "Keep rate is the share of unlabeled images with a confident pseudo-label, and EDU the share with a confident "
        "and right one. The last two panels need the true labels of the unlabeled images.",
    ),
    "confusion": ("Confusion matrix", "Each cell counts images."),
    "tsne": ("Feature space", "t-SNE of the features. A higher Fisher ratio means classes that lie further apart."),
    "prototypes": ("Class prototypes", "Cosines between the classes' prototypes."),
    "gradcam": (
        "Where the model looks",
        "Grad-CAM for the predicted class, on images that it did not train on. It is as coarse as the last feature "
        "map: in a ResNet, one cell for 32 × 32 pixels.",
    ),
    "augmentations": ("Augmentations", whose_augmentations()),
}


def write_page(run: StoredRun, folder: Path) -> Path:
    dataset, evaluation = run.dataset, run.evaluation
    domains = sorted({item.domain for item in dataset.split.labeled + dataset.val + dataset.test})
    with fonts_for_names([*dataset.class_names, *domains, run.name]) as numbers:
        figures = {
            "curves": plot_curves([run]),
            "confusion": plot_confusion_matrix(run),
            "tsne": plot_tsne([run]),
            "prototypes": plot_prototype_similarity(run),
            "gradcam": plot_grad_cam(run),
            "augmentations": plot_augmentations(run),
        }
        pngs = _write_figures(figures, folder)
    sections = [html.table(dict(_facts(run)))]
    if numbers:
        sections.append("<h2>Numbers in the figures</h2><p>No installed font has the letters of these names.</p>")
        sections.append(html.table({number: name for name, number in numbers.items()}))
    for name, png in pngs.items():
        title, explanation = _SECTIONS[name]
        sections.append(f"<h2>{title}</h2><p>{explanation}</p>{html.picture(png, title)}")
    headline = f"Evaluated on {evaluation.evaluated_on}"
    if evaluation.items:
        headline = f"{evaluation.scores.accuracy:.1f}% on {evaluation.evaluated_on}"
        by_class = {name: f"{value:.1f}%" for name, value in evaluation.scores.per_class(dataset.class_names).items()}
        sections.append(f"<h2>Most confident mistakes</h2>{html.cards(_mistakes(run))}")
        sections.append(f"<h2>Accuracy by class</h2>{html.table(by_class)}")
    html.write_html(folder / "index.html", run.name, headline, sections)
    return folder / "index.html"


def write_comparison(runs: Sequence[StoredRun], folder: Path) -> dict[str, str]:
    """Returns the names that no installed font has, each with the number that stands for it."""
    with fonts_for_names(name for run in runs for name in [*run.dataset.class_names, run.name]) as numbers:
        _write_figures({"curves": plot_curves(runs), "tsne": plot_tsne(runs)}, folder)
    return numbers


def _write_figures(figures: dict[str, Figure | None], folder: Path) -> dict[str, bytes]:
    folder.mkdir(parents=True, exist_ok=True)
    pngs = {name: as_png(figure) for name, figure in figures.items() if figure}
    for name, png in pngs.items():
        with atomic_file(folder / f"{name}.png") as file:
            file.write(png)
    return pngs


def _facts(run: StoredRun) -> Iterator[tuple[str, str]]:
    cfg, dataset, result = run.cfg, run.dataset, run.result
    yield "Sources", ", ".join(dataset.sources)
    if dataset.train:
        yield "Images", f"{len(dataset.split.labeled):,} labeled, {len(dataset.split.unlabeled):,} unlabeled"
    training = f"{len(run.history)} epochs, {cfg.TRAIN.PRECISION}, seed {cfg.SEED}"
    if not run.is_fit:
        yield "Training", training if result else f"{training}, no result"
    for name, each in result.get("left_out", {}).items():
        yield f"Left out: {name}", f"{each['accuracy']:.1f}% right; the plain probe {each['probe_accuracy']:.1f}%"
    yield "Backbone", f"{cfg.MODEL.BACKBONE.NAME} at {' × '.join(map(str, cfg.INPUT.SIZE))} px"
    if result.get("text_encoder"):
        yield "Text encoder", result["text_encoder"]
    if run.evaluation.images.val and run.evaluation.images.test:
        yield "Held-out source images", f"{run.evaluation.held_out_scores.accuracy:.1f}% right"


def _mistakes(run: StoredRun) -> Iterator[str]:
    names, items = run.dataset.class_names, run.evaluation.items
    confidence, guesses = run.evaluation.scores.logits.softmax(1).max(1)
    wrong = [
        row for row in confidence.argsort(descending=True, stable=True).tolist() if guesses[row] != items[row].label
    ]
    for row in wrong[:_MISTAKES]:
        item = items[row]
        image = Image.fromarray(run.load([item])[0].permute(1, 2, 0).cpu().numpy())
        label, guess = html.text(names[item.label]), html.text(names[guesses[row]])
        yield html.card(image, item.path, f"{label} as <b>{guess}</b>, {confidence[row]:.0%}")
