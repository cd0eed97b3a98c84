"""A method's optimisers and learning-rate schedules, which follow Dassl's.

Each optimiser is configured by a node of the config: OPTIM for the backbone, and a method's own, such as C_OPTIM, for
its other parameters. A learning rate is a function of the step, so a schedule has no state to store.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn

from semalign.errors import SemAlignError
from semalign.methods import Method

BACKBONE_NODE = "OPTIM"

OptimNode = Mapping[str, Any]  # a config node with the keys of OPTIM
ParametersByScale = dict[float, list[nn.Parameter]]  # by the factor that multiplies their node's learning rate


@dataclass(frozen=True)
class Timeline:
    """How a run's steps fall into epochs. Both count from 0.

    Attributes:
        epoch_steps: The number of steps in an epoch. TRAIN.MAX_STEPS may cut the last epoch short.
        steps: The number of steps in the whole run.
    """

    epoch_steps: int
    steps: int

    @property
    def epochs(self) -> int:
        """Return the number of epochs, including a last one that is cut short."""
        return math.ceil(self.steps / self.epoch_steps)

    def epoch_of(self, step: int) -> int:
        """Return the epoch that a step belongs to."""
        return step // self.epoch_steps

    def steps_of(self, epoch: int) -> range:
        """Return the steps of an epoch, counted from the start of the run."""
        return range(epoch * self.epoch_steps, min((epoch + 1) * self.epoch_steps, self.steps))


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A learning-rate schedule with an optional warm-up. The fields are keys of OPTIM, which docs/config.md explains.

    Dassl's schedules, "cosine", "single_step" and "multi_step", change once an epoch. "cosine_steps" changes in
    every step, and falls to zero at the end of the run.
    """

    lr: float
    lr_scheduler: str
    max_epoch: int
    stepsize: Sequence[int]
    gamma: float
    warmup_epoch: int
    warmup_type: str
    warmup_cons_lr: float
    warmup_min_lr: float

    @classmethod
    def from_node(cls, node: OptimNode) -> "Schedule":
        """Create the schedule that an optimiser's config node describes."""
        return cls(**{field.name: node[field.name.upper()] for field in fields(cls)})

    def learning_rate(self, step: int, timeline: Timeline) -> float:
        """Return the learning rate of a step. The schedule starts from its beginning after the warm-up."""
        warmup_epochs = max(0, self.warmup_epoch)
        if self.lr_scheduler == "cosine_steps":
            warmup_steps = warmup_epochs * timeline.epoch_steps
            if step < warmup_steps:
                return self._warmup(step / warmup_steps)
            return self._cosine(step - warmup_steps, timeline.steps - warmup_steps)
        epoch = timeline.epoch_of(step)
        if epoch < warmup_epochs:
            return self._warmup(epoch / warmup_epochs)
        return self._at_epoch(epoch - warmup_epochs)

    def _warmup(self, fraction_done: float) -> float:
        if self.warmup_type == "constant":
            return self.warmup_cons_lr
        return self.lr * fraction_done if fraction_done else self.warmup_min_lr

    def _cosine(self, position: int, length: int) -> float:
        return self.lr * (1 + math.cos(math.pi * position / length)) / 2

    def _at_epoch(self, epoch: int) -> float:
        if self.lr_scheduler == "cosine":
            return self._cosine(epoch, self.max_epoch)
        if self.lr_scheduler == "multi_step":
            return self.lr * self.gamma ** sum(0 <= milestone <= epoch for milestone in self.stepsize)
        period = self.stepsize[-1] if self.stepsize and self.stepsize[-1] > 0 else self.max_epoch
        return self.lr * self.gamma ** (epoch // period)


class Optimizers:
    """All of a method's optimisers: one for the backbone, unless it is frozen, and one for each of the method's nodes.

    Creating this sets `method.backpropagate`, through which a method can backpropagate some losses early in its step.

    Args:
        method: The method, already on its device.
        backbone_node: The config's OPTIM node.
        layer_decay: Layer-wise learning-rate decay: each backbone block's learning rate as a fraction of the next's.
        is_fp16: Whether to scale the loss, as training in fp16 needs.

    Attributes:
        by_node: Each torch optimiser, by the name of its config node.
        schedules: Each learning-rate schedule, by the same name. The backbone has one even if it is frozen.
    """

    def __init__(
        self, method: Method, backbone_node: OptimNode, *, layer_decay: float = 1, is_fp16: bool = False
    ) -> None:
        self._groups: dict[str, ParametersByScale] = {}
        backbone_scales = method.backbone.layer_lr_scales(layer_decay)
        for name, parameter in method.named_parameters():
            if parameter.requires_grad:
                node = BACKBONE_NODE if parameter in backbone_scales else method.optimizer_node(name)
                scale = backbone_scales.get(parameter, 1)
                self._groups.setdefault(node, {}).setdefault(scale, []).append(parameter)
        nodes = {name: method.settings[name] for name in self._groups if name != BACKBONE_NODE}
        nodes[BACKBONE_NODE] = backbone_node
        self.schedules = {name: Schedule.from_node(node) for name, node in nodes.items()}
        self.by_node = {name: _build_optimizer(groups, nodes[name]) for name, groups in self._groups.items()}
        self._trainable = [each for optimizer in self.by_node.values() for each in _parameters(optimizer)]
        self._scaler = torch.amp.GradScaler(method.backbone.mean.device.type, enabled=is_fp16)
        method.backpropagate = self.backpropagate

    def set_learning_rates(self, step: int, timeline: Timeline) -> None:
        """Set the learning rate of every parameter group for this step."""
        for node, optimizer in self.by_node.items():
            learning_rate = self.schedules[node].learning_rate(step, timeline)
            for scale, group in zip(self._groups[node], optimizer.param_groups, strict=True):
                group["lr"] = scale * learning_rate

    def backpropagate(self, loss: Tensor) -> None:
        """Add the gradients of a scalar loss to those that the step has accumulated so far."""
        if not loss.requires_grad:  # A loss on a frozen backbone's features alone has no gradient.
            return
        # Set the earlier gradients aside, to add them in one fused call. Autograd would make one call per parameter.
        earlier = {parameter: parameter.grad for parameter in self._trainable if parameter.grad is not None}
        for parameter in earlier:
            parameter.grad = None
        self._scaler.scale(loss).backward()
        if new := {parameter: parameter.grad for parameter in earlier if parameter.grad is not None}:
            torch._foreach_add_([earlier[parameter] for parameter in new], list(new.values()))
        for parameter, gradient in earlier.items():
            parameter.grad = gradient

    def minimize(self, loss: Tensor) -> None:
        """Backpropagate a scalar loss, step every optimiser that has gradients, and clear the gradients."""
        self.backpropagate(loss)
        for optimizer in self.by_node.values():
            if any(parameter.grad is not None for parameter in _parameters(optimizer)):
                self._scaler.step(optimizer)
            optimizer.zero_grad()
        self._scaler.update()

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the loss scaler, and of each optimiser under the name of its node."""
        return {"scaler": self._scaler.state_dict()} | {node: each.state_dict() for node, each in self.by_node.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state that `state_dict` returned."""
        self._scaler.load_state_dict(state["scaler"])
        for node, optimizer in self.by_node.items():
            optimizer.load_state_dict(state[node])


def _build_optimizer(parameters_by_scale: ParametersByScale, node: OptimNode) -> torch.optim.Optimizer:
    groups = [{"params": parameters} for parameters in parameters_by_scale.values()]
    # The meta device, on which a step's operations are only counted, takes the foreach implementation.
    implementation = "foreach" if groups[0]["params"][0].is_meta else "fused"
    common = {"lr": node["LR"], "weight_decay": node["WEIGHT_DECAY"], implementation: True}
    if node["NAME"] != "sgd":
        adam = torch.optim.AdamW if node["NAME"] == "adamw" else torch.optim.Adam
        return adam(groups, betas=(node["ADAM_BETA1"], node["ADAM_BETA2"]), **common)
    if node["SGD_NESTEROV"] and not node["MOMENTUM"]:
        raise SemAlignError("SGD_NESTEROV needs a MOMENTUM above 0. Raise MOMENTUM, or set SGD_NESTEROV False.")
    sgd = torch.optim.SGD(groups, momentum=node["MOMENTUM"], nesterov=node["SGD_NESTEROV"], **common)
    if node["MOMENTUM"]:  # Fused SGD leaves its momentum uninitialised if fp16's loss scaler skips the first step.
        sgd.state.update({each: {"momentum_buffer": torch.zeros_like(each)} for each in _parameters(sgd)})
    return sgd


def _parameters(optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
