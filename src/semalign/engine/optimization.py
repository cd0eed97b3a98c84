"""A method's optimisers, which are Dassl's."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from semalign.engine.schedules import Schedule
from semalign.engine.timeline import Timeline
from semalign.errors import SemAlignError
from semalign.methods import Method

BACKBONE = "OPTIM"

Node = Mapping[str, Any]  # the keys of OPTIM
Shares = dict[float, list[nn.Parameter]]  # parameters, by their share of the node's rate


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
        in_backbone = method.backbone.rate_shares(layer_decay)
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

    def set_rates(self, step: int, timeline: Timeline) -> None:
        for node, optimizer in self.by_node.items():
            rate = self.schedules[node].rate(step, timeline)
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
