"""Dassl's optimisers and schedules. A rate is a function of the epoch, so a schedule has no state."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from yacs.config import CfgNode

from semalign.errors import SemAlignError
from semalign.methods import Method


def learning_rate(options: CfgNode, epoch: int) -> float:
    if epoch < options.WARMUP_EPOCH:
        if options.WARMUP_TYPE == "constant":
            return options.WARMUP_CONS_LR
        return options.LR * epoch / options.WARMUP_EPOCH if epoch else options.WARMUP_MIN_LR
    epoch -= max(0, options.WARMUP_EPOCH)
    if options.LR_SCHEDULER == "cosine":
        return options.LR * (1 + math.cos(math.pi * epoch / options.MAX_EPOCH)) / 2
    if options.LR_SCHEDULER == "multi_step":
        return options.LR * options.GAMMA ** sum(0 <= milestone <= epoch for milestone in options.STEPSIZE)
    period = options.STEPSIZE[-1] if options.STEPSIZE and options.STEPSIZE[-1] > 0 else options.MAX_EPOCH
    return options.LR * options.GAMMA ** (epoch // period)


def _optimizer(parameters: list[nn.Parameter], options: CfgNode) -> torch.optim.Optimizer:
    shared = {"lr": options.LR, "weight_decay": options.WEIGHT_DECAY, "fused": True}
    if options.NAME == "sgd":
        if options.SGD_NESTEROV and not options.MOMENTUM:
            raise SemAlignError("SGD_NESTEROV needs a MOMENTUM above 0.")
        sgd = torch.optim.SGD(parameters, momentum=options.MOMENTUM, nesterov=options.SGD_NESTEROV, **shared)
        if options.MOMENTUM:  # fused SGD leaves it as stray memory if fp16's scaler skips the first step
            sgd.state.update({each: {"momentum_buffer": torch.zeros_like(each)} for each in parameters})
        return sgd
    kind = torch.optim.AdamW if options.NAME == "adamw" else torch.optim.Adam
    return kind(parameters, betas=(options.ADAM_BETA1, options.ADAM_BETA2), **shared)


class Optimizers:
    """One for the backbone, under OPTIM, and one for each of the method's own nodes."""

    def __init__(self, method: Method, cfg: CfgNode) -> None:
        groups: dict[str, list[nn.Parameter]] = {}
        for name, parameter in method.named_parameters():
            if parameter.requires_grad:
                node = "OPTIM" if name.startswith("backbone.") else method.optimizer_node(name)
                groups.setdefault(node, []).append(parameter)
        self._options = {node: cfg.OPTIM if node == "OPTIM" else method.settings[node] for node in groups}
        self.by_node = {node: _optimizer(parameters, self._options[node]) for node, parameters in groups.items()}
        self._scaler = torch.amp.GradScaler(method.head.weight.device.type, enabled=cfg.TRAIN.PRECISION == "fp16")

    def set_epoch(self, epoch: int) -> None:
        for node, optimizer in self.by_node.items():
            optimizer.param_groups[0]["lr"] = learning_rate(self._options[node], epoch)

    def backpropagate(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()

    def minimize(self, loss: Tensor) -> None:
        self.backpropagate(loss)
        for optimizer in self.by_node.values():
            if any(parameter.grad is not None for parameter in optimizer.param_groups[0]["params"]):
                self._scaler.step(optimizer)
            optimizer.zero_grad()
        self._scaler.update()

    def state_dict(self) -> dict[str, Any]:
        return {"scaler": self._scaler.state_dict()} | {node: each.state_dict() for node, each in self.by_node.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scaler.load_state_dict(state["scaler"])
        for node, optimizer in self.by_node.items():
            optimizer.load_state_dict(state[node])
