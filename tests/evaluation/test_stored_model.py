"""`semalign evaluate` and `train --eval-only` score a run folder or an export through one class."""

import shutil

import pytest
import torch
from support import ENGINES, evaluate, make_folder, refusal, run, scores, train, write_table

from semalign.evaluation.stored_model import StoredModel

pytestmark = pytest.mark.slow


def table_of(root, path, pattern="*/*/*.png", swap=None):
    """Write a table of the images below `root`, labeled by their folders, with the class names in `swap` replaced."""
    files = sorted(root.glob(pattern))
    rows = [(file.relative_to(root), (swap or {}).get(file.parent.name, file.parent.name)) for file in files]
    return write_table(path, rows)


def test_a_run_and_its_exports_give_the_same_logits(trained, tmp_path):
    folder, new = shutil.copytree(trained, tmp_path / "run"), make_folder(tmp_path / "new", "x", seed=1)
    run("export", folder)
    alone = shutil.copy(folder / "model.safetensors", tmp_path / "model.safetensors")
    given = {"DATASET.NAME": "SSDGFolder", "DATASET.ROOT": str(new), "USE_CUDA": False}
    models = [StoredModel(path, given) for path in (folder, folder / "model.safetensors", alone)]
    assert all(torch.equal(each.evaluation.scores.logits, models[0].evaluation.scores.logits) for each in models)
    assert [each.evaluation.images.overlap_unknown for each in models] == [False, False, True]
    assert [each.checkpoint.get("epoch") for each in models] == [6, 6, None]
    assert "holds one model" in refusal(StoredModel, alone, given, epoch=3)
    assert "is not a run folder" in refusal(evaluate, alone)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("trained_on_table", [False, True])
def test_eval_only_takes_a_table_with_layout_auto(own_images, tmp_path, said, trained_on_table, engine):
    changes = {"OPTIM.MAX_EPOCH": 6}
    if trained_on_table:
        rows = [(file.relative_to(own_images), *file.parts[-2:-4:-1]) for file in sorted(own_images.glob("?/*/*"))]
        changes["DATASET.TABLE"] = write_table(own_images / "mine.csv", rows, "scan,finding,site")
        changes["DATASET.COLUMNS"] = "[scan,finding,site]"
    train(own_images, tmp_path / "run", changes)
    new = make_folder(tmp_path / "new", "x", seed=1)
    swapped = {"cat": "dog", "dog": "cat"}
    cases = [
        (new, table_of(new, new / "labels.csv", swap=swapped), ["--root", new]),
        (own_images, table_of(own_images, tmp_path / "target.csv", "d/*/*.png", swapped), []),
    ]
    for root, table, flags in cases:
        summary = scores(tmp_path / "run", root, "--table", table)
        assert (summary["total"], round(summary["accuracy"])) == (18, 33)
        said()
        evaluate(tmp_path / "run", *flags, "DATASET.TABLE", table, "DATASET.LAYOUT", "auto", engine=engine)
        assert "* total: 18\n* correct: 6\n" in said()


def test_evaluate_prints_each_class_and_the_confusions(trained, tmp_path, said):
    new = make_folder(tmp_path / "new", "x", seed=1)
    run("evaluate", trained, table_of(new, new / "labels.csv", swap={"dog": "cat"}))
    printed = " ".join(said().split())
    assert "Accuracy: 66.7%" in printed
    assert "Class Images Accuracy" in printed and "cat 12 50.0%" in printed
    assert "True class Predicted as Images" in printed and "cat dog 6" in printed


def test_evaluate_refuses_a_flag_that_does_not_suit_its_images(images, trained, tmp_path):
    table = table_of(images, tmp_path / "labels.csv")
    assert "Leave out --table" in refusal(run, "evaluate", trained, table, "--table", table)
    assert "Leave out --root" in refusal(run, "evaluate", trained, images, "--root", images)
    assert "There is no folder or table" in refusal(run, "evaluate", trained, tmp_path / "typo")
