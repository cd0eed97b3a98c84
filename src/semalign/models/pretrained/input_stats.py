"""What a backbone's first weights were trained with: the images' size, mean, deviation and interpolation."""

from pathlib import Path
from typing import Any, NamedTuple

import timm
from timm.data import constants

from semalign.models.pretrained.hf_to_timm import is_hugging_face, model_type_of
from semalign.models.pretrained.hub import WEIGHT_FILES, is_local, read_model_json
from semalign.models.timm_networks import has_self_attention

# timm's own "resnet18" is a later recipe, whose filters barely move at the paper's learning rates.
PAPER_WEIGHTS = {"resnet18": "microsoft/resnet-18"}
_INTERPOLATIONS = {2: "bilinear", 3: "bicubic"}  # by Pillow's numbers, which preprocessor_config.json uses


class InputStats(NamedTuple):
    size: tuple[int, ...] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    interpolation: str | None = None  # "bilinear" or "bicubic"


# For a Hugging Face model that was saved without its preprocessor.
_IMAGENET = InputStats((224, 224), constants.IMAGENET_DEFAULT_MEAN, constants.IMAGENET_DEFAULT_STD, "bilinear")
_HALVES = InputStats((224, 224), (0.5, 0.5, 0.5), (0.5, 0.5, 0.5), "bilinear")
_OF_ITS_KIND = {
    "clip": InputStats((224, 224), constants.OPENAI_CLIP_MEAN, constants.OPENAI_CLIP_STD, "bicubic"),
    "dinov2": _IMAGENET._replace(interpolation="bicubic"),
    "siglip": _HALVES._replace(interpolation="bicubic"),
    "vit": _HALVES,
}


def pretrained_input_stats(backbone: str, weights: str) -> InputStats:
    """As the weights' own description has it, or else as is usual for the backbone."""
    if backbone in PAPER_WEIGHTS and weights in ("", PAPER_WEIGHTS[backbone]):
        return _IMAGENET  # the paper's protocol, whatever the hub's copy of these weights says
    model, timm_name = weights or backbone, (weights or backbone).removeprefix("timm/")
    if timm.is_model(timm_name) and not (weights and is_local(weights)):
        return _in_timm(timm_name)
    if is_local(model) and Path(model).name in WEIGHT_FILES:
        model = str(Path(model).parent)
    if is_hugging_face(backbone):
        usual = _OF_ITS_KIND.get(model_type_of(backbone), _IMAGENET)
    else:
        usual = _IMAGENET if backbone in PAPER_WEIGHTS else _in_timm(backbone)
    key = "MODEL.BACKBONE.WEIGHTS" if weights else "MODEL.BACKBONE.NAME"
    own = _described(model, key) if is_local(model) or model.count("/") == 1 else InputStats()
    return InputStats(
        own.size or usual.size, own.mean or usual.mean, own.std or usual.std, own.interpolation or usual.interpolation
    )


def is_transformer(backbone: str) -> bool:
    """Any network with self-attention counts, also a hybrid that has convolutions too."""
    if is_hugging_face(backbone):
        return model_type_of(backbone) not in ("", "resnet")
    return timm.is_model(backbone) and has_self_attention(backbone)


def _in_timm(name: str) -> InputStats:
    try:
        known = timm.get_pretrained_cfg(name)
    except RuntimeError:  # an unknown tag, which building the backbone refuses
        return InputStats()
    return _from_timms_config(name, known.to_dict()) if known else InputStats()


def _from_timms_config(architecture: str, config: dict[str, Any]) -> InputStats:
    # timm gives DINOv2 the 518 px of its last few training steps. Its authors evaluate it at 224 px.
    size = (224, 224) if "dinov2" in architecture else tuple(config.get("input_size", ())[1:])
    interpolation = config.get("interpolation") if config.get("interpolation") in _INTERPOLATIONS.values() else None
    return InputStats(size, tuple(config.get("mean", ())), tuple(config.get("std", ())), interpolation)


def _described(model: str, key: str) -> InputStats:
    config = read_model_json(model, "config.json", key)
    if timms := config.get("pretrained_cfg"):
        return _from_timms_config(config.get("architecture", ""), timms)
    theirs = read_model_json(model, "preprocessor_config.json", key)
    size = theirs.get("crop_size" if theirs.get("do_center_crop") else "size")
    mean, std = tuple(theirs.get("image_mean", ())), tuple(theirs.get("image_std", ()))
    return InputStats(_sides(size), mean, std, _INTERPOLATIONS.get(theirs.get("resample", -1)))


def _sides(size: Any) -> tuple[int, int] | None:
    """transformers writes a number, the shortest edge, or both sides."""
    if isinstance(size, dict) and "height" in size:
        return size["height"], size["width"]
    side = size.get("shortest_edge") if isinstance(size, dict) else size
    return (side, side) if side else None
