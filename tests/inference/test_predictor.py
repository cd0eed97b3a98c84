"""From a run folder to predictions: in Python, on the command line, and exported."""

import csv
import itertools
import json
import re
import shutil

import imagecodecs
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from support import REPOSITORY, STUDY, make_folder, refusal, run, same_weights, spawn, train

import semalign
from semalign.models.classifier import Classifier


@pytest.mark.slow
def test_train_from_python_is_the_command(images, trained, tmp_path):
    model = semalign.train(images, tmp_path, target_domains=["d"], settings=STUDY | {"OPTIM.MAX_EPOCH": 6})
    assert same_weights(tmp_path, trained)
    assert (model.class_names, model.result["accuracy"]) == (["cat", "dog", "fox"], 100)


def test_paths_folders_images_and_arrays(images, trained):
    model, path = semalign.load(trained), images / "d/dog/0.png"
    array = np.asarray(Image.open(path))
    predictions = model.predict([path, str(path), Image.open(path), array, array[None]])
    assert [each.path for each in predictions] == [path, path, None, None, None]
    assert {each.label for each in predictions} == {"dog"}
    assert predictions[0].probability == max(predictions[0].probabilities.values())
    assert sum(predictions[0].probabilities.values()) == pytest.approx(1)
    assert [each.label for each in model.predict(images / "d")] == ["cat"] * 6 + ["dog"] * 6 + ["fox"] * 6
    assert model.predict([]) == []
    for wrong in (array / 255, torch.zeros(3, 8, 8), b"bytes", 7):
        assert "is not an image" in refusal(model.predict, wrong)


def test_an_earlier_epoch(images, trained):
    early, last = (semalign.load(trained, epoch=epoch).predict(images / "d/dog/0.png")[0] for epoch in (3, 6))
    assert early.probability != last.probability == semalign.load(trained).predict(early.path)[0].probability


@pytest.mark.slow
def test_the_command_needs_only_the_run_folder_and_goes_on_past_a_bad_file(own_images, tmp_path, monkeypatch):
    train(own_images, tmp_path / "run", {"OPTIM.MAX_EPOCH": 6})
    shutil.copytree(own_images / "d/fox", tmp_path / "new")
    (tmp_path / "new/empty.jpg").touch()
    shutil.rmtree(own_images)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    ended = spawn("predict", (tmp_path / "run").rename(tmp_path / "moved"), tmp_path / "new", "--format", "jsonl")
    rows = [json.loads(line) for line in ended.stdout.splitlines()]
    assert [(row["label"], row["unsure"]) for row in rows] == [("fox", None)] * 6
    assert list(rows[0]) == ["path", "label", "probability", "unsure"]
    assert (ended.returncode, ended.stderr.count("\n"), "empty.jpg" in ended.stderr) == (1, 1, True)


@pytest.mark.slow
def test_top_k_and_names_that_stay_text(tmp_path, said):
    root = make_folder(tmp_path / "images", classes=["=1+1", 'a,"b"', "007"])
    train(root, tmp_path / "run")
    said()
    run("predict", tmp_path / "run", root / "d/007/0.png", "--top-k", 9, "--format", "csv")
    rows = list(csv.DictReader(said().splitlines()))
    assert {row["label"] for row in rows} == {"'=1+1", 'a,"b"', "007"}
    assert [row["probability"] for row in rows] == sorted((row["probability"] for row in rows), key=float, reverse=True)
    run("predict", tmp_path / "run", root / "d/007/0.png", "--top-k", 3)
    assert " 007 " in said()


def test_safetensors_stands_alone(images, trained, tmp_path):
    run("export", trained, "--output", tmp_path / "model.safetensors")
    assert semalign.load(tmp_path / "model.safetensors").predict(images / "d") == semalign.load(trained).predict(
        images / "d"
    )
    assert "must end in" in refusal(run, "export", trained, "--output", trained / "checkpoint.pt")


@pytest.mark.parametrize(("trainer", "backbone"), [("SemAlign", "test_resnet"), ("FixMatch", "test_vit")])
@pytest.mark.slow
def test_onnxruntime_gives_torchs_predictions_at_any_batch_size(images, tmp_path, trainer, backbone):
    train(images, tmp_path, {"TRAINER.NAME": trainer, "MODEL.BACKBONE.NAME": backbone, "INPUT.SIZE": 32})
    run("export", tmp_path, "--format", "onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    names = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])
    for count in (1, 5):
        pixels = np.random.default_rng(count).integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
        (probabilities,) = session.run(["probabilities"], {"images": pixels.transpose(0, 3, 1, 2) / np.float32(255)})
        expected = [[each.probabilities[name] for name in names] for each in semalign.load(tmp_path).predict(pixels)]
        assert np.allclose(probabilities, expected, atol=1e-4)
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize(
    "shape", [(5000,), (1, 5000), (5000, 1), (8, 768), (600, 768), (400, 3), (8, 400, 3), (3, 20, 20)]
)
def test_a_files_bytes_or_a_flattened_batch_is_refused(trained, shape):
    assert "RGB arrays" in refusal(semalign.load(trained).predict, np.zeros(shape, np.uint8))


def test_grey_and_oblong_arrays_are_images(trained):
    arrays = [np.zeros(shape, np.uint8) for shape in [(20, 20), (480, 640), (16, 48, 3), (20, 500, 3), (9, 9, 4)]]
    assert len(semalign.load(trained).predict(arrays)) == 5


@pytest.mark.parametrize(("style", "header"), [("table", 2), ("csv", 1), ("jsonl", 0)])
def test_rows_appear_as_they_are_made(images, trained, monkeypatch, said, style, header):
    logits_of, batches = Classifier.logits_of, itertools.count()

    def stop_in_the_second_batch(self, features):
        if next(batches):
            raise KeyboardInterrupt
        return logits_of(self, features)

    monkeypatch.setattr(Classifier, "logits_of", stop_in_the_second_batch)
    with pytest.raises(KeyboardInterrupt):
        run("predict", trained, images, "--format", style)
    assert len(said().splitlines()) == header + 64


def test_a_bad_argument_is_refused_before_any_row(images, trained, tmp_path, said):
    assert "There are no images in" in refusal(run, "predict", trained, images, tmp_path)
    assert "There is no file or folder" in refusal(run, "predict", trained, images, tmp_path / "typo")
    assert said() == ""


def save_in_awkward_formats(image, folder):
    exif, pixels = Image.Exif(), np.asarray(image)
    exif[0x0112] = 6
    image.resize((50, 21)).save(folder / "oblong.jpg")
    image.resize((31, 20)).rotate(90, expand=True).save(folder / "rotated.jpg", exif=exif)
    image.convert("L").rotate(90).save(folder / "rotated.tif", exif=exif)
    Image.fromarray(np.dstack([pixels, pixels[..., 0]])).save(folder / "transparent.png")
    image.convert("P").save(folder / "palette.gif", transparency=image.convert("P").getpixel((0, 0)))
    image.convert("L").save(folder / "profile.png", icc_profile=imagecodecs.cms_profile("gray", gamma=1.0))
    image.convert("L").save(folder / "profile_for_colour.jpg", icc_profile=imagecodecs.cms_profile("srgb"))
    image.save(folder / "damaged_profile.jpg", icc_profile=b"no profile")
    Image.fromarray(257 * pixels[..., 0].astype(np.uint16)).save(folder / "grey16.png")
    Image.fromarray(pixels[..., 0] / np.float32(255)).save(folder / "float.tif")
    (folder / "colour16.png").write_bytes(imagecodecs.png_encode(257 * pixels.astype(np.uint16)))
    for ending in ("webp", "bmp", "ppm", "avif", "jp2"):
        image.save(folder / f"plain.{ending}")
    return sorted(folder.iterdir())


@pytest.mark.parametrize("changes", [{}, {"INPUT.FIT": "crop", "INPUT.VALUE_RANGE": (0, 65535)}])
@pytest.mark.slow
def test_the_guides_onnx_recipe_gives_predicts_probabilities(images, tmp_path, monkeypatch, changes):
    monkeypatch.chdir(tmp_path)
    train(images, tmp_path / "output/run", changes | {"INPUT.SIZE": (16, 24)})
    run("export", "output/run", "--format", "onnx")
    guide = (REPOSITORY / "docs/your-own-images.md").read_text("utf-8")
    recipe = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)[-1]
    assert "semalign" not in recipe
    (tmp_path / "new").mkdir()
    for prediction in semalign.load("output/run").predict(
        save_in_awkward_formats(Image.open(images / "d/dog/0.png"), tmp_path / "new")
    ):
        shutil.copy(prediction.path, "one_more.jpg")
        exec(recipe, names := {})
        expected = [prediction.probabilities[name] for name in names["names"]]
        assert np.allclose(names["probabilities"], expected, atol=1e-4), prediction.path
