"""3 x 3 convolutions with a quarter of the multiplications, as cuDNN has them and torch on a CPU does not.

Lavin and Gray (2016): transform tiles of the input and the kernel, multiply them place by place, and transform back.
With pixels as rows, a transform is a sparse matrix, and its gradient is the transpose.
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

_TILE, _PLACES = 4, 6  # along one side: outputs, and the products that give them
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # these round half as much as the usual 0, ±1, ±2
_TILES_A_THREAD = 128  # at a time, so that they stay in the processor's cache

# Outside these, the transforms cost what the products save.
_CHANNELS = range(64, 513)
_FEWEST_TILES = 64
_LEAST_FILLING = 0.6


def _at_the_points(terms: int) -> NDArray[np.float64]:
    """Evaluates a polynomial. The last point is infinity."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


# Along one side, a tile's outputs are _OUTPUTS.T @ ((_WEIGHTS @ weights) * (_INPUTS @ inputs)).
_INPUTS: NDArray[Any] = np.linalg.inv(_at_the_points(_PLACES)).T.round(12)  # so that its zeros are exact
_WEIGHTS = _at_the_points(3)
_OUTPUTS = _at_the_points(_TILE)
_KERNEL = torch.from_numpy(np.kron(_WEIGHTS, _WEIGHTS)).float()


class _SparseMatrix:
    def __init__(
        self, rows: NDArray[np.intp], columns: NDArray[np.intp], values: NDArray[np.float64], height: int
    ) -> None:
        order = np.argsort(rows, axis=None, kind="stable")
        self._starts = torch.from_numpy(np.searchsorted(rows.flat[order], np.arange(height))).int()
        self._columns = torch.from_numpy(columns.flat[order]).int()
        self._values = torch.from_numpy(values.flat[order]).float()

    def __matmul__(self, rows: Tensor) -> Tensor:
        """Of torch's ways to multiply by one, this is the fastest."""
        return F.embedding_bag(self._columns, rows, self._starts, mode="sum", per_sample_weights=self._values)


class _Tiling:
    """Between so many maps of one size and their transformed tiles, which are (places, tiles, channels)."""

    def __init__(self, basis: NDArray[np.float64], images: int, size: Sequence[int], padding: int) -> None:
        down, across = (self._along(basis, side, padding) for side in size)
        # Each entry of the matrix is an image's, and the product of an entry down and an entry across.
        image = np.arange(images)[:, None, None]
        (tile_y, place_y, y), (tile_x, place_x, x) = np.argwhere(down).T[..., None], across.nonzero()
        tile, tiles = (image * len(down) + tile_y) * len(across) + tile_x, images * len(down) * len(across)
        place, pixel = place_y * _PLACES + place_x, (image * size[0] + y) * size[1] + x
        values = np.broadcast_to(np.outer(down[down != 0], across[across != 0]), pixel.shape)
        # Cutting goes tile by tile, which reads a map once. The products come place by place.
        self._cut = _SparseMatrix(tile * _PLACES**2 + place, pixel, values, tiles * _PLACES**2)
        self._join = _SparseMatrix(pixel, place * tiles + tile, values, images * math.prod(size))

    @staticmethod
    def _along(basis: NDArray[np.float64], side: int, padding: int) -> NDArray[np.float64]:
        """(tiles, places, pixels)."""
        window = basis.shape[1]
        starts = range(-padding, side + padding - (window - _TILE), _TILE)
        return np.stack([basis @ np.eye(window, side, start) for start in starts])

    def cut(self, maps: Tensor) -> Tensor:
        pixels = maps.movedim(1, -1).flatten(0, 2).contiguous()
        return (self._cut @ pixels).unflatten(0, (-1, _PLACES**2)).transpose(0, 1)

    def join(self, tiles: Tensor, maps: Tensor) -> None:
        """The transpose of `cut`, written into `maps`."""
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
    """Some of the images, and the tilings of their inputs and outputs."""
    images, size = len(maps), maps.shape[2:]
    chunks = images * _tiles(_output_size(size, padding)) / (_TILES_A_THREAD * torch.get_num_threads())
    each = math.ceil(images / math.ceil(chunks))
    for start in range(0, images, each):
        yield slice(start, start + each), *_tilings(min(each, images - start), size, padding)


def _transformed(weight: Tensor) -> Tensor:
    """(places, output channels, input channels)."""
    return (_KERNEL @ weight.movedim(1, -1).flatten(1, 2)).transpose(0, 1)


class _Convolution(torch.autograd.Function):
    """It keeps no tiles for the backward pass: they are twice the size of the maps, and quick to cut again."""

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
        (maps, weight), padding = context.saved_tensors, context.padding
        if torch.is_grad_enabled():  # a method wants a gradient of this gradient
            of_maps = conv2d_input(maps.shape, weight, gradient, padding=padding)
            return of_maps, conv2d_weight(maps, weight.shape, gradient, padding=padding), None
        maps, kernels = maps.detach(), _transformed(weight.detach())
        of_maps, of_kernels = torch.empty_like(maps), kernels.new_empty(kernels.shape)
        for images, inputs, outputs in _chunks(maps, padding):
            of_products = outputs.cut(gradient[images])
            inputs.join(of_products @ kernels, of_maps[images])
            of_kernels.baddbmm_(of_products.mT, inputs.cut(maps[images]), beta=int(images.start > 0))
        return of_maps, (_KERNEL.T @ of_kernels.transpose(0, 1)).unflatten(1, (3, 3)).movedim(-1, 1), None


class WinogradConv2d(nn.Conv2d):
    """In training, where that is faster. Evaluation is always plain."""

    padding: tuple[int, int]

    def forward(self, maps: Tensor) -> Tensor:
        if not (self.training and self._pays(maps)):
            return super().forward(maps)
        convolved = _Convolution.apply(maps, self.weight, self.padding[0])
        return convolved if self.bias is None else convolved.add_(self.bias[:, None, None])

    def _pays(self, maps: Tensor) -> bool:
        is_plain_fp32 = maps.is_cpu and maps.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if not is_plain_fp32 or torch.compiler.is_compiling():
            return False
        size = _output_size(maps.shape[2:], self.padding[0])
        tiles = _tiles(size)
        return len(maps) * tiles >= _FEWEST_TILES and math.prod(size) >= _LEAST_FILLING * tiles * _TILE**2


def _suits(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Conv2d
        and (layer.kernel_size, layer.stride, layer.dilation, layer.groups) == ((3, 3), (1, 1), (1, 1), 1)
        and (layer.padding, layer.padding_mode) in [((0, 0), "zeros"), ((1, 1), "zeros")]
        and layer.in_channels in _CHANNELS
        and layer.out_channels in _CHANNELS
    )


def use_winograd(network: nn.Module) -> None:
    for layer in filter(_suits, network.modules()):
        layer.__class__ = WinogradConv2d  # in place: its parameters and their names stay
