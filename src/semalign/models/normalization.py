"""The mean and deviation that a backbone's first weights were trained with."""

import os
from functools import cache
from pathlib import Path

import timm
from huggingface_hub import hf_hub_download

from semalign import limits
from semalign.files import read_json

Normalization = tuple[tuple[float, ...], ...]  # the mean and the deviation; empty if they are not known

# timm's own "resnet18" is a later recipe, whose filters barely move at the paper's learning rates.
PAPER_WEIGHTS = {"resnet18": "microsoft/resnet-18"}
_DESCRIPTIONS = ("config.json", "preprocessor_config.json")  # timm's, and transformers'
_MODEL_FILES = ("model.safetensors", "pytorch_model.bin")


def own_normalization(backbone: str, weights: str) -> Normalization:
    """As the weights' own description has it, or else as timm has it for the backbone."""
    path, timm_name = Path(weights).expanduser(), weights.removeprefix("timm/")
    if weights and os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an overlong name)
        folder = path.parent if path.name in _MODEL_FILES else path
        return _described([folder / name for name in _DESCRIPTIONS]) or _in_timm(backbone)
    if timm.is_model(timm_name):
        return _in_timm(timm_name)
    is_elsewhere_on_the_hub = weights.count("/") == 1 and weights not in PAPER_WEIGHTS.values()
    return (_described(_from_the_hub(weights)) if is_elsewhere_on_the_hub else ()) or _in_timm(backbone)


def _in_timm(name: str) -> Normalization:
    try:
        known = timm.get_pretrained_cfg(name)
    except RuntimeError:  # an unknown tag, which building the backbone refuses
        return ()
    return (tuple(known.mean), tuple(known.std)) if known else ()


def _described(files: list[Path]) -> Normalization:
    for file in filter(Path.is_file, files):
        content = read_json(file, limits.RESULT_BYTES)
        for node, prefix in [(content.get("pretrained_cfg", {}), ""), (content, "image_")]:
            if f"{prefix}mean" in node and f"{prefix}std" in node:
                return tuple(node[f"{prefix}mean"]), tuple(node[f"{prefix}std"])
    return ()


@cache
def _from_the_hub(model: str) -> list[Path]:
    files = []
    for name in _DESCRIPTIONS:
        try:
            files.append(Path(hf_hub_download(model, name)))
        except Exception:  # it need not have one; a model that cannot be had is refused with its weights
            continue
    return files
