"""What a backbone's first weights were trained with: the images' size, mean and deviation, and their family."""

from pathlib import Path
from typing import Any, NamedTuple

import timm
from timm.data import constants

from semalign.models.hub import WEIGHT_FILES, description, is_local
from semalign.models.towers import is_hugging_face, kind_of

# timm's own "resnet18" is a later recipe, whose filters barely move at the paper's learning rates.
PAPER_WEIGHTS = {"resnet18": "microsoft/resnet-18"}
_TIMMS_TRANSFORMERS = ["vision_transformer", "deit", "beit", "eva"]


class OwnInput(NamedTuple):
    size: tuple[int, ...] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    interpolation: str | None = None


# For a Hugging Face model that was saved without its preprocessor.
_IMAGENET = OwnInput((224, 224), constants.IMAGENET_DEFAULT_MEAN, constants.IMAGENET_DEFAULT_STD)
_HALVES = OwnInput((224, 224), (0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
_CLIP = OwnInput((224, 224), constants.OPENAI_CLIP_MEAN, constants.OPENAI_CLIP_STD)
_OF_ITS_KIND = {"clip": _CLIP, "siglip": _HALVES, "vit": _HALVES}


def own_input(backbone: str, weights: str) -> OwnInput:
    """As the weights' own description has it, or else as is usual for the backbone."""
    model, timm_name = weights or backbone, (weights or backbone).removeprefix("timm/")
    if timm.is_model(timm_name) and not (weights and is_local(weights)):
        return _in_timm(timm_name)
    if is_local(model) and Path(model).name in WEIGHT_FILES:
        model = str(Path(model).parent)
    is_described = is_local(model) or (model.count("/") == 1 and PAPER_WEIGHTS.get(backbone) != model)
    own = _described(model) if is_described else OwnInput()
    usual = _OF_ITS_KIND.get(kind_of(backbone), _IMAGENET) if is_hugging_face(backbone) else _in_timm(backbone)
    return OwnInput(own.size or usual.size, own.mean or usual.mean, own.std or usual.std)


def is_transformer(backbone: str) -> bool:
    if is_hugging_face(backbone):
        return kind_of(backbone) not in ("", "resnet")
    return timm.models.is_model_in_modules(backbone, _TIMMS_TRANSFORMERS)


def _in_timm(name: str) -> OwnInput:
    try:
        known = timm.get_pretrained_cfg(name)
    except RuntimeError:  # an unknown tag, which building the backbone refuses
        return OwnInput()
    return OwnInput(tuple(known.input_size[1:]), tuple(known.mean), tuple(known.std)) if known else OwnInput()


def _described(model: str) -> OwnInput:
    if timms := description(model, "config.json").get("pretrained_cfg"):
        return OwnInput(tuple(timms.get("input_size", ())[1:]), *(tuple(timms.get(key, ())) for key in ("mean", "std")))
    theirs = description(model, "preprocessor_config.json")
    size = theirs.get("crop_size" if theirs.get("do_center_crop") else "size")
    return OwnInput(_sides(size), *(tuple(theirs.get(key, ())) for key in ("image_mean", "image_std")))


def _sides(size: Any) -> tuple[int, int] | None:
    """transformers writes a number, the shortest edge, or both sides."""
    if isinstance(size, dict) and "height" in size:
        return size["height"], size["width"]
    side = size.get("shortest_edge") if isinstance(size, dict) else size
    return (side, side) if side else None
