"""The backbone's first weights, from where MODEL.BACKBONE.WEIGHTS says and nowhere else."""

import re
from pathlib import Path

import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from yacs.config import CfgNode

from semalign.errors import SemAlignError, first_line, some
from semalign.log import logger
from semalign.models.backbone import Backbone, BackboneSpec, create_network

# timm's own "resnet18" is a later recipe, whose filters barely move at the paper's learning rates.
PAPER_WEIGHTS = {"resnet18": "microsoft/resnet-18"}


def weights_name(cfg: CfgNode) -> str:
    options = cfg.MODEL.BACKBONE
    return (options.WEIGHTS or PAPER_WEIGHTS.get(options.NAME, options.NAME)) if options.PRETRAINED else "random"


def build_backbone(cfg: CfgNode) -> Backbone:
    spec, weights = BackboneSpec.from_config(cfg), weights_name(cfg)
    timm_name = weights.removeprefix("timm/")
    if not cfg.MODEL.BACKBONE.PRETRAINED:
        network = create_network(spec.name, spec.size)
    elif timm.is_model(timm_name) and not Path(weights).exists():
        if timm_name.partition(".")[0] != spec.name.partition(".")[0]:
            raise SemAlignError(f"The weights {weights} are not for {spec.name}. Add --backbone {timm_name}.")
        network = create_network(timm_name, spec.size, pretrained=True)
        trained_on = timm.data.resolve_model_data_config(network)
        mean, std = tuple(trained_on["mean"]), tuple(trained_on["std"])
        if (mean, std) != (spec.mean, spec.std):
            logger.warning(f"{weights} expects INPUT.PIXEL_MEAN {mean} and PIXEL_STD {std}.")
    else:
        network = create_network(spec.name, spec.size)
        _load(network, _read(weights), f"The weights {weights} do not fit {spec.name}")
    logger.info(f"Backbone: {spec.name}, weights: {weights}")
    return Backbone(spec, network)


def read_tensors(path: Path) -> dict[str, Tensor]:
    """A file of weights. Nothing in it is run."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
        return dict(content.get("state_dict", content))
    except Exception:  # a damaged archive can raise anything
        raise SemAlignError(f"{path} is missing, damaged, or holds more than tensors. Get a fresh copy.") from None


def _read(weights: str) -> dict[str, Tensor]:
    path = Path(weights).expanduser()
    if path.exists():
        return read_tensors(path / "model.safetensors" if path.is_dir() else path)
    try:
        return load_file(hf_hub_download(weights, "model.safetensors"))
    except Exception as error:  # the hub's errors differ between its versions
        raise SemAlignError(
            f"The weights {weights} are no local file, and Hugging Face did not give them ({type(error).__name__}).\n"
            "Check the name and the network, or set MODEL.BACKBONE.WEIGHTS to a local copy."
        ) from None


def _timm_key(key: str) -> str:
    """transformers' name for a ResNet tensor, as timm and torchvision have it."""
    key = key.removeprefix("module.").removeprefix("resnet.")
    kinds = {"convolution": "conv", "normalization": "bn"}
    key = re.sub(r"^embedder\.embedder\.(convolution|normalization)", lambda m: f"{kinds[m[1]]}1", key)
    key = re.sub(r"^encoder\.stages\.(\d)\.layers", lambda m: f"layer{int(m[1]) + 1}", key)
    key = re.sub(r"\.layer\.(\d)\.(convolution|normalization)", lambda m: f".{kinds[m[2]]}{int(m[1]) + 1}", key)
    return key.replace("shortcut.convolution", "downsample.0").replace("shortcut.normalization", "downsample.1")


def _load(network: nn.Module, tensors: dict[str, Tensor], misfit: str) -> None:
    cure = "Check --backbone and MODEL.BACKBONE.WEIGHTS."
    try:
        missing, extra = network.load_state_dict(
            {_timm_key(key): value for key, value in tensors.items()}, strict=False
        )
    except RuntimeError as error:
        raise SemAlignError(f"{misfit}: {first_line(error).rstrip(':')}. {cure}") from None
    # A ResNet-34 holds every tensor of a ResNet-18, so spare ones are a misfit too.
    extra = [key for key in extra if not key.startswith(("fc.", "classifier.", "head."))]
    if missing or extra:
        raise SemAlignError(f"{misfit}: {some(missing + extra, 2)} have no partner. {cure}")
