"""Building a run's method and backbone from its config, with pretrained, random or an earlier run's weights."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from semalign.config.config import Config
from semalign.errors import SemAlignError
from semalign.inference.checkpoint import load_classifier_file
from semalign.methods import Method, find_method
from semalign.methods.ema import BackboneAndHead
from semalign.methods.step import VIEWS
from semalign.models.backbone import Backbone, BackboneSpec
from semalign.models.pretrained.hf_to_timm import architecture_of, is_hugging_face
from semalign.models.pretrained.hub import is_local
from semalign.models.pretrained.input_stats import PAPER_WEIGHTS
from semalign.models.pretrained.weights import create_backbone, resize_backbone
from semalign.utils.log import logger
from semalign.utils.seeding import seed_everything


def build_method(cfg: Config, class_names: list[str]) -> Method:
    """Seed the global random generators, and build the method that TRAINER.NAME names, on the CPU.

    With MODEL.INIT_WEIGHTS, the head starts from the earlier model's weights for the classes that the two share.

    Raises:
        SemAlignError: If the weights cannot be loaded, or if the method declares invalid views or replaces its
            backbone. These checks come before any image is decoded.
    """
    seed_everything(cfg.SEED)
    method = find_method(cfg.TRAINER.NAME)(build_backbone(cfg), class_names, cfg.node)
    _check_views(method)
    require_backbone(method)
    if cfg.MODEL.INIT_WEIGHTS:
        copied = load_classifier_file(cfg.MODEL.INIT_WEIGHTS).initialize_head(method.head, class_names)
        logger.info(f"The head is initialised from MODEL.INIT_WEIGHTS for {copied} of {len(class_names)} classes.")
    return method


def build_backbone(cfg: Config) -> Backbone:
    """Build the backbone with its initial weights, and freeze all but the last MODEL.BACKBONE.TRAINED_BLOCKS blocks."""
    weights = initial_weights(cfg)
    if "normalize" in cfg.INPUT.TRANSFORMS:
        mean, std = cfg.INPUT.PIXEL_MEAN, cfg.INPUT.PIXEL_STD
    else:
        mean, std = (0, 0, 0), (1, 1, 1)
    spec = BackboneSpec(cfg.MODEL.BACKBONE.NAME, cfg.INPUT.SIZE, mean, std)
    if cfg.MODEL.INIT_WEIGHTS:
        backbone = _load_earlier_backbone(spec, cfg.MODEL.INIT_WEIGHTS)
    elif is_hugging_face(spec.name):
        spec = replace(spec, name=_portable_name(spec.name), architecture=architecture_of(spec.name))
        backbone = create_backbone(spec, weights)
    else:
        backbone = create_backbone(spec, weights)
    backbone.freeze_all_but_last(cfg.MODEL.BACKBONE.TRAINED_BLOCKS)
    logger.info(f"Backbone: {backbone.spec.name}, weights: {weights or 'random'}")
    return backbone


def initial_weights(cfg: Config) -> str | None:
    """Return the name or path of the backbone's initial weights, or None if they are random."""
    if cfg.MODEL.INIT_WEIGHTS:
        return cfg.MODEL.INIT_WEIGHTS
    backbone = cfg.MODEL.BACKBONE
    if not backbone.PRETRAINED:
        return None
    return backbone.WEIGHTS or PAPER_WEIGHTS.get(backbone.NAME, backbone.NAME)


def require_backbone(model: BackboneAndHead) -> None:
    """Raise `SemAlignError` if a method has replaced its `Backbone` by another kind of module."""
    if not isinstance(model.backbone, Backbone):
        raise SemAlignError(
            f"The method replaces its backbone by a {type(model.backbone).__name__}, which no checkpoint can restore.\n"
            "Keep the backbone that it is given, and choose that with MODEL.BACKBONE.NAME."
        )


def _check_views(method: Method) -> None:
    views = method.views
    is_collection = isinstance(views, Collection) and not isinstance(views, str)
    if not is_collection or any(view not in VIEWS for view in views) or len(set(views)) < len(views):
        raise SemAlignError(
            f"{type(method).__name__}.views is {views!r}, but a batch has only the views {VIEWS}, each once.\n"
            "Give a tuple of those names, such as ('weak',) or ('weak', 'strong')."
        )


def _load_earlier_backbone(spec: BackboneSpec, file: str) -> Backbone:
    """Load the backbone of a checkpoint or an export, adapted to the input size and normalisation of `spec`."""
    earlier = load_classifier_file(file).backbone
    if _portable_name(spec.name) != earlier.spec.name:
        raise SemAlignError(f"{file} has the backbone {earlier.spec.name}. Add --backbone {earlier.spec.name}.")
    return resize_backbone(replace(earlier.spec, size=spec.size, mean=spec.mean, std=spec.std), earlier)


def _portable_name(name: str) -> str:
    """Reduce a local Hugging Face folder to its last component, so that a stored model holds no local path."""
    return Path(name).expanduser().resolve().name if is_hugging_face(name) and is_local(name) else name
