"""Load a backbone's initial weights. They come from where the settings say, and there is no fallback."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from semalign.data.images.preprocessing import Size
from semalign.errors import SemAlignError, count_of, first_line, join_names
from semalign.models.backbone import Backbone, BackboneSpec
from semalign.models.pretrained.hf_to_timm import convert_to_timm
from semalign.models.pretrained.hub import WEIGHT_FILES, cached_file, first_file, is_local
from semalign.models.timm_networks import create_network


def create_backbone(spec: BackboneSpec, weights: str | None) -> Backbone:
    """Build a backbone and load its initial weights.

    Args:
        spec: The network to build.
        weights: A timm name, a Hugging Face id, a folder or a file. With None, the weights are random.

    Raises:
        SemAlignError: The weights cannot be found or read, or do not fit the network.
    """
    if weights and timm.is_model(timm_name := weights.removeprefix("timm/")) and not Path(weights).exists():
        if timm_name.partition(".")[0] != spec.name.partition(".")[0]:
            raise SemAlignError(f"The weights {weights} are not for {spec.name}. Add --backbone {timm_name}.")
        return Backbone(spec, _pretrained_in_timm(timm_name, spec.size))
    network = create_network(spec.name, spec.size, spec.architecture)
    if weights:
        _load(network, read_weights(weights), f"The weights {weights} do not fit {spec.name}")
    return Backbone(spec, network)


def resize_backbone(spec: BackboneSpec, trained: Backbone) -> Backbone:
    """Build a backbone with the weights of a trained one, whose input size may differ. `trained` may be changed."""
    trained_network: Any = trained.network  # timm's interface has no type
    if tuple(spec.size) != tuple(trained.spec.size) and hasattr(trained_network, "set_input_size"):
        trained_network.set_input_size(tuple(spec.size))
    network = create_network(spec.name, spec.size, spec.architecture)
    _load(network, trained_network.state_dict(), f"The weights are for INPUT.SIZE {trained.spec.size}")
    return Backbone(spec, network)


def read_weights(weights: str) -> dict[str, Tensor]:
    """Read a state dict from a file, from a model's folder, or from the Hugging Face hub by id."""
    if is_local(weights) and not Path(weights).expanduser().is_dir():
        return read_tensors(Path(weights).expanduser())
    file = _weights_file(weights)
    try:
        return read_tensors(file)
    except SemAlignError:
        refuse_damaged_download(weights)
        raise


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read a state dict from a safetensors or `torch.save` file. No code in the file is run.

    Raises:
        SemAlignError: The file is missing, is damaged, or holds more than tensors.
    """
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        content = load_archive(path)
        return dict(content.get("state_dict", content))
    except Exception:  # a damaged archive can raise anything
        raise SemAlignError(f"{path} is missing, damaged, or holds more than tensors. Get a fresh copy.") from None


def load_archive(path: Path) -> Any:
    """Load a `torch.save` file onto the CPU without running code, after verifying the checksums that torch ignores."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(member.CRC for member in archive.infolist()) and archive.testzip():
                raise zipfile.BadZipFile(path)
    return torch.load(path, map_location="cpu", weights_only=True)


def refuse_damaged_download(model: str, names: Sequence[str] = WEIGHT_FILES) -> None:
    """Raise a `SemAlignError` if a hub model's cached weights are damaged. Call it after the model failed to load."""
    if file := cached_file(model, names):
        try:
            read_tensors(file)
        except SemAlignError:
            raise SemAlignError(
                f"{file} is damaged. Delete {file.parents[2]}, and the next run downloads it again."
            ) from None


def _pretrained_in_timm(name: str, size: Size) -> nn.Module:
    """Build a pretrained timm network. `hub` fetches the file, and timm loads it and adapts it to the size."""
    try:
        pretrained_cfg = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise SemAlignError(f"Cannot get the backbone {name}: {first_line(error)}. Check the name.") from None
    if not (
        pretrained_cfg and pretrained_cfg.hf_hub_id
    ):  # a few of timm's weights have a plain URL, which timm downloads itself
        return create_network(name, size, pretrained=True)
    names = [pretrained_cfg.hf_hub_filename] if pretrained_cfg.hf_hub_filename else WEIGHT_FILES
    file = _weights_file(pretrained_cfg.hf_hub_id, names)
    try:
        return create_network(name, size, pretrained=file)
    except SemAlignError:
        refuse_damaged_download(pretrained_cfg.hf_hub_id, names)
        raise


def _weights_file(model: str, names: Sequence[str] = WEIGHT_FILES) -> Path:
    file = first_file(model, names)
    if file is None:
        raise SemAlignError(
            f"{model} has no {' or '.join(names)}.\n"
            "Check the name, or set MODEL.BACKBONE.WEIGHTS to a local file that holds all the weights."
        )
    return file


def _load(network: nn.Module, tensors: dict[str, Tensor], mismatch: str) -> None:
    """Load tensors into a network, or raise an error whose message starts with `mismatch`."""
    cure = "Check --backbone and its weights."
    try:
        missing, extra = network.load_state_dict(convert_to_timm(tensors, network), strict=False)
    except (RuntimeError, KeyError, AttributeError) as error:  # another network's tensors fail in many ways
        raise SemAlignError(f"{mismatch}: {first_line(error).rstrip(':')}. {cure}") from None
    # Extra tensors are an error too, because a ResNet-34 holds every tensor of a ResNet-18.
    faults = [
        f"{count_of(len(names), f'{kind} tensor')} ({join_names(names, 2)})"
        for kind, names in [("missing", missing), ("unexpected", extra)]
        if names
    ]
    if faults:
        raise SemAlignError(f"{mismatch}: {' and '.join(faults)}. {cure}")
