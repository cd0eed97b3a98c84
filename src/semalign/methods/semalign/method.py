"""SemAlign: FixMatch with a stochastic head, features aligned to language, and no image wasted."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from yacs.config import CfgNode

from semalign import losses
from semalign.config.keys import PROMPT_OPTIONS
from semalign.config.option import Option
from semalign.methods.base import Method, classifier_option
from semalign.methods.semalign.prototypes import (
    BETTER_TEXT,
    Prototypes,
    random_prototypes,
    refuse_equal_prototypes,
    shuffled_prototypes,
    text_prototypes,
)
from semalign.methods.semalign.restyle import Restyle, phase_only, reduce_texture, swap_amplitude
from semalign.methods.step import Batch, OfImages, PseudoLabels, Step
from semalign.models.backbone import Backbone
from semalign.models.prompts import class_prompts, format_prompts
from semalign.utils.fingerprints import name_with_fingerprint
from semalign.utils.log import logger


class SemAlign(Method):
    options = Method.options | {
        "CLASSIFIER": classifier_option("stochastic"),
        "APPLY_EML": Option(True, "L_EML, half of Table 2's L_out"),
        "APPLY_ANL": Option(True, "L_ANL, the other half"),
        "APPLY_EXTRA_AUG": Option(True, "the three extra augmentations"),
        "APPLY_SA": Option(True, "L_SA"),
        "APPLY_CON": Option(True, "L_con"),
        "APPLY_ORTH": Option(True, "L_orth, and the refinement with it"),
        "TEXT_ENCODER": Option(
            "openai/clip-vit-base-patch16",
            "a Hugging Face id or folder, an OpenAI `clip` name or checkpoint, or a `.npy` with a row for each class",
            is_location=True,
        ),
        **PROMPT_OPTIONS,
        "PROTOTYPES": Option(
            "text", "from text, from the wrong classes' text, or from none", ("text", "shuffled", "random")
        ),
        "TEMPERATURE": Option(0.05, "of L_SA", minimum=1e-4),
        "SA_TARGET": Option("hard", "L_SA's target: the pseudo-label, or the probabilities", ("hard", "soft")),
        "MASK_CON": Option(True, "L_con counts confident images only"),
        "RFR_ALPHA": Option(0.9, "the embeddings' share in a refined prototype", minimum=0, maximum=1),
        "RFR_REDUCTION": Option(4, "text width over the autoencoder's hidden width", minimum=1),
        "EXTRA_AUG_PROB": Option(1 / 6, "probability of each extra augmentation", minimum=0, maximum=1 / 3),
        "BANK_SIZE": Option(256, "entries in the amplitude bank", minimum=1, maximum=65536),
        "UNLABELED_ONLY": Option(False, "keep labeled images out of the unsupervised terms"),
        "K_PER_DOMAIN": Option(False, "choose k for each domain, not for the step"),
    }
    page_views = {
        "Phase only": phase_only,
        "Amplitude swap": lambda images: swap_amplitude(images, images.roll(1, 0)),
        "Texture reduction": reduce_texture,
    }

    def __init__(self, backbone: Backbone, class_names: Sequence[str], cfg: CfgNode) -> None:
        super().__init__(backbone, class_names, cfg)
        settings = self.settings
        self.restyle: Restyle | None = None
        self.prototypes: Prototypes | None = None
        if settings.APPLY_EXTRA_AUG:
            self.restyle = Restyle(settings.EXTRA_AUG_PROB, settings.BANK_SIZE, cfg.INPUT.SIZE)
        if _has_prototypes(settings):
            self.prototypes = _refining(self._first_prototypes(cfg.SEED), backbone.width, settings)

    def _first_prototypes(self, seed: int) -> Tensor:
        settings = self.settings
        if settings.PROTOTYPES == "random":
            return random_prototypes(self.num_classes, self.backbone.width, seed)
        logger.info(f"Text encoder: {settings.TEXT_ENCODER}")
        prompts = class_prompts(self.class_names, settings.TEMPLATES, settings.DESCRIPTIONS, BETTER_TEXT)
        embeddings = text_prototypes(settings.TEXT_ENCODER, prompts)
        return shuffled_prototypes(embeddings, seed) if settings.PROTOTYPES == "shuffled" else embeddings

    def check_start(self) -> None:
        if self.prototypes is not None:
            refuse_equal_prototypes(self.prototypes.embeddings, self.class_names, self.settings.TEXT_ENCODER)

    def before_strong_view(self, originals: Tensor, rng: np.random.Generator) -> Tensor:
        return self.restyle(originals, rng) if self.restyle else originals

    def step(self, batch: Batch) -> Step:
        terms, of_all = self._weak_terms(batch)
        pseudo = self._counted(batch, of_all)
        strong_logits = self._counted(batch, self.sampled_logits(self.features(batch.strong)))
        terms["unsupervised"] = self.consistency_loss(batch, strong_logits, pseudo)
        output_terms, k = self._output_terms(pseudo.logits, strong_logits)
        return Step(terms | _scaled(batch, output_terms), of_all, {"k": k})

    def _counted(self, batch: Batch, values: OfImages) -> OfImages:
        """Of the images that the unsupervised terms count."""
        return batch.unlabeled(values) if self.settings.UNLABELED_ONLY else values

    def _weak_terms(self, batch: Batch) -> tuple[dict[str, Tensor], PseudoLabels]:
        features = self.features(batch.weak)
        pseudo = self.pseudo_label(features)
        terms = {"supervised": self.supervised_loss(batch, batch.labeled(features))}
        feature_terms = self._feature_terms(self._counted(batch, features).flatten(0, 1), self._counted(batch, pseudo))
        return self.settled(terms | _scaled(batch, feature_terms)), pseudo

    def _feature_terms(self, features: Tensor, pseudo: PseudoLabels) -> dict[str, Tensor]:
        """L_feat, eq. 8."""
        if self.prototypes is None:
            return {}
        settings, terms = self.settings, {}
        similarity = self.prototypes.similarity(features)
        labels, mask = pseudo.labels.flatten(), pseudo.mask.flatten()
        if settings.APPLY_SA:
            targets = pseudo.probabilities.flatten(0, 1) if settings.SA_TARGET == "soft" else labels
            terms["alignment"] = losses.semantic_alignment(similarity, targets, mask, settings.TEMPERATURE)
        if settings.APPLY_CON:
            terms["contrast"] = losses.contrast(
                similarity, labels, mask if settings.MASK_CON else torch.ones_like(mask)
            )
        if settings.APPLY_ORTH:
            terms["orthogonality"] = losses.orthogonality(self.prototypes())
        return terms

    def _output_terms(self, weak: Tensor, strong: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """L_out, section 3.4, and the mean k."""
        settings, terms = self.settings, {}
        if not settings.K_PER_DOMAIN:
            weak, strong = weak.flatten(0, 1)[None], strong.flatten(0, 1)[None]
        groups = [(w, s, losses.adaptive_k(w, s)) for w, s in zip(weak, strong, strict=True)]
        for name, loss, is_on in [
            ("entropy_meaning", losses.entropy_meaning, settings.APPLY_EML),
            ("adaptive_negative", losses.adaptive_negative, settings.APPLY_ANL),
        ]:
            if is_on:
                terms[name] = torch.stack([loss(*group, settings.CONF_THRE) for group in groups]).mean()
        return terms, torch.stack([k for *_, k in groups]).float().mean()

    def result_entries(self) -> dict[str, Any]:
        return {"text_encoder": name_with_fingerprint(self.settings.TEXT_ENCODER)} if _reads_text(self.settings) else {}

    @classmethod
    def check_notes(cls, settings: Mapping[str, Any], class_names: Sequence[str]) -> str:
        if not _reads_text(settings):
            return super().check_notes(settings, class_names)
        encoder = settings["TEXT_ENCODER"]
        if encoder.endswith(".npy"):
            return f"Prompts: none. The rows of {encoder} must be, in order: {class_names}"
        prompts = class_prompts(class_names, settings["TEMPLATES"], settings["DESCRIPTIONS"], BETTER_TEXT)
        return format_prompts(prompts, encoder)

    @classmethod
    def page_prototypes(cls, settings: Mapping[str, Any], state: Mapping[str, Tensor], width: int) -> dict[str, Tensor]:
        if "prototypes.embeddings" not in state or "RFR_ALPHA" not in settings:
            return {}
        prototypes = _refining(state["prototypes.embeddings"], width, settings)
        prototypes.load_state_dict({key: state[f"prototypes.{key}"] for key in prototypes.state_dict()})
        return {"Before refinement": prototypes.embeddings, "After": prototypes().detach()}


def _scaled(batch: Batch, means: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: batch.scale * mean for name, mean in means.items()}


def _has_prototypes(settings: Mapping[str, Any]) -> bool:
    return settings["APPLY_SA"] or settings["APPLY_CON"] or settings["APPLY_ORTH"]


def _reads_text(settings: Mapping[str, Any]) -> bool:
    return _has_prototypes(settings) and settings["PROTOTYPES"] != "random"


def _refining(embeddings: Tensor, feature_width: int, settings: Mapping[str, Any]) -> Prototypes:
    alpha = settings["RFR_ALPHA"] if settings["APPLY_ORTH"] else 1
    return Prototypes(embeddings, feature_width, alpha=alpha, reduction=settings["RFR_REDUCTION"])
