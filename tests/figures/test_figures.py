from html.parser import HTMLParser
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib import font_manager
from PIL import Image
from sklearn.metrics import calinski_harabasz_score
from support import TINY, make_folder, pairs, quick_fit, refusal, run, train
from torch.nn import functional as F

from semalign.figures.canvas import figure_text, fonts_for_names
from semalign.figures.image_grids import grad_cam
from semalign.figures.plots import fisher_ratio
from semalign.models.backbone import Backbone, BackboneSpec
from semalign.models.classifier import Classifier
from semalign.models.heads import Readout

pytestmark = pytest.mark.slow

FIGURES = {"curves", "augmentations", "tsne", "prototypes", "gradcam", "confusion"}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_fisher_ratio_against_scikit_learn():
    features, labels = torch.randn(50, 4, generator=torch.Generator().manual_seed(0)), 2 * (torch.arange(50) % 3)
    assert fisher_ratio(features, labels) == pytest.approx(calinski_harabasz_score(features, labels) * 2 / 47, rel=1e-5)


def untrained(name, side):
    torch.manual_seed(0)
    backbone = Backbone(BackboneSpec(name, (side, side), (0.5,) * 3, (0.25,) * 3))
    return Classifier(backbone, Readout(torch.randn(3, backbone.width)), "abc").eval()


@pytest.mark.parametrize("is_cosine", [False, True])
def test_on_a_resnet_grad_cam_is_the_class_activation_map(is_cosine):
    classifier, pixels = untrained("test_resnet", 96), 255 * torch.rand(2, 3, 96, 96)
    classifier.unit_features = is_cosine
    heat, predictions = grad_cam(classifier, pixels)
    maps = classifier.backbone.network.forward_features(classifier.backbone.standardize(pixels))
    expected = F.interpolate(
        torch.einsum("nchw,nc->nhw", maps, classifier.weight[predictions]).relu()[:, None], 96, mode="bilinear"
    )
    assert torch.equal(predictions, classifier(pixels).argmax(1))
    assert torch.allclose(heat, (expected / expected.amax((2, 3), keepdim=True))[:, 0], atol=1e-4)


def test_grad_cam_of_a_vision_transformer_varies_over_the_image():
    heat, _ = grad_cam(untrained("test_vit", 64), 255 * torch.rand(1, 3, 64, 64))
    assert (heat.shape, heat.max(), heat.min() < 0.5) == ((1, 64, 64), 1, True)


def test_the_page_stands_alone_and_names_stay_text(tmp_path):
    names = ["<i>x", "$\\bad{$", "_a&amp;b%"]
    root = make_folder(tmp_path / "images", classes=names)
    (root / "d" / names[0] / "0.png").rename(root / "d" / names[1] / '"><script>.png')  # a mistake to show
    train(root, tmp_path / "run", {"LABEL": "<script>$title", "OPTIM.MAX_EPOCH": 6})
    root.rename(tmp_path / "moved")
    assert "--root" in refusal(run, "visualize", tmp_path / "run")
    run("visualize", tmp_path / "run", "--root", tmp_path / "moved")
    assert {path.stem for path in (tmp_path / "run/figures").glob("*.png")} == FIGURES
    page = Page(tmp_path / "run/figures/index.html")
    assert all(name in page.text for name in [*names, "<script>$title", '"><script>.png'])
    assert not {"script", "i", "link"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    assert len(sources) > len(FIGURES)
    assert all(source.startswith("data:image/png") for source in sources)


def test_review_pages_escape_markup_and_spell_out_control_characters(tmp_path):
    names = ["<i>x", "{{ 7 * 7 }}", "a&amp;b"]
    root = make_folder(tmp_path / "images", "ab", names, unlabeled=3)
    (root / "a" / names[0] / "0.png").rename(root / "a" / names[1] / '"><script>\x1b.png')  # a label error
    (root / "a/unlabeled/0.png").rename(root / 'a/unlabeled/"><script>\x1b.png')
    quick_fit(root, tmp_path / "run", settings={"DATASET.VAL_PERCENT": 0})
    for command, file in [("suggest", "suggestions.html"), ("audit", "audit.html")]:
        run(command, tmp_path / "run")
        page = Page(tmp_path / "run" / file)
        assert all(name in page.text for name in [*names, '"><script>\\x1b.png']) and "\x1b" not in page.text
        assert not {"script", "i"} & {tag for tag, _ in page.tags}
        assert any(attributes["alt"].endswith('"><script>\\x1b.png') for tag, attributes in page.tags if tag == "img")


def test_several_runs_even_with_nothing_to_evaluate_on(images, tmp_path):
    train(images, tmp_path / "erm", {"TRAINER.NAME": "ERM"})
    train(images, tmp_path / "untested", {"TRAINER.NAME": "FixMatch", "DATASET.VAL_PERCENT": 0}, base=TINY)
    run("visualize", tmp_path / "erm", tmp_path / "untested", "--output-dir", tmp_path / "figures")
    drawn = {name: {path.stem for path in (tmp_path / "figures" / name).glob("*.png")} for name in ("", "run1", "run2")}
    assert drawn == {"": {"curves", "tsne"}, "run1": FIGURES - {"prototypes"}, "run2": {"curves", "augmentations"}}


def test_the_demo_draws_each_digit_once_and_ends_with_its_page(tmp_path, said):
    run("demo", "--output-dir", tmp_path, *pairs(TINY | {"TRAIN.MAX_STEPS": 2}))
    assert said().splitlines()[-1].startswith("Accuracy on stitch")
    files = list(tmp_path.glob("images/*/*/*.png"))
    assert len({path.name for path in files}) == len(files) == 1797
    assert np.asarray(Image.open(files[0])).std() > 10
    assert (tmp_path / "run/figures/index.html").exists()


@pytest.mark.filterwarnings("error:Glyph")
def test_names_that_no_font_has_are_numbers_that_the_page_explains(tmp_path, monkeypatch):
    monkeypatch.setattr(font_manager, "findSystemFonts", list)
    root = make_folder(tmp_path / "images", ["a", "b", "c", "d", "鹅"], ["猫", "鸭", "fox"])
    train(root, tmp_path / "run", {"DATASET.NUM_LABELED": 24})
    run("visualize", tmp_path / "run")
    assert "#1猫#2鸭#3鹅" in "".join(Page(tmp_path / "run/figures/index.html").text.split())


def test_an_installed_font_that_has_the_characters_is_used(monkeypatch):
    stix = Path(matplotlib.get_data_path(), "fonts/ttf/STIXGeneral.ttf")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [str(stix)])
    with fonts_for_names(["の", "猫", "cat"]) as placeholders:
        assert (placeholders, figure_text("の"), figure_text("猫")) == ({"猫": "#1"}, "の", "#1")
        assert matplotlib.rcParams["font.family"][-1] == "STIXGeneral"
    assert "STIXGeneral" not in matplotlib.rcParams["font.family"]
