"""The class names, as the backbone's own text tower reads them."""

import re
from collections.abc import Sequence

from torch import Tensor
from yacs.config import CfgNode

from semalign.errors import SemAlignError, join_names
from semalign.models.pretrained.hf_to_timm import is_hugging_face
from semalign.models.pretrained.hub import read_model_json
from semalign.models.pretrained.input_stats import PAPER_WEIGHTS
from semalign.models.pretrained.weights import read_weights
from semalign.models.prompts import as_words, class_prompts
from semalign.models.text_encoder import class_embeddings, indistinguishable_classes
from semalign.setup.build import initial_weights
from semalign.utils.log import logger

_ADVICE = "--classes takes a YAML file of descriptions."


def zero_shot_prompts(
    cfg: CfgNode, class_names: Sequence[str], unlabeled: Sequence[str]
) -> dict[str, list[str]] | None:
    """The prompts of each class, or None if the fit will not use the names. It loads no weights."""
    settings = cfg.TRAINER.FIT
    if _model_type(initial_weights(cfg) or "") not in ("clip", "siglip"):
        _do_without(f"{cfg.MODEL.BACKBONE.NAME} has no text tower to read names with", class_names, unlabeled)
        return None
    if _are_numbered(class_names) and not settings.DESCRIPTIONS:
        _do_without("The names differ in their numbers alone", class_names, unlabeled)
        return None
    return class_prompts(class_names, settings.TEMPLATES, settings.DESCRIPTIONS, _ADVICE, _with_numerals)


def embed_class_names(cfg: CfgNode, class_names: Sequence[str], unlabeled: Sequence[str]) -> Tensor | None:
    """Their rows among the image features, or None where there is nothing to read. `unlabeled` classes need them."""
    if (prompts := zero_shot_prompts(cfg, class_names, unlabeled)) is None:
        return None
    model = initial_weights(cfg) or ""
    rows = class_embeddings(model, prompts, key="MODEL.BACKBONE.NAME", advice=_ADVICE)
    if len(twins := indistinguishable_classes(rows, class_names)) == len(class_names) or set(twins) & set(unlabeled):
        _do_without(f"The backbone cannot tell the names {join_names(twins)} apart", class_names, unlabeled)
        return None
    if _model_type(model) == "clip":  # its image features are taken before their projection
        rows = rows @ read_weights(model)["visual_projection.weight"].float()
    return rows


def _model_type(model: str) -> str | None:
    may_have_text = is_hugging_face(model.removeprefix("timm/")) and model not in PAPER_WEIGHTS.values()
    return read_model_json(model, "config.json").get("model_type") if may_have_text else None


def _do_without(reason: str, class_names: Sequence[str], unlabeled: Sequence[str]) -> None:
    if len(class_names) - len(unlabeled) < 2:
        raise SemAlignError(
            f"{reason}, and there are no labels of {join_names(unlabeled)}.\n"
            f"Label an image of each, or describe them to a SigLIP or CLIP: {_ADVICE}"
        )
    logger.info(f"{reason}, so the names are not used.")


def _with_numerals(class_name: str) -> str:
    """An image tower knows a number by its numerals, not by its word."""
    return f"number {class_name}" if class_name.isdecimal() else as_words(class_name)


def _are_numbered(class_names: Sequence[str]) -> bool:
    """As class_01 and class_02 are. Bare numerals may be what the images show."""
    stems = {re.sub(r"\d+", "", name) for name in class_names}
    return len(stems) == 1 and any(map(str.isalpha, *stems))
