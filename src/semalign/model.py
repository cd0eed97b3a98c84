"""A trained model, as its users see it: from images to class names."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from semalign.data.images import Pixels, UnreadableImageError, as_shown, fit_image, read_image
from semalign.data.listing import find_images
from semalign.errors import SemAlignError
from semalign.models.classifier import Classifier

ImageLike = str | os.PathLike[str] | Image.Image | Pixels
OnUnreadable = Callable[[UnreadableImageError], object]

_BATCH_SIZE = 64


class Prediction(NamedTuple):
    path: Path | None  # None for an image that was passed in memory
    label: str
    probability: float
    probabilities: dict[str, float]  # of every class, the likeliest first


class Model:
    def __init__(self, classifier: Classifier, result: dict[str, Any] | None = None) -> None:
        self.classifier = classifier.eval()
        self.result = result  # the run's result.json, if it has one

    @property
    def class_names(self) -> list[str]:
        return self.classifier.class_names

    def predict(self, images: ImageLike | Iterable[ImageLike]) -> list[Prediction]:
        """One prediction for each image, in order.

        An image is a path, a PIL image or a uint8 array (height, width, 3). A folder stands for the images below it.
        """
        return list(self.stream(images))

    def stream(
        self, images: ImageLike | Iterable[ImageLike], on_unreadable: OnUnreadable | None = None
    ) -> Iterator[Prediction]:
        """As `predict`, a batch at a time. With `on_unreadable`, a bad file is passed to it and left out."""
        decoded = self._decode(images, on_unreadable)
        while batch := list(itertools.islice(decoded, _BATCH_SIZE)):
            paths, pixels = zip(*batch, strict=True)
            inputs = torch.from_numpy(np.stack(pixels)).to(self.classifier.weight.device).permute(0, 3, 1, 2)
            with torch.no_grad():
                rows = self.classifier(inputs).softmax(1).tolist()
            for path, row in zip(paths, rows, strict=True):
                ranked = sorted(zip(self.class_names, row, strict=True), key=lambda pair: -pair[1])
                yield Prediction(path, *ranked[0], dict(ranked))

    def _decode(
        self, images: ImageLike | Iterable[ImageLike], on_unreadable: OnUnreadable | None
    ) -> Iterator[tuple[Path | None, Pixels]]:
        size = self.classifier.backbone.spec.size
        for source in _expanded(images):
            try:
                image = read_image(source) if isinstance(source, Path) else as_shown(source)
            except UnreadableImageError as error:
                if on_unreadable is None:
                    raise
                on_unreadable(error)
            else:
                yield source if isinstance(source, Path) else None, fit_image(image, size, "crop")


def _expanded(images: Any) -> Iterator[Path | Image.Image]:
    if isinstance(images, str | os.PathLike):
        path = Path(images).expanduser()
        found = [path / name for name in find_images(path)] if path.is_dir() else [path]
        if not found:
            raise SemAlignError(f"There are no images in {path}.")
        yield from found
    elif isinstance(images, Image.Image):
        yield images
    elif isinstance(images, np.ndarray) and images.dtype == np.uint8 and images.shape[2:] in [(), (3,), (4,)]:
        yield Image.fromarray(images)
    elif isinstance(images, Iterable) and not isinstance(images, bytes) and getattr(images, "ndim", 4) in (1, 4):
        for image in images:
            yield from _expanded(image)
    else:
        raise SemAlignError(
            f"This {type(images).__name__} is no image. Pass paths, PIL images or uint8 arrays (height, width, 3)."
        )
