"""The `Method` base class: the hooks that training calls, and the helpers that a `step` is written with."""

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

DEFINED_METHODS: list[type["Method"]] = []  # every subclass of Method, in the order of definition


def classifier_option(default: str) -> Option:
    """Return the CLASSIFIER option with the given default, which is "normal" or "stochastic"."""
    return Option(
        default,
        "The classifier head: `normal` is a linear layer, and `stochastic` is StyleMatch's stochastic cosine head.",
        choices=("normal", "stochastic"),
    )


class Method(nn.Module):
    """The base class of all training methods. Subclass it and write `step`; the class's name is then a trainer.

    Training calls `check_start` and `before_training` once, `before_epoch` in each epoch, and `before_strong_view`,
    `step` and `after_step` in each step. Both engines, the built-in one and Dassl, do the same.

    Keep all that outlives a step in parameters or buffers, and draw random numbers from the global generators of
    `random`, numpy or torch. A run then resumes exactly.

    Args:
        backbone: The feature extractor, with its initial weights loaded.
        class_names: The names of the classes, in the order of their labels.
        cfg: The run's whole config.

    Attributes:
        options: The method's config keys. Extend them with `Method.options | {...}`, and drop one with `without`.
        uses_unlabeled: If False, batches hold only labeled images.
        stores_epoch_state: True if all that `before_epoch` sets is in buffers, so that a run can resume within an
            epoch. A class that overrides `before_epoch` must set it itself.
        views: The views that `step` reads, out of "weak", "strong" and "plain". The others are not computed.
        needs_domains: True if the method compares or mixes source domains, so that each needs its own group in a batch.
        page_views: The method's own augmentations, by title, for a run's HTML page. Each maps uint8 images,
            (images, 3, height, width), to the same.
        backpropagate: What `settled` calls to backpropagate a loss. Training sets it.
        settings: The values of `options` in this run, as in `self.settings.CONF_THRE`.
        class_names: The names of the classes.
        num_classes: The number of classes.
        backbone: The feature extractor.
        head: The classifier that `build_head` returned.
    """

    options: ClassVar[dict[str, Option]] = {
        "CONF_THRE": Option(
            0.95,
            "Confidence threshold: a pseudo-label is kept if its probability is at least this.",
            minimum=0,
            maximum=1,
        ),
        "STRONG_TRANSFORMS": Option(
            ("random_flip", "randaugment_fixmatch", "normalize", "cutout"),
            "The augmentations that make the strong view.",
        ),
        "CLASSIFIER": classifier_option("normal"),
        **under("C_OPTIM", optimizer_options(0.01)),
    }
    uses_unlabeled: ClassVar[bool] = True
    stores_epoch_state: ClassVar[bool] = True
    views: tuple[str, ...] = ("weak", "strong")
    needs_domains: bool = False
    page_views: ClassVar[dict[str, Callable[[Tensor], Tensor]]] = {}
    backpropagate: Callable[[Tensor], None] | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        DEFINED_METHODS.append(cls)

    @classmethod
    def dassl_name(cls) -> str:
        """Return the name under which the method is registered as a Dassl trainer."""
        return "SSDGFixMatch" if cls.__name__ == "FixMatch" else cls.__name__  # Dassl has another FixMatch

    @classmethod
    def node(cls) -> str:
        """Return the config node of the method's options, such as "TRAINER.SEMALIGN".

        Dassl's train.py keeps only the node that is named after the trainer, so the options must live there.
        """
        return f"TRAINER.{cls.dassl_name().upper()}"

    @classmethod
    def settings_in(cls, cfg: CfgNode) -> CfgNode:
        """Return the method's own node of a run's config."""
        return cfg.TRAINER[cls.dassl_name().upper()]

    @classmethod
    def resumes_within_epochs(cls) -> bool:
        """Return whether a run can resume from any step, rather than only from the start of an epoch.

        A subclass that overrides `before_epoch` does not inherit `stores_epoch_state`: its own state may not be stored.
        """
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
        """The method's name in result tables. It defaults to the name of the class."""
        return type(self).__name__

    def build_head(self) -> Head:
        """Build the classifier head. `__init__` calls this once `backbone`, `num_classes` and `settings` are set.

        Returns:
            A head that maps features, (..., width), to logits, (..., classes). Its `readout` is what a checkpoint
            stores and what testing uses. By default, the CLASSIFIER option chooses it.
        """
        head_class = StochasticHead if self.settings.get("CLASSIFIER") == "stochastic" else LinearHead
        return head_class(self.backbone.width, self.num_classes)

    def optimizer_node(self, parameter_name: str) -> str:
        """Choose the optimiser of a parameter outside the backbone.

        Args:
            parameter_name: The name that `named_parameters` gives it, such as "head.weight".

        Returns:
            The name of the node in `options` that configures its optimiser. The default is "C_OPTIM".
        """
        return "C_OPTIM"

    def check_start(self) -> None:
        """Check the method before a new run starts. It is not called when a run resumes, and by default does nothing.

        Raises:
            SemAlignError: An override raises this to refuse the run.
        """

    def before_training(self, size: RunSize) -> None:
        """Prepare for training, such as by registering buffers whose shape depends on the run.

        It is called before the optimisers are built and before a checkpoint is loaded. By default it does nothing.

        Args:
            size: The run's numbers of training images, groups and steps.
        """

    def before_epoch(self, labeled_batches: Iterable[Batch]) -> None:
        """Prepare for an epoch, such as by computing class means. By default it does nothing.

        If an override keeps all that it sets in buffers, set `stores_epoch_state = True` in the same class. Otherwise
        an interrupted run goes back to the start of its epoch.

        Args:
            labeled_batches: One pass over the labeled images. These batches have only the `plain` view.
        """

    def before_strong_view(self, originals: Tensor, rng: np.random.Generator) -> Tensor:
        """Change the images before the strong augmentations are applied to them. By default they are left as they are.

        Args:
            originals: The batch's uint8 images, (groups * images, 3, height, width). Do not change them in place.
            rng: A generator that is seeded for this step.

        Returns:
            Images of the same shape and type.
        """
        return originals

    def step(self, batch: Batch) -> Step:
        """Compute the losses of one batch. Every method must override this.

        The caller backpropagates the losses and steps the optimisers. Multiply each mean of your own by `batch.scale`,
        so that it keeps its ratio to `supervised_loss` and `consistency_loss`.

        Args:
            batch: The views that `views` names, each (groups, images, 3, height, width), and the labels.

        Returns:
            The named scalar losses and, optionally, pseudo-labels and statistics to log.
        """
        raise NotImplementedError

    def after_step(self, batch: Batch) -> None:
        """Act after the optimisers have stepped, such as by updating an EMA teacher. By default it does nothing.

        Gradients are off during this call.

        Args:
            batch: The batch that `step` was just given.
        """

    def tested_model(self) -> BackboneAndHead:
        """Return the model that is evaluated, stored and exported.

        Returns:
            An object with a `backbone` and a `head`, such as a `Teacher`. By default it is the method itself.
        """
        return self

    def result_entries(self) -> dict[str, Any]:
        """Return extra entries for result.json, as JSON values. By default there are none."""
        return {}

    @classmethod
    def check_notes(cls, settings: Mapping[str, Any], class_names: Sequence[str]) -> str:
        """Describe the method's own inputs for `semalign check`, which does not build the method.

        Args:
            settings: The values of the method's options.
            class_names: The names of the dataset's classes.

        Returns:
            The text to print.
        """
        return "Prompts: none, as these settings use no text."

    @classmethod
    def page_prototypes(cls, settings: Mapping[str, Any], state: Mapping[str, Tensor], width: int) -> dict[str, Tensor]:
        """Return class prototypes, whose cosine similarities a run's HTML page shows.

        A page runs no user code, so it asks every shipped method. Each answers only if the stored state is its own.

        Args:
            settings: The values of the method options in the stored run.
            state: The state dict of the method that the run trained.
            width: The width of the backbone's features.

        Returns:
            Unit vectors, (classes, any width), by the title of their plot. By default there are none.
        """
        return {}

    def settled(self, terms: dict[str, Tensor]) -> dict[str, Tensor]:
        """Backpropagate some losses at once, to free the memory of their forward passes before the next pass.

        No later loss of the step may depend on those passes. Outside training, the losses are returned unchanged.

        Args:
            terms: Scalar losses, by name.

        Returns:
            The same losses, detached. Put them in the `Step`, so that they are logged.
        """
        if self.backpropagate is None:
            return terms
        self.backpropagate(torch.stack(list(terms.values())).sum())
        return {name: term.detach() for name, term in terms.items()}

    def features(self, view: Iterable[Tensor]) -> Tensor:
        """Run the backbone on a view. Each group is its own BatchNorm batch.

        Args:
            view: Pixels from 0 to 255, (groups, images, 3, height, width), or one tensor for each group.

        Returns:
            The features, (groups, images, width).
        """
        require_view(view)
        return self.backbone.forward_groups(view)

    def sampled_logits(self, features: Tensor) -> Tensor:
        """Return the logits to compute a loss on. A stochastic head draws new weights for each group.

        Args:
            features: The backbone's features, (groups, images, width).

        Returns:
            The logits, (groups, images, classes). For deterministic ones, call `self.head(features)`.
        """
        return self.head.sample_groups(features)

    @torch.no_grad()
    def pseudo_label(self, features: Tensor) -> PseudoLabels:
        """Predict pseudo-labels with the deterministic head, without gradients.

        Args:
            features: The features of the weak view, (groups, images, width).

        Returns:
            The pseudo-labels. Their mask keeps those whose probability is at least CONF_THRE.
        """
        return PseudoLabels(self.head(features), self.settings.CONF_THRE)

    def supervised_loss(self, batch: Batch, labeled_features: Tensor) -> Tensor:
        """Return the cross-entropy of the labeled images.

        Args:
            batch: The batch, for its labels and scale.
            labeled_features: The features of its labeled images, (groups, labeled images, width).

        Returns:
            A scalar: the mean over the labeled images, times `batch.scale`.
        """
        logits = self.sampled_logits(labeled_features)
        return batch.scale * F.cross_entropy(logits.flatten(0, 1), batch.labels.flatten())

    def consistency_loss(self, batch: Batch, logits: Tensor, pseudo: PseudoLabels) -> Tensor:
        """Return the cross-entropy between a perturbed view's logits and the pseudo-labels, as in FixMatch.

        Args:
            batch: The batch, for its scale.
            logits: The logits of the perturbed view, usually the strong one, (groups, images, classes).
            pseudo: The pseudo-labels of the same images.

        Returns:
            A scalar: the mean over all those images, times `batch.scale`. An image that the mask drops counts as zero.
        """
        return batch.scale * masked_cross_entropy(logits.flatten(0, 1), pseudo.labels.flatten(), pseudo.mask.flatten())


def another_group(group: int, groups: int) -> int:
    """Return the index of a random group other than `group`, or `group` itself if there is only one."""
    return random.choice([other for other in range(groups) if other != group] or [group])
