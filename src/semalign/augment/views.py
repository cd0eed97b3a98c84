"""The weak and the strong view of a batch, made from Dassl's transform names and applied in Dassl's fixed order."""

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
    """An augmentation pipeline, such as that of the weak or the strong view.

    Attributes:
        transforms: Dassl's names of the transforms. "normalize" has no effect here, because the backbone normalises.
        operations: The number of RandAugment operations for each image.
        holes: The number of Cutout squares in each image.
        hole_side: The side of a Cutout square, in pixels.
    """

    transforms: Collection[str]
    operations: int
    holes: int
    hole_side: int

    @classmethod
    def from_node(cls, transforms: Collection[str], node: Mapping[str, Any]) -> "View":
        """Create a view of these transforms, with the RandAugment and Cutout settings of the config's INPUT node."""
        return cls(transforms, node["RANDAUGMENT_N"], node["CUTOUT_N"], node["CUTOUT_LEN"])

    def draw(self, originals: Tensor, rng: np.random.Generator) -> Tensor:
        """Return one random augmentation of each image. Both are uint8, (images, 3, height, width)."""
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
    """Apply an operation to some of the images, in place.

    Args:
        images: The uint8 images, (images, 3, height, width).
        chosen: Which images to change, (images,).
        operation: It is called with the chosen images, and then their entries of each of `draws` as tensors.
        draws: The operation's random parameters, each with one entry for every image.
    """
    if chosen.any():
        rows = to_device(images.device, np.flatnonzero(chosen))
        changed = operation(images[rows], *(to_device(images.device, values[chosen]) for values in draws))
        images[rows] = changed
