"""A trained model, as its users see it: from images to class names."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from semalign.data.images.decode import UnreadableImageError
from semalign.data.images.listing import list_folder, warn_about_non_images
from semalign.data.images.preprocessing import Pixels, Size
from semalign.errors import SemAlignError, join_names
from semalign.inference.checkpoint import is_export, load_classifier
from semalign.inference.export import read_safetensors
from semalign.models.classifier import Classifier
from semalign.models.ood import DomainShiftDetector
from semalign.runs.run import Run
from semalign.utils.devices import choose_device
from semalign.utils.log import capture_log, logger

ImageLike = str | os.PathLike[str] | Image.Image | Pixels
OnUnreadable = Callable[[UnreadableImageError], object]

_BATCH_SIZE = 64
_SCORE_THEM = "The model may still be right: label a few, and score it with `semalign evaluate`."
_WANTED = "Pass paths, PIL images or uint8 RGB arrays (height, width, 3)."


class Prediction(NamedTuple):
    path: Path | None  # None for an image that was passed in memory
    label: str
    probability: float
    probabilities: dict[str, float]  # of every class, the likeliest first
    unsure: bool | None  # probably wrong, or of no known class; None for a model that was not fitted


class Model:
    def __init__(self, classifier: Classifier, result: dict[str, Any] | None = None) -> None:
        self.classifier = classifier.eval()
        self.result = result  # the run's result.json, if it has one

    @property
    def class_names(self) -> list[str]:
        return self.classifier.class_names

    def predict(self, images: ImageLike | Iterable[ImageLike]) -> list[Prediction]:
        """One prediction for each image, in order.

        An image is a path, a PIL image or a uint8 RGB array (height, width, 3). A folder stands for those below it.
        """
        return list(self.stream(images))

    def stream(
        self,
        images: ImageLike | Iterable[ImageLike],
        on_unreadable: OnUnreadable | None = None,
        name: str = "These images",
    ) -> Iterator[Prediction]:
        """As `predict`, a batch at a time. With `on_unreadable`, a bad file is passed to it and left out.

        At the end, a fitted model warns if the images, which it calls `name`, have shifted from its sources.
        """
        decoded = self._decode(_expanded(images, self.classifier.preprocessing.size), on_unreadable)
        doubt = self.classifier.ood_detector
        shift = DomainShiftDetector(doubt) if doubt else None
        while batch := list(itertools.islice(decoded, _BATCH_SIZE)):
            paths, pixels = zip(*batch, strict=True)
            inputs = torch.from_numpy(np.stack(pixels)).to(self.classifier.weight.device).permute(0, 3, 1, 2)
            with torch.no_grad():
                features = self.classifier.backbone(inputs)
                logits = self.classifier.logits_of(features)
            are_unsure = doubt.is_unsure(features, logits).tolist() if doubt else [None] * len(paths)
            if shift:
                shift.add(features, logits)
            for path, row, is_unsure in zip(paths, logits.softmax(1).tolist(), are_unsure, strict=True):
                ranked = sorted(zip(self.class_names, row, strict=True), key=lambda pair: -pair[1])
                yield Prediction(path, *ranked[0], dict(ranked), is_unsure)
        if shift and shift.has_shifted:
            with capture_log():
                logger.warning(f"{name} have shifted from the model's sources. {_SCORE_THEM}")

    def _decode(
        self, sources: Iterable[Path | Image.Image], on_unreadable: OnUnreadable | None
    ) -> Iterator[tuple[Path | None, Pixels]]:
        for source in sources:
            path = source if isinstance(source, Path) else None
            try:
                pixels, remark = self.classifier.preprocessing.pixels_of(source)
            except UnreadableImageError as error:
                if on_unreadable is None:
                    raise
                on_unreadable(error)
                continue
            if remark:
                with capture_log():
                    logger.warning(f"{join_names([path or 'An image'])} is far outside the model's range: {remark}.")
            yield path, pixels


def images_at(path: Path) -> list[Path]:
    """The file itself, or the images below a folder."""
    if not path.is_dir():
        return [path]
    listing = list_folder(path)
    with capture_log():
        warn_about_non_images(path, listing.non_images)
    if not listing.images:
        raise SemAlignError(f"There are no images in {path}.")
    return [path / name for name in listing.images]


def _expanded(images: Any, size: Size) -> Iterable[Path | Image.Image]:
    """A list is checked whole before its first image is read. Any other iterable is taken as it comes."""
    if isinstance(images, str | os.PathLike):
        return images_at(Path(images).expanduser())
    if isinstance(images, Image.Image):
        return [images]
    if isinstance(images, np.ndarray) and images.dtype == np.uint8 and images.ndim < 4:
        if not _has_a_pictures_shape(images.shape, size):
            raise SemAlignError(f"An array of shape {images.shape} is no image: is it flattened, or a file? {_WANTED}")
        return map(Image.fromarray, [images])
    if not isinstance(images, Iterable) or isinstance(images, bytes) or getattr(images, "ndim", 4) not in (1, 4):
        raise SemAlignError(f"This {type(images).__name__} is no image. {_WANTED}")
    parts = (_expanded(image, size) for image in images)
    return itertools.chain.from_iterable(list(parts) if isinstance(images, Sequence) else parts)


def _has_a_pictures_shape(shape: tuple[int, ...], size: Size) -> bool:
    """Not a file's bytes, a list of pixels, or a batch with an image in each row."""
    if len(shape) < 2 or shape[2:] not in [(), (3,), (4,)] or min(shape[:2]) < 2:
        return False
    (height, width), is_grey = shape[:2], len(shape) == 2
    if is_grey and (width in (3, 4) or max(shape) > 16 * min(shape) or width == 3 * math.prod(size)):
        return False
    areas = [width, width / 3] if is_grey else [width]
    return width <= 4 * height or not any(area >= 256 and math.sqrt(area).is_integer() for area in areas)


def load(run: str | Path, *, epoch: int | None = None, use_cuda: bool = True) -> Model:
    """The model of a run folder, or of an exported `.safetensors` file. Nothing else is needed, and no code is run.

    `epoch` chooses a checkpoint that TRAIN.CHECKPOINT_FREQ has kept.
    """
    return load_model(run, epoch, choose_device(use_cuda))


def load_model(path: str | Path, epoch: int | None, device: torch.device) -> Model:
    run = Run(path)
    if is_export(run.path):
        if epoch is not None:
            raise SemAlignError(f"{path} is an export, which holds one model. Name its run folder, or no epoch.")
        return Model(read_safetensors(run.path).to(device))
    classifier = load_classifier(run.path, epoch).to(device)
    if epoch is not None:
        return Model(classifier)
    if run.result_json is None:
        logger.warning(f"{run.path} has no result, so its training may not have finished.")
    return Model(classifier, run.result_json)
