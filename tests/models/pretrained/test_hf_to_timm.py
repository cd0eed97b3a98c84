"""Hugging Face backbones against transformers itself, and fine-tuning only some blocks of a backbone."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import ENGINES, config, refusal, run, same_weights, share_right, signal_in_step, train

import semalign
from semalign.inference.checkpoint import read_checkpoint
from semalign.models.pretrained.input_stats import pretrained_input_stats
from semalign.setup.build import build_backbone

SHAPE = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
VISION = SHAPE | {"intermediate_size": 41, "image_size": 32, "patch_size": 8}
BOTH = {"vision_config": VISION, "text_config": SHAPE | {"intermediate_size": 8, "vocab_size": 50000}}
MODELS = {
    "dinov2": lambda: transformers.Dinov2Model(transformers.Dinov2Config(**SHAPE, image_size=48, patch_size=8)),
    "siglip": lambda: transformers.SiglipModel(transformers.SiglipConfig(**BOTH)),
    "siglip_vision": lambda: transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**VISION)),
    "clip": lambda: transformers.CLIPModel(transformers.CLIPConfig(**BOTH)),
    "clip_vision": lambda: transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**VISION)),
    "vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**VISION)),
    "resnet": lambda: transformers.ResNetModel(transformers.ResNetConfig(depths=[2, 2, 2, 2])),
}
PREPROCESSOR = '{"size": {"shortest_edge": 40}, "do_center_crop": true, "crop_size": 32, '
PREPROCESSOR += '"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}'


def saved(kind, folder):
    torch.manual_seed(0)
    model = MODELS[kind]().eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * (kind != "resnet")
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(PREPROCESSOR)
    return model


def using(folder):
    return {"MODEL.BACKBONE.NAME": folder, "MODEL.BACKBONE.PRETRAINED": True}


@pytest.fixture(scope="module")
def dino(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "dino"
    saved("dinov2", folder)
    return folder


@pytest.mark.parametrize("size", [(32, 32), (16, 40)])
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.slow
def test_an_image_encoder_gives_transformers_features(tmp_path, kind, size):
    model = saved(kind, tmp_path)
    ours = build_backbone(config("", using(tmp_path) | {"INPUT.SIZE": size})).eval()
    pixels = 255 * torch.rand(2, 3, *size)
    encoder = getattr(model, "vision_model", model.base_model)
    output = encoder(ours.standardize(pixels), **{"interpolate_pos_encoding": True} if kind != "resnet" else {})
    expected = output.last_hidden_state[:, 0] if kind == "vit" else output.pooler_output.flatten(1)
    torch.testing.assert_close(ours(pixels), expected, rtol=1e-4, atol=1e-4)


def test_weights_in_a_bin_file_are_the_same(tmp_path):
    saved("clip", tmp_path)
    before = build_backbone(config("", using(tmp_path))).state_dict()
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    torch.testing.assert_close(build_backbone(config("", using(tmp_path))).state_dict(), before)


def test_other_kinds_and_missing_models_are_refused(tmp_path):
    transformers.SwinConfig().save_pretrained(tmp_path)
    assert "(swin) that SemAlign cannot rebuild" in refusal(build_backbone, config("", using(tmp_path)))
    (tmp_path / "config.json").unlink()
    assert "no config.json" in refusal(build_backbone, config("", using(tmp_path)))


@pytest.mark.slow
def test_a_backbone_brings_its_size_and_its_familys_optimizer(dino):
    cfg = config("", using(dino), base={})
    assert (cfg.INPUT.SIZE, cfg.INPUT.PIXEL_MEAN, cfg.INPUT.PIXEL_STD) == ((32, 32), (0.1, 0.2, 0.3), (0.4, 0.5, 0.6))
    assert config("", using("timm/efficientnet_b3"), base={}).INPUT.SIZE == (288, 288)
    for name, expected in [(dino, "adamw"), ("deit_tiny_patch16_224", "adamw"), ("resnet50", "sgd")]:
        assert expected == config("", using(name)).OPTIM.NAME
    papers = config("", using(dino) | {"OPTIM.NAME": "sgd"})
    assert (papers.OPTIM.LR, papers.OPTIM.WEIGHT_DECAY, papers.MODEL.BACKBONE.LAYER_DECAY) == (0.003, 5e-4, 1)


@pytest.mark.parametrize(("kind", "red"), [("siglip", 0.5), ("clip_vision", 0.48145466), ("dinov2", 0.485)])
def test_without_its_preprocessor_a_model_has_the_mean_of_its_kind(tmp_path, kind, red):
    saved(kind, tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    assert config("", using(tmp_path)).INPUT.PIXEL_MEAN[0] == red


@pytest.mark.parametrize(
    ("kind", "resample", "expected"),
    [
        *[(kind, None, "bicubic") for kind in ("clip", "siglip", "dinov2")],
        ("vit", None, "bilinear"),
        ("vit", 3, "bicubic"),
        ("siglip", 2, "bilinear"),
        ("dinov2", 1, "bicubic"),  # Lanczos, which is not supported
    ],
)
def test_the_interpolation_is_the_preprocessors_or_else_that_of_the_kind(tmp_path, kind, resample, expected):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"resample": resample} if resample else {}))
    assert pretrained_input_stats(str(tmp_path), "").interpolation == expected


def changed_layers(run_folder, first):
    """The tensors that training has moved, by the first words of their names."""
    last = semalign.load(run_folder).classifier.backbone.network.state_dict()
    changed = [name.split(".") for name, tensor in first.items() if not torch.equal(tensor, last[name])]
    return {".".join(words[:2]) if words[1:] and words[1].isdigit() else words[0] for words in changed}


@pytest.mark.parametrize(
    ("blocks", "expected"),
    [
        (0, set()),
        (2, {"blocks.1", "blocks.2", "norm"}),
        (-1, {"cls_token", "pos_embed", "patch_embed", "blocks.0", "blocks.1", "blocks.2", "norm"}),
    ],
)
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.slow
def test_only_the_trained_blocks_move_and_resume(images, dino, tmp_path, blocks, expected, engine):
    changes = using(dino) | {"MODEL.BACKBONE.TRAINED_BLOCKS": blocks}
    train(images, tmp_path / "whole", changes, engine=engine)
    assert changed_layers(tmp_path / "whole", build_backbone(config("", changes)).network.state_dict()) == expected
    with signal_in_step(3), pytest.raises(KeyboardInterrupt):
        train(images, tmp_path / "broken", changes, engine=engine)
    train(images, tmp_path / "broken", changes, engine=engine)
    assert same_weights(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.parametrize("trainer", ["FBCSA", "UPCSC"])
@pytest.mark.parametrize(("blocks", "expected"), [(0, set()), (1, {"layer4.0"})])
@pytest.mark.slow
def test_frozen_batch_norm_keeps_its_statistics(images, tmp_path, trainer, blocks, expected):
    changes = {"TRAINER.NAME": trainer, "MODEL.BACKBONE.TRAINED_BLOCKS": blocks}
    train(images, tmp_path, changes)
    torch.manual_seed(1)
    assert changed_layers(tmp_path, build_backbone(config("", changes)).network.state_dict()) == expected


def test_layer_decay_scales_each_blocks_learning_rate(images, dino, tmp_path):
    """Adam's first step moves a weight by the learning rate itself."""
    changes = using(dino) | {"TRAINER.NAME": "ERM", "TRAIN.MAX_STEPS": 1, "OPTIM.WEIGHT_DECAY": 0}
    train(images, tmp_path, changes | {"OPTIM.LR": 0.01, "MODEL.BACKBONE.LAYER_DECAY": 0.5})
    first, last = build_backbone(config("", changes)).state_dict(), read_checkpoint(tmp_path)["weights"]
    layers = ["patch_embed.proj", "blocks.0.mlp.fc1", "blocks.1.mlp.fc1", "blocks.2.mlp.fc1", "norm"]
    moves = [(last[f"backbone.network.{name}.bias"] - first[f"network.{name}.bias"]).abs().max() for name in layers]
    assert moves == pytest.approx([0.00125, 0.0025, 0.005, 0.01, 0.01], rel=1e-3)


@pytest.mark.slow
def test_an_image_encoder_predicts_and_exports_without_its_pretrained_files(images, tmp_path):
    import onnxruntime

    saved("siglip", tmp_path / "siglip")
    result = train(images, tmp_path / "run", using(tmp_path / "siglip"))
    (tmp_path / "siglip").rename(tmp_path / "gone")
    assert result["backbone"] == "siglip"
    for ending in ("safetensors", "onnx"):
        run("export", tmp_path / "run", "--output", tmp_path / f"model.{ending}")
    run("visualize", tmp_path / "run")
    exported = semalign.load(tmp_path / "model.safetensors")
    assert share_right(exported, images / "d") == share_right(semalign.load(tmp_path / "run"), images / "d")
    assert share_right(exported, images / "d") == result["accuracy"]
    pixels = torch.rand(3, 3, 16, 16)
    logits = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["logits"], {"images": pixels.numpy()})[0]
    np.testing.assert_allclose(logits, exported.classifier(255 * pixels).detach(), atol=1e-3)


@pytest.mark.parametrize("spelled_out", [False, True])
@pytest.mark.slow
def test_a_run_is_held_to_its_local_backbones_content(images, tmp_path, spelled_out):
    changes = using(tmp_path / "model")
    if spelled_out:  # all else that would follow from the backbone
        changes |= {"INPUT.PIXEL_MEAN": [0.5] * 3, "INPUT.PIXEL_STD": [0.5] * 3, "MODEL.BACKBONE.LAYER_DECAY": 1}
        changes |= {"OPTIM.NAME": "adamw", "OPTIM.LR": 1e-4, "OPTIM.WEIGHT_DECAY": 0}
    saved("dinov2", tmp_path / "model")
    train(images, tmp_path / "run", changes)
    saved("vit", tmp_path / "model")
    assert "MODEL.BACKBONE.WEIGHTS was" in refusal(train, images, tmp_path / "run", changes)
