"""Decide whether two signatures show the same image, and find the pairs that are worth comparing.

Both thumbnails are blurred to the detail that the smaller image can hold. They must then agree on average (the root
mean square, RMS) and at every point (the peak), within the error that compression and resizing cause. All tolerances
are in grey levels from 0 to 255. They were tuned on duplicates of digits, photographs, sketches, blood cells and steel
surfaces.

Comparing all pairs would take quadratic time. So each image also gets a short vector of its lowest frequencies, the
"coarse features", and `pairs_within` finds the candidates by an exact radius search on those.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from semalign.data.duplicates.signatures import Floats, Records, dct_basis, spectra, unpack

Rows = NDArray[np.intp]  # row indices

RULE_VERSION = 1  # part of the key of cached results, so raise it with any change to which pairs are duplicates

# The decision rule.
_LUMA_BAND, _CHROMA_BAND = 0.45, 0.15  # the width of the Gaussian low-pass, as a fraction of the image's frequencies
_COARSE_SIDE = 6  # frequencies along each side in the coarse features
_COARSE_BAND = 5.0  # the width of their Gaussian low-pass, in frequencies
_MAX_CONTRAST_FRACTION = 0.35  # caps each tolerance relative to the image's contrast, so flat images must be equal
_MAX_BLUR = 2.0  # the difference in blur between two sizes of an image; a bilinear filter gives about 0.8
_TINY_SIDE = 24  # a resized image with a shorter side gets smaller tolerances
_BATCH = 512  # signatures or pairs that are processed at once
_LUMA_RMS, _LUMA_PEAK, _CHROMA_RMS, _CHROMA_PEAK, _COARSE_RMS = range(5)  # the kinds of error, as array indices

# The radius search.
_MAX_LEAF_POINTS = 256
_TREE_AXES = 8  # principal components that the k-d tree splits on
_QUERY_BATCH = 4096  # queries that are compared with a leaf at once
_SLACK = 1e-5  # a relative margin for the rounding errors of float32


class Comparison:
    """Finds and compares pairs among a list of signatures. Its methods take and return indices (rows) of that list."""

    def __init__(self, signatures: Sequence[bytes]) -> None:
        self._records = records = unpack(signatures)
        self._size_ids = records["size"].astype(np.int64) @ [2**32, 1]
        self._coarse = np.empty((len(records), _COARSE_SIDE**2 + 2))
        self._tolerances = np.empty((len(records), 2, 5))  # against an image of the same size, and of another size
        for start in range(0, len(records), _BATCH):
            batch = slice(start, start + _BATCH)
            luma, chroma = spectra(records[batch])
            self._coarse[batch] = _coarse_features(luma, chroma)
            self._tolerances[batch] = _tolerances(records[batch], luma, chroma)

    def candidates(self, firsts: Rows, seconds: Rows, components: Rows | None = None) -> Iterator[tuple[Rows, Rows]]:
        """Yield batches of the pairs that may be duplicates, with one row from `firsts` and one from `seconds`.

        A pair is yielded only if its first row has the larger tolerance. A search in both directions therefore finds
        every duplicate, and each pair once.

        Args:
            firsts: The rows to find candidates for.
            seconds: The rows to search.
            components: A component number for each signature. Pairs within one component may be skipped. The caller may
                update this array in place between batches.

        Yields:
            Two arrays of shape (pairs,): the first and the second row of each pair.
        """

        def unconnected(points: Rows, query_rows: Rows, point_rows: Rows) -> Rows:
            """If all these points are in one component, drop the queries that are in it too."""
            if components is None or np.ptp(point_components := components[points[point_rows]]):
                return query_rows
            return query_rows[components[firsts[query_rows]] != point_components[0]]

        if not len(seconds):
            return
        # Most datasets have one common image size, and the search among those images can use the smaller tolerance.
        sizes, counts = np.unique(self._size_ids[seconds], return_counts=True)
        has_common_size = self._size_ids == sizes[counts.argmax()]
        common_size_radii = self._tolerances[firsts, (~has_common_size[firsts]).astype(int), _COARSE_RMS]
        for points, radii in [
            (seconds[has_common_size[seconds]], common_size_radii),
            (seconds[~has_common_size[seconds]], self._tolerances[firsts, 1, _COARSE_RMS]),
        ]:
            near = pairs_within(self._coarse[firsts], radii, self._coarse[points], partial(unconnected, points))
            for near_firsts, near_points in near:
                first, second = firsts[near_firsts], points[near_points]
                resized = (self._size_ids[first] != self._size_ids[second]).astype(int)
                own, other = (self._tolerances[rows, resized, _COARSE_RMS] for rows in (first, second))
                first_is_larger = (own > other) | ((own == other) & (first < second))
                yield first[first_is_larger], second[first_is_larger]

    def are_duplicates(self, firsts: Rows, seconds: Rows) -> NDArray[np.bool_]:
        """Return whether each pair of rows shows the same image, as booleans of shape (pairs,).

        The result for a pair depends only on its two signatures, and not on their order.
        """
        is_duplicate = np.zeros(len(firsts), bool)
        undecided = np.flatnonzero(~self._clearly_distinct(firsts, seconds))
        for start in range(0, len(undecided), _BATCH):
            batch = undecided[start : start + _BATCH]
            is_duplicate[batch] = self._compare(firsts[batch], seconds[batch])
        return is_duplicate

    def _clearly_distinct(self, firsts: Rows, seconds: Rows) -> NDArray[np.bool_]:
        """Return which pairs a cheap test can rule out. This is a shortcut that changes no result.

        It pays off when there are many pairs among few images of one size, as from a fixed camera.
        """
        first_rows, first_at = np.unique(firsts, return_inverse=True)
        second_rows, second_at = np.unique(seconds, return_inverse=True)
        if len(firsts) <= 2 * (len(first_rows) + len(second_rows)):
            return np.zeros(len(firsts), bool)
        first, second = self._blurred_luma(first_rows), self._blurred_luma(second_rows)
        rounding = 1e-5 * np.abs(second).max()
        mean = second.mean(0)
        first, second = first - mean, second - mean
        tolerances = 1.01 * np.maximum(self._tolerances[firsts, 0], self._tolerances[seconds, 0]) + rounding

        squares = np.square(first).sum(1)[:, None] + np.square(second).sum(1) - 2 * first @ second.T
        differ = squares[first_at, second_at] / first.shape[1] > np.square(tolerances[:, _LUMA_RMS])
        # A defect lies where an image is furthest from the mean image, so compare each pair at those two points.
        for points in (np.abs(first).argmax(1)[first_at], np.abs(second).argmax(1)[second_at]):
            differ |= np.abs(first[first_at, points] - second[second_at, points]) > tolerances[:, _LUMA_PEAK]
        return differ & (self._size_ids[firsts] == self._size_ids[seconds])

    def _blurred_luma(self, rows: Rows) -> Floats:
        """Return the blurred luma thumbnails of these rows, flattened to (rows, pixels)."""
        records = self._records.take(rows)
        luma = spectra(records)[0]
        return _thumbnail(luma * _gaussian(records["size"], _LUMA_BAND, luma)).reshape(len(rows), -1).astype(float)

    def _compare(self, firsts: Rows, seconds: Rows) -> NDArray[np.bool_]:
        """Apply the full decision rule: a pair is a duplicate if each kind of error is within its tolerance."""
        first, second = self._records.take(firsts), self._records.take(seconds)
        resized = (self._size_ids[firsts] != self._size_ids[seconds]).astype(int)
        tolerances = np.maximum(self._tolerances[firsts, resized], self._tolerances[seconds, resized])
        # Use the finer grey level of the two, or an 8-bit image would link faint 16-bit images that are distinct.
        finer, coarser = np.sort([first["level"], second["level"]], axis=0)
        tolerances *= np.divide(finer, coarser, out=np.ones_like(finer), where=finer > 0)[:, None]
        # A tiny resized image has too little detail to tell its original from similar images, so be stricter.
        sizes = np.minimum(first["size"], second["size"])
        tolerances[:, :_CHROMA_RMS] *= np.where(resized, np.minimum(sizes.min(1) / _TINY_SIDE, 1), 1)[:, None]

        first_luma, first_chroma = spectra(first)
        second_luma, second_chroma = spectra(second)
        weights = _gaussian(sizes, _LUMA_BAND, first_luma)
        frequencies = _squared_frequencies(sizes, first_luma)
        luma = (first_luma - second_luma) * weights
        if resized.any():
            # Every resizing filter blurs by its own amount. Fit that amount by least squares, and subtract it.
            blur = (first_luma + second_luma) * weights * frequencies / 2
            amount = _dot(luma, blur) / np.maximum(_dot(blur, blur), np.finfo(np.float32).tiny)
            luma -= (amount.clip(-_MAX_BLUR, _MAX_BLUR) * (resized > 0))[:, None, None, None] * blur
        chroma = (first_chroma - second_chroma) * _gaussian(sizes, _CHROMA_BAND, first_chroma)
        coarse = np.linalg.norm(self._coarse[firsts] - self._coarse[seconds], axis=1)
        errors = np.stack([_rms(luma), _peak(luma), _rms(chroma), _peak(chroma), coarse], axis=1)
        return np.all(errors <= tolerances, axis=1)


def pairs_within(
    queries: Floats, radii: Floats, points: Floats, prune: Callable[[Rows, Rows], Rows] | None = None
) -> Iterator[tuple[Rows, Rows]]:
    """Find all points within each query's radius, with a k-d tree whose leaves are searched by matrix products.

    The search misses no pair. It may also return a few that are just outside the radius.

    Args:
        queries: The query vectors, as (queries, features).
        radii: The Euclidean radius of each query, as (queries,).
        points: The vectors to search, as (points, features).
        prune: A function of (query rows, point rows) that returns the query rows that still need those points.

    Yields:
        Two arrays of shape (pairs,): the query row and the point row of each pair.
    """
    if not (len(queries) and len(points)):
        return
    centred = points - points.mean(0)
    axes = np.linalg.eigh(centred.T @ centred)[1][:, ::-1][:, :_TREE_AXES]
    projected_queries, projected_points = axes.T @ queries.T, axes.T @ points.T
    squared_radii = np.square(radii * (1 + _SLACK) + 1e-9)

    def visit(query_rows: Rows, point_rows: Rows) -> Iterator[tuple[Rows, Rows]]:
        if prune:
            query_rows = prune(query_rows, point_rows)
        # A projection never lengthens a distance, so a query that is far from the points' box is far from them all.
        inside, outside = projected_points.take(point_rows, 1), projected_queries.take(query_rows, 1)
        outside -= outside.clip(inside.min(1, keepdims=True), inside.max(1, keepdims=True))
        query_rows = query_rows[np.einsum("ij,ij->j", outside, outside) <= squared_radii[query_rows]]
        if len(query_rows) and len(point_rows) > _MAX_LEAF_POINTS:
            for half in np.array_split(point_rows[np.argsort(inside[inside.var(1).argmax()])], 2):
                yield from visit(query_rows, half)
            return
        for start in range(0, len(query_rows), _QUERY_BATCH):
            batch = query_rows[start : start + _QUERY_BATCH]
            near_queries, near_points = _close_pairs(queries[batch], squared_radii[batch], points[point_rows])
            if len(near_queries):
                yield batch[near_queries], point_rows[near_points]

    yield from visit(np.arange(len(queries)), np.arange(len(points)))


def _close_pairs(queries: Floats, squared_radii: Floats, points: Floats) -> tuple[Rows, Rows]:
    """Return the pairs whose squared distance, |q|² - 2 q·p + |p|², is at most the query's limit."""
    centre = points.mean(0)
    queries, points = (queries - centre).astype(np.float32), (points - centre).astype(np.float32)
    query_norms, point_norms = ((1 - _SLACK) * np.einsum("ij,ij->i", each, each) for each in (queries, points))
    distances = (-2 * points) @ queries.T
    distances += point_norms[:, None]
    squared_radii = squared_radii - query_norms
    columns = np.flatnonzero(distances.min(0) <= squared_radii)
    near_points, near_columns = np.nonzero(distances[:, columns] <= squared_radii[columns])
    return columns[near_columns], near_points


def _coarse_features(luma: Floats, chroma: Floats) -> Floats:
    """Return the features for the radius search, as (images, 38): the lowest luma frequencies and the mean colour."""
    weights = np.exp(-np.square(np.arange(_COARSE_SIDE) / _COARSE_BAND))
    lowest = luma[:, 0, :_COARSE_SIDE, :_COARSE_SIDE] * np.outer(weights, weights)
    return np.hstack([lowest.reshape(len(luma), -1), chroma[:, :, 0, 0] / 2])


def _tolerances(records: Records, luma: Floats, chroma: Floats) -> Floats:
    """Return the largest errors that a duplicate of each image may have.

    The shape is (images, 2, 5): a duplicate of the same size or a resized one, and then the kind of error.
    """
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

    limit = np.outer(_MAX_CONTRAST_FRACTION * np.hypot(_rms(luma), colours) + rounding, [1, 8, 1, 8, 1])
    return np.minimum(np.stack([compressed, resized], axis=1), limit[:, None])


def _squared_frequencies(sizes: NDArray[np.uint32], spectrum: Floats) -> Floats:
    """Return the squared frequency of each DCT coefficient, scaled so that the highest along an image's side is 1."""
    along_sides = np.square(np.arange(spectrum.shape[-1]) / sizes[:, :, None]).astype(np.float32)
    return along_sides[:, :1, :, None] + along_sides[:, 1:, None, :]


def _gaussian(sizes: NDArray[np.uint32], band: float, spectrum: Floats) -> Floats:
    """Return the weights of a Gaussian low-pass filter for the spectra of images of these sizes."""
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
    """Return the pixels of a spectrum, by the inverse DCT."""
    side = spectrum.shape[-1]
    basis = dct_basis(side, side).astype(np.float32)
    return basis.T.copy() @ spectrum @ basis
