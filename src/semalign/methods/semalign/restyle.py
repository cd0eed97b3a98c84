"""SemAlign's three extra augmentations (section 3.5), which keep an image's shapes and change its style.

All take and return uint8 images, (images, 3, height, width).
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from semalign.augment.colour import grey
from semalign.augment.views import apply_where
from semalign.data.images.preprocessing import Size
from semalign.utils.devices import to_device

_OUTLINE_CONTRAST = 40  # grey levels for one standard deviation
_COLOUR_STEP = 32  # leaves 8 levels in each channel
_EDGE_THRESHOLD = 24  # grey levels between two neighbours
_SMOOTHING_ROUNDS = 3


class Restyle(nn.Module):
    """Applies at most one of the three extra augmentations to each image.

    Args:
        probability: The probability of each augmentation, at most 1/3.
        bank_size: The number of recent images that the amplitude swap draws from.
        size: The images' (height, width).
    """

    bank: Tensor

    def __init__(self, probability: float, bank_size: int, size: Size) -> None:
        super().__init__()
        self.probability = probability
        # The bank holds images rather than amplitudes: that takes half the memory, and only drawn ones need an FFT.
        self.register_buffer("bank", torch.zeros(bank_size, 3, *size, dtype=torch.uint8))
        self.seen = 0  # the number of images that have entered the bank

    def forward(self, originals: Tensor, rng: np.random.Generator) -> Tensor:
        """Add the images to the bank, and return them augmented. `originals` is not changed."""
        self._add_to_bank(originals)
        images = originals.clone()
        drawn = rng.random(len(images)) // max(self.probability, 1e-12)
        donors = rng.integers(min(self.seen, len(self.bank)), size=len(images))
        apply_where(images, drawn == 0, phase_only)
        apply_where(images, drawn == 1, lambda chosen, rows: swap_amplitude(chosen, self.bank[rows]), donors)
        apply_where(images, drawn == 2, reduce_texture)
        return images

    def _add_to_bank(self, images: Tensor) -> None:
        images = images[-len(self.bank) :]
        self.bank[to_device(images.device, (self.seen + np.arange(len(images))) % len(self.bank))] = images
        self.seen += len(images)

    def get_extra_state(self) -> int:
        """Return the number of images that have entered the bank, for the state dict."""
        return self.seen

    def set_extra_state(self, state: int) -> None:
        """Restore the number of images that have entered the bank from a state dict."""
        self.seen = state


def phase_only(images: Tensor) -> Tensor:
    """Return the images with their Fourier phase and a constant amplitude, which leaves their outlines on grey."""
    shifted = images - images.amin((2, 3), keepdim=True)  # the same phase, and a flat image is exactly zero
    outline = torch.fft.irfft2(_phase(shifted), s=images.shape[2:])
    std, mean = torch.std_mean(outline, dim=(1, 2, 3), keepdim=True)
    return _as_image(128 + _OUTLINE_CONTRAST * (outline - mean) / std.clamp(min=1e-4))


def swap_amplitude(images: Tensor, donors: Tensor) -> Tensor:
    """Return the images with their own Fourier phase and the amplitude of `donors`, which has the same shape."""
    amplitude = torch.fft.rfft2(donors.float()).abs()
    return _as_image(torch.fft.irfft2(_phase(images) * amplitude, s=images.shape[2:]))


def reduce_texture(images: Tensor) -> Tensor:
    """Return the images with fewer colours and smoothed. Pixels on an edge are neither smoothed nor averaged in."""
    planes = _images_as_channels(images)
    values = (planes // _COLOUR_STEP) * (255 / (256 // _COLOUR_STEP - 1))
    edges = _edges(_images_as_channels(grey(planes.transpose(0, 1))))
    non_edges = (~edges).float()
    neighbours = F.avg_pool2d(non_edges, 3, stride=1, padding=1).clamp(min=1e-6)
    for _ in range(_SMOOTHING_ROUNDS):  # a wider kernel would reach across an edge
        values = torch.where(edges, values, F.avg_pool2d(values * non_edges, 3, stride=1, padding=1).div_(neighbours))
    return _as_image(values).transpose(0, 1)


def _as_image(values: Tensor) -> Tensor:
    return values.round().clamp(0, 255).byte()


def _phase(images: Tensor) -> Tensor:
    spectrum = torch.fft.rfft2(images.float())
    # The floor keeps a flat image's rounding noise from being raised to full strength.
    return spectrum / spectrum.abs().clamp(min=1)


def _images_as_channels(images: Tensor) -> Tensor:
    """Swap the image and channel axes and put the images last in memory, where a CPU pools many of them at once."""
    return images.transpose(0, 1).contiguous(memory_format=torch.channels_last)


def _edges(brightness: Tensor) -> Tensor:
    """Mark both pixels of every pair of neighbours, diagonal ones too, between which the brightness jumps."""
    blurred = F.avg_pool2d(brightness, 3, stride=1, padding=1, count_include_pad=False)
    brighter, darker = (F.max_pool2d(each, 3, stride=1, padding=1) - each for each in (blurred, -blurred))
    return torch.maximum(brighter, darker) > _EDGE_THRESHOLD
