"""Winograd's 3 x 3 convolution for CPUs, which needs a quarter of the multiplications. On GPUs, cuDNN already has it.

Lavin and Gray (2016): transform tiles of the input and the kernel, multiply them position by position, and transform
back. With pixels as rows, a transform is a sparse matrix, and its gradient is the transpose.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_input, conv2d_weight

_TILE = 4  # outputs along one side of a tile
_POSITIONS = 6  # positions along one side of a transformed tile; each takes one multiplication
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # interpolation points, with half the rounding error of the standard 0, ±1, ±2
_TILES_PER_THREAD = 128  # at a time, so that they stay in the CPU's cache

# Outside these limits, the transforms cost as much as the multiplications save.
_CHANNELS = range(64, 513)
_MIN_TILES = 64
_MIN_FILL_FRACTION = 0.6  # of the tiles' area that the output covers


def _evaluation_matrix(terms: int) -> NDArray[np.float64]:
    """Return the matrix that evaluates a polynomial with that many terms at `_POINTS`, and then at infinity."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


# Along one side, a tile's outputs are _OUTPUTS.T @ ((_WEIGHTS @ weights) * (_INPUTS @ inputs)).
_INPUTS: NDArray[Any] = np.linalg.inv(_evaluation_matrix(_POSITIONS)).T.round(12)  # so that its zeros are exact
_WEIGHTS = _evaluation_matrix(3)
_OUTPUTS = _evaluation_matrix(_TILE)
_KERNEL = torch.from_numpy(np.kron(_WEIGHTS, _WEIGHTS)).float()


def use_winograd(network: nn.Module) -> None:
    """Turn every eligible 3 x 3 convolution of a network into a `WinogradConv2d`, in place."""
    for layer in filter(_is_eligible, network.modules()):
        layer.__class__ = WinogradConv2d  # in place: its parameters and their names stay


class WinogradConv2d(nn.Conv2d):
    """A convolution that uses Winograd's algorithm in training, where that is faster. Evaluation is always direct."""

    padding: tuple[int, int]

    def forward(self, maps: Tensor) -> Tensor:
        """Convolve maps, (images, channels, height, width). The result equals `nn.Conv2d`'s up to rounding."""
        if not (self.training and self._is_faster_on(maps)):
            return super().forward(maps)
        convolved = _Convolution.apply(maps, self.weight, self.padding[0])
        return convolved if self.bias is None else convolved.add_(self.bias[:, None, None])

    def _is_faster_on(self, maps: Tensor) -> bool:
        is_plain_fp32 = maps.is_cpu and maps.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if not is_plain_fp32 or torch.compiler.is_compiling():
            return False
        size = _output_size(maps.shape[2:], self.padding[0])
        tiles = _tiles(size)
        return len(maps) * tiles >= _MIN_TILES and math.prod(size) >= _MIN_FILL_FRACTION * tiles * _TILE**2


class _SparseMatrix:
    """A sparse matrix with `height` rows, built from the coordinates and values of its entries."""

    def __init__(
        self, rows: NDArray[np.intp], columns: NDArray[np.intp], values: NDArray[np.float64], height: int
    ) -> None:
        order = np.argsort(rows, axis=None, kind="stable")
        self._starts = torch.from_numpy(np.searchsorted(rows.flat[order], np.arange(height))).int()
        self._columns = torch.from_numpy(columns.flat[order]).int()
        self._values = torch.from_numpy(values.flat[order]).float()

    def __matmul__(self, rows: Tensor) -> Tensor:
        """Multiply by a dense matrix. `embedding_bag` is the fastest of torch's ways to do that."""
        return F.embedding_bag(self._columns, rows, self._starts, mode="sum", per_sample_weights=self._values)


class _Tiling:
    """Converts between feature maps of one size and their transformed tiles, which are (positions, tiles, channels)."""

    def __init__(self, basis: NDArray[np.float64], images: int, size: Sequence[int], padding: int) -> None:
        down, across = (self._along_one_side(basis, side, padding) for side in size)
        # Each entry of the matrix belongs to one image, and is the product of a vertical and a horizontal entry.
        image = np.arange(images)[:, None, None]
        tile_y, position_y, y = np.argwhere(down).T[..., None]
        tile_x, position_x, x = across.nonzero()
        tiles = images * len(down) * len(across)
        tile = (image * len(down) + tile_y) * len(across) + tile_x
        position = position_y * _POSITIONS + position_x
        pixel = (image * size[0] + y) * size[1] + x
        values = np.broadcast_to(np.outer(down[down != 0], across[across != 0]), pixel.shape)
        # `cut` writes tile by tile, so that it reads a map once. The products for `join` are ordered by position.
        self._cut = _SparseMatrix(tile * _POSITIONS**2 + position, pixel, values, tiles * _POSITIONS**2)
        self._join = _SparseMatrix(pixel, position * tiles + tile, values, images * math.prod(size))

    @staticmethod
    def _along_one_side(basis: NDArray[np.float64], side: int, padding: int) -> NDArray[np.float64]:
        """Return the one-dimensional transform of every tile along a side, (tiles, positions, pixels)."""
        window = basis.shape[1]
        starts = range(-padding, side + padding - (window - _TILE), _TILE)
        return np.stack([basis @ np.eye(window, side, start) for start in starts])

    def cut(self, maps: Tensor) -> Tensor:
        """Cut maps, (images, channels, height, width), into transformed tiles."""
        pixels = maps.movedim(1, -1).flatten(0, 2).contiguous()
        return (self._cut @ pixels).unflatten(0, (-1, _POSITIONS**2)).transpose(0, 1)

    def join(self, tiles: Tensor, maps: Tensor) -> None:
        """Apply the transpose of `cut`, and write the result into `maps`."""
        pixels = maps.movedim(1, -1)
        pixels.copy_((self._join @ tiles.flatten(0, 1)).view(pixels.shape))


def _output_size(size: Sequence[int], padding: int) -> list[int]:
    return [side + 2 * padding - 2 for side in size]


def _tiles(output_size: Sequence[int]) -> int:
    return math.prod(math.ceil(side / _TILE) for side in output_size)


@lru_cache(64)
def _tilings(images: int, size: torch.Size, padding: int) -> tuple[_Tiling, _Tiling]:
    return _Tiling(_INPUTS, images, size, padding), _Tiling(_OUTPUTS, images, _output_size(size, padding), 0)


def _chunks(maps: Tensor, padding: int) -> Iterator[tuple[slice, _Tiling, _Tiling]]:
    """Split a batch into cache-sized chunks. Yield each chunk's slice, and the tilings of its input and output."""
    images, size = len(maps), maps.shape[2:]
    chunks = images * _tiles(_output_size(size, padding)) / (_TILES_PER_THREAD * torch.get_num_threads())
    chunk_size = math.ceil(images / math.ceil(chunks))
    for start in range(0, images, chunk_size):
        yield slice(start, start + chunk_size), *_tilings(min(chunk_size, images - start), size, padding)


def _transformed(weight: Tensor) -> Tensor:
    """Return the transformed kernels, (positions, output channels, input channels)."""
    return (_KERNEL @ weight.movedim(1, -1).flatten(1, 2)).transpose(0, 1)


class _Convolution(torch.autograd.Function):
    """Winograd's convolution. It saves no tiles for backward: they are twice the maps' size, and cheap to cut again."""

    @staticmethod
    def forward(maps: Tensor, weight: Tensor, padding: int) -> Tensor:
        maps, kernels = maps.detach(), _transformed(weight.detach())
        shape = len(maps), len(weight), *_output_size(maps.shape[2:], padding)
        convolved = torch.empty(shape, dtype=maps.dtype, memory_format=torch.channels_last)
        for images, inputs, outputs in _chunks(maps, padding):
            outputs.join(inputs.cut(maps[images]) @ kernels.mT, convolved[images])
        return convolved

    @staticmethod
    def setup_context(context: Any, arguments: tuple[Tensor, Tensor, int], output: Tensor) -> None:
        *tensors, context.padding = arguments
        context.save_for_backward(*tensors)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        maps, weight = context.saved_tensors
        padding = context.padding
        if torch.is_grad_enabled():  # a method needs second-order gradients
            maps_gradient = conv2d_input(maps.shape, weight, gradient, padding=padding)
            return maps_gradient, conv2d_weight(maps, weight.shape, gradient, padding=padding), None
        maps, kernels = maps.detach(), _transformed(weight.detach())
        maps_gradient, kernels_gradient = torch.empty_like(maps), kernels.new_empty(kernels.shape)
        for images, inputs, outputs in _chunks(maps, padding):
            products_gradient = outputs.cut(gradient[images])
            inputs.join(products_gradient @ kernels, maps_gradient[images])
            kernels_gradient.baddbmm_(products_gradient.mT, inputs.cut(maps[images]), beta=int(images.start > 0))
        return maps_gradient, (_KERNEL.T @ kernels_gradient.transpose(0, 1)).unflatten(1, (3, 3)).movedim(-1, 1), None


def _is_eligible(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Conv2d
        and (layer.kernel_size, layer.stride, layer.dilation, layer.groups) == ((3, 3), (1, 1), (1, 1), 1)
        and (layer.padding, layer.padding_mode) in [((0, 0), "zeros"), ((1, 1), "zeros")]
        and layer.in_channels in _CHANNELS
        and layer.out_channels in _CHANNELS
    )
