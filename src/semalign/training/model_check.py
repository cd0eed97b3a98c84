"""The model that is scored must be the model that was trained.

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
    adapter_refusal,
    observing,
    trainable,
    upstream_parameters,
)
from semalign.utils.log import logger
from semalign.utils.seeding import preserve_random_state

_IMAGES_PER_GROUP = 2
_TOLERANCE = 5e-3  # of the largest value; it leaves room for a GPU that rounds products to TF32


class ModelCheck:
    """Compares the model that a checkpoint would restore with the method's own, on a few training images."""

    def __init__(self, method: Method, store: ImageStore, items: Sequence[Item], groups: int) -> None:
        self._method = method
        count = groups * _IMAGES_PER_GROUP
        chosen = [items[number * len(items) // count] for number in range(count)]
        self._images = store.load(chosen).unflatten(0, (groups, -1))
        self._initial: dict[str, Tensor] = {}  # the parameters of the head and of other classifiers, before training
        self._tests_own_layers = True  # False if `tested_model` builds another model, as by merging an adapter
        self._features_was_compared = False
        self._classified_without_head: set[bool] = set()  # what the watched steps have shown
        self._has_warned = False

    def before_training(self) -> None:
        """Compare under perturbed weights too, since an adapter that starts at zero changes nothing yet."""
        if self._images.is_meta:  # such tensors have no values
            return
        method = self._method
        for is_perturbed in (False, True):
            with _in_eval_mode(method, is_perturbed=is_perturbed):
                try:
                    tested = method.tested_model()
                except Exception:  # an average of weights may not exist before the first step
                    tested = method
                self._compare_models(tested)
        self._initial = {
            name: parameter.detach().clone()
            for name, parameter in trainable(method, outside=[method.backbone]).items()
            if name.startswith("head.") or (parameter.ndim > 1 and method.num_classes in parameter.shape)
        }

    def before_checkpoint(self) -> None:
        with _in_eval_mode(self._method):
            tested = self._method.tested_model()
            self._compare_models(tested)
            self._refuse_untrained_head(tested.head)

    def watching(self, steps: Iterator[int], last: int) -> Iterator[int]:
        """Yield the numbers of an epoch's steps. The first that is taken, and number `last`, are watched."""
        done = self._watched(steps)
        while done is not None:
            yield done
            done = self._watched(steps) if done + 1 == last else next(steps, None)

    def _watched(self, steps: Iterator[int]) -> int | None:
        if not self._tests_own_layers or _is_training_only(self._method.head):
            return next(steps, None)
        watch = StepTrace(self._method, trusts_features=self._features_was_compared)
        with watch.watching():
            done = next(steps, None)
        if done is not None:
            self._classified_without_head.add(watch.classified_without_head)
        return done

    def _compare_models(self, tested: BackboneAndHead) -> None:
        """A teacher is only right if its student is too: the student may have a hook that the teacher lacks."""
        method = self._method
        is_the_method = tested.backbone is method.backbone and tested.head is method.head
        self._tests_own_layers = is_the_method or isinstance(tested, Teacher)
        if self._tests_own_layers:
            self._compare(method)
        if not is_the_method:
            with _in_eval_mode(nn.ModuleList([tested.backbone, tested.head])):
                self._compare(tested)

    def _compare(self, model: BackboneAndHead) -> None:
        if isinstance(model.head, StochasticHead):
            model.head.test_samples = 0  # `forward` uses the mean weights, around which an ensemble is drawn
        stored = _stored_copy(model, self._method.class_names).to(self._images.device)
        expected = stored.backbone.forward_groups(self._images)
        of_backbone = model.backbone.forward_groups(self._images)
        features = self._features(of_backbone) if model is self._method else of_backbone

        if _differ(features, expected) and not _head_agrees(model.head, features, stored, expected):
            if _differ(of_backbone, expected):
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

    def _features(self, of_backbone: Tensor) -> Tensor:
        """What the method's `features` gives, unless that is an augmentation: it is random, or works only in a step."""
        method = self._method
        self._features_was_compared = False
        if getattr(method.features, "__func__", None) is not Method.features:
            with suppress(Exception):
                features = method.features(self._images)
                if not _differ(features, method.features(self._images)):
                    self._features_was_compared = True
                    return features
        return of_backbone

    def _refuse_head(self, head: Head, features: Tensor) -> None:
        """Only warn of a head that is written like DGWM's, for its `forward` cannot be meant for testing."""
        name = type(head).__name__
        has_inherited_readout = type(head).readout in (LinearHead.readout, StochasticHead.readout)
        if has_inherited_readout or _gives_one_answer_per_image(head, features):
            raise SemAlignError(
                f"{name}.forward gives other logits than its `readout`, the one linear layer that is stored.\n"
                "Make the two agree. If testing is meant to leave the rest out, "
                f"set `forward_is_training_only = True` in {name}."
            )
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"{name}.forward is no function of one image's features, so testing uses its `readout` instead. "
                f"If that is intended, set `forward_is_training_only = True` in {name}."
            )

    def _refuse_adapter_in_sampled_logits(self, features: Tensor) -> None:
        """Noise and logit adjustment belong there. A learned change of the features that is not random does not."""
        method = self._method
        first: list[Tensor] = []
        second: list[Tensor] = []

        def record(inputs: list[Tensor]) -> None:
            with observing(method.head, HEAD_CALLS, lambda given, _: inputs.append(given)), torch.enable_grad():
                method.sampled_logits(features.detach())

        with suppress(Exception):  # it may read what only a step sets
            record(first)
            record(second)
        extra = trainable(method, outside=[method.backbone])
        extra = {name: each for name, each in extra.items() if name not in ("head.weight", "head.bias")}
        for given, again in zip(first, second, strict=False):
            is_repeatable = isinstance(given, Tensor) and not _differ(given, again)
            if is_repeatable and (adapter := upstream_parameters([given.grad_fn], extra)):
                raise adapter_refusal("sampled_logits", adapter)

    def _refuse_untrained_head(self, tested_head: Head) -> None:
        if not self._tests_own_layers:
            return
        now = dict(self._method.named_parameters())
        moved = [name for name, initial in self._initial.items() if not torch.equal(now.get(name, initial), initial)]
        head = {name for name in self._initial if name.startswith("head.")}
        # A teacher may average another classifier than `self.head`. It then differs from `self.head`.
        is_tested = not _differ(tested_head.readout().weight, self._method.head.readout().weight)
        is_untrained = head.isdisjoint(moved) or self._classified_without_head == {True}  # a penalty moves it too
        others = [name for name in moved if name not in head]
        if head and others and is_untrained and is_tested:
            raise SemAlignError(
                f"The method trains {join_names(others, 2)} but never `self.head`, which is the classifier that is stored.\n"
                "Return your classifier from `build_head` and use it as `self.head`, in a new --output-dir."
            )


def _stored_copy(model: BackboneAndHead, class_names: Sequence[str]) -> Classifier:
    """The model as `predict`, `evaluate` and `export` would get it from a checkpoint."""
    require_backbone(model)
    name, shape = type(model.head).__name__, (len(class_names), model.backbone.width)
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
        ours, stock = model.backbone.state_dict(), Backbone(model.backbone.spec).state_dict()
        changed = [key for key in ours | stock if _shape(ours.get(key)) != _shape(stock.get(key))]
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
    """By more than rounding. Values that are not finite do not count: the run refuses those itself."""
    return first.shape != second.shape or bool((first - second).abs().max() > _TOLERANCE * second.abs().max())


def _logits(head: Head, features: Tensor) -> Tensor:
    """For features (groups, images, width). A head may take all the groups at once, or only one."""
    try:
        return head(features)
    except Exception:
        return torch.stack([head(group) for group in features])


def _head_agrees(head: Head, features: Tensor, stored: Classifier, stored_features: Tensor) -> bool:
    """Whether the live and the stored logits give the same probabilities, up to one temperature."""
    # Rolled copies vary the features: an untrained backbone gives nearly the same ones for every image.
    features, stored_features = (
        torch.cat([each.roll(shift, -1) for shift in range(8)], dim=1) for each in (features, stored_features)
    )
    expected = stored.logits_of(stored_features.flatten(0, 1))
    try:
        live = _logits(head, features).reshape(expected.shape)
    except Exception:  # it needs labels, say, or gives another number of logits
        return False
    live, expected = live - live.mean(1, keepdim=True), expected - expected.mean(1, keepdim=True)
    return not _differ(live / live.norm().clamp(min=1e-12), expected / expected.norm().clamp(min=1e-12))


def _gives_one_answer_per_image(head: Head, features: Tensor) -> bool:
    """False if `forward` is missing, needs labels, draws random numbers, or looks at the batch's other images."""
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
    """Without gradients. Afterwards the modules' attributes, buffers and weights, and the generators, are as before."""
    attributes = [vars(module) for module in model.modules()]
    members = [member for each in attributes for member in each.values()]
    dicts = [(each, each.copy()) for each in attributes + members if type(each) is dict]
    lists = [(each, each.copy()) for each in members if type(each) is list]
    perturbed = [each for each in model.parameters() if is_perturbed and each.requires_grad]
    tensors = [(each, each.data) for each in (*model.buffers(), *perturbed)]
    generator = torch.Generator().manual_seed(0)
    try:
        with preserve_random_state(), torch.no_grad():
            for tensor, values in tensors:
                tensor.data = values.clone()
            for parameter in perturbed:
                size = float(parameter.square().mean().sqrt())
                noise = torch.randn(parameter.shape, generator=generator).to(parameter)
                parameter.data.add_(noise, alpha=0.1 * (size if size > 1e-3 else 1))
            model.eval()
            yield
    finally:
        for tensor, values in tensors:
            tensor.data = values
        for mapping, entries in dicts:
            mapping.clear()
            mapping.update(entries)
        for sequence, items in lists:
            sequence[:] = items
