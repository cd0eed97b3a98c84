"""The weak and the strong view: Dassl's transforms by name, in Dassl's fixed order.

Applying an operation to the images that drew it.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from semalign.augment import geometry
from semalign.augment.randaugment import random_operation
from semalign.utils.devices import to_device


@dataclass(frozen=True)
class View:
    transforms: Collection[str]  # but the backbone does the normalising
    operations: int  # of RandAugment
    holes: int
    hole_side: int

    @classmethod
    def from_node(cls, transforms: Collection[str], node: Mapping[str, Any]) -> "View":
        """With the amounts that INPUT has."""
        return cls(transforms, node["RANDAUGMENT_N"], node["CUTOUT_N"], node["CUTOUT_LEN"])

    def draw(self, originals: Tensor, rng: np.random.Generator) -> Tensor:
        """One view of each image."""
        images = originals.clone()
        count, _, height, width = images.shape
        if "random_translation" in self.transforms:
            chosen, down, across = rng.random((3, count))
            apply_where(images, chosen < 0.5, geometry.enlarge_and_crop, down, across)
        if "random_flip" in self.transforms:
            apply_where(images, rng.random(count) < 0.5, geometry.flip)
        if "randaugment_fixmatch" in self.transforms:
            for _ in range(self.operations):
                images = random_operation(images, rng)
        if "cutout" in self.transforms:
            for _ in range(self.holes):
                rows, columns = (to_device(images.device, rng.integers(side, size=count)) for side in (height, width))
                images = geometry.cutout(images, rows, columns, self.hole_side)
        return images


def apply_where(
    images: Tensor, chosen: NDArray[np.bool_], operation: Callable[..., Tensor], *draws: NDArray[np.generic]
) -> None:
    """Replace the chosen images, in place, with `operation(those images, *their draws)`."""
    if chosen.any():
        rows = to_device(images.device, np.flatnonzero(chosen))
        changed = operation(images[rows], *(to_device(images.device, values[chosen]) for values in draws))
        images[rows] = changed
