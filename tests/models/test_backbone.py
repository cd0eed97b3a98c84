import json

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from support import config, refusal, spawn, train, train_arguments

import semalign
from semalign.models.pretrained.input_stats import pretrained_input_stats
from semalign.models.timm_networks import create_network
from semalign.setup.build import build_backbone

PRETRAINED = {"MODEL.BACKBONE.NAME": "resnet18", "MODEL.BACKBONE.PRETRAINED": True}


@pytest.mark.slow
def test_a_hugging_face_resnet_gives_its_own_features(tmp_path):
    from transformers import ResNetConfig, ResNetForImageClassification

    shape = ResNetConfig(depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], layer_type="basic")
    theirs = ResNetForImageClassification(shape).eval()
    theirs.save_pretrained(tmp_path)
    ours = build_backbone(config("", PRETRAINED | {"MODEL.BACKBONE.WEIGHTS": tmp_path})).eval()
    pixels = 255 * torch.rand(2, 3, 32, 32)
    expected = theirs.resnet(ours.standardize(pixels)).pooler_output.flatten(1)
    assert torch.allclose(ours(pixels), expected, rtol=1e-3, atol=1e-3)
    changes = PRETRAINED | {"MODEL.BACKBONE.WEIGHTS": tmp_path, "MODEL.BACKBONE.NAME": "resnet10t"}
    assert "do not fit resnet10t" in refusal(build_backbone, config("", changes))


def test_missing_and_unexpected_tensors_are_counted_and_named(tmp_path):
    tensors = create_network("test_resnet", (16, 16)).state_dict()
    tensors["one"], tensors["two"] = tensors.pop("bn1.bias"), torch.zeros(1)
    save_file(tensors, tmp_path / "model.safetensors")
    changes = {"MODEL.BACKBONE.PRETRAINED": True, "MODEL.BACKBONE.WEIGHTS": tmp_path / "model.safetensors"}
    message = refusal(build_backbone, config("", changes))
    assert "1 missing tensor (bn1.bias) and 2 unexpected tensors (one, two)" in message


@pytest.mark.slow
def test_without_the_network_the_model_and_the_key_are_named(images, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    ended = spawn("train", *train_arguments(images, tmp_path / "run", PRETRAINED))
    assert (ended.returncode, len(ended.stderr.splitlines())) == (1, 2)
    assert "microsoft/resnet-18" in ended.stderr
    assert "MODEL.BACKBONE.WEIGHTS" in ended.stderr
    assert not (tmp_path / "run").exists()


def test_a_misspelt_backbone():
    assert "Did you mean 'resnet18'?" in refusal(build_backbone, config("", {"MODEL.BACKBONE.NAME": "restnet18"}))


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "mobilenetv3_small_050"])
@pytest.mark.parametrize("trainer", ["SemAlign", "FBCSA"])
@pytest.mark.slow
def test_any_timm_backbone_with_text_of_another_width(images, tmp_path, name, trainer):
    np.save(tmp_path / "text.npy", np.eye(3, 10))
    changes = {"MODEL.BACKBONE.NAME": name, "INPUT.SIZE": 32, "TRAIN.MAX_STEPS": 2, "TRAINER.NAME": trainer}
    changes |= {"TRAINER.SEMALIGN.PROTOTYPES": "text", "TRAINER.SEMALIGN.TEXT_ENCODER": tmp_path / "text.npy"}
    result = train(images, tmp_path / "run", changes)
    predictions = semalign.load(tmp_path / "run").predict(images / "d")
    assert 100 * sum(each.label == each.path.parent.name for each in predictions) / 18 == result["accuracy"]


def normalization(changes):
    images = config("", {"MODEL.BACKBONE.PRETRAINED": True} | changes).INPUT
    return images.PIXEL_MEAN, images.PIXEL_STD


@pytest.mark.slow
def test_a_backbone_brings_its_own_mean_and_deviation(images, tmp_path):
    halves, imagenets = (0.5, 0.5, 0.5), ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    assert normalization({"MODEL.BACKBONE.NAME": "resnet18"}) == imagenets
    assert normalization({"MODEL.BACKBONE.NAME": "vit_base_patch16_siglip_224"}) == (halves, halves)
    assert normalization({"MODEL.BACKBONE.NAME": "test_vit", "INPUT.PIXEL_STD": (1, 1, 1)}) == (halves, (1, 1, 1))
    tagged = {"MODEL.BACKBONE.NAME": "vit_small_patch16_224", "MODEL.BACKBONE.WEIGHTS": "vit_small_patch16_224.dino"}
    assert normalization(tagged) == imagenets

    save_file(create_network("test_vit", (32, 32)).state_dict(), tmp_path / "model.safetensors")
    from_a_file = {"MODEL.BACKBONE.NAME": "test_vit", "MODEL.BACKBONE.WEIGHTS": tmp_path / "model.safetensors"}
    train(images, tmp_path / "run", from_a_file | {"MODEL.BACKBONE.PRETRAINED": True, "INPUT.SIZE": 32})
    assert tuple(semalign.load(tmp_path / "run").classifier.backbone.spec.mean) == halves
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": {"mean": [0, 0, 0], "std": [1, 1, 1]}}))
    assert normalization(from_a_file) == ((0, 0, 0), (1, 1, 1))


@pytest.mark.parametrize(
    ("name", "weights", "expected"),
    [
        ("resnet18", "", "bilinear"),
        ("resnet18", "microsoft/resnet-18", "bilinear"),
        ("resnet18", "resnet18.a1_in1k", "bicubic"),
        ("resnet50.tv_in1k", "", "bilinear"),
        ("vit_base_patch16_clip_224", "", "bicubic"),
    ],
)
def test_the_interpolation_is_timms_except_for_the_papers_weights(name, weights, expected):
    assert pretrained_input_stats(name, weights).interpolation == expected


def test_every_dinov2_in_timm_takes_224_px(tmp_path):
    names = timm.list_models("*dinov2*")
    assert "vit_small_patch14_reg4_dinov2" in names
    assert {pretrained_input_stats(name, "").size for name in names} == {(224, 224)}
    written = {"architecture": names[0], "pretrained_cfg": {"input_size": [3, 518, 518]}}
    (tmp_path / "config.json").write_text(json.dumps(written))
    assert pretrained_input_stats(names[0], str(tmp_path)).size == (224, 224)


@pytest.mark.parametrize("name", ["test_vit", "vit_small_patch14_reg4_dinov2"])
@pytest.mark.slow
def test_a_local_copy_of_timms_weights_is_resized_as_timm_does_it(tmp_path, name):
    file = tmp_path / "model.safetensors"
    save_file(create_network(name, (224, 224)).state_dict(), file)
    changes = PRETRAINED | {"MODEL.BACKBONE.NAME": name, "MODEL.BACKBONE.WEIGHTS": file, "INPUT.SIZE": 112}
    expected = create_network(name, (112, 112), pretrained=file).pos_embed
    assert torch.equal(build_backbone(config("", changes)).network.pos_embed, expected)


@pytest.mark.parametrize(
    ("names", "optimizer"),
    [
        ("swin_tiny_patch4_window7_224 naflexvit_base_patch16_siglip pvt_v2_b0 caformer_s18 mobilevitv2_050", "adamw"),
        ("resnet18 convnext_atto seresnet50 resnest14d resnet50_clip convformer_s18", "sgd"),
    ],
)
@pytest.mark.slow
def test_self_attention_decides_the_optimizer_and_channel_attention_or_pooling_does_not(names, optimizer):
    state = torch.get_rng_state()
    known = list(filter(timm.is_model, names.split()))  # older releases of timm have no NaFlex
    chosen = {name: config("", PRETRAINED | {"MODEL.BACKBONE.NAME": name}).OPTIM.NAME for name in known}
    assert set(chosen.values()) == {optimizer}, chosen
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
def test_truncated_weights_in_the_hubs_cache_are_named(images, tmp_path, monkeypatch):
    model = tmp_path / "hub/models--microsoft--resnet-18"
    for path, content in [("refs/main", "0" * 40), (f"snapshots/{'0' * 40}/model.safetensors", "cut")]:
        (model / path).parent.mkdir(parents=True)
        (model / path).write_text(content)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    ended = spawn("train", *train_arguments(images, tmp_path / "run", PRETRAINED))
    assert f"model.safetensors is damaged. Delete {model}," in ended.stderr
