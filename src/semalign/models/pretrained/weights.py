"""The backbone's first weights, from where the settings say and nowhere else."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from semalign.data.images.preprocessing import Size
from semalign.errors import SemAlignError, first_line, join_names
from semalign.models.backbone import Backbone, BackboneSpec
from semalign.models.pretrained.hf_to_timm import convert_to_timm
from semalign.models.pretrained.hub import WEIGHT_FILES, cached_file, first_file, is_local
from semalign.models.timm_networks import create_network


def create_backbone(spec: BackboneSpec, weights: str | None) -> Backbone:
    """`weights` is a timm name, a Hugging Face id, a folder or a file. With None they are random."""
    if weights and timm.is_model(timm_name := weights.removeprefix("timm/")) and not Path(weights).exists():
        if timm_name.partition(".")[0] != spec.name.partition(".")[0]:
            raise SemAlignError(f"The weights {weights} are not for {spec.name}. Add --backbone {timm_name}.")
        return Backbone(spec, _pretrained_in_timm(timm_name, spec.size))
    network = create_network(spec.name, spec.size, spec.architecture)
    if weights:
        _load(network, read_weights(weights), f"The weights {weights} do not fit {spec.name}")
    return Backbone(spec, network)


def _pretrained_in_timm(name: str, size: Size) -> nn.Module:
    """We fetch the file and timm reads it, since timm knows how to adapt it to the size."""
    try:
        known = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise SemAlignError(f"Cannot get the backbone {name}: {first_line(error)}. Check the name.") from None
    if not (known and known.hf_hub_id):  # a few of timm's weights have a plain URL, which timm downloads itself
        return create_network(name, size, pretrained=True)
    names = [known.hf_hub_filename] if known.hf_hub_filename else WEIGHT_FILES
    file = _weights_file(known.hf_hub_id, names)
    try:
        return create_network(name, size, pretrained=file)
    except SemAlignError:
        refuse_damaged_download(known.hf_hub_id, names)
        raise


def resize_backbone(spec: BackboneSpec, trained: Backbone) -> Backbone:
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


def refuse_damaged_download(model: str, names: Sequence[str] = WEIGHT_FILES) -> None:
    """After a failure to load a hub model: say so if the cause is its copy in the cache."""
    if file := cached_file(model, names):
        try:
            read_tensors(file)
        except SemAlignError:
            raise SemAlignError(f"{file} is damaged. Delete {file.parents[2]}, and it is downloaded again.") from None


def read_tensors(path: Path) -> dict[str, Tensor]:
    """A file of weights. Nothing in it is run."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        content = load_archive(path)
        return dict(content.get("state_dict", content))
    except Exception:  # a damaged archive can raise anything
        raise SemAlignError(f"{path} is missing, damaged, or holds more than tensors. Get a fresh copy.") from None


def _weights_file(model: str, names: Sequence[str] = WEIGHT_FILES) -> Path:
    file = first_file(model, names)
    if file is None:
        raise SemAlignError(
            f"{model} has no {' or '.join(names)}.\n"
            "Check the name, or set MODEL.BACKBONE.WEIGHTS to a local file that holds all the weights."
        )
    return file


def read_weights(weights: str) -> dict[str, Tensor]:
    if is_local(weights) and not Path(weights).expanduser().is_dir():
        return read_tensors(Path(weights).expanduser())
    file = _weights_file(weights)
    try:
        return read_tensors(file)
    except SemAlignError:
        refuse_damaged_download(weights)
        raise


def _load(network: nn.Module, tensors: dict[str, Tensor], misfit: str) -> None:
    cure = "Check --backbone and its weights."
    try:
        missing, extra = network.load_state_dict(convert_to_timm(tensors, network), strict=False)
    except (RuntimeError, KeyError, AttributeError) as error:  # another network's tensors fail in many ways
        raise SemAlignError(f"{misfit}: {first_line(error).rstrip(':')}. {cure}") from None
    if missing or extra:  # a ResNet-34 holds every tensor of a ResNet-18, so spare ones are a misfit too
        raise SemAlignError(f"{misfit}: {join_names(missing + extra, 2)} have no partner. {cure}")
