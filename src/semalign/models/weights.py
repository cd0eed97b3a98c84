"""The backbone's first weights, from where the settings say and nowhere else."""

import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load_file
from torch import Tensor, nn

from semalign.errors import SemAlignError, first_line, some
from semalign.models.backbone import Backbone, BackboneSpec
from semalign.models.hub import WEIGHT_FILES, is_local, model_file
from semalign.models.networks import create_network
from semalign.models.towers import in_timms_terms


def build_backbone(spec: BackboneSpec, weights: str | None) -> Backbone:
    """`weights` is a timm name, a Hugging Face id, a folder or a file. With None they are random."""
    if weights and timm.is_model(timm_name := weights.removeprefix("timm/")) and not Path(weights).exists():
        if timm_name.partition(".")[0] != spec.name.partition(".")[0]:
            raise SemAlignError(f"The weights {weights} are not for {spec.name}. Add --backbone {timm_name}.")
        try:
            return Backbone(spec, create_network(timm_name, spec.size, pretrained=True))
        except SemAlignError:
            refuse_damaged_download(_hub_id(timm_name))
            raise
    network = create_network(spec.name, spec.size, spec.architecture)
    if weights:
        _load(network, read_weights(weights), f"The weights {weights} do not fit {spec.name}")
    return Backbone(spec, network)


def rebuild_backbone(spec: BackboneSpec, trained: Backbone) -> Backbone:
    """With a trained one's weights, which may have been for another size."""
    old: Any = trained.network  # timm's interface has no type
    if tuple(spec.size) != tuple(trained.spec.size) and hasattr(old, "set_input_size"):
        old.set_input_size(tuple(spec.size))
    network = create_network(spec.name, spec.size, spec.architecture)
    _load(network, old.state_dict(), f"The weights are for INPUT.SIZE {trained.spec.size}")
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
    for name in WEIGHT_FILES:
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


def read_weights(weights: str) -> dict[str, Tensor]:
    if is_local(weights) and not Path(weights).expanduser().is_dir():
        return read_tensors(Path(weights).expanduser())
    file = next(filter(None, (model_file(weights, name) for name in WEIGHT_FILES)), None)
    if file is None:
        raise SemAlignError(
            f"The weights {weights} are no local model, and Hugging Face did not give them.\n"
            "Check the name and the network, or set MODEL.BACKBONE.WEIGHTS to a local copy."
        )
    try:
        return read_tensors(file)
    except SemAlignError:
        refuse_damaged_download(weights)
        raise


def _load(network: nn.Module, tensors: dict[str, Tensor], misfit: str) -> None:
    cure = "Check --backbone and its weights."
    try:
        missing, extra = network.load_state_dict(in_timms_terms(tensors, network), strict=False)
    except (RuntimeError, KeyError, AttributeError) as error:  # another network's tensors fail in many ways
        raise SemAlignError(f"{misfit}: {first_line(error).rstrip(':')}. {cure}") from None
    if missing or extra:  # a ResNet-34 holds every tensor of a ResNet-18, so spare ones are a misfit too
        raise SemAlignError(f"{misfit}: {some(missing + extra, 2)} have no partner. {cure}")
