"""Text embeddings of the class names for the zero-shot head, from the text encoder of a CLIP or SigLIP backbone."""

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


def embed_class_names(cfg: CfgNode, class_names: Sequence[str], unlabeled: Sequence[str]) -> Tensor | None:
    """Embed the class names in the space of the backbone's image features.

    Args:
        cfg: The fit's config.
        class_names: All the classes, in the order of their labels.
        unlabeled: The names of the classes that have no labeled images, and so depend on the zero-shot head.

    Returns:
        Embeddings of shape (classes, width). None if `zero_shot_prompts` gives None, or if the text encoder cannot tell
        apart any of the names, or that of a class in `unlabeled`.

    Raises:
        SemAlignError: If the names cannot be used and fewer than two classes have labels.
    """
    if (prompts := zero_shot_prompts(cfg, class_names, unlabeled)) is None:
        return None
    model = initial_weights(cfg) or ""
    embeddings = class_embeddings(model, prompts, key="MODEL.BACKBONE.NAME", advice=_ADVICE)
    alike = indistinguishable_classes(embeddings, class_names)
    if len(alike) == len(class_names) or set(alike) & set(unlabeled):
        _skip_zero_shot(f"The text encoder cannot tell the names {join_names(alike)} apart", class_names, unlabeled)
        return None
    if _model_type(model) == "clip":  # the backbone returns CLIP's image features from before their projection
        embeddings = embeddings @ read_weights(model)["visual_projection.weight"].float()
    return embeddings


def zero_shot_prompts(
    cfg: CfgNode, class_names: Sequence[str], unlabeled: Sequence[str]
) -> dict[str, list[str]] | None:
    """Return the prompts of each class, by its name, without loading any weights.

    Args:
        cfg: The fit's config.
        class_names: All the classes, in the order of their labels.
        unlabeled: The names of the classes that have no labeled images, and so depend on the zero-shot head.

    Returns:
        The prompts, or None if there can be no zero-shot head: the backbone has no text encoder, or the names differ
        only in a number and have no descriptions.

    Raises:
        SemAlignError: If there can be no zero-shot head and fewer than two classes have labels.
    """
    settings = cfg.TRAINER.FIT
    if _model_type(initial_weights(cfg) or "") not in ("clip", "siglip"):
        _skip_zero_shot(f"The backbone {cfg.MODEL.BACKBONE.NAME} has no text encoder", class_names, unlabeled)
        return None
    if _differ_only_in_numbers(class_names) and not settings.DESCRIPTIONS:
        _skip_zero_shot("The class names differ only in their numbers", class_names, unlabeled)
        return None
    return class_prompts(class_names, settings.TEMPLATES, settings.DESCRIPTIONS, _ADVICE, _name_in_prompt)


def _model_type(model: str) -> str | None:
    """Return a Hugging Face model's `model_type`, or None for weights that cannot include a text encoder."""
    may_have_text_encoder = is_hugging_face(model.removeprefix("timm/")) and model not in PAPER_WEIGHTS.values()
    return read_model_json(model, "config.json").get("model_type") if may_have_text_encoder else None


def _skip_zero_shot(reason: str, class_names: Sequence[str], unlabeled: Sequence[str]) -> None:
    """Log why the fit has no zero-shot head, or refuse if the labels are too few to fit without one."""
    if len(class_names) - len(unlabeled) < 2:
        raise SemAlignError(
            f"{reason}, and no image is labeled {join_names(unlabeled)}.\n"
            f"Label an image of each class, or describe the classes to a SigLIP or CLIP --backbone: {_ADVICE}"
        )
    logger.info(f"{reason}, so the fit has no zero-shot head.")


def _name_in_prompt(class_name: str) -> str:
    """Write the class "7" as "number 7": an image encoder matches a digit better with its numeral than with "seven"."""
    return f"number {class_name}" if class_name.isdecimal() else as_words(class_name)


def _differ_only_in_numbers(class_names: Sequence[str]) -> bool:
    """Return True for names like class_01 and class_02, but not for bare numbers, which the images may show."""
    stems = {re.sub(r"\d+", "", name) for name in class_names}
    return len(stems) == 1 and any(char.isalpha() for char in stems.pop())
