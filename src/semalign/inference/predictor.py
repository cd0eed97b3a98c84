"""The Python interface for prediction: `load` returns a `Model`, which gives a `Prediction` for each image."""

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
from semalign.inference.checkpoint import is_export, load_classifier, load_export
from semalign.models.classifier import Classifier
from semalign.models.ood import DomainShiftDetector
from semalign.runs.run import Run
from semalign.utils.devices import choose_device
from semalign.utils.log import capture_log, logger

ImageLike = str | os.PathLike[str] | Image.Image | Pixels
OnUnreadable = Callable[[UnreadableImageError], object]

_BATCH_SIZE = 64
_ACCEPTED_INPUTS = "Pass paths, PIL images or uint8 RGB arrays (height, width, 3)."


class Prediction(NamedTuple):
    """A model's prediction for one image.

    Attributes:
        path: The image's file, or None for a PIL image or an array.
        label: The name of the most probable class.
        probability: The probability of that class, from 0 to 1. A model from `semalign.train` is not calibrated.
        probabilities: The probability of every class by its name, the most probable first.
        unsure: True if the prediction is probably wrong, or if the image is out of distribution (OOD), such as one of
            an unknown class. Only a model from `semalign.fit` can tell; for any other, this is None.
    """

    path: Path | None
    label: str
    probability: float
    probabilities: dict[str, float]
    unsure: bool | None


class Model:
    """A trained image classifier, as `semalign.load`, `semalign.fit` and `semalign.train` return it.

    The model resizes and normalises images itself, so pass them as they are.

    Attributes:
        classifier: The torch module, in eval mode. It maps RGB pixels (images, 3, height, width), on the scale 0 to
            255 and at the size `classifier.preprocessing.size`, to logits (images, classes).
        result: The content of the run's result.json, which docs/formats.md describes. It is None for an export, for
            a checkpoint that was chosen by its epoch, and for a run that has not written a result.

    Example:
        >>> model = semalign.load("output/run")
        >>> for prediction in model.predict("new_images"):
        ...     print(prediction.path, prediction.label, prediction.probability)
    """

    def __init__(self, classifier: Classifier, result: dict[str, Any] | None = None) -> None:
        self.classifier = classifier.eval()
        self.result = result

    @property
    def class_names(self) -> list[str]:
        """Return the names of the classes, in the order of the classifier's logits."""
        return self.classifier.class_names

    def predict(self, images: ImageLike | Iterable[ImageLike]) -> list[Prediction]:
        """Classify images.

        Args:
            images: An image, or an iterable of them. An image is a file's path, a PIL image, or a uint8 array
                (height, width, 3) in RGB order; OpenCV's arrays are BGR. A folder's path stands for all the images
                below it, and an array (images, height, width, 3) for a batch.

        Returns:
            A list with one `Prediction` for each image, in order, even if there is only one image.

        Raises:
            SemAlignError: If an input is not an image, a file cannot be read, or a folder has no images.
        """
        return list(self.stream(images))

    def stream(
        self,
        images: ImageLike | Iterable[ImageLike],
        on_unreadable: OnUnreadable | None = None,
        name: str = "These images",
    ) -> Iterator[Prediction]:
        """Classify images lazily, a batch at a time, so that any number of them fits in memory.

        After the last image, a model from `semalign.fit` logs a warning if it detects a domain shift: that is, if the
        images as a set differ from its source domains.

        Args:
            images: The images, in any form that `predict` takes. A generator is consumed as it is needed.
            on_unreadable: A function that is called with the error for each unreadable image, which is then skipped.
                Without one, the error is raised.
            name: What the warning of a domain shift calls these images, as the plural subject of its sentence.

        Yields:
            One `Prediction` for each readable image, in order.

        Raises:
            SemAlignError: As for `predict`, while the iterator is being consumed.
        """
        decoded = self._decode(_flatten_inputs(images, self.classifier.preprocessing.size), on_unreadable)
        ood_detector = self.classifier.ood_detector
        shift_detector = DomainShiftDetector(ood_detector) if ood_detector else None
        while batch := list(itertools.islice(decoded, _BATCH_SIZE)):
            paths, pixels = zip(*batch, strict=True)
            inputs = torch.from_numpy(np.stack(pixels)).to(self.classifier.weight.device).permute(0, 3, 1, 2)
            with torch.no_grad():
                features = self.classifier.backbone(inputs)
                logits = self.classifier.logits_of(features)
            are_unsure = ood_detector.is_unsure(features, logits).tolist() if ood_detector else [None] * len(paths)
            if shift_detector:
                shift_detector.add(features, logits)
            for path, probabilities, is_unsure in zip(paths, logits.softmax(1).tolist(), are_unsure, strict=True):
                ranked = sorted(zip(self.class_names, probabilities, strict=True), key=lambda pair: -pair[1])
                label, probability = ranked[0]
                yield Prediction(path, label, probability, dict(ranked), is_unsure)
        if shift_detector and shift_detector.has_shifted:
            with capture_log():
                logger.warning(
                    f"{name} have shifted from the model's source domains. The predictions may still be correct: "
                    "label a few of the images, and score the model with `semalign evaluate`."
                )

    def _decode(
        self, sources: Iterable[Path | Image.Image], on_unreadable: OnUnreadable | None
    ) -> Iterator[tuple[Path | None, Pixels]]:
        """Yield each readable image's path, if it has one, and its resized pixels (height, width, 3)."""
        for source in sources:
            path = source if isinstance(source, Path) else None
            try:
                pixels, range_problem = self.classifier.preprocessing.load_pixels(source)
            except UnreadableImageError as error:
                if on_unreadable is None:
                    raise
                on_unreadable(error)
                continue
            if range_problem:
                with capture_log():
                    subject = join_names([path or "An image"])
                    logger.warning(f"{subject} is far outside the model's range of pixel values: {range_problem}.")
            yield path, pixels


def load(run: str | Path, *, epoch: int | None = None, use_cuda: bool = True) -> Model:
    """Load a trained or fitted model for prediction.

    Nothing is downloaded, the training images are not needed, and no code in the files is run.

    Args:
        run: A run folder, which is the output folder of `train` or `fit`; or a `.safetensors` file that
            `semalign export` wrote.
        epoch: The epoch whose checkpoint to load, among those that TRAIN.CHECKPOINT_FREQ has kept. The default is
            the latest checkpoint.
        use_cuda: Whether to use the first visible GPU, if there is one.

    Returns:
        The model, ready for `predict`.

    Raises:
        SemAlignError: If there is no such checkpoint or export, if it is damaged or from a newer release, or if the
            GPU cannot be used.
    """
    device = choose_device(use_cuda)
    stored = Run(run)
    if is_export(stored.path):
        return Model(load_export(stored.path, epoch).to(device))
    classifier = load_classifier(stored.path, epoch).to(device)
    if epoch is not None:
        return Model(classifier)
    if stored.result_json is None:
        logger.warning(f"{stored.path} has no result, so its training may not have finished.")
    return Model(classifier, stored.result_json)


def list_images(path: Path) -> list[Path]:
    """Return the image files below a folder, or `[path]` if it is not a folder. A folder without images is refused."""
    if not path.is_dir():
        return [path]
    listing = list_folder(path)
    with capture_log():
        warn_about_non_images(path, listing.non_images)
    if not listing.images:
        raise SemAlignError(f"There are no images in {path}.")
    return [path / name for name in listing.images]


def _flatten_inputs(images: Any, size: Size) -> Iterable[Path | Image.Image]:
    """Turn any input of `predict` into file paths and PIL images.

    A list or tuple is checked in full before its first image is read. Any other iterable is consumed lazily.
    """
    if isinstance(images, str | os.PathLike):
        return list_images(Path(images).expanduser())
    if isinstance(images, Image.Image):
        return [images]
    if isinstance(images, np.ndarray) and images.dtype == np.uint8 and images.ndim < 4:
        if not _is_image_shape(images.shape, size):
            raise SemAlignError(
                f"An array of shape {images.shape} is not an image. Is it flattened, or the bytes of a file? "
                f"{_ACCEPTED_INPUTS}"
            )
        return map(Image.fromarray, [images])  # `map` puts off the conversion until the image is needed
    if not isinstance(images, Iterable) or isinstance(images, bytes) or getattr(images, "ndim", 4) not in (1, 4):
        raise SemAlignError(f"This {type(images).__name__} is not an image. {_ACCEPTED_INPUTS}")
    nested = (_flatten_inputs(image, size) for image in images)
    return itertools.chain.from_iterable(list(nested) if isinstance(images, Sequence) else nested)


def _is_image_shape(shape: tuple[int, ...], size: Size) -> bool:
    """Return False for the shape of a file's bytes, of a list of pixels, or of a batch of flattened images."""
    if len(shape) < 2 or shape[2:] not in [(), (3,), (4,)] or min(shape[:2]) < 2:
        return False
    height, width = shape[:2]
    is_grey = len(shape) == 2
    if is_grey and (width in (3, 4) or max(shape) > 16 * min(shape) or width == 3 * math.prod(size)):
        return False
    # In a very wide array, each row may be a flattened square image.
    pixels_per_row = [width, width / 3] if is_grey else [width]
    rows_are_squares = any(count >= 256 and math.sqrt(count).is_integer() for count in pixels_per_row)
    return width <= 4 * height or not rows_are_squares
