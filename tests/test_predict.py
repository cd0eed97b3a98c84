"""From a run folder to predictions: in Python, on the command line, and exported."""

import csv
import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from support import STUDY, make_folder, refusal, run, same_weights, spawn, train

import semalign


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
        assert "is no image" in refusal(model.predict, wrong)


def test_an_earlier_epoch(images, trained):
    early, last = (semalign.load(trained, epoch=epoch).predict(images / "d/dog/0.png")[0] for epoch in (3, 6))
    assert early.probability != last.probability == semalign.load(trained).predict(early.path)[0].probability


def test_the_command_needs_only_the_run_folder_and_goes_on_past_a_bad_file(own_images, tmp_path, monkeypatch):
    train(own_images, tmp_path / "run", {"OPTIM.MAX_EPOCH": 6})
    shutil.copytree(own_images / "d/fox", tmp_path / "new")
    (tmp_path / "new/empty.jpg").touch()
    shutil.rmtree(own_images)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    ended = spawn("predict", (tmp_path / "run").rename(tmp_path / "moved"), tmp_path / "new", "--format", "jsonl")
    rows = [json.loads(line) for line in ended.stdout.splitlines()]
    assert [(list(row), row["label"]) for row in rows] == [(["path", "label", "probability"], "fox")] * 6
    assert (ended.returncode, ended.stderr.count("\n"), "empty.jpg" in ended.stderr) == (1, 1, True)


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
