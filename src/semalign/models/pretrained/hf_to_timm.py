"""Convert Hugging Face vision models to the timm networks that compute the same features.

transformers renames its tensors between releases and timm does not, so a model that is stored in timm's form still
opens after an upgrade.
"""

import math
import re
from typing import Any

import timm
import torch
from timm.layers import resample_abs_pos_embed
from timm.models import VisionTransformer
from torch import Tensor, nn

from semalign.errors import SemAlignError, first_line
from semalign.models.pretrained.hub import is_local, read_model_json
from semalign.models.timm_networks import Architecture

_RESNETS = {
    ("basic", 2, 2, 2, 2): "resnet18",
    ("basic", 3, 4, 6, 3): "resnet34",
    ("bottleneck", 2, 2, 2, 2): "resnet26",
    ("bottleneck", 3, 4, 6, 3): "resnet50",
    ("bottleneck", 3, 4, 23, 3): "resnet101",
    ("bottleneck", 3, 8, 36, 3): "resnet152",
}
_TRANSFORMERS: dict[str, Architecture] = {
    "clip": {"pre_norm": True},
    "dinov2": {"init_values": 1.0},
    "siglip": {"class_token": False, "global_pool": "map"},
    "vit": {},
}
_ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "quick_gelu": "quick_gelu"}

# From the names in transformers' files to timm's. Each rule is applied in turn.
_RENAMINGS = [
    (r"^(module\.)?((resnet|dinov2|vit|vision_model)\.)?", ""),
    # ResNets
    (r"^embedder\.embedder\.convolution", "conv1"),
    (r"^embedder\.embedder\.normalization", "bn1"),
    (r"^encoder\.stages\.(\d)\.layers", lambda found: f"layer{int(found[1]) + 1}"),
    (r"\.layer\.(\d)\.convolution", lambda found: f".conv{int(found[1]) + 1}"),
    (r"\.layer\.(\d)\.normalization", lambda found: f".bn{int(found[1]) + 1}"),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
    # Transformers
    (r"^embeddings\.(cls_token|class_embedding)", "cls_token"),
    (r"^embeddings\.position_embedding(s|\.weight)", "pos_embed"),
    (r"^embeddings\.patch_embedding(s\.projection)?", "patch_embed.proj"),
    (r"^pre_layrnorm", "norm_pre"),
    (r"^(post_)?layernorm", "norm"),
    (r"^encoder\.layers?", "blocks"),
    (r"\.(layer_norm1|layernorm_before)", ".norm1"),
    (r"\.(layer_norm2|layernorm_after)", ".norm2"),
    (r"\.layer_scale(\d)\.lambda1", r".ls\1.gamma"),
    (r"\.(attention\.attention|self_attn)\.([qkv])\w+", r".attn.\2_part"),
    (r"\.(attention\.output\.dense|self_attn\.out_proj)", ".attn.proj"),
    (r"\.intermediate\.dense", ".mlp.fc1"),
    (r"\.output\.dense", ".mlp.fc2"),
    (r"^head\.probe", "attn_pool.latent"),
    (r"^head\.attention\.in_proj_", "attn_pool.qkv."),
    (r"^head\.attention\.out_proj", "attn_pool.proj"),
    (r"^head\.layernorm", "attn_pool.norm"),
    (r"^head\.mlp", "attn_pool.mlp"),
]
# Tensors that the image features do not depend on: classifiers, poolers, projections and the text encoder.
_UNUSED_TENSORS = re.compile(
    r"(fc|classifier|head|pooler|text_model|text_projection|visual_projection)\.|logit_|embeddings\.(mask|position_ids)"
)


def is_hugging_face(backbone: str) -> bool:
    """Return whether a backbone name is a Hugging Face id or a local path, rather than a timm name."""
    return not timm.is_model(backbone) and ("/" in backbone or is_local(backbone))


def model_type_of(model: str) -> str:
    """Return the `model_type` in a model's config.json, without any "_vision_model" suffix, or "" if it has none."""
    return (
        read_model_json(model, "config.json", "MODEL.BACKBONE.NAME").get("model_type", "").removesuffix("_vision_model")
    )


def architecture_of(model: str) -> Architecture:
    """Return the arguments that build the timm equivalent of a Hugging Face model.

    Args:
        model: A Hugging Face id or a local folder.

    Raises:
        SemAlignError: Its config.json is missing or unreadable, or describes an unsupported architecture.
    """
    import transformers  # slow to import, but it knows the defaults that a config.json leaves out

    kind = model_type_of(model)
    if not kind:
        raise SemAlignError(
            f"The backbone {model} is not a timm name, and has no config.json of a Hugging Face model.\n"
            "Check the name, or give --backbone a local folder that holds the model."
        )
    if kind in ("resnet", *_TRANSFORMERS):
        raw_config = read_model_json(model, "config.json")
        try:
            config = transformers.AutoConfig.for_model(
                **raw_config.get("vision_config", {}) | _vision_overrides(raw_config)
            )
        except (TypeError, ValueError) as error:
            raise SemAlignError(f"Cannot read the config.json of {model}: {first_line(error)}.") from None
        architecture = _resnet(config) if kind == "resnet" else _transformer(kind, config)
        if architecture:
            return architecture
    raise SemAlignError(
        f"{model} is a Hugging Face model ({kind}) that SemAlign cannot rebuild. Give --backbone its name in timm.\n"
        "The supported models are the standard ResNet, ViT and DINOv2, and the image encoders of CLIP and SigLIP."
    )


def convert_to_timm(tensors: dict[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
    """Convert a state dict from transformers, timm or torchvision to the names and shapes of a timm network.

    Args:
        tensors: The content of a weights file.
        network: The timm network to load them into. Position embeddings are resampled to its input size.

    Returns:
        A state dict for `network`, without the tensors that the image features do not depend on.
    """
    own_names = network.state_dict().keys()
    renamed = {name if name in own_names else _renamed(name): tensor for name, tensor in tensors.items()}
    found = {name: tensor for name, tensor in renamed.items() if name in own_names or not _UNUSED_TENSORS.match(name)}
    # timm fuses the query, key and value of self-attention, but keeps the query of attention pooling apart.
    for name in [name for name in found if ".q_part." in name]:
        parts = [found.pop(name.replace("q_part", f"{part}_part")) for part in "qkv"]
        found[name.replace("q_part", "qkv")] = torch.cat(parts)
    for name in [name for name in found if name.startswith("attn_pool.qkv.")]:
        query, *key_and_value = found.pop(name).chunk(3)
        found |= {name.replace("qkv", "q"): query, name.replace("qkv", "kv"): torch.cat(key_and_value)}
    if "pos_embed" in found and "pos_embed" not in tensors:
        found |= _convert_tokens(network, found)
    elif "pos_embed" in found and isinstance(network, VisionTransformer):  # timm's own file, perhaps for another size
        found["pos_embed"] = _resampled_as_in_timm(network, found["pos_embed"])
    return found


def _vision_overrides(raw_config: dict[str, Any]) -> dict[str, Any]:
    """Return what to merge into `vision_config`: its model type for CLIP and SigLIP, or else the whole config."""
    kind = raw_config["model_type"]
    return {"model_type": f"{kind}_vision_model"} if kind in ("clip", "siglip") else raw_config


def _resnet(config: Any) -> Architecture | None:
    name = _RESNETS.get((config.layer_type, *config.depths))
    is_standard = config.hidden_act == "relu" and not (
        config.downsample_in_first_stage or config.downsample_in_bottleneck
    )
    return {"model_name": name} if name and is_standard else None


def _transformer(kind: str, config: Any) -> Architecture | None:
    if config.hidden_act not in _ACTIVATIONS or getattr(config, "use_swiglu_ffn", False):
        return None
    return _TRANSFORMERS[kind] | {
        "model_name": "vit_base_patch16_224",
        "patch_size": config.patch_size,
        "embed_dim": config.hidden_size,
        "depth": config.num_hidden_layers,
        "num_heads": config.num_attention_heads,
        # timm rounds the hidden width down, so add 0.5 to keep a ratio such as 4304 / 1152 from losing a unit.
        "mlp_ratio": config.mlp_ratio if kind == "dinov2" else (config.intermediate_size + 0.5) / config.hidden_size,
        "qkv_bias": getattr(config, "qkv_bias", True),
        "act_layer": _ACTIVATIONS[config.hidden_act],
        "eps": config.layer_norm_eps,
    }


def _resampled_as_in_timm(network: Any, positions: Tensor) -> Tensor:
    if positions.shape == network.pos_embed.shape:
        return positions
    prefix_tokens = 0 if network.no_embed_class else network.num_prefix_tokens
    return resample_abs_pos_embed(positions, network.patch_embed.grid_size, num_prefix_tokens=prefix_tokens)


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMINGS:
        name = re.sub(pattern, replacement, name, count=1)  # type: ignore[call-overload]
    return name


def _convert_tokens(network: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Reshape the class token and position embeddings for timm, resampling the positions as transformers does."""
    width = tensors["pos_embed"].shape[-1]
    tokens = {name: each.view(1, -1, width) for name, each in tensors.items() if name in ("pos_embed", "cls_token")}
    side = math.isqrt(tokens["pos_embed"].shape[1] - network.num_prefix_tokens)
    tokens["pos_embed"] = resample_abs_pos_embed(
        tokens["pos_embed"], network.patch_embed.grid_size, [side, side], network.num_prefix_tokens, antialias=False
    )
    return tokens
