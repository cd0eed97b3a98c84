"""From a run's config to its backbone, with its first weights: pretrained, random, or an earlier run's."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from semalign.config.config import Config
from semalign.errors import SemAlignError
from semalign.inference.checkpoint import stored_classifier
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


def initial_weights(cfg: Config) -> str | None:
    """Their name, or None for random ones."""
    backbone = cfg.MODEL.BACKBONE
    if cfg.MODEL.INIT_WEIGHTS or not backbone.PRETRAINED:
        return cfg.MODEL.INIT_WEIGHTS or None
    return backbone.WEIGHTS or PAPER_WEIGHTS.get(backbone.NAME, backbone.NAME)


def build_backbone(cfg: Config) -> Backbone:
    images, options, weights = cfg.INPUT, cfg.MODEL.BACKBONE, initial_weights(cfg)
    mean, std = (images.PIXEL_MEAN, images.PIXEL_STD) if "normalize" in images.TRANSFORMS else ((0, 0, 0), (1, 1, 1))
    spec = BackboneSpec(options.NAME, images.SIZE, mean, std)
    if cfg.MODEL.INIT_WEIGHTS:
        backbone = _earlier_backbone(spec, cfg.MODEL.INIT_WEIGHTS)
    elif is_hugging_face(spec.name):
        backbone = create_backbone(
            replace(spec, name=_short(spec.name), architecture=architecture_of(spec.name)), weights
        )
    else:
        backbone = create_backbone(spec, weights)
    backbone.train_only_last(options.TRAINED_BLOCKS)
    logger.info(f"Backbone: {backbone.spec.name}, weights: {weights or 'random'}")
    return backbone


def _earlier_backbone(spec: BackboneSpec, stored: str) -> Backbone:
    earlier = stored_classifier(stored).backbone
    if _short(spec.name) != earlier.spec.name:
        raise SemAlignError(f"{stored} has the backbone {earlier.spec.name}. Add --backbone {earlier.spec.name}.")
    return resize_backbone(replace(earlier.spec, size=spec.size, mean=spec.mean, std=spec.std), earlier)


def _short(name: str) -> str:
    """A stored model does not say where on a disk its backbone came from."""
    return Path(name).expanduser().resolve().name if is_hugging_face(name) and is_local(name) else name


def build_method(cfg: Config, class_names: list[str]) -> Method:
    seed_everything(cfg.SEED)
    method = find_method(cfg.TRAINER.NAME)(build_backbone(cfg), class_names, cfg.node)
    check_method(method)
    if cfg.MODEL.INIT_WEIGHTS:
        taken = stored_classifier(cfg.MODEL.INIT_WEIGHTS).initialize_head(method.head, class_names)
        logger.info(f"The head starts from the earlier one's for {taken} of {len(class_names)} classes.")
    return method


def check_method(method: Method) -> None:
    """Refuse what is wrong with a method as soon as it is built, before any image is decoded."""
    views = method.views
    is_collection = isinstance(views, Collection) and not isinstance(views, str)
    if not is_collection or any(view not in VIEWS for view in views) or len(set(views)) < len(views):
        raise SemAlignError(
            f"{type(method).__name__}.views is {views!r}, but a batch has only the views {VIEWS}, each once.\n"
            "Give a tuple of those names, such as ('weak',) or ('weak', 'strong')."
        )
    require_backbone(method)


def require_backbone(model: BackboneAndHead) -> None:
    if not isinstance(model.backbone, Backbone):
        raise SemAlignError(
            f"The method replaces its backbone by a {type(model.backbone).__name__}, which no checkpoint can restore.\n"
            "Keep the backbone that it is given, and choose that with MODEL.BACKBONE.NAME."
        )
