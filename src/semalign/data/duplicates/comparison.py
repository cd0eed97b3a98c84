"""The rule that tells whether two signatures show the same image.

Both thumbnails are blurred to the detail that the smaller image can hold. They must then agree on average (the root
mean square, RMS) and at every point, within the error that compression and resizing cause. All tolerances are in grey
levels from 0 to 255, and were set on copies of digits, photographs, sketches, blood cells and steel surfaces.

Exact radius search among many points, with matrix products on the leaves of a k-d tree.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from semalign.data.duplicates.signatures import Floats, Records, cosines, spectra, unpack

RULE_VERSION = 1  # cached answers carry this number, so raise it with any change below

_LUMA_BAND, _CHROMA_BAND = 0.45, 0.15  # the width of the blur's Gaussian, as a share of the image's frequencies
_COARSE_SIDE, _COARSE_BAND = 6, 5.0  # the same for the few frequencies that the search uses, in frequencies
_MOST_OF_CONTRAST = 0.35  # no tolerance exceeds this share of an image's contrast, so flat images must be equal
_MOST_BLUR = 2.0  # between two sizes of an image; a bilinear filter gives about 0.8
_TINY_SIDE = 24
_BATCH = 512
_LUMA_RMS, _LUMA_PEAK, _CHROMA_RMS, _CHROMA_PEAK, _COARSE_RMS = range(5)

Rows = NDArray[np.intp]

_LEAF = 256  # points in a leaf, at most
_TREE_AXES = 8  # principal components that the tree splits on
_QUERIES = 4096  # compared with a leaf at once
_SLACK = 1e-5  # relative; it covers the rounding errors of float32


class Comparison:
    """Compares pairs of signatures, which are given by their rows in the list."""

    def __init__(self, signatures: Sequence[bytes]) -> None:
        self._records = records = unpack(signatures)
        self._size_ids = records["size"].astype(np.int64) @ [2**32, 1]
        self._coarse = np.empty((len(records), _COARSE_SIDE**2 + 2))
        self._tolerances = np.empty((len(records), 2, 5))  # against an image of the same size, and of another size
        for start in range(0, len(records), _BATCH):
            batch = slice(start, start + _BATCH)
            luma, chroma = spectra(records[batch])
            self._coarse[batch] = _coarse(luma, chroma)
            self._tolerances[batch] = _tolerances(records[batch], luma, chroma)

    def candidates(self, firsts: Rows, seconds: Rows, components: Rows | None = None) -> Iterator[tuple[Rows, Rows]]:
        """Batches of pairs, one row from each side, that hold every duplicate whose first has the larger tolerance.

        A search from both sides therefore finds all duplicates, and each pair only once. Pairs of rows with one
        number in `components` may be left out, and the caller may update those numbers between batches.
        """

        def unconnected(points: Rows, query_rows: Rows, point_rows: Rows) -> Rows:
            if components is None or np.ptp(numbers := components[points[point_rows]]):
                return query_rows
            return query_rows[components[firsts[query_rows]] != numbers[0]]

        if not len(seconds):
            return
        # Most sets have one usual size, and the search among its images can use the smaller tolerance.
        sizes, counts = np.unique(self._size_ids[seconds], return_counts=True)
        is_usual = self._size_ids == sizes[counts.argmax()]
        usual_radii = self._tolerances[firsts, (~is_usual[firsts]).astype(int), _COARSE_RMS]
        for points, radii in [
            (seconds[is_usual[seconds]], usual_radii),
            (seconds[~is_usual[seconds]], self._tolerances[firsts, 1, _COARSE_RMS]),
        ]:
            near = pairs_within(self._coarse[firsts], radii, self._coarse[points], partial(unconnected, points))
            for near_firsts, near_points in near:
                first, second = firsts[near_firsts], points[near_points]
                resized = (self._size_ids[first] != self._size_ids[second]).astype(int)
                own, other = (self._tolerances[rows, resized, _COARSE_RMS] for rows in (first, second))
                leads = (own > other) | ((own == other) & (first < second))
                yield first[leads], second[leads]

    def are_duplicates(self, firsts: Rows, seconds: Rows) -> NDArray[np.bool_]:
        """An answer for each pair. It depends on the two signatures alone, and not on their order."""
        answers = np.zeros(len(firsts), bool)
        undecided = np.flatnonzero(~self._plainly_distinct(firsts, seconds))
        for start in range(0, len(undecided), _BATCH):
            batch = undecided[start : start + _BATCH]
            answers[batch] = self._compare(firsts[batch], seconds[batch])
        return answers

    def _plainly_distinct(self, firsts: Rows, seconds: Rows) -> NDArray[np.bool_]:
        """A shortcut that changes no answer, for many pairs among few images of one size, as from a fixed camera."""
        (first_rows, first_at), (second_rows, second_at) = (
            np.unique(r, return_inverse=True) for r in (firsts, seconds)
        )
        if len(firsts) <= 2 * (len(first_rows) + len(second_rows)):
            return np.zeros(len(firsts), bool)
        first, second = self._blurred_luma(first_rows), self._blurred_luma(second_rows)
        rounding, mean = 1e-5 * np.abs(second).max(), second.mean(0)
        first, second = first - mean, second - mean
        tolerances = 1.01 * np.maximum(self._tolerances[firsts, 0], self._tolerances[seconds, 0]) + rounding

        squares = np.square(first).sum(1)[:, None] + np.square(second).sum(1) - 2 * first @ second.T
        differ = squares[first_at, second_at] / first.shape[1] > np.square(tolerances[:, _LUMA_RMS])
        # A defect lies where an image is furthest from the mean image, so compare each pair at those two points.
        for points in (np.abs(first).argmax(1)[first_at], np.abs(second).argmax(1)[second_at]):
            differ |= np.abs(first[first_at, points] - second[second_at, points]) > tolerances[:, _LUMA_PEAK]
        return differ & (self._size_ids[firsts] == self._size_ids[seconds])

    def _blurred_luma(self, rows: Rows) -> Floats:
        records = self._records.take(rows)
        luma = spectra(records)[0]
        return _thumbnail(luma * _gaussian(records["size"], _LUMA_BAND, luma)).reshape(len(rows), -1).astype(float)

    def _compare(self, firsts: Rows, seconds: Rows) -> NDArray[np.bool_]:
        first, second = self._records.take(firsts), self._records.take(seconds)
        resized = (self._size_ids[firsts] != self._size_ids[seconds]).astype(int)
        tolerances = np.maximum(self._tolerances[firsts, resized], self._tolerances[seconds, resized])
        # An 8-bit image must not lend its coarse grey levels to a faint 16-bit one, and so join it to others.
        finer, coarser = np.sort([first["level"], second["level"]], axis=0)
        tolerances *= np.divide(finer, coarser, out=np.ones_like(finer), where=finer > 0)[:, None]
        # A tiny resized copy has too little detail left to tell its original from similar images, so ask more of it.
        sizes = np.minimum(first["size"], second["size"])
        tolerances[:, :_CHROMA_RMS] *= np.where(resized, np.minimum(sizes.min(1) / _TINY_SIDE, 1), 1)[:, None]

        (first_luma, first_chroma), (second_luma, second_chroma) = spectra(first), spectra(second)
        weights, frequencies = _gaussian(sizes, _LUMA_BAND, first_luma), _squared_frequencies(sizes, first_luma)
        luma = (first_luma - second_luma) * weights
        if resized.any():
            # Every resizing filter blurs by its own amount. Fit that amount by least squares, and take it out.
            blur = (first_luma + second_luma) * weights * frequencies / 2
            amount = _dot(luma, blur) / np.maximum(_dot(blur, blur), np.finfo(np.float32).tiny)
            luma -= (amount.clip(-_MOST_BLUR, _MOST_BLUR) * (resized > 0))[:, None, None, None] * blur
        chroma = (first_chroma - second_chroma) * _gaussian(sizes, _CHROMA_BAND, first_chroma)
        coarse = np.linalg.norm(self._coarse[firsts] - self._coarse[seconds], axis=1)
        errors = np.stack([_rms(luma), _peak(luma), _rms(chroma), _peak(chroma), coarse], axis=1)
        return np.all(errors <= tolerances, axis=1)


def _coarse(luma: Floats, chroma: Floats) -> Floats:
    """A few numbers for each image, which the search for candidates compares."""
    weights = np.exp(-np.square(np.arange(_COARSE_SIDE) / _COARSE_BAND))
    lowest = luma[:, 0, :_COARSE_SIDE, :_COARSE_SIDE] * np.outer(weights, weights)
    return np.hstack([lowest.reshape(len(luma), -1), chroma[:, :, 0, 0] / 2])


def _tolerances(records: Records, luma: Floats, chroma: Floats) -> Floats:
    """The errors that a copy of each image may have, as (images, same size or resized, kind of error)."""
    sizes, level, detail = records["size"], records["level"], records["detail"]
    weights = _gaussian(sizes, _LUMA_BAND, luma)
    noise = _rms(weights) / np.sqrt(sizes.prod(1, dtype=float))  # what is left in the thumbnail of noise with RMS 1
    luma, chroma = luma * weights, chroma * _gaussian(sizes, _CHROMA_BAND, chroma)
    rounding = 1e-6 * np.abs(luma[:, 0, 0, 0])  # of float32
    luma[:, :, 0, 0] = chroma[:, :, 0, 0] = 0
    edges = np.sqrt(_dot(luma, luma * _squared_frequencies(sizes, luma)))  # the error of a shift by 1/π of a pixel
    colours = _rms(chroma)

    # Compression adds noise, and more of it around edges and fine lines.
    luma_rms = level * (0.7 + 4 * noise) + 0.16 * edges + 0.015 * detail
    luma_peak = level * (2 + 33 * noise) + 0.08 * detail
    chroma_rms = level * (1.4 + 6 * noise) + 0.05 * colours
    compressed = np.stack([luma_rms, luma_peak, chroma_rms, 3 * chroma_rms, luma_rms], axis=1)
    # A filter without antialiasing, such as nearest-neighbour, also shifts edges and aliases the detail. Below 64
    # pixels that allowance fades, because distinct digits differ by as little.
    aliasing = (0.5 * edges + 0.9 * noise * detail) * np.clip(sizes.min(1) / 32 - 1, 0, 1)
    resized = compressed + np.outer(aliasing, [1, 6, 0.3, 1, 0.3]) + np.outer(edges, [0, 0, 0, 0, 0.2])

    limit = np.outer(_MOST_OF_CONTRAST * np.hypot(_rms(luma), colours) + rounding, [1, 8, 1, 8, 1])
    return np.minimum(np.stack([compressed, resized], axis=1), limit[:, None])


def _squared_frequencies(sizes: NDArray[np.uint32], spectrum: Floats) -> Floats:
    """For each DCT coefficient of images of these sizes. The highest frequency along a side is 1."""
    along_sides = np.square(np.arange(spectrum.shape[-1]) / sizes[:, :, None]).astype(np.float32)
    return along_sides[:, :1, :, None] + along_sides[:, 1:, None, :]


def _gaussian(sizes: NDArray[np.uint32], band: float, spectrum: Floats) -> Floats:
    """The weights that blur a spectrum."""
    along_sides = np.exp(-np.square(np.arange(spectrum.shape[-1]) / (band * sizes[:, :, None])))
    along_sides = along_sides.round(6).astype(np.float32)  # denormal numbers would slow every product
    return along_sides[:, :1, :, None] * along_sides[:, 1:, None, :]


def _dot(first: Floats, second: Floats) -> Floats:
    return np.einsum("npij,npij->n", first, second)


def _rms(spectrum: Floats) -> Floats:
    return np.sqrt(_dot(spectrum, spectrum))


def _peak(spectrum: Floats) -> Floats:
    return np.abs(_thumbnail(spectrum)).max((1, 2, 3))


def _thumbnail(spectrum: Floats) -> Floats:
    side = spectrum.shape[-1]
    basis = cosines(side, side).astype(np.float32)
    return basis.T.copy() @ spectrum @ basis


def pairs_within(
    queries: Floats, radii: Floats, points: Floats, narrow: Callable[[Rows, Rows], Rows] | None = None
) -> Iterator[tuple[Rows, Rows]]:
    """Batches of (query rows, point rows) that hold every point within a query's radius, and a few just outside.

    `narrow` is given some query rows and point rows, and returns the queries that still need those points.
    """
    if not (len(queries) and len(points)):
        return
    centred = points - points.mean(0)
    axes = np.linalg.eigh(centred.T @ centred)[1][:, ::-1][:, :_TREE_AXES]
    projected_queries, projected_points = axes.T @ queries.T, axes.T @ points.T
    limits = np.square(radii * (1 + _SLACK) + 1e-9)

    def visit(query_rows: Rows, point_rows: Rows) -> Iterator[tuple[Rows, Rows]]:
        if narrow:
            query_rows = narrow(query_rows, point_rows)
        # A projection never lengthens a distance, so a query that is far from the points' box is far from them all.
        inside, outside = projected_points.take(point_rows, 1), projected_queries.take(query_rows, 1)
        outside -= outside.clip(inside.min(1, keepdims=True), inside.max(1, keepdims=True))
        query_rows = query_rows[np.einsum("ij,ij->j", outside, outside) <= limits[query_rows]]
        if len(query_rows) and len(point_rows) > _LEAF:
            for half in np.array_split(point_rows[np.argsort(inside[inside.var(1).argmax()])], 2):
                yield from visit(query_rows, half)
            return
        for start in range(0, len(query_rows), _QUERIES):
            batch = query_rows[start : start + _QUERIES]
            near_queries, near_points = _close_pairs(queries[batch], limits[batch], points[point_rows])
            if len(near_queries):
                yield batch[near_queries], point_rows[near_points]

    yield from visit(np.arange(len(queries)), np.arange(len(points)))


def _close_pairs(queries: Floats, limits: Floats, points: Floats) -> tuple[Rows, Rows]:
    """The pairs whose squared distance, |q|² - 2 q·p + |p|², is at most the query's limit."""
    centre = points.mean(0)
    queries, points = (queries - centre).astype(np.float32), (points - centre).astype(np.float32)
    query_norms, point_norms = ((1 - _SLACK) * np.einsum("ij,ij->i", each, each) for each in (queries, points))
    distances = (-2 * points) @ queries.T
    distances += point_norms[:, None]
    limits = limits - query_norms
    columns = np.flatnonzero(distances.min(0) <= limits)
    near_points, near_columns = np.nonzero(distances[:, columns] <= limits[columns])
    return columns[near_columns], near_points
