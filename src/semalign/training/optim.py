"""A run's steps, and the epochs that they fall in. Both count from 0.

Dassl's schedules, and one that falls with every step. A rate is a function of the step, so none has a state.

A method's optimisers, which are Dassl's.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn

from semalign.errors import SemAlignError
from semalign.methods import Method

BACKBONE = "OPTIM"

Node = Mapping[str, Any]  # the keys of OPTIM
Shares = dict[float, list[nn.Parameter]]  # parameters, by their share of the node's rate


@dataclass(frozen=True)
class Timeline:
    epoch_steps: int
    steps: int

    @property
    def epochs(self) -> int:
        return math.ceil(self.steps / self.epoch_steps)

    def epoch_of(self, step: int) -> int:
        return step // self.epoch_steps

    def steps_of(self, epoch: int) -> range:
        return range(epoch * self.epoch_steps, min((epoch + 1) * self.epoch_steps, self.steps))


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """docs/config.md explains each field, under OPTIM."""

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
    def from_node(cls, node: Mapping[str, Any]) -> "Schedule":
        return cls(**{field.name: node[field.name.upper()] for field in fields(cls)})

    def learning_rate(self, step: int, timeline: Timeline) -> float:
        warmup = max(0, self.warmup_epoch)
        if self.lr_scheduler != "cosine_steps":
            epoch = timeline.epoch_of(step)
            return self._warming(epoch / warmup) if epoch < warmup else self._by_epoch(epoch - warmup)
        warmup *= timeline.epoch_steps
        return self._warming(step / warmup) if step < warmup else self._cosine(step - warmup, timeline.steps - warmup)

    def _warming(self, share: float) -> float:
        if self.warmup_type == "constant":
            return self.warmup_cons_lr
        return self.lr * share if share else self.warmup_min_lr

    def _cosine(self, position: int, length: int) -> float:
        return self.lr * (1 + math.cos(math.pi * position / length)) / 2

    def _by_epoch(self, epoch: int) -> float:
        if self.lr_scheduler == "cosine":
            return self._cosine(epoch, self.max_epoch)
        if self.lr_scheduler == "multi_step":
            return self.lr * self.gamma ** sum(0 <= milestone <= epoch for milestone in self.stepsize)
        period = self.stepsize[-1] if self.stepsize and self.stepsize[-1] > 0 else self.max_epoch
        return self.lr * self.gamma ** (epoch // period)


def _optimizer(shares: Shares, node: Node) -> torch.optim.Optimizer:
    groups = [{"params": parameters} for parameters in shares.values()]
    kernels = "foreach" if groups[0]["params"][0].is_meta else "fused"  # steps are only counted there
    shared = {"lr": node["LR"], "weight_decay": node["WEIGHT_DECAY"], kernels: True}
    if node["NAME"] != "sgd":
        kind = torch.optim.AdamW if node["NAME"] == "adamw" else torch.optim.Adam
        return kind(groups, betas=(node["ADAM_BETA1"], node["ADAM_BETA2"]), **shared)
    if node["SGD_NESTEROV"] and not node["MOMENTUM"]:
        raise SemAlignError("SGD_NESTEROV needs a MOMENTUM above 0.")
    sgd = torch.optim.SGD(groups, momentum=node["MOMENTUM"], nesterov=node["SGD_NESTEROV"], **shared)
    if node["MOMENTUM"]:  # fused SGD leaves it as stray memory if fp16's scaler skips the first step
        sgd.state.update({each: {"momentum_buffer": torch.zeros_like(each)} for each in _parameters(sgd)})
    return sgd


def _parameters(optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Optimizers:
    """One for the backbone, unless it is frozen, and one for each of the method's own nodes."""

    def __init__(self, method: Method, backbone_node: Node, *, layer_decay: float = 1, is_fp16: bool = False) -> None:
        self._shares: dict[str, Shares] = {}
        in_backbone = method.backbone.layer_lr_scales(layer_decay)
        for name, parameter in method.named_parameters():
            if parameter.requires_grad:
                node = BACKBONE if parameter in in_backbone else method.optimizer_node(name)
                self._shares.setdefault(node, {}).setdefault(in_backbone.get(parameter, 1), []).append(parameter)
        nodes = {name: method.settings[name] for name in self._shares if name != BACKBONE} | {BACKBONE: backbone_node}
        self.schedules = {name: Schedule.from_node(node) for name, node in nodes.items()}
        self.by_node = {name: _optimizer(shares, nodes[name]) for name, shares in self._shares.items()}
        self._trained = [each for optimizer in self.by_node.values() for each in _parameters(optimizer)]
        self._scaler = torch.amp.GradScaler(method.backbone.mean.device.type, enabled=is_fp16)
        method.backpropagate = self.backpropagate

    def set_learning_rates(self, step: int, timeline: Timeline) -> None:
        for node, optimizer in self.by_node.items():
            rate = self.schedules[node].learning_rate(step, timeline)
            for share, group in zip(self._shares[node], optimizer.param_groups, strict=True):
                group["lr"] = share * rate

    def backpropagate(self, loss: Tensor) -> None:
        if not loss.requires_grad:  # a term of a frozen backbone's features alone has no gradient
            return
        # Set aside, the step's earlier gradients are added in one call; autograd would make one for each.
        earlier = {each: each.grad for each in self._trained if each.grad is not None}
        for each in earlier:
            each.grad = None
        self._scaler.scale(loss).backward()
        if later := {each: each.grad for each in earlier if each.grad is not None}:
            torch._foreach_add_([earlier[each] for each in later], list(later.values()))
        for each, gradient in earlier.items():
            each.grad = gradient

    def minimize(self, loss: Tensor) -> None:
        self.backpropagate(loss)
        for optimizer in self.by_node.values():
            if any(parameter.grad is not None for parameter in _parameters(optimizer)):
                self._scaler.step(optimizer)
            optimizer.zero_grad()
        self._scaler.update()

    def state_dict(self) -> dict[str, Any]:
        return {"scaler": self._scaler.state_dict()} | {node: each.state_dict() for node, each in self.by_node.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scaler.load_state_dict(state["scaler"])
        for node, optimizer in self.by_node.items():
            optimizer.load_state_dict(state[node])
