"""Look up the input that pretrained weights expect: image size, mean, standard deviation and interpolation."""

from pathlib import Path
from typing import Any, NamedTuple

import timm
from timm.data import constants

from semalign.models.pretrained.hf_to_timm import is_hugging_face, model_type_of
from semalign.models.pretrained.hub import WEIGHT_FILES, is_local, read_model_json
from semalign.models.timm_networks import has_self_attention

# The weights that the paper's protocol uses. timm's default "resnet18" weights come from a later training recipe, and
# their filters barely move at the paper's learning rates.
PAPER_WEIGHTS = {"resnet18": "microsoft/resnet-18"}
_INTERPOLATIONS = {2: "bilinear", 3: "bicubic"}  # by Pillow's numbers, which preprocessor_config.json uses


class InputStats(NamedTuple):
    """The preprocessing that some weights were trained with. A field is None or empty if it is unknown.

    Attributes:
        size: The images' (height, width).
        mean: The mean of each channel, on the scale 0 to 1.
        std: The standard deviation of each channel, on the same scale.
        interpolation: The resizing filter, "bilinear" or "bicubic".
    """

    size: tuple[int, ...] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    interpolation: str | None = None


# For a Hugging Face model that was saved without its preprocessor.
_IMAGENET = InputStats((224, 224), constants.IMAGENET_DEFAULT_MEAN, constants.IMAGENET_DEFAULT_STD, "bilinear")
_HALVES = InputStats((224, 224), (0.5, 0.5, 0.5), (0.5, 0.5, 0.5), "bilinear")
_DEFAULTS_BY_MODEL_TYPE = {
    "clip": InputStats((224, 224), constants.OPENAI_CLIP_MEAN, constants.OPENAI_CLIP_STD, "bicubic"),
    "dinov2": _IMAGENET._replace(interpolation="bicubic"),
    "siglip": _HALVES._replace(interpolation="bicubic"),
    "vit": _HALVES,
}


def pretrained_input_stats(backbone: str, weights: str) -> InputStats:
    """Return the preprocessing that the weights' config declares, with the backbone's defaults for what it omits.

    Args:
        backbone: A timm name, a Hugging Face id or a local folder.
        weights: The value of MODEL.BACKBONE.WEIGHTS, or "" for the backbone's default weights.
    """
    if backbone in PAPER_WEIGHTS and weights in ("", PAPER_WEIGHTS[backbone]):
        return _IMAGENET  # the paper's protocol, whatever the hub's copy of these weights says
    model = weights or backbone
    timm_name = model.removeprefix("timm/")
    if timm.is_model(timm_name) and not (weights and is_local(weights)):
        return _stats_in_timm(timm_name)
    if is_local(model) and Path(model).name in WEIGHT_FILES:
        model = str(Path(model).parent)
    if is_hugging_face(backbone):
        default = _DEFAULTS_BY_MODEL_TYPE.get(model_type_of(backbone), _IMAGENET)
    else:
        default = _IMAGENET if backbone in PAPER_WEIGHTS else _stats_in_timm(backbone)
    key = "MODEL.BACKBONE.WEIGHTS" if weights else "MODEL.BACKBONE.NAME"
    declared = _declared_stats(model, key) if is_local(model) or model.count("/") == 1 else InputStats()
    return InputStats(
        declared.size or default.size,
        declared.mean or default.mean,
        declared.std or default.std,
        declared.interpolation or default.interpolation,
    )


def is_transformer(backbone: str) -> bool:
    """Return whether a backbone has self-attention. A hybrid that also has convolutions counts."""
    if is_hugging_face(backbone):
        return model_type_of(backbone) not in ("", "resnet")
    return timm.is_model(backbone) and has_self_attention(backbone)


def _stats_in_timm(name: str) -> InputStats:
    try:
        known = timm.get_pretrained_cfg(name)
    except RuntimeError:  # an unknown tag, which building the backbone refuses
        return InputStats()
    return _from_timm_config(name, known.to_dict()) if known else InputStats()


def _from_timm_config(architecture: str, config: dict[str, Any]) -> InputStats:
    # timm gives DINOv2 the 518 px of its last few training steps. Its authors evaluate it at 224 px.
    size = (224, 224) if "dinov2" in architecture else tuple(config.get("input_size", ())[1:])
    interpolation = config.get("interpolation") if config.get("interpolation") in _INTERPOLATIONS.values() else None
    return InputStats(size, tuple(config.get("mean", ())), tuple(config.get("std", ())), interpolation)


def _declared_stats(model: str, key: str) -> InputStats:
    """Read the preprocessing from a model's timm config, or else from its preprocessor_config.json."""
    config = read_model_json(model, "config.json", key)
    if timm_config := config.get("pretrained_cfg"):
        return _from_timm_config(config.get("architecture", ""), timm_config)
    preprocessor = read_model_json(model, "preprocessor_config.json", key)
    size = preprocessor.get("crop_size" if preprocessor.get("do_center_crop") else "size")
    mean, std = tuple(preprocessor.get("image_mean", ())), tuple(preprocessor.get("image_std", ()))
    return InputStats(_height_and_width(size), mean, std, _INTERPOLATIONS.get(preprocessor.get("resample", -1)))


def _height_and_width(size: Any) -> tuple[int, int] | None:
    """Parse a size from transformers, which writes a number, the shortest edge, or both sides."""
    if isinstance(size, dict) and "height" in size:
        return size["height"], size["width"]
    side = size.get("shortest_edge") if isinstance(size, dict) else size
    return (side, side) if side else None
