"""What earlier releases stored must still open. Never rewrite a fixture; add a folder for each new format."""

import json
import lzma
import shutil

import pytest
import torch
from support import FIXTURES, config, refusal, run, train

import semalign
from semalign.data.registry import read_dataset
from semalign.inference.checkpoint import read_checkpoint
from semalign.models.text_encoder import class_embeddings
from semalign.runs.sweep_plan import read_plan

RUN = "sweep/run"
SETTINGS = {"TRAINER.SEMALIGN.BANK_SIZE": 2}


@pytest.fixture
def stored(tmp_path):
    """A sweep of one finished run, and its export. Its weights were cut down to their signs, to compress well."""
    folder = shutil.copytree(FIXTURES / "format1", tmp_path / "stored")
    for packed in folder.rglob("*.xz"):
        packed.with_suffix("").write_bytes(lzma.decompress(packed.read_bytes()))
    return folder


@pytest.mark.parametrize("model", [RUN, "model.safetensors"])
def test_a_stored_model_predicts_what_it_did(stored, images, model):
    (prediction,) = semalign.load(stored / model).predict(images / "d/dog/0.png")
    assert prediction.probabilities == pytest.approx(json.loads((stored / "prediction.json").read_text()), abs=1e-4)


@pytest.mark.slow
def test_a_stored_run_resumes_with_all_its_state(stored, images):
    before = read_checkpoint(stored / RUN)
    shutil.move(stored / RUN / "result.json", stored)
    result = train(images, stored / RUN, SETTINGS)
    after = read_checkpoint(stored / RUN)
    assert (before["epoch"], after["epoch"], result["history"][0]) == (1, 2, before["history"][0])
    assert torch.equal(after["method"]["prototypes.embeddings"], before["method"]["prototypes.embeddings"])


@pytest.mark.slow
def test_a_key_that_is_newer_than_a_stored_run_counts_as_its_default(stored, images):
    file, key = stored / RUN / "run.json", "TRAINER.SEMALIGN.K_PER_DOMAIN"
    older = json.loads(file.read_text())
    del older["identity"][key]
    file.write_text(json.dumps(older))
    assert "K_PER_DOMAIN was False, now True" in refusal(train, images, stored / RUN, SETTINGS | {key: True})
    assert train(images, stored / RUN, SETTINGS) == json.loads((stored / RUN / "result.json").read_text())


def test_a_stored_run_is_evaluated_and_its_sweep_reported(stored, images, said):
    accuracy = json.loads((stored / RUN / "result.json").read_text())["accuracy"]
    run("report", stored / "sweep")
    assert f"{accuracy:.1f} (1/2)" in said()
    run("train", "--engine", "builtin", "--eval-only", "--model-dir", stored / RUN, "--root", images)
    assert "* total: 18" in said()


def test_a_stored_split_is_read(stored, images):
    rows = json.loads((stored / RUN / "split.json").read_text())
    rows["train_x"].reverse()  # not what a fresh draw would give
    (stored / "d_nlab18_seed1.json").write_text(json.dumps(rows))
    split = read_dataset(config(images, {"DATASET.SPLIT_DIR": stored})).split
    assert [list(item) for item in split.labeled] == rows["train_x"]


def test_stored_text_embeddings_are_read(stored, monkeypatch):
    monkeypatch.setenv("SEMALIGN_CACHE", str(stored / "cache"))
    assert class_embeddings("an/encoder", {"cat": ["a cat"], "dog": ["a dog"]}).tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("kind", ["run folder", "checkpoint", "result", "split", "sweep", "export"])
def test_a_file_from_a_newer_release_is_refused(stored, images, kind):
    folder, split = stored / RUN, shutil.copy(stored / RUN / "split.json", stored / "d_nlab18_seed1.json")
    path, opener = {
        "run folder": (folder / "run.json", lambda: train(images, folder, SETTINGS)),
        "checkpoint": (folder / "checkpoint.pt", lambda: semalign.load(folder)),
        "result": (folder / "result.json", lambda: run("report", folder)),
        "split": (split, lambda: read_dataset(config(images, {"DATASET.SPLIT_DIR": stored}))),
        "sweep": (stored / "sweep/sweep.json", lambda: read_plan(stored / "sweep")),
        "export": (stored / "model.safetensors", lambda: semalign.load(stored / "model.safetensors")),
    }[kind]
    if kind == "checkpoint":
        torch.save(read_checkpoint(folder) | {"format": 9}, path)
    else:
        path.write_bytes(path.read_bytes().replace(b'": 1,', b'": 9,', 1))
    assert f"{kind} format 9, from a newer SemAlign" in refusal(opener)
