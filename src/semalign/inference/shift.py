"""Whether a set of images is from a new domain: whether they depart from the sources all in one direction."""

from collections import Counter

import torch
from torch import Tensor

from semalign.models.doubt import Doubt

_FEWEST_IMAGES = 10
# What two images of a source may share, beyond what the sources span. Those of one class share more.
_OF_ANY_TWO, _MORE_IN_A_CLASS = 0.12, 0.75


class Shift:
    """It keeps sums alone, so the images may be any number."""

    def __init__(self, doubt: Doubt) -> None:
        self._doubt = doubt
        self._sum, self._squares = torch.zeros(len(doubt.centre), dtype=torch.float64), 0.0
        self._class_sizes: Counter[int] = Counter()

    def add(self, features: Tensor, logits: Tensor) -> None:
        remainders = self._doubt.remainders(features).cpu().double()
        self._sum += remainders.sum(0)
        self._squares += float(remainders.square().sum())
        self._class_sizes.update(logits.argmax(1).tolist())

    @property
    def has_shifted(self) -> bool:
        sizes = self._class_sizes.values()
        if (images := sum(sizes)) < _FEWEST_IMAGES:
            return False
        pairs = images * (images - 1)
        shared = (float(self._sum.square().sum()) - self._squares) / pairs
        of_one_class = sum(size * (size - 1) for size in sizes) / pairs
        return shared > (_OF_ANY_TWO + _MORE_IN_A_CLASS * of_one_class) * float(self._doubt.usual_remainder)
