"""The backbone's first weights, from where MODEL.BACKBONE.WEIGHTS says and nowhere else."""

import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors.torch import load_file
from torch import Tensor, nn

from semalign.errors import SemAlignError, first_line, some
from semalign.log import logger
from semalign.models.backbone import Backbone, BackboneSpec, create_network


def build_backbone(spec: BackboneSpec, weights: str | None) -> Backbone:
    """`weights` is a timm name, a Hugging Face id, a folder or a file. With None they are random."""
    if weights is None:
        network = create_network(spec.name, spec.size)
    elif timm.is_model(timm_name := weights.removeprefix("timm/")) and not Path(weights).exists():
        if timm_name.partition(".")[0] != spec.name.partition(".")[0]:
            raise SemAlignError(f"The weights {weights} are not for {spec.name}. Add --backbone {timm_name}.")
        try:
            network = create_network(timm_name, spec.size, pretrained=True)
        except SemAlignError:
            refuse_damaged_download(_hub_id(timm_name))
            raise
    else:
        network = create_network(spec.name, spec.size)
        _load(network, _read(weights), f"The weights {weights} do not fit {spec.name}")
    logger.info(f"Backbone: {spec.name}, weights: {weights or 'random'}")
    return Backbone(spec, network)


def load_archive(path: Path) -> Any:
    """As `torch.load`, which does not look at the checksums that `torch.save` writes."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(member.CRC for member in archive.infolist()) and archive.testzip():
                raise zipfile.BadZipFile(path)
    return torch.load(path, map_location="cpu", weights_only=True)


def refuse_damaged_download(model: str) -> None:
    """After a failure to load a hub model: say so if the cause is its copy in the cache, and not the network."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        with suppress(ValueError):  # no hub id
            if isinstance(file := try_to_load_from_cache(model, name), str):
                try:
                    read_tensors(Path(file))
                except SemAlignError:
                    raise SemAlignError(
                        f"{file} is damaged. Delete {Path(file).parents[2]}, and it is downloaded again."
                    ) from None


def read_tensors(path: Path) -> dict[str, Tensor]:
    """A file of weights. Nothing in it is run."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        content = load_archive(path)
        return dict(content.get("state_dict", content))
    except Exception:  # a damaged archive can raise anything
        raise SemAlignError(f"{path} is missing, damaged, or holds more than tensors. Get a fresh copy.") from None


def _hub_id(timm_name: str) -> str:
    with suppress(RuntimeError):  # an unknown tag
        return getattr(timm.get_pretrained_cfg(timm_name), "hf_hub_id", None) or ""
    return ""


def _read(weights: str) -> dict[str, Tensor]:
    path = Path(weights).expanduser()
    if path.exists():
        return read_tensors(path / "model.safetensors" if path.is_dir() else path)
    try:
        return load_file(hf_hub_download(weights, "model.safetensors"))
    except Exception as error:  # the hub's errors differ between its versions
        refuse_damaged_download(weights)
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
