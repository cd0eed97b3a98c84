"""Count the operations and CPU-to-GPU copies that a training step would launch on a GPU, without needing one.

The step runs on torch's meta device, where tensors have shapes but no values. Python takes a few microseconds to
launch each operation, so on a fast GPU their number limits the speed.
"""

import itertools
import logging
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from semalign.config.config import Config, Settings
from semalign.data.dataset import Dataset
from semalign.data.registry import read_dataset
from semalign.errors import SemAlignError, first_line
from semalign.setup.resolve import run_config
from semalign.training.trainer import Trainer
from semalign.utils.log import log_level

# The headings of the cells that `launch_cells` returns. The host is the CPU.
LAUNCH_HEADER = ("GPU operations", "Host copies")

_COUNTED_STEPS = 4  # they follow one uncounted step, which sets up the epoch and the optimisers
_ONE_SHORT_EPOCH = {
    "TRAIN.EPOCH_STEPS": _COUNTED_STEPS + 1,
    "TRAIN.MAX_STEPS": 0,
    "TRAIN.PRECISION": "fp32",
    "TRAIN.COMPILE": False,
}

aten = torch.ops.aten
_NO_LAUNCH_OPS = (aten.empty, aten._unsafe_view)
_COPY_OPS = (aten._to_copy, aten.copy_)
_INDEX_OPS = (aten.index, aten.index_put, aten.index_put_)  # these accept indices that are on the CPU
_SYNC_OPS = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.bincount, aten.equal)


class Launches(NamedTuple):
    """What one training step launches on a GPU.

    Attributes:
        operations: The number of operations, not counting views and allocations, which launch nothing.
        host_copies: The number of tensors that are copied from the CPU to the GPU.
    """

    operations: int
    host_copies: int


def count_launches(cfg: Config, dataset: Dataset) -> Launches:
    """Count what a training step in fp32 launches, from preparing the batch to updating the weights.

    Args:
        cfg: The run's config.
        dataset: The dataset that it describes.

    Returns:
        The mean counts over a few steps, rounded down.

    Raises:
        SemAlignError: If the step would stall a GPU by reading a value back, or fail on a tensor left on the CPU.
    """
    trainer = Trainer(cfg.with_values(_ONE_SHORT_EPOCH), dataset, "builtin", torch.device("meta"))
    steps = trainer.loop.rest_of_epoch()
    with _LaunchCounter():
        next(steps)
    with _LaunchCounter() as counter:
        list(itertools.islice(steps, _COUNTED_STEPS))
    return Launches(counter.operations // _COUNTED_STEPS, counter.host_copies // _COUNTED_STEPS)


def launch_cells(name: str, layers: Sequence[Settings]) -> list[str]:
    """Count a run's launches, and return them as table cells under `LAUNCH_HEADER`.

    If they cannot be counted, the reason is printed to stderr and the cells are empty.

    Args:
        name: The run's name, for that message.
        layers: The run's settings, as `run_config` takes them: later ones override earlier ones.
    """
    try:
        with log_level(logging.ERROR), tempfile.TemporaryDirectory() as output:
            cfg = run_config(*layers, {"OUTPUT_DIR": output})
            return [str(count) for count in count_launches(cfg, read_dataset(cfg))]
    except (SemAlignError, RuntimeError) as error:  # torch raises RuntimeError when it needs a meta tensor's values
        print(f"Cannot count the GPU operations of {name}: {first_line(error)}.", file=sys.stderr)
        return [""] * len(LAUNCH_HEADER)


class _LaunchCounter(TorchDispatchMode):
    """Counts the operations on the meta device, which stands in for the GPU, and refuses those that stall or fail."""

    operations = 0
    host_copies = 0

    def __torch_dispatch__(self, operation: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        op = operation.overloadpacket
        inputs = _tensors((args, kwargs))
        is_on_gpu = any(tensor.is_meta for tensor in inputs)
        cpu_inputs = [tensor for tensor in inputs if tensor.is_cpu and tensor.ndim]  # a scalar needs no copy
        if is_on_gpu and _synchronises(op, args, kwargs):
            raise SemAlignError(f"the step waits for the GPU to read a value back in {op}")
        if is_on_gpu and cpu_inputs and op not in _COPY_OPS + _INDEX_OPS:
            raise SemAlignError(f"the step gives {op} a tensor that was left on the CPU")
        result = operation(*args, **kwargs)
        if is_on_gpu or any(tensor.is_meta for tensor in _tensors(result)):
            if not operation.is_view and op not in _NO_LAUNCH_OPS:
                self.operations += 1
            self.host_copies += len(cpu_inputs)
            if op is aten.lift_fresh:  # this is how torch.tensor(..., device=...) is dispatched
                self.host_copies += 1
        return result


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _synchronises(op: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Return whether an operation on GPU tensors makes the CPU wait for its result."""
    if op in _COPY_OPS:
        return (kwargs.get("device") or args[0].device).type == "cpu"
    if op is aten.index:  # with a boolean mask, the CPU must learn how many rows it selects
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    return op in _SYNC_OPS
