"""What a real step shows of the way from the backbone through the head to the loss.

A checkpoint holds nothing between the backbone and the head, and nothing after the head. So one of the step's ways must
be as direct. The way is read from the autograd graph, which reads no tensor's values and changes nothing.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from semalign.errors import SemAlignError, join_names
from semalign.methods import Method

HEAD_CALLS = ("forward", "sample", "sample_groups")
_PRODUCTS = ("Mm", "Addmm", "Bmm", "Baddbmm", "Linear", "Matmul", "Convolution")  # how their nodes' names start
_FACTORS = ("_saved_self", "_saved_mat1", "_saved_mat2", "_saved_other", "_saved_batch2", "_saved_weight")
_TO_PROBABILITIES = ("Softmax", "LogSoftmax", "Logsumexp", "Sigmoid", "BinaryCrossEntropy")

Node = Any  # of the autograd graph; it is None for an input that needs no gradient


class StepTrace:
    """Observes one step. An extra trial step could change the method's state."""

    def __init__(self, method: Method, *, trusts_features: bool) -> None:
        """`trusts_features` says that the method's `features` gives the backbone's own in eval mode."""
        self._method, self._trusts_features = method, trusts_features
        self._learned = trainable(method, outside=[method.backbone, method.head])
        self._fixed = _fixed_matrices(method)
        self._of_backbone: set[Node] = set()
        self._of_features: set[Node] = set()
        self._of_head: set[Node] = set()
        # Each of these lists has an entry for each way, which names the tensors that stand in it.
        self._adapters: list[list[str]] = []
        self._before_head: list[list[str]] = []
        self._after_head: list[list[str]] = []
        self._classifying: set[str] = set()  # the parameters behind any probabilities in the loss

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Refuse the step that is taken in here, unless the head has a direct way from the backbone and to the loss."""
        method = self._method
        with ExitStack() as patches:
            if self._learned or self._fixed:
                for owner, names, note in [
                    (method.backbone, ["forward"], self._note_backbone),
                    (method, ["features"] if self._trusts_features else [], self._note_features),
                    (method, ["sampled_logits"], self._note_adapter),
                    (method.head, HEAD_CALLS, self._note_head),
                    (method, ["step"], lambda _, step: self._note_losses(step.losses.values())),
                ]:
                    patches.enter_context(observing(owner, names, note))
                if backpropagate := method.backpropagate:

                    def settle(loss: Tensor) -> None:
                        self._note_losses([loss])  # first, for backpropagation frees the factors of products
                        backpropagate(loss)

                    patches.enter_context(mock.patch.object(method, "backpropagate", settle))
            yield
        for nodes in (self._of_backbone, self._of_features, self._of_head):
            nodes.clear()
        for ways in (self._adapters, self._before_head):
            if ways and all(ways):
                raise adapter_refusal("step", ways[0])
        if self._after_head and all(self._after_head):
            raise SemAlignError(
                f"In `step`, the head's logits pass through {join_names(self._after_head[0], 2)} on their way to the loss, "
                "but a checkpoint ends with the head.\n"
                "Give the loss the head's own logits, or make that layer part of the head and of its `readout`, "
                "in a new --output-dir."
            )

    @property
    def classified_without_head(self) -> bool:
        """Whether the loss had probabilities, to which the head added nothing. A weight penalty does not count."""
        uses_head = self._before_head or any(name.startswith("head.") for name in self._classifying)
        shapes = [each.shape for name, each in self._learned.items() if name in self._classifying]
        return not uses_head and any(self._method.num_classes in shape for shape in shapes)

    def _note_backbone(self, _: Any, features: Any) -> None:
        self._of_backbone.add(getattr(features, "grad_fn", None))

    def _note_features(self, _: Any, features: Any) -> None:
        self._of_features.add(getattr(features, "grad_fn", None))

    def _note_adapter(self, features: Any, logits: Any) -> None:
        if _is_trained_on(features, logits):
            sources = self._of_backbone | self._of_features
            self._adapters.append(upstream_parameters([features.grad_fn], self._learned, stop_at=sources))

    def _note_head(self, features: Any, logits: Any) -> None:
        if not _is_trained_on(features, logits):
            return
        self._note_adapter(features, logits)
        self._of_head.add(logits.grad_fn)
        weights = {each for each in self._method.backbone.parameters() if each.requires_grad}

        def is_backbone(node: Node) -> bool:
            if node is None:  # a frozen backbone leaves no trace, so any such input may be its features
                return not weights
            return node in self._of_backbone or getattr(node, "variable", None) in weights

        ways = self._ways([features.grad_fn], is_backbone)
        self._before_head.append(ways[0] if ways and all(ways) else [])

    def _note_losses(self, losses: Iterable[Tensor]) -> None:
        ends = [getattr(loss, "grad_fn", None) for loss in losses]
        self._after_head += self._ways(ends, self._of_head.__contains__)
        probabilities = [
            node for node in _upstream_nodes(ends, self._of_backbone) if _is_one_of(node, _TO_PROBABILITIES)
        ]
        outside_backbone = trainable(self._method, outside=[self._method.backbone])
        self._classifying.update(upstream_parameters(probabilities, outside_backbone, stop_at=self._of_backbone))

    def _ways(self, ends: Iterable[Node], is_start: Callable[[Node], bool]) -> list[list[str]]:
        """For the ways back from the ends to a start, the method's own matrices that the start is first multiplied by.

        A matrix that acts on probabilities, as one of label noise does, belongs to the loss and does not count.
        """
        ways: list[list[str]] = []
        pending: list[tuple[Node, tuple[str, ...]]] = [(end, ()) for end in ends]
        seen = set()
        while pending:
            node, matrices = state = pending.pop()
            if state in seen:
                continue
            seen.add(state)
            if is_start(node):
                ways.append(list(matrices))
            elif node is not None and node not in self._of_backbone:
                matrices = () if _is_one_of(node, _TO_PROBABILITIES) else self._matrices_of(node) or matrices
                pending += [(earlier, matrices) for earlier, _ in node.next_functions]
        return ways

    def _matrices_of(self, node: Node) -> tuple[str, ...]:
        """Those of the method, outside the backbone and the head, that this node multiplies by."""
        if not _is_one_of(node, _PRODUCTS):
            return ()
        leaves = []
        for factor, _ in node.next_functions:
            while factor is not None and len(factor.next_functions) == 1 and not _is_one_of(factor, _PRODUCTS):
                factor = factor.next_functions[0][0]  # through a transposition, say
            leaves.append(getattr(factor, "variable", None))
        names = [name for name, each in self._learned.items() if each.ndim > 1 and any(each is leaf for leaf in leaves)]
        for attribute in _FACTORS if self._fixed else ():
            with suppress(AttributeError, RuntimeError):  # the node has no such factor, or has freed it
                storage = getattr(node, attribute).untyped_storage()
                names += [name for name, each in self._fixed.items() if each.untyped_storage() is storage]
        return tuple(names)


def adapter_refusal(place: str, tensors: list[str]) -> SemAlignError:
    return SemAlignError(
        f"In `{place}`, the head is trained on features that pass through {join_names(tensors, 2)}, "
        "but a checkpoint holds only the backbone and the head.\n"
        "Train the head on the backbone's own features" + (", in a new --output-dir." if place == "step" else ".")
    )


def trainable(method: Method, outside: Sequence[nn.Module]) -> dict[str, nn.Parameter]:
    inside = {parameter for module in outside for parameter in module.parameters()}
    return {name: each for name, each in method.named_parameters() if each.requires_grad and each not in inside}


def upstream_parameters(
    ends: Iterable[Node], among: dict[str, nn.Parameter], stop_at: Collection[Node] = ()
) -> list[str]:
    """The names of the parameters that these nodes' values were computed from."""
    leaves = {getattr(node, "variable", None) for node in _upstream_nodes(ends, stop_at)}
    return [name for name, parameter in among.items() if parameter in leaves]


@contextmanager
def observing(owner: object, names: Sequence[str], report: Callable[[Any, Any], object]) -> Iterator[None]:
    """Report the first argument and the result of each call of these methods of the owner.

    The class is patched. A hook would change how the backbone runs, and a copy of the owner would keep it.
    """

    def observed(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(self: object, *arguments: Any, **options: Any) -> Any:
            result = original(self, *arguments, **options)
            if self is owner and arguments:
                report(arguments[0], result)
            return result

        return call

    with ExitStack() as patches:
        for name in names:
            if original := getattr(type(owner), name, None):
                patches.enter_context(mock.patch.object(type(owner), name, observed(original)))
        yield


def _fixed_matrices(method: Method) -> dict[str, Tensor]:
    """The buffers, frozen parameters and plain tensors that the method keeps outside the backbone and the head."""
    stored = {*method.backbone.modules(), *method.head.modules()}
    return {
        f"{prefix}.{name}".lstrip("."): each
        for prefix, module in method.named_modules()
        if module not in stored
        for name, each in (*module.named_buffers("", False), *module.named_parameters("", False), *vars(module).items())
        if isinstance(each, Tensor) and each.ndim > 1 and each.layout == torch.strided and not each.requires_grad
    }


def _upstream_nodes(ends: Iterable[Node], stop_at: Collection[Node]) -> Iterator[Node]:
    pending, seen = list(ends), {None, *stop_at}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += [earlier for earlier, _ in node.next_functions]


def _is_one_of(node: Node, kinds: tuple[str, ...]) -> bool:
    return type(node).__name__.startswith(kinds)


def _is_trained_on(features: object, logits: object) -> bool:
    return isinstance(features, Tensor) and getattr(logits, "grad_fn", None) is not None
