"""From a run's config to its backbone, with its first weights: pretrained, random, or an earlier run's."""

from dataclasses import replace
from pathlib import Path

from semalign.config.config import Config
from semalign.errors import SemAlignError
from semalign.inference.loading import stored_classifier
from semalign.log import logger
from semalign.models.backbone import Backbone, BackboneSpec
from semalign.models.hub import is_local
from semalign.models.pretraining import PAPER_WEIGHTS
from semalign.models.towers import architecture_of, is_hugging_face
from semalign.models.weights import build_backbone, rebuild_backbone


def first_weights(cfg: Config) -> str | None:
    """Their name, or None for random ones."""
    backbone = cfg.MODEL.BACKBONE
    if cfg.MODEL.INIT_WEIGHTS or not backbone.PRETRAINED:
        return cfg.MODEL.INIT_WEIGHTS or None
    return backbone.WEIGHTS or PAPER_WEIGHTS.get(backbone.NAME, backbone.NAME)


def backbone_of(cfg: Config) -> Backbone:
    images, options, weights = cfg.INPUT, cfg.MODEL.BACKBONE, first_weights(cfg)
    mean, std = (images.PIXEL_MEAN, images.PIXEL_STD) if "normalize" in images.TRANSFORMS else ((0, 0, 0), (1, 1, 1))
    spec = BackboneSpec(options.NAME, images.SIZE, mean, std)
    if cfg.MODEL.INIT_WEIGHTS:
        backbone = _earlier_backbone(spec, cfg.MODEL.INIT_WEIGHTS)
    elif is_hugging_face(spec.name):
        backbone = build_backbone(
            replace(spec, name=_short(spec.name), architecture=architecture_of(spec.name)), weights
        )
    else:
        backbone = build_backbone(spec, weights)
    backbone.train_only_last(options.TRAINED_BLOCKS)
    logger.info(f"Backbone: {backbone.spec.name}, weights: {weights or 'random'}")
    return backbone


def _earlier_backbone(spec: BackboneSpec, stored: str) -> Backbone:
    earlier = stored_classifier(stored).backbone
    if _short(spec.name) != earlier.spec.name:
        raise SemAlignError(f"{stored} has the backbone {earlier.spec.name}. Add --backbone {earlier.spec.name}.")
    return rebuild_backbone(replace(earlier.spec, size=spec.size, mean=spec.mean, std=spec.std), earlier)


def _short(name: str) -> str:
    """A stored model does not say where on a disk its backbone came from."""
    return Path(name).expanduser().resolve().name if is_hugging_face(name) and is_local(name) else name
