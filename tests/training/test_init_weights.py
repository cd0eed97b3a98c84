"""MODEL.INIT_WEIGHTS: training on from an earlier model."""

import shutil

import pytest
import torch
from support import ENGINES, OWN, copy, evaluate, make_folder, refusal, run, same_weights, signal_in_step, train

import semalign

pytestmark = pytest.mark.slow

STILL = {"TRAIN.MAX_STEPS": 1, "OPTIM.LR": 0, "MODEL.BACKBONE.TRAINED_BLOCKS": 0}
STILL |= {"TRAINER.SEMALIGN.C_OPTIM.LR": 0, "TRAINER.ERM.C_OPTIM.LR": 0}
# No backbone and no size: those are the earlier model's.
NEW = {key: value for key, value in OWN.items() if not key.startswith(("MODEL.", "INPUT.SIZE"))}
NEW |= {"DATASET.TARGET_DOMAINS": "d", "OPTIM.MAX_EPOCH": 1}


def logits(folder, classes):
    classifier = semalign.load(folder).classifier
    pixels = torch.randint(256, (5, 3, 16, 16), generator=torch.Generator().manual_seed(0))
    return classifier(pixels)[:, [classifier.class_names.index(name) for name in classes]]


@pytest.mark.parametrize("trainer", ["ERM", "SemAlign"])
@pytest.mark.parametrize("source", ["first", "first/checkpoint.pt", "model.safetensors"])
def test_shared_classes_start_where_they_ended(images, tmp_path, trainer, source):
    train(images, tmp_path / "first", {"TRAINER.NAME": trainer})
    run("export", tmp_path / "first", "--output", tmp_path / "model.safetensors")
    others = make_folder(tmp_path / "others", classes=("ant", "bee", "cat", "fox"), seed=1)
    changes = STILL | {"TRAINER.NAME": trainer, "MODEL.INIT_WEIGHTS": tmp_path / source}
    result = train(others, tmp_path / "second", changes, base=NEW)
    assert (result["classes"], result["backbone"]) == (["ant", "bee", "cat", "fox"], "test_resnet")
    assert "sha256:" in result["weights"]
    torch.testing.assert_close(*(logits(tmp_path / name, ["cat", "fox"]) for name in ("first", "second")))


def test_a_cosine_head_does_not_initialise_a_linear_one(images, trained, tmp_path, said):
    train(images, tmp_path, {"TRAINER.NAME": "ERM", "MODEL.INIT_WEIGHTS": trained})
    assert "for 0 of 3 classes" in said()


@pytest.mark.parametrize("engine", ENGINES)
def test_such_a_run_resumes_though_the_earlier_log_has_grown(images, trained, tmp_path, engine):
    first = shutil.copytree(trained, tmp_path / "first")
    changes = {"MODEL.INIT_WEIGHTS": first}
    train(images, tmp_path / "whole", changes, engine=engine)
    with signal_in_step(1), pytest.raises(KeyboardInterrupt):
        train(images, tmp_path / "broken", changes, engine=engine)
    (first / "log.txt").write_text("more")
    train(images, tmp_path / "broken", changes, engine=engine)
    assert same_weights(tmp_path / "whole", tmp_path / "broken")


def test_a_transformer_continues_at_another_input_size(images, tmp_path):
    train(images, tmp_path / "first", {"MODEL.BACKBONE.NAME": "test_vit", "INPUT.SIZE": 32})
    train(images, tmp_path / "second", STILL | {"MODEL.INIT_WEIGHTS": tmp_path / "first", "INPUT.SIZE": 48}, base=NEW)
    first, second = (semalign.load(tmp_path / name).classifier.backbone.network for name in ("first", "second"))
    assert (first.pos_embed.shape[1], second.pos_embed.shape[1]) == (5, 10)
    torch.testing.assert_close(first.blocks.state_dict(), second.blocks.state_dict())


def test_what_an_earlier_model_trained_on_is_never_scored(images, trained, tmp_path, said):
    """`trained` had a, b and c as its sources."""
    on_c = {"MODEL.INIT_WEIGHTS": trained, "DATASET.TARGET_DOMAINS": "c"}
    assert "nothing is left to score" in refusal(train, images, tmp_path / "refused", on_c)

    others = make_folder(tmp_path / "others", seed=1)
    for number in range(4):
        copy(images, f"a/cat/{number}.png", others / f"d/cat/old{number}.png")
    for start, name in [(trained, "second"), (tmp_path / "second", "third")]:
        result = train(others, tmp_path / name, {"MODEL.INIT_WEIGHTS": start}, base=NEW)
        assert result["evaluated_on"] == "d, less 4 that the model trained on"
        assert (result["scored_on"]["images"], result["copies"]["not_scored"]) == (18, 4)
    said()
    evaluate(tmp_path / "third")
    assert "* total: 18" in said()
    assert "trained on every image of b" in refusal(
        evaluate, tmp_path / "third", "--root", images, "--target-domains", "b"
    )


def test_held_out_images_that_an_earlier_model_trained_on_are_not_scored(images, trained, tmp_path):
    assert train(images, tmp_path, {"MODEL.INIT_WEIGHTS": trained}, base=NEW)["val_accuracy"] is None


def test_an_export_cannot_tell_what_it_was_trained_on(images, trained, tmp_path, said):
    run("export", trained, "--output", tmp_path / "model.safetensors")
    train(images, tmp_path / "run", {"MODEL.INIT_WEIGHTS": tmp_path / "model.safetensors"})
    assert "the scores may include such images" in said()


def test_refusals(images, trained, tmp_path):
    def refused(changes):
        return refusal(train, images, tmp_path / "run", {"MODEL.INIT_WEIGHTS": trained} | changes)

    assert "Add --backbone test_resnet" in refused({"MODEL.BACKBONE.NAME": "resnet18"})
    assert "Leave out one" in refused({"MODEL.BACKBONE.WEIGHTS": "resnet18", "MODEL.BACKBONE.PRETRAINED": True})
    assert "is not a checkpoint or an export" in refused({"MODEL.INIT_WEIGHTS": tmp_path})
    torch.save({"conv1.weight": torch.zeros(1)}, tmp_path / "plain.pt")
    assert "plain.pt" in refused({"MODEL.INIT_WEIGHTS": tmp_path / "plain.pt"})
    assert not (tmp_path / "run").exists()
