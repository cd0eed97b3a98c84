"""What a step asks of a GPU, counted without one: on torch's meta device, where tensors have shapes but no values.

Python takes some microseconds to launch an operation, so on a fast GPU their number limits the speed.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from semalign.config.config import Config
from semalign.data.dataset import Dataset
from semalign.errors import SemAlignError
from semalign.training.trainer import Trainer

_STEPS = 4  # counted, after a first one that prepares the epoch and the optimisers
_ONE_EPOCH = {"TRAIN.EPOCH_STEPS": _STEPS + 1, "TRAIN.MAX_STEPS": 0, "TRAIN.PRECISION": "fp32", "TRAIN.COMPILE": False}

aten = torch.ops.aten
_FREE = (aten.empty, aten._unsafe_view)
_COPIES = (aten._to_copy, aten.copy_)
_INDEXING = (aten.index, aten.index_put, aten.index_put_)
_READS = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.bincount, aten.equal)


class Launches(NamedTuple):
    operations: int  # all but views and allocations, which launch nothing
    host_copies: int


class _Counter(TorchDispatchMode):
    operations = host_copies = 0

    def __torch_dispatch__(self, operation: Any, _: Any, arguments: Sequence[Any] = (), options: Any = None) -> Any:
        kind, inputs = operation.overloadpacket, _tensors((arguments, options))
        is_on_device = any(each.is_meta for each in inputs)
        from_host = [each for each in inputs if each.is_cpu and each.ndim]  # a lone number goes as an argument
        if is_on_device and _reads_back(kind, arguments, options or {}):
            raise SemAlignError(f"the step waits for the GPU, to read a value back in {kind}")
        if is_on_device and from_host and kind not in _COPIES + _INDEXING:
            raise SemAlignError(f"the step gives {kind} a tensor that was left on the CPU")
        result = operation(*arguments, **options or {})
        if is_on_device or any(each.is_meta for each in _tensors(result)):
            self.operations += not (operation.is_view or kind in _FREE)
            self.host_copies += len(from_host) + (kind is aten.lift_fresh)  # that is torch.tensor(..., device=...)
        return result


def _tensors(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _reads_back(kind: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]) -> bool:
    if kind in _COPIES:
        return (options.get("device") or arguments[0].device).type == "cpu"
    # The host must learn how many rows a mask picks.
    return kind in _READS or (kind is aten.index and any(each.dtype == torch.bool for each in _tensors(arguments[1])))


def count_launches(cfg: Config, dataset: Dataset) -> Launches:
    """The mean of a few steps in fp32, from the images to the optimisers. Refuses a step that would stall or fail."""
    run = Trainer(cfg.with_values(_ONE_EPOCH), dataset, "builtin", torch.device("meta"))
    steps = run.loop.rest_of_epoch()
    with _Counter():
        next(steps)
    with _Counter() as counter:
        list(itertools.islice(steps, _STEPS))
    return Launches(counter.operations // _STEPS, counter.host_copies // _STEPS)
