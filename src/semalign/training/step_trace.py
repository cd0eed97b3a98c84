"""Tracing a real training step, to check the path from the backbone through the head to the loss.

A checkpoint holds no layer between the backbone and the head, and none after the head. So the step must have at least
one path that is just as direct. Paths are read from the autograd graph, which reads no tensor's values and changes
nothing. An "adapter" here is any trainable layer between the backbone and the head.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from semalign.errors import SemAlignError, join_names
from semalign.methods import Method

HEAD_CALLS = ("forward", "sample", "sample_groups")  # a head's methods that turn features into logits

# The prefixes of the class names of autograd nodes.
_MATMUL_NODES = ("Mm", "Addmm", "Bmm", "Baddbmm", "Linear", "Matmul", "Convolution")
_PROBABILITY_NODES = ("Softmax", "LogSoftmax", "Logsumexp", "Sigmoid", "BinaryCrossEntropy")
# The attributes in which a matmul node saves its operands.
_SAVED_OPERANDS = ("_saved_self", "_saved_mat1", "_saved_mat2", "_saved_other", "_saved_batch2", "_saved_weight")

Node = Any  # a node of the autograd graph, or None for an input that needs no gradient


class StepTrace:
    """Observes one of the run's own steps, since an extra step just for checking could change the method's state.

    Args:
        method: The method whose step is observed.
        trust_features: Whether `method.features` is known to return the backbone's own features in eval mode.
    """

    def __init__(self, method: Method, *, trust_features: bool) -> None:
        self._method = method
        self._trust_features = trust_features
        # The method's tensors that a checkpoint's model lacks, by name.
        self._extra_parameters = trainable_parameters(method, outside=[method.backbone, method.head])
        self._extra_fixed_matrices = _fixed_matrices(method)
        # The graph nodes of the outputs of the backbone, of `method.features` and of the head.
        self._backbone_outputs: set[Node] = set()
        self._feature_outputs: set[Node] = set()
        self._head_outputs: set[Node] = set()
        # Each list has one entry per path: the names of the extra tensors on it. An empty entry is a direct path.
        self._adapters: list[list[str]] = []
        self._matrices_before_head: list[list[str]] = []
        self._matrices_after_head: list[list[str]] = []
        self._behind_probabilities: set[str] = set()  # the parameters that any probabilities in the loss depend on

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Trace the step that is taken inside this context.

        Raises:
            SemAlignError: If the head has no direct path from the backbone, or none to the loss.
        """
        with ExitStack() as patches:
            if self._extra_parameters or self._extra_fixed_matrices:
                self._install_observers(patches)
            yield
        for nodes in (self._backbone_outputs, self._feature_outputs, self._head_outputs):
            nodes.clear()
        for paths in (self._adapters, self._matrices_before_head):
            if _none_is_direct(paths):
                raise adapter_error("step", paths[0])
        if _none_is_direct(self._matrices_after_head):
            raise SemAlignError(
                f"In `step`, the head's logits pass through {join_names(self._matrices_after_head[0], 2)} "
                "on their way to the loss, but a checkpoint ends with the head.\n"
                "Give the loss the head's own logits, or make that layer part of the head and of its `readout`, "
                "in a new --output-dir."
            )

    @property
    def classified_without_head(self) -> bool:
        """Return whether the loss used class probabilities from another classifier, and none from the head.

        A weight penalty on the head does not count as using it.
        """
        uses_head = self._matrices_before_head or any(name.startswith("head.") for name in self._behind_probabilities)
        shapes = [each.shape for name, each in self._extra_parameters.items() if name in self._behind_probabilities]
        return not uses_head and any(self._method.num_classes in shape for shape in shapes)

    def _install_observers(self, patches: ExitStack) -> None:
        method = self._method
        patches.enter_context(observing(method.backbone, ["forward"], self._record_backbone))
        if self._trust_features:
            patches.enter_context(observing(method, ["features"], self._record_features))
        patches.enter_context(observing(method, ["sampled_logits"], self._record_adapter))
        patches.enter_context(observing(method.head, HEAD_CALLS, self._record_head))
        patches.enter_context(observing(method, ["step"], lambda _, step: self._record_losses(step.losses.values())))
        if backpropagate := method.backpropagate:

            def record_and_backpropagate(loss: Tensor) -> None:
                self._record_losses([loss])  # This comes first, as backpropagation frees the saved operands.
                backpropagate(loss)

            patches.enter_context(mock.patch.object(method, "backpropagate", record_and_backpropagate))

    def _record_backbone(self, _: Any, features: Any) -> None:
        self._backbone_outputs.add(getattr(features, "grad_fn", None))

    def _record_features(self, _: Any, features: Any) -> None:
        self._feature_outputs.add(getattr(features, "grad_fn", None))

    def _record_adapter(self, features: Any, logits: Any) -> None:
        if _is_training_call(features, logits):
            sources = self._backbone_outputs | self._feature_outputs
            self._adapters.append(upstream_parameters([features.grad_fn], self._extra_parameters, stop_at=sources))

    def _record_head(self, features: Any, logits: Any) -> None:
        if not _is_training_call(features, logits):
            return
        self._record_adapter(features, logits)
        self._head_outputs.add(logits.grad_fn)
        backbone_parameters = {each for each in self._method.backbone.parameters() if each.requires_grad}

        def is_backbone(node: Node) -> bool:
            if node is None:  # A frozen backbone leaves no graph, so any input without one may be its features.
                return not backbone_parameters
            return node in self._backbone_outputs or getattr(node, "variable", None) in backbone_parameters

        paths = self._paths([features.grad_fn], is_backbone)
        self._matrices_before_head.append(paths[0] if _none_is_direct(paths) else [])

    def _record_losses(self, losses: Iterable[Tensor]) -> None:
        ends = [getattr(loss, "grad_fn", None) for loss in losses]
        self._matrices_after_head += self._paths(ends, lambda node: node in self._head_outputs)
        nodes = _upstream_nodes(ends, stop_at=self._backbone_outputs)
        probabilities = [node for node in nodes if _is_one_of(node, _PROBABILITY_NODES)]
        candidates = trainable_parameters(self._method, outside=[self._method.backbone])
        self._behind_probabilities.update(
            upstream_parameters(probabilities, candidates, stop_at=self._backbone_outputs)
        )

    def _paths(self, ends: Iterable[Node], is_start: Callable[[Node], bool]) -> list[list[str]]:
        """Walk back from `ends`. For each path to a start node, name the extra matrices that first multiply the start.

        A matrix that acts on probabilities, such as a label-noise transition matrix, is part of the loss and does not
        count.
        """
        paths: list[list[str]] = []
        pending: list[tuple[Node, tuple[str, ...]]] = [(end, ()) for end in ends]
        visited = set()
        while pending:
            node, matrices = pending.pop()
            if (node, matrices) in visited:
                continue
            visited.add((node, matrices))
            if is_start(node):
                paths.append(list(matrices))
            elif node is not None and node not in self._backbone_outputs:
                matrices = () if _is_one_of(node, _PROBABILITY_NODES) else (self._extra_matrices_at(node) or matrices)
                pending += [(earlier, matrices) for earlier, _ in node.next_functions]
        return paths

    def _extra_matrices_at(self, node: Node) -> tuple[str, ...]:
        """Name the method's matrices, outside the backbone and the head, that this node multiplies by."""
        if not _is_one_of(node, _MATMUL_NODES):
            return ()
        leaves = []
        for operand, _ in node.next_functions:
            while operand is not None and len(operand.next_functions) == 1 and not _is_one_of(operand, _MATMUL_NODES):
                operand = operand.next_functions[0][0]  # Look through unary operations, such as a transposition.
            leaves.append(getattr(operand, "variable", None))
        names = [
            name
            for name, parameter in self._extra_parameters.items()
            if parameter.ndim > 1 and any(parameter is leaf for leaf in leaves)
        ]
        if fixed := self._extra_fixed_matrices:  # These have no node, so they are recognised by their storage.
            for attribute in _SAVED_OPERANDS:
                with suppress(AttributeError, RuntimeError):  # The node has no such operand, or has freed it.
                    storage = getattr(node, attribute).untyped_storage()
                    names += [name for name, matrix in fixed.items() if matrix.untyped_storage() is storage]
        return tuple(names)


def adapter_error(function_name: str, tensor_names: list[str]) -> SemAlignError:
    """Return the error for a method whose function of this name puts these tensors between backbone and head."""
    in_new_folder = ", in a new --output-dir" if function_name == "step" else ""
    return SemAlignError(
        f"In `{function_name}`, the head is trained on features that pass through {join_names(tensor_names, 2)}, "
        "but a checkpoint holds only the backbone and the head.\n"
        f"Train the head on the backbone's own features{in_new_folder}."
    )


def trainable_parameters(method: Method, outside: Sequence[nn.Module]) -> dict[str, nn.Parameter]:
    """Return the method's trainable parameters by name, except those of the modules in `outside`."""
    excluded = {parameter for module in outside for parameter in module.parameters()}
    return {name: each for name, each in method.named_parameters() if each.requires_grad and each not in excluded}


def upstream_parameters(
    ends: Iterable[Node], among: dict[str, nn.Parameter], stop_at: Collection[Node] = ()
) -> list[str]:
    """Name the parameters in `among` that the values of `ends` were computed from, not looking past `stop_at`."""
    leaves = {getattr(node, "variable", None) for node in _upstream_nodes(ends, stop_at)}
    return [name for name, parameter in among.items() if parameter in leaves]


@contextmanager
def observing(owner: object, names: Sequence[str], callback: Callable[[Any, Any], object]) -> Iterator[None]:
    """Call `callback(first_argument, result)` after each call of the owner's methods of these names.

    This patches the owner's class. A forward hook would change how the backbone runs, and a copy of the owner would
    keep it.
    """

    def observed(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(self: object, *args: Any, **kwargs: Any) -> Any:
            result = original(self, *args, **kwargs)
            if self is owner and args:
                callback(args[0], result)
            return result

        return call

    with ExitStack() as patches:
        for name in names:
            if original := getattr(type(owner), name, None):
                patches.enter_context(mock.patch.object(type(owner), name, observed(original)))
        yield


def _none_is_direct(paths: list[list[str]]) -> bool:
    """Return whether there are paths, and every one of them passes through some extra tensor."""
    return bool(paths) and all(paths)


def _fixed_matrices(method: Method) -> dict[str, Tensor]:
    """Return the buffers, frozen parameters and plain tensors that the method keeps outside backbone and head."""
    stored = {*method.backbone.modules(), *method.head.modules()}
    matrices = {}
    for prefix, module in method.named_modules():
        if module in stored:
            continue
        members = (*module.named_buffers(recurse=False), *module.named_parameters(recurse=False), *vars(module).items())
        for name, each in members:
            if isinstance(each, Tensor) and each.ndim > 1 and each.layout == torch.strided and not each.requires_grad:
                matrices[f"{prefix}.{name}".lstrip(".")] = each
    return matrices


def _upstream_nodes(ends: Iterable[Node], stop_at: Collection[Node]) -> Iterator[Node]:
    pending = list(ends)
    visited = {None, *stop_at}
    while pending:
        if (node := pending.pop()) not in visited:
            visited.add(node)
            yield node
            pending += [earlier for earlier, _ in node.next_functions]


def _is_one_of(node: Node, prefixes: tuple[str, ...]) -> bool:
    return type(node).__name__.startswith(prefixes)


def _is_training_call(features: object, logits: object) -> bool:
    """Return whether a call took features and recorded a graph, unlike one that only makes pseudo-labels."""
    return isinstance(features, Tensor) and getattr(logits, "grad_fn", None) is not None
