"""Applying an operation to the images that drew it."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from semalign.devices import sent_to


def on_device_of(images: Tensor, values: NDArray[np.generic]) -> Tensor:
    """Host values on the images' device."""
    return sent_to(images.device, values)


def apply_where(
    images: Tensor, chosen: NDArray[np.bool_], operation: Callable[..., Tensor], *draws: NDArray[np.generic]
) -> None:
    """Replace the chosen images, in place, with `operation(those images, *their draws)`."""
    if chosen.any():
        rows = on_device_of(images, np.flatnonzero(chosen))
        changed = operation(images[rows], *(on_device_of(images, values[chosen]) for values in draws))
        images[rows] = changed
