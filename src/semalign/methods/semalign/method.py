"""SemAlign's training step. Equation and section numbers are the paper's; docs/method.md explains each term."""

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
    PROMPT_ADVICE,
    Prototypes,
    random_prototypes,
    refuse_equal_prototypes,
    shuffled_prototypes,
    text_prototypes,
)
from semalign.methods.semalign.restyle import Restyle, phase_only, reduce_texture, swap_amplitude
from semalign.methods.step import Batch, PerImage, PseudoLabels, Step
from semalign.models.backbone import Backbone
from semalign.models.prompts import class_prompts, format_prompts
from semalign.utils.fingerprints import name_with_fingerprint
from semalign.utils.log import logger


class SemAlign(Method):
    """FixMatch with a stochastic head, and features that are aligned with text embeddings of the class names.

    It adds three style augmentations, and FullMatch's two losses. Those also learn from the probabilities of the
    classes other than the pseudo-label, and from the images that are not confident enough for FixMatch.

    Attributes:
        restyle: The extra augmentations, or None if they are off.
        prototypes: The class prototypes, or None if no loss uses them.
    """

    options = Method.options | {
        "CLASSIFIER": classifier_option("stochastic"),
        "APPLY_EML": Option(
            True, "Whether to use the entropy meaning loss L_EML, one half of L_out in the paper's Table 2."
        ),
        "APPLY_ANL": Option(
            True, "Whether to use the adaptive negative learning loss L_ANL, one half of L_out in the paper's Table 2."
        ),
        "APPLY_EXTRA_AUG": Option(
            True,
            "Whether to add the phase-only, amplitude-swap and texture-reduction augmentations to the strong view.",
        ),
        "APPLY_SA": Option(True, "Whether to use the semantic alignment loss L_SA."),
        "APPLY_CON": Option(True, "Whether to use the contrastive loss L_con between features and class prototypes."),
        "APPLY_ORTH": Option(
            True, "Whether to refine the class prototypes and keep them orthogonal with the loss L_orth."
        ),
        "TEXT_ENCODER": Option(
            "openai/clip-vit-base-patch16",
            "The text encoder that embeds the class prompts: a Hugging Face id or folder, or an OpenAI `clip` name or "
            "checkpoint. It can also be a `.npy` file with one embedding for each class.",
            is_location=True,
        ),
        **PROMPT_OPTIONS,
        "PROTOTYPES": Option(
            "text",
            "Where the class prototypes come from: `text` embeds each class's prompts. As controls, `shuffled` gives "
            "each class another class's embedding, and `random` uses random orthonormal vectors.",
            ("text", "shuffled", "random"),
        ),
        "TEMPERATURE": Option(0.05, "Softmax temperature of the semantic alignment loss L_SA.", minimum=1e-4),
        "SA_TARGET": Option(
            "hard",
            "The target of the semantic alignment loss L_SA: `hard` is the pseudo-label, and `soft` is the weak view's "
            "probabilities.",
            ("hard", "soft"),
        ),
        "MASK_CON": Option(
            True, "Whether the contrastive loss L_con counts only images with a confident pseudo-label."
        ),
        "RFR_ALPHA": Option(
            0.9,
            "Weight of the text embedding in the residual feature refinement (RFR) of a prototype. The rest goes to "
            "the autoencoder's output.",
            minimum=0,
            maximum=1,
        ),
        "RFR_REDUCTION": Option(
            4,
            "Ratio of the text embedding's width to the hidden width of the autoencoder that refines the prototypes.",
            minimum=1,
        ),
        "EXTRA_AUG_PROB": Option(
            1 / 6,
            "Probability of each of the three extra augmentations. An image gets at most one of them.",
            minimum=0,
            maximum=1 / 3,
        ),
        "BANK_SIZE": Option(
            256,
            "Number of recent training images that the amplitude swap draws its amplitudes from.",
            minimum=1,
            maximum=65536,
        ),
        "UNLABELED_ONLY": Option(False, "Whether to leave the labeled images out of the unsupervised losses."),
        "K_PER_DOMAIN": Option(
            False, "Whether to choose the top-k cut-off of L_EML and L_ANL for each domain, rather than for the batch."
        ),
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
            self.prototypes = _build_prototypes(self._initial_prototypes(cfg.SEED), backbone.width, settings)

    def _initial_prototypes(self, seed: int) -> Tensor:
        """Return the frozen class embeddings that the PROTOTYPES option asks for, (classes, embedding width)."""
        settings = self.settings
        if settings.PROTOTYPES == "random":
            return random_prototypes(self.num_classes, self.backbone.width, seed)
        logger.info(f"Text encoder: {settings.TEXT_ENCODER}")
        prompts = class_prompts(self.class_names, settings.TEMPLATES, settings.DESCRIPTIONS, PROMPT_ADVICE)
        embeddings = text_prototypes(settings.TEXT_ENCODER, prompts)
        return shuffled_prototypes(embeddings, seed) if settings.PROTOTYPES == "shuffled" else embeddings

    def check_start(self) -> None:
        """Refuse to start if two classes have the same prototype."""
        if self.prototypes is not None:
            refuse_equal_prototypes(self.prototypes.embeddings, self.class_names, self.settings.TEXT_ENCODER)

    def before_strong_view(self, originals: Tensor, rng: np.random.Generator) -> Tensor:
        """Apply the extra augmentations, if they are on."""
        return self.restyle(originals, rng) if self.restyle else originals

    def step(self, batch: Batch) -> Step:
        """Return the weak view's supervised and feature losses, and the strong view's consistency and output losses."""
        terms, all_pseudo = self._weak_terms(batch)
        pseudo = self._for_unsupervised(batch, all_pseudo)
        strong_logits = self._for_unsupervised(batch, self.sampled_logits(self.features(batch.strong)))
        terms["unsupervised"] = self.consistency_loss(batch, strong_logits, pseudo)
        output_terms, k = self._output_terms(pseudo.logits, strong_logits)
        return Step(terms | _scaled(batch, output_terms), all_pseudo, {"k": k})

    def _for_unsupervised(self, batch: Batch, values: PerImage) -> PerImage:
        """Select the entries of the images that the unsupervised losses count."""
        return batch.unlabeled(values) if self.settings.UNLABELED_ONLY else values

    def _weak_terms(self, batch: Batch) -> tuple[dict[str, Tensor], PseudoLabels]:
        """Return the weak view's losses, already backpropagated, and the pseudo-labels of all images."""
        features = self.features(batch.weak)
        pseudo = self.pseudo_label(features)
        terms = {"supervised": self.supervised_loss(batch, batch.labeled(features))}
        counted_features = self._for_unsupervised(batch, features).flatten(0, 1)
        feature_terms = self._feature_terms(counted_features, self._for_unsupervised(batch, pseudo))
        return self.settled(terms | _scaled(batch, feature_terms)), pseudo

    def _feature_terms(self, features: Tensor, pseudo: PseudoLabels) -> dict[str, Tensor]:
        """Return the terms of L_feat (eq. 8) that are on, for features of shape (images, width)."""
        if self.prototypes is None:
            return {}
        settings, terms = self.settings, {}
        similarity = self.prototypes.similarity(features)
        labels, mask = pseudo.labels.flatten(), pseudo.mask.flatten()
        if settings.APPLY_SA:
            targets = pseudo.probabilities.flatten(0, 1) if settings.SA_TARGET == "soft" else labels
            terms["alignment"] = losses.semantic_alignment(similarity, targets, mask, settings.TEMPERATURE)
        if settings.APPLY_CON:
            contrast_mask = mask if settings.MASK_CON else torch.ones_like(mask)
            terms["contrast"] = losses.contrast(similarity, labels, contrast_mask)
        if settings.APPLY_ORTH:
            terms["orthogonality"] = losses.orthogonality(self.prototypes())
        return terms

    def _output_terms(self, weak: Tensor, strong: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Return the terms of L_out (section 3.4) that are on, and the mean k. Logits are (groups, images, classes)."""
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
        """Return the text encoder's name and fingerprint for result.json, if the run uses text."""
        return {"text_encoder": name_with_fingerprint(self.settings.TEXT_ENCODER)} if _uses_text(self.settings) else {}

    @classmethod
    def check_notes(cls, settings: Mapping[str, Any], class_names: Sequence[str]) -> str:
        """Return the prompts of each class, for `semalign check` to print."""
        if not _uses_text(settings):
            return super().check_notes(settings, class_names)
        encoder = settings["TEXT_ENCODER"]
        if encoder.endswith(".npy"):
            return f"Prompts: none. The rows of {encoder} must be, in order: {class_names}"
        prompts = class_prompts(class_names, settings["TEMPLATES"], settings["DESCRIPTIONS"], PROMPT_ADVICE)
        return format_prompts(prompts, encoder)

    @classmethod
    def page_prototypes(cls, settings: Mapping[str, Any], state: Mapping[str, Tensor], width: int) -> dict[str, Tensor]:
        """Return a stored run's prototypes before and after refinement, or nothing if it has none of SemAlign's."""
        if "prototypes.embeddings" not in state or "RFR_ALPHA" not in settings:
            return {}
        prototypes = _build_prototypes(state["prototypes.embeddings"], width, settings)
        prototypes.load_state_dict({key: state[f"prototypes.{key}"] for key in prototypes.state_dict()})
        return {"Before refinement": prototypes.embeddings, "After refinement": prototypes().detach()}


def _scaled(batch: Batch, means: dict[str, Tensor]) -> dict[str, Tensor]:
    """Bring means over the whole batch to the scale of FixMatch's losses, which are sums over the domains."""
    return {name: batch.scale * mean for name, mean in means.items()}


def _has_prototypes(settings: Mapping[str, Any]) -> bool:
    return settings["APPLY_SA"] or settings["APPLY_CON"] or settings["APPLY_ORTH"]


def _uses_text(settings: Mapping[str, Any]) -> bool:
    return _has_prototypes(settings) and settings["PROTOTYPES"] != "random"


def _build_prototypes(embeddings: Tensor, feature_width: int, settings: Mapping[str, Any]) -> Prototypes:
    alpha = settings["RFR_ALPHA"] if settings["APPLY_ORTH"] else 1
    return Prototypes(embeddings, feature_width, alpha=alpha, reduction=settings["RFR_REDUCTION"])
