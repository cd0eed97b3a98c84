"""Applying an operation to the images that drew it."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def on_device_of(images: Tensor, values: NDArray[np.generic]) -> Tensor:
    """Host values on the images' device."""
    return torch.from_numpy(values).to(images.device, non_blocking=True)


def apply_where(
    images: Tensor, chosen: NDArray[np.bool_], operation: Callable[..., Tensor], *draws: NDArray[np.generic]
) -> None:
    """Replace the chosen images, in place, with `operation(those images, *their draws)`."""
    if chosen.any():
        rows = on_device_of(images, np.flatnonzero(chosen))
        changed = operation(images[rows], *(on_device_of(images, values[chosen]) for values in draws))
        images[rows] = changed
