"""The parts that methods share."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from yacs.config import CfgNode

from semalign.config.keys import optimizer_options
from semalign.config.option import Option, under
from semalign.losses import masked_cross_entropy
from semalign.methods.ema import BackboneAndHead
from semalign.methods.step import Batch, PseudoLabels, RunSize, Step, require_view
from semalign.models.backbone import Backbone
from semalign.models.heads import Head, LinearHead, StochasticHead

DEFINED: list[type["Method"]] = []  # in order


def classifier_option(default: str) -> Option:
    return Option(default, "the head: affine, or StyleMatch's stochastic cosine head", choices=("normal", "stochastic"))


class Method(nn.Module):
    """Subclass this and write `step`; the class's name is then a trainer under both hosts."""

    options: ClassVar[dict[str, Option]] = {
        "CONF_THRE": Option(0.95, "confidence that a pseudo-label needs", minimum=0, maximum=1),
        "STRONG_TRANSFORMS": Option(("random_flip", "randaugment_fixmatch", "normalize", "cutout"), "the strong view"),
        "CLASSIFIER": classifier_option("normal"),
        **under("C_OPTIM", optimizer_options(0.01)),
    }
    uses_unlabeled: ClassVar[bool] = True
    stores_epoch_state: ClassVar[bool] = True  # all that `before_epoch` sets is in a buffer; say so beside it
    views: tuple[str, ...] = ("weak", "strong")
    needs_domains: bool = False  # it compares or mixes source domains, so each needs its own group in a batch
    page_views: ClassVar[dict[str, Callable[[Tensor], Tensor]]] = {}  # its own augmentations, by title, for a page
    backpropagate: Callable[[Tensor], None] | None = None  # set by the run that trains it

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        DEFINED.append(cls)

    @classmethod
    def dassl_name(cls) -> str:
        return "SSDGFixMatch" if cls.__name__ == "FixMatch" else cls.__name__  # Dassl has another FixMatch

    @classmethod
    def node(cls) -> str:
        """Where its options live: the one node that Dassl's train.py leaves a trainer."""
        return f"TRAINER.{cls.dassl_name().upper()}"

    @classmethod
    def settings_in(cls, cfg: CfgNode) -> CfgNode:
        return cfg.TRAINER[cls.dassl_name().upper()]

    @classmethod
    def resumes_within_epochs(cls) -> bool:
        """A subclass with a `before_epoch` of its own does not inherit the promise that its state is stored."""
        nearest = next(vars(each) for each in cls.__mro__ if {"before_epoch", "stores_epoch_state"} & vars(each).keys())
        return nearest.get("stores_epoch_state", False)

    def __init__(self, backbone: Backbone, class_names: Sequence[str], cfg: CfgNode) -> None:
        super().__init__()
        self.settings = self.settings_in(cfg)
        self.class_names, self.num_classes = list(class_names), len(class_names)
        self.backbone = backbone
        self.head = self.build_head()

    @property
    def title(self) -> str:
        """Its row in tables."""
        return type(self).__name__

    def build_head(self) -> Head:
        kind = StochasticHead if self.settings.get("CLASSIFIER") == "stochastic" else LinearHead
        return kind(self.backbone.width, self.num_classes)

    def optimizer_node(self, parameter_name: str) -> str:
        """Which of its nodes sets the optimiser of a parameter outside the backbone."""
        return "C_OPTIM"

    def check_start(self) -> None:
        """May refuse to start a new run, with a `SemAlignError`."""

    def before_training(self, size: RunSize) -> None:
        """May register buffers whose shape depends on the run. A checkpoint is loaded after this."""

    def before_epoch(self, labeled_batches: Iterable[Batch]) -> None:
        """May read one pass of the labeled images, as plain views."""

    def before_strong_view(self, originals: Tensor, rng: np.random.Generator) -> Tensor:
        """May change the images that the strong view is drawn from."""
        return originals

    def step(self, batch: Batch) -> Step:
        raise NotImplementedError

    def after_step(self, batch: Batch) -> None:
        """May act once the optimisers have, without gradients."""

    def tested_model(self) -> BackboneAndHead:
        """What is scored, stored and exported: the method itself, or its teacher."""
        return self

    def result_entries(self) -> dict[str, Any]:
        """What it adds to result.json, as JSON values."""
        return {}

    @classmethod
    def check_notes(cls, settings: Mapping[str, Any], class_names: Sequence[str]) -> str:
        """What `semalign check` shows of its own inputs, without building it."""
        return "Prompts: none, as these settings use no text."

    @classmethod
    def page_prototypes(cls, settings: Mapping[str, Any], state: Mapping[str, Tensor], width: int) -> dict[str, Tensor]:
        """Unit rows, one for each class, by title: a run's page shows their cosines. `width` is the backbone's.

        A page runs no code of a user's, so each shipped method is asked, and answers if the stored state is its kind.
        """
        return {}

    def settled(self, terms: dict[str, Tensor]) -> dict[str, Tensor]:
        """The terms, backpropagated at once, which frees their passes' memory. No later term may share a pass."""
        if self.backpropagate is None:
            return terms
        self.backpropagate(torch.stack(list(terms.values())).sum())
        return {name: term.detach() for name, term in terms.items()}

    def features(self, view: Iterable[Tensor]) -> Tensor:
        """(groups, images, width), as from one backbone pass for each group."""
        require_view(view)
        return self.backbone.forward_groups(view)

    def sampled_logits(self, features: Tensor) -> Tensor:
        return self.head.sample_groups(features)

    @torch.no_grad()
    def pseudo_label(self, features: Tensor) -> PseudoLabels:
        return PseudoLabels(self.head(features), self.settings.CONF_THRE)

    def supervised_loss(self, batch: Batch, labeled_features: Tensor) -> Tensor:
        logits = self.sampled_logits(labeled_features)
        return batch.scale * F.cross_entropy(logits.flatten(0, 1), batch.labels.flatten())

    def consistency_loss(self, batch: Batch, logits: Tensor, pseudo: PseudoLabels) -> Tensor:
        return batch.scale * masked_cross_entropy(logits.flatten(0, 1), pseudo.labels.flatten(), pseudo.mask.flatten())


def another_group(group: int, groups: int) -> int:
    """A random other one, or the same where the sources are pooled."""
    return random.choice([other for other in range(groups) if other != group] or [group])
