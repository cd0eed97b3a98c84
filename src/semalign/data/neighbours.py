"""Exact radius search among many points, with matrix products on the leaves of a k-d tree."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from semalign.data.signatures import Floats

Rows = NDArray[np.intp]

_LEAF = 256  # points in a leaf, at most
_TREE_AXES = 8  # principal components that the tree splits on
_QUERIES = 4096  # compared with a leaf at once
_SLACK = 1e-5  # relative; it covers the rounding errors of float32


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
            near_queries, near_points = _compare(queries[batch], limits[batch], points[point_rows])
            if len(near_queries):
                yield batch[near_queries], point_rows[near_points]

    yield from visit(np.arange(len(queries)), np.arange(len(points)))


def _compare(queries: Floats, limits: Floats, points: Floats) -> tuple[Rows, Rows]:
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
