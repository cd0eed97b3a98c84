"""A timm network that takes pixels and returns features."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from semalign.data.images.preprocessing import Size
from semalign.errors import SemAlignError, first_line
from semalign.models.speedups.grouped_batch_norm import can_take_groups, in_groups
from semalign.models.speedups.pool_first import pool_first
from semalign.models.timm_networks import Architecture, blocks_to_output, create_network

DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
# On Apple's GPUs, BatchNorm is reported to be wrong for channels-last maps and their slices, up to torch 2.13:
# github.com/pytorch/pytorch/issues/175189 and 174345.
_NEEDS_CONTIGUOUS_MAPS = ("mps",)
_LARGEST_SHARED_PASS = 128 * 3 * 224**2  # values; larger groups keep a GPU busy as they are, in less memory


@dataclass(frozen=True)
class BackboneSpec:
    """All that it takes to rebuild a backbone, weights aside."""

    name: str
    size: Size
    mean: Sequence[float]
    std: Sequence[float]
    architecture: Architecture | None = None  # where timm does not know the name

    @property
    def timm_name(self) -> str:
        return self.architecture["model_name"] if self.architecture else self.name


@contextmanager
def _plain_fp32() -> Iterator[None]:
    """Left alone, cuDNN rounds to TF32, and spends longer on tuning itself than an evaluation takes."""
    cudnn = torch.backends.cudnn
    before = cudnn.allow_tf32, cudnn.benchmark
    cudnn.allow_tf32 = cudnn.benchmark = False
    try:
        yield
    finally:
        cudnn.allow_tf32, cudnn.benchmark = before


class Backbone(nn.Module):
    """Takes pixels on the scale 0 to 255. One call is one BatchNorm batch."""

    mean: Tensor
    std: Tensor

    def __init__(self, spec: BackboneSpec, network: nn.Module | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.network = network or create_network(spec.name, spec.size, spec.architecture)
        self.register_buffer("mean", 255.0 * torch.tensor(spec.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", 255.0 * torch.tensor(spec.std).view(3, 1, 1), persistent=False)
        self.width = self._measure_width()
        self.to(memory_format=torch.channels_last)
        self._dtype: torch.dtype | None = None
        self._training_pass: Callable[[Backbone, Tensor], Tensor] = Backbone._pass_in_precision
        self.shares_passes = False  # among groups
        self._frozen: list[nn.Module] = []

    @property
    def _needs_contiguous_maps(self) -> bool:
        return self.mean.device.type in _NEEDS_CONTIGUOUS_MAPS

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """torch calls this for every move to a device. Channels-last weights would give channels-last maps."""
        super()._apply(fn, recurse)
        if self._needs_contiguous_maps:
            self.network.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        return self

    def train_only_last(self, blocks: int) -> None:
        """Freeze the others: all with 0, none with -1. They run as at test time, so their BatchNorm stays too."""
        if blocks < 0:
            return
        above = blocks_to_output(self.network) if blocks else {}
        for name, parameter in self.network.named_parameters():
            if above.get(name, 0) >= blocks:
                parameter.requires_grad_(False)
        modules = {module: [each.requires_grad for each in module.parameters()] for module in self.network.modules()}
        self._frozen = [module for module, are_trained in modules.items() if are_trained and not any(are_trained)]
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._frozen:
            module.eval()
        return self

    def layer_lr_scales(self, layer_decay: float) -> dict[nn.Parameter, float]:
        """Each block learns `layer_decay` times as fast as the next."""
        above = blocks_to_output(self.network) if layer_decay != 1 else {}
        return {parameter: layer_decay ** above.get(name, 0) for name, parameter in self.network.named_parameters()}

    def accelerate(self, precision: str, compile: bool) -> None:
        """For training only: evaluation is always plain fp32, so that it can be repeated anywhere."""
        if precision == "bf16" and self.mean.is_cpu and torch.backends.cpu.get_cpu_capability() == "AVX512":
            self._refuse_strides_over_one_column()
        self._dtype = DTYPES[precision]
        self.shares_passes = not (self.mean.is_cpu or self._needs_contiguous_maps)
        if self.mean.is_cpu:
            pool_first(self.network)
        if compile:
            self._training_pass = torch.compile(Backbone._pass_in_precision, dynamic=False)

    def standardize(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean) / self.std

    def forward(self, pixels: Tensor) -> Tensor:
        if self.training:
            return self._training_pass(self, pixels)
        images = self.standardize(pixels)
        with nullcontext() if pixels.is_cpu else _plain_fp32():
            return self.network(images.contiguous() if self._needs_contiguous_maps else images)

    def forward_groups(self, groups: Iterable[Tensor]) -> Tensor:
        """(groups, images, width). Each group is a BatchNorm batch."""
        parts = list(groups)
        if not self._can_share_a_pass(parts):
            return torch.stack([self(pixels) for pixels in parts])
        with in_groups(self.network, len(parts)):
            return self(torch.cat(parts)).unflatten(0, (len(parts), -1))

    def forward_repeatably(self, pixels: Tensor) -> tuple[Tensor, Callable[[], None]]:
        """The features, and a function that moves BatchNorm's running statistics as the same pass would again."""
        norms = [module for module in self.modules() if isinstance(module, nn.BatchNorm2d) and module.training]
        # Through .data, as BatchNorm's own update is: autograd holds these tensors but never reads them.
        running = [
            (statistic.data, 1 - (norm.momentum or 0))
            for norm in norms
            for statistic in (norm.running_mean, norm.running_var)
            if statistic is not None
        ]
        decayed = [statistic * decay for statistic, decay in running]
        features = self(pixels)
        added = [statistic - before for (statistic, _), before in zip(running, decayed, strict=True)]

        def repeat() -> None:
            for (statistic, decay), share in zip(running, added, strict=True):
                statistic.mul_(decay).add_(share)

        return features, repeat

    def _can_share_a_pass(self, groups: Sequence[Tensor]) -> bool:
        if not (self.training and self.shares_passes and len(groups) > 1):
            return False
        are_alike = len({pixels.shape for pixels in groups}) == 1
        return are_alike and len(groups) * groups[0].numel() <= _LARGEST_SHARED_PASS and can_take_groups(self)

    def _pass_in_precision(self, pixels: Tensor) -> Tensor:
        layout = torch.contiguous_format if self._needs_contiguous_maps else torch.channels_last
        images = self.standardize(pixels).contiguous(memory_format=layout)
        with torch.autocast(images.device.type, self._dtype) if self._dtype else nullcontext():
            return self.network(images).to(images.dtype)

    def _refuse_strides_over_one_column(self) -> None:
        """For such a convolution, torch 2.14's AVX-512 kernels return stray memory as the weights' bf16 gradient."""

        def check(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            if inputs[0].shape[3] == 1:
                raise SemAlignError(
                    f"On this CPU, bf16 gives {self.spec.name} wrong gradients at INPUT.SIZE {self.spec.size}.\n"
                    "Use wider images, or TRAIN.PRECISION fp32."
                )

        with ExitStack() as hooks:
            for layer in self.modules():
                if isinstance(layer, nn.Conv2d) and min(layer.stride[1], layer.kernel_size[1]) > 1:
                    hooks.enter_context(layer.register_forward_pre_hook(check))
            self._measure_width()

    @torch.no_grad()
    def _measure_width(self) -> int:
        self.network.eval()
        try:
            return self.network(torch.zeros(1, 3, *self.spec.size)).shape[1]
        except (RuntimeError, AssertionError) as error:
            raise SemAlignError(
                f"{self.spec.name} cannot take INPUT.SIZE {self.spec.size}: {first_line(error)}."
            ) from None
        finally:
            self.network.train()
