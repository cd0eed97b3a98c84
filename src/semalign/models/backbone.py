"""The backbone: a timm network that normalises pixels and returns one feature vector for each image."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from semalign.data.images.preprocessing import Size
from semalign.errors import SemAlignError, first_line
from semalign.models.speedups.grouped_batch_norm import grouped_pass, supports_grouped_pass
from semalign.models.speedups.pool_first import pool_first
from semalign.models.timm_networks import Architecture, blocks_to_output, create_network

DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
# On Apple's GPUs, BatchNorm is reported to be wrong for channels-last maps and their slices, up to torch 2.13:
# github.com/pytorch/pytorch/issues/175189 and 174345.
_NEEDS_CONTIGUOUS_MAPS = ("mps",)
# Above this many pixel values, separate passes already keep a GPU busy, and they need less memory.
_MAX_SHARED_PASS_VALUES = 128 * 3 * 224**2


@dataclass(frozen=True)
class BackboneSpec:
    """Everything that is needed to rebuild a backbone, except its weights.

    Attributes:
        name: The timm name, or the name of a Hugging Face model.
        size: The input's (height, width).
        mean: The mean of each channel that inputs are normalised with, on the scale 0 to 1.
        std: The standard deviation of each channel, on the same scale.
        architecture: How to build the network in timm, if timm does not know `name`.
    """

    name: str
    size: Size
    mean: Sequence[float]
    std: Sequence[float]
    architecture: Architecture | None = None

    @property
    def timm_name(self) -> str:
        """The name of the timm model that the network is built from."""
        return self.architecture["model_name"] if self.architecture else self.name


class Backbone(nn.Module):
    """A feature extractor that takes pixels from 0 to 255 and normalises them itself. One call is one BatchNorm batch.

    Args:
        spec: The network's name, input size and normalisation.
        network: A timm network without a classifier. By default one is built from `spec`, with random weights.

    Attributes:
        spec: The spec that it was built with.
        network: The timm network.
        width: The length of a feature vector.
        shares_passes: Whether `forward_groups` may run all groups in one pass in training. `accelerate` sets it.

    Raises:
        SemAlignError: The network is unknown, or cannot take images of that size.
    """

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
        self.shares_passes = False
        self._frozen: list[nn.Module] = []

    @property
    def _needs_contiguous_maps(self) -> bool:
        return self.mean.device.type in _NEEDS_CONTIGUOUS_MAPS

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Undo the channels-last layout on devices that need contiguous maps. torch calls this on every move."""
        super()._apply(fn, recurse)
        if self._needs_contiguous_maps:
            self.network.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        return self

    def freeze_all_but_last(self, blocks: int) -> None:
        """Freeze all but the last blocks. Frozen layers stay in eval mode, so their BatchNorm statistics are fixed too.

        Args:
            blocks: The number of blocks to fine-tune. 0 freezes the whole backbone, and -1 freezes nothing.
        """
        if blocks < 0:
            return
        depths = blocks_to_output(self.network) if blocks else {}
        for name, parameter in self.network.named_parameters():
            if depths.get(name, 0) >= blocks:
                parameter.requires_grad_(False)
        modules = {module: [each.requires_grad for each in module.parameters()] for module in self.network.modules()}
        self._frozen = [module for module, are_trained in modules.items() if are_trained and not any(are_trained)]
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        """Set training or eval mode. Frozen layers stay in eval mode."""
        super().train(mode)
        for module in self._frozen:
            module.eval()
        return self

    def layer_lr_scales(self, layer_decay: float) -> dict[nn.Parameter, float]:
        """Compute the factors of layer-wise learning rate decay.

        Args:
            layer_decay: The ratio of each block's learning rate to that of the next block. 1 turns the decay off.

        Returns:
            The factor on the learning rate of each parameter. It is 1 for the last block.
        """
        depths = blocks_to_output(self.network) if layer_decay != 1 else {}
        return {parameter: layer_decay ** depths.get(name, 0) for name, parameter in self.network.named_parameters()}

    def accelerate(self, precision: str, compile: bool) -> None:
        """Turn on the speed-ups for training. Call it after moving the backbone to its device.

        Evaluation always runs in plain fp32, so that it can be reproduced anywhere.

        Args:
            precision: "fp32", "bf16" or "fp16". The features are returned in fp32 in every case.
            compile: Whether to run the training pass through `torch.compile`.

        Raises:
            SemAlignError: This CPU would compute wrong bf16 gradients at this input size.
        """
        if precision == "bf16" and self.mean.is_cpu and torch.backends.cpu.get_cpu_capability() == "AVX512":
            self._refuse_faulty_bf16_convolutions()
        self._dtype = DTYPES[precision]
        self.shares_passes = not (self.mean.is_cpu or self._needs_contiguous_maps)
        if self.mean.is_cpu:
            pool_first(self.network)
        if compile:
            self._training_pass = torch.compile(Backbone._pass_in_precision, dynamic=False)

    def standardize(self, pixels: Tensor) -> Tensor:
        """Normalise pixels from 0 to 255, (..., 3, height, width), with the backbone's mean and standard deviation."""
        return (pixels - self.mean) / self.std

    def forward(self, pixels: Tensor) -> Tensor:
        """Compute the features of one BatchNorm batch.

        Args:
            pixels: Values from 0 to 255, uint8 or float, (images, 3, height, width).

        Returns:
            The features, (images, width).
        """
        if self.training:
            return self._training_pass(self, pixels)
        images = self.standardize(pixels)
        with nullcontext() if pixels.is_cpu else _plain_fp32():
            return self.network(images.contiguous() if self._needs_contiguous_maps else images)

    def forward_groups(self, groups: Iterable[Tensor]) -> Tensor:
        """Compute the features of several BatchNorm batches, as one call for each would.

        Args:
            groups: Pixels, (groups, images, 3, height, width), or one tensor for each group.

        Returns:
            The features, (groups, images, width).
        """
        batches = list(groups)
        if not self._can_share_a_pass(batches):
            return torch.stack([self(pixels) for pixels in batches])
        with grouped_pass(self.network, len(batches)):
            return self(torch.cat(batches)).unflatten(0, (len(batches), -1))

    def forward_repeatably(self, pixels: Tensor) -> tuple[Tensor, Callable[[], None]]:
        """Compute features, and allow the pass's effect on BatchNorm to be repeated without running the pass again.

        Args:
            pixels: Values from 0 to 255, (images, 3, height, width).

        Returns:
            The features, (images, width), and a function that updates BatchNorm's running statistics as a second pass
            over the same pixels would.
        """
        norms = [module for module in self.modules() if isinstance(module, nn.BatchNorm2d) and module.training]
        # Use .data to hide the update from autograd, as BatchNorm does: it holds these tensors but never reads them.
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
            for (statistic, decay), update in zip(running, added, strict=True):
                statistic.mul_(decay).add_(update)

        return features, repeat

    def _can_share_a_pass(self, groups: Sequence[Tensor]) -> bool:
        if not (self.training and self.shares_passes and len(groups) > 1):
            return False
        have_one_shape = len({pixels.shape for pixels in groups}) == 1
        return (
            have_one_shape
            and len(groups) * groups[0].numel() <= _MAX_SHARED_PASS_VALUES
            and supports_grouped_pass(self)
        )

    def _pass_in_precision(self, pixels: Tensor) -> Tensor:
        layout = torch.contiguous_format if self._needs_contiguous_maps else torch.channels_last
        images = self.standardize(pixels).contiguous(memory_format=layout)
        with torch.autocast(images.device.type, self._dtype) if self._dtype else nullcontext():
            return self.network(images).to(images.dtype)

    def _refuse_faulty_bf16_convolutions(self) -> None:
        """Refuse an input size at which a strided convolution gets a feature map that is one pixel wide.

        For such a convolution, torch 2.14's AVX-512 kernels return uninitialised memory as the weights' bf16 gradient.
        """

        def check(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            if inputs[0].shape[3] == 1:
                raise SemAlignError(
                    f"On this CPU, bf16 gives {self.spec.name} wrong gradients at INPUT.SIZE {self.spec.size}.\n"
                    "Set a wider INPUT.SIZE, or TRAIN.PRECISION fp32."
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
                f"{self.spec.name} cannot take INPUT.SIZE {self.spec.size}: {first_line(error)}.\n"
                "Set another INPUT.SIZE, or choose another backbone."
            ) from None
        finally:
            self.network.train()


@contextmanager
def _plain_fp32() -> Iterator[None]:
    """Turn off cuDNN's rounding to TF32, and its autotuning, which would take longer than an evaluation does."""
    cudnn = torch.backends.cudnn
    before = cudnn.allow_tf32, cudnn.benchmark
    cudnn.allow_tf32 = cudnn.benchmark = False
    try:
        yield
    finally:
        cudnn.allow_tf32, cudnn.benchmark = before
