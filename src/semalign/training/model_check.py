"""Checking that a checkpoint holds the model that was trained.

A checkpoint holds an unmodified timm backbone and one linear layer. A method's code can do more than that: add a hook,
replace a layer, or put an adapter before the head. So the stored model is compared with the live one, and a run in
which they differ is refused. The checks leave the method and the global random generators as they were.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn

from semalign.data.dataset import Item
from semalign.data.loading.store import ImageStore
from semalign.errors import SemAlignError, join_names
from semalign.methods import Backbone, Method, Teacher
from semalign.methods.ema import BackboneAndHead
from semalign.models.classifier import Classifier
from semalign.models.heads import Head, LinearHead, StochasticHead
from semalign.setup.build import require_backbone
from semalign.training.step_trace import (
    HEAD_CALLS,
    StepTrace,
    adapter_error,
    observing,
    trainable_parameters,
    upstream_parameters,
)
from semalign.utils.log import logger
from semalign.utils.seeding import preserve_random_state

_IMAGES_PER_GROUP = 2
_TOLERANCE = 5e-3  # relative to the largest value; this leaves room for a GPU that rounds products to TF32


class ModelCheck:
    """Compares the model that a checkpoint would restore with the method's live model, on a few training images.

    Each check raises `SemAlignError` if the two differ, and says how to change the method.

    Args:
        method: The method to check.
        store: The decoded training images.
        items: The training images, from which a few evenly spaced ones are taken.
        groups: The number of BatchNorm groups in a batch.
    """

    def __init__(self, method: Method, store: ImageStore, items: Sequence[Item], groups: int) -> None:
        self._method = method
        count = groups * _IMAGES_PER_GROUP
        chosen = [items[index * len(items) // count] for index in range(count)]
        self._images = store.load(chosen).unflatten(0, (groups, -1))
        # The parameters of the head, and of any other layer that looks like a classifier, before training.
        self._initial_parameters: dict[str, Tensor] = {}
        # False if `tested_model` builds a different model, for example by merging an adapter into the head.
        self._tests_own_layers = True
        self._features_was_compared = False  # whether the method's own `features` could be used in the comparison
        self._classified_without_head: set[bool] = set()  # the answers of the traced steps
        self._has_warned = False

    def before_training(self) -> None:
        """Compare the models with the initial weights, and again with perturbed ones.

        The perturbation reveals an adapter that is initialised to zero, and so changes nothing yet.
        """
        if self._images.is_meta:  # Meta tensors have no values to compare.
            return
        method = self._method
        for is_perturbed in (False, True):
            with _in_eval_mode(method, is_perturbed=is_perturbed):
                try:
                    tested = method.tested_model()
                except Exception:  # An EMA teacher may not exist before the first step.
                    tested = method
                self._compare_models(tested)
        self._initial_parameters = {
            name: parameter.detach().clone()
            for name, parameter in trainable_parameters(method, outside=[method.backbone]).items()
            if name.startswith("head.") or (parameter.ndim > 1 and method.num_classes in parameter.shape)
        }

    def before_checkpoint(self) -> None:
        """Compare the models with the current weights, and check that the head has been trained."""
        with _in_eval_mode(self._method):
            tested = self._method.tested_model()
            self._compare_models(tested)
            self._refuse_untrained_head(tested.head)

    def tracing(self, steps: Iterator[int], last: int) -> Iterator[int]:
        """Pass on the values of `steps`, and trace the first step that it takes and the epoch's last.

        Args:
            steps: `Loop.rest_of_epoch()`, which takes a step and yields its number in the epoch, counted from 1.
            last: The number of the epoch's last step.
        """
        done = self._take_traced_step(steps)
        while done is not None:
            yield done
            done = self._take_traced_step(steps) if done + 1 == last else next(steps, None)

    def _take_traced_step(self, steps: Iterator[int]) -> int | None:
        if not self._tests_own_layers or _is_training_only(self._method.head):
            return next(steps, None)
        trace = StepTrace(self._method, trust_features=self._features_was_compared)
        with trace.tracing():
            done = next(steps, None)
        if done is not None:
            self._classified_without_head.add(trace.classified_without_head)
        return done

    def _compare_models(self, tested: BackboneAndHead) -> None:
        """Compare the tested model with its stored copy. For an EMA teacher, compare its student too.

        The student may have a hook that the teacher lacks, and the teacher would then run its weights without it.
        """
        method = self._method
        is_the_method = tested.backbone is method.backbone and tested.head is method.head
        self._tests_own_layers = is_the_method or isinstance(tested, Teacher)
        if self._tests_own_layers:
            self._compare(method)
        if not is_the_method:
            with _in_eval_mode(nn.ModuleList([tested.backbone, tested.head])):
                self._compare(tested)

    def _compare(self, model: BackboneAndHead) -> None:
        """Compare one model's features and logits with those of its stored copy."""
        if isinstance(model.head, StochasticHead):
            model.head.test_samples = 0  # Compare the mean weights, which `forward` uses, not a sampled ensemble.
        stored = _stored_copy(model, self._method.class_names).to(self._images.device)
        expected = stored.backbone.forward_groups(self._images)
        backbone_features = model.backbone.forward_groups(self._images)
        features = self._method_features(backbone_features) if model is self._method else backbone_features

        if _differ(features, expected) and not _head_agrees(model.head, features, stored, expected):
            if _differ(backbone_features, expected):
                raise SemAlignError(
                    "A hook or a replaced layer changes the backbone's features in eval mode, "
                    "but a checkpoint restores the unmodified backbone.\n"
                    "Remove the change, or let it act only in training (`if module.training`)."
                )
            raise SemAlignError(
                f"{type(model).__name__}.features changes the backbone's features in eval mode, "
                "but a checkpoint holds only the backbone and the head.\n"
                "Remove the change, or let it act only in training (`if self.training`)."
            )
        if _is_training_only(model.head):
            return
        if not _head_agrees(model.head, features, stored, expected):
            self._refuse_head(model.head, features)
        if model is self._method:
            self._refuse_adapter_in_sampled_logits(features)

    def _method_features(self, backbone_features: Tensor) -> Tensor:
        """Return the output of the method's own `features`, or else `backbone_features`.

        An override that is random, or that works only within a step, counts as an augmentation and is not compared.
        """
        method = self._method
        self._features_was_compared = False
        if getattr(method.features, "__func__", None) is not Method.features:
            with suppress(Exception):
                features = method.features(self._images)
                if not _differ(features, method.features(self._images)):
                    self._features_was_compared = True
                    return features
        return backbone_features

    def _refuse_head(self, head: Head, features: Tensor) -> None:
        """Refuse a head whose `forward` disagrees with its `readout`.

        A head that is written like DGWM's gets only a warning, since its `forward` cannot be meant for testing.
        """
        name = type(head).__name__
        has_inherited_readout = type(head).readout in (LinearHead.readout, StochasticHead.readout)
        if has_inherited_readout or _is_per_image_function(head, features):
            raise SemAlignError(
                f"{name}.forward gives different logits from its `readout`, the one linear layer that is stored.\n"
                "Make the two agree. If the rest of `forward` is meant only for training, "
                f"set `forward_is_training_only = True` in {name}."
            )
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"{name}.forward is not a deterministic function of one image's features, so testing uses its "
                f"`readout` instead. If that is intended, set `forward_is_training_only = True` in {name}."
            )

    def _refuse_adapter_in_sampled_logits(self, features: Tensor) -> None:
        """Refuse a learned, deterministic change of the features in `sampled_logits`.

        That function is for noise and logit adjustment, which are rightly absent at test time.
        """
        method = self._method
        first_inputs: list[Tensor] = []
        second_inputs: list[Tensor] = []

        def record_head_inputs(inputs: list[Tensor]) -> None:
            with observing(method.head, HEAD_CALLS, lambda given, _: inputs.append(given)), torch.enable_grad():
                method.sampled_logits(features.detach())

        with suppress(Exception):  # It may read state that only a step sets.
            record_head_inputs(first_inputs)
            record_head_inputs(second_inputs)
        extra = trainable_parameters(method, outside=[method.backbone])
        extra = {name: each for name, each in extra.items() if name not in ("head.weight", "head.bias")}
        for first, second in zip(first_inputs, second_inputs, strict=False):
            is_deterministic = isinstance(first, Tensor) and not _differ(first, second)
            if is_deterministic and (adapter := upstream_parameters([first.grad_fn], extra)):
                raise adapter_error("sampled_logits", adapter)

    def _refuse_untrained_head(self, tested_head: Head) -> None:
        """Refuse a method that trains a classifier of its own in place of `self.head`."""
        if not self._tests_own_layers:
            return
        initial, current = self._initial_parameters, dict(self._method.named_parameters())
        changed = [name for name, before in initial.items() if not torch.equal(current.get(name, before), before)]
        head_names = {name for name in initial if name.startswith("head.")}
        others = [name for name in changed if name not in head_names]
        # A teacher may average a classifier other than `self.head`. Its head then differs from `self.head`.
        is_head_tested = not _differ(tested_head.readout().weight, self._method.head.readout().weight)
        # A weight penalty alone changes the head too, so the traced steps are also consulted.
        is_head_untrained = head_names.isdisjoint(changed) or self._classified_without_head == {True}
        if head_names and others and is_head_untrained and is_head_tested:
            raise SemAlignError(
                f"The method trains {join_names(others, 2)} but never `self.head`, the classifier that is stored.\n"
                "Return your classifier from `build_head` and use it as `self.head`, in a new --output-dir."
            )


def _stored_copy(model: BackboneAndHead, class_names: Sequence[str]) -> Classifier:
    """Return the model as `predict`, `evaluate` and `export` would get it from a checkpoint."""
    require_backbone(model)
    name = type(model.head).__name__
    shape = (len(class_names), model.backbone.width)
    if not hasattr(model.head, "readout"):
        raise SemAlignError(
            f"The head is a {name}, which has no `readout` for a checkpoint to store.\n"
            "Return a LinearHead, or another Head of semalign.models.heads, from `build_head`."
        )
    readout = model.head.readout()
    shapes = [tuple(each.shape) for each in (readout.weight, readout.bias) if each is not None]
    if shapes not in ([shape], [shape, shape[:1]]):
        raise SemAlignError(
            f"{name}'s readout has the shape {' and '.join(map(str, shapes))}, but the stored head is one linear layer "
            f"from {shape[1]} features to {shape[0]} classes.\n"
            "Build the head with `self.backbone.width` inputs and `self.num_classes` outputs."
        )
    live = Classifier(model.backbone, readout, class_names)
    try:
        return Classifier.restore(live.description(), live.state_dict())
    except RuntimeError:
        modified = model.backbone.state_dict()
        stock = Backbone(model.backbone.spec).state_dict()
        changed = [key for key in modified | stock if _shape(modified.get(key)) != _shape(stock.get(key))]
        if not changed:
            raise
        raise SemAlignError(
            f"The method adds, wraps or replaces layers of the backbone ({join_names(changed, 2)}), "
            f"but a checkpoint restores the unmodified {model.backbone.spec.name}.\n"
            "Leave its layers as they are; add training-only ones, such as MixStyle, with a forward hook."
        ) from None


def _is_training_only(head: Head) -> bool:
    return getattr(head, "forward_is_training_only", False)


def _shape(value: object) -> object:
    return getattr(value, "shape", type(value))


def _differ(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors differ by more than rounding. The trainer itself refuses non-finite values."""
    return first.shape != second.shape or bool((first - second).abs().max() > _TOLERANCE * second.abs().max())


def _logits(head: Head, features: Tensor) -> Tensor:
    """Apply the head to features (groups, images, width), whether it takes all the groups at once or only one."""
    try:
        return head(features)
    except Exception:
        return torch.stack([head(group) for group in features])


def _head_agrees(head: Head, features: Tensor, stored: Classifier, stored_features: Tensor) -> bool:
    """Return whether the live and the stored logits give the same probabilities, up to one temperature."""
    # Rolled copies vary the features: an untrained backbone gives nearly the same ones for every image.
    features, stored_features = (
        torch.cat([each.roll(shift, -1) for shift in range(8)], dim=1) for each in (features, stored_features)
    )
    expected = stored.logits_of(stored_features.flatten(0, 1))
    try:
        live = _logits(head, features).reshape(expected.shape)
    except Exception:  # It needs labels, for example, or returns a different number of logits.
        return False
    live, expected = live - live.mean(1, keepdim=True), expected - expected.mean(1, keepdim=True)
    return not _differ(live / live.norm().clamp(min=1e-12), expected / expected.norm().clamp(min=1e-12))


def _is_per_image_function(head: Head, features: Tensor) -> bool:
    """Return False if `forward` is missing, needs labels, is random, or depends on the batch's other images."""
    among_others = features.clone()
    among_others[:, 1:] = 100 * features[:, 1:].roll(1, -1)  # large, so that a weak dependence shows
    try:
        return torch.equal(_logits(head, features)[:, 0], _logits(head, among_others)[:, 0])
    except NotImplementedError:
        return False
    except Exception as error:
        return not (isinstance(error, TypeError) and "required" in str(error))


@contextmanager
def _in_eval_mode(model: nn.Module, *, is_perturbed: bool = False) -> Iterator[None]:
    """Put the model in eval mode without gradients, and with noise on its trainable weights if `is_perturbed`.

    Afterwards, restore the modules' attributes, buffers and weights, and the global random generators.
    """
    attributes = [vars(module) for module in model.modules()]
    members = [member for each in attributes for member in each.values()]
    saved_dicts = [(each, each.copy()) for each in attributes + members if type(each) is dict]
    saved_lists = [(each, each.copy()) for each in members if type(each) is list]
    perturbed = [each for each in model.parameters() if is_perturbed and each.requires_grad]
    saved_tensors = [(each, each.data) for each in (*model.buffers(), *perturbed)]
    generator = torch.Generator().manual_seed(0)
    try:
        with preserve_random_state(), torch.no_grad():
            for tensor, values in saved_tensors:
                tensor.data = values.clone()
            for parameter in perturbed:
                rms = float(parameter.square().mean().sqrt())
                noise = torch.randn(parameter.shape, generator=generator).to(parameter)
                parameter.data.add_(noise, alpha=0.1 * (rms if rms > 1e-3 else 1))
            model.eval()
            yield
    finally:
        for tensor, values in saved_tensors:
            tensor.data = values
        for mapping, entries in saved_dicts:
            mapping.clear()
            mapping.update(entries)
        for sequence, items in saved_lists:
            sequence[:] = items
