"""Projecting cells on a polyline, in time linear in their number."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...._parallel import compile_kernel, map_slices

_TILE_SIZE = 64  # cells that stay in the fastest cache while every segment passes by
_UNROLL = 5  # dimensions taken at once


class PaddedCoordinates:
    """The layout of the projection kernel: centred, one row per dimension, padded to a multiple of five rows."""

    def __init__(self, values: np.ndarray) -> None:
        self.n_cells, self.n_dims = values.shape
        self.origin = values.mean(axis=0) if self.n_cells else np.zeros(self.n_dims)
        self.rows = np.zeros((-(-self.n_dims // _UNROLL) * _UNROLL, self.n_cells))
        np.subtract(values.T, self.origin[:, None], out=self.rows[: self.n_dims])

    @property
    def chunk_size(self) -> int:
        """The number of cells in one task."""
        return max(5120, self.n_cells // 32)


@dataclass(frozen=True)
class Projection:
    """The nearest point of a polyline to each cell.

    A position is a segment and a fraction of its length. ``first`` and ``last`` are the extreme fractions
    that cells take on each segment; they are infinite on empty segments.
    """

    vertices: np.ndarray
    segment: np.ndarray
    fraction: np.ndarray
    squared_distance: np.ndarray
    first: np.ndarray
    last: np.ndarray

    def get_points(self, segment: np.ndarray, fraction: np.ndarray) -> np.ndarray:
        """The coordinates of the positions (``segment``, ``fraction``)."""
        return self.vertices[segment] + fraction[:, None] * np.diff(self.vertices, axis=0)[segment]

    @cached_property
    def corners(self) -> tuple[np.ndarray, np.ndarray]:
        """The segments and fractions at which the path through the ordered projections turns.

        Cells on one segment lie on a line, so only its first and last matter, and cells need no sorting.
        """
        used = np.flatnonzero(np.isfinite(self.first))
        return np.repeat(used, 2), np.column_stack([self.first[used], self.last[used]]).ravel()

    @cached_property
    def path(self) -> tuple[np.ndarray, np.ndarray]:
        """The distance along that path to each of its corners, and their coordinates."""
        points = self.get_points(*self.corners)
        return np.append(0, np.cumsum(np.linalg.norm(np.diff(points, axis=0), axis=1))), points

    def compute_arc_lengths(self) -> np.ndarray:
        """Each cell's distance from the first, along the path through the ordered projections."""
        lengths = np.linalg.norm(np.diff(self.vertices, axis=0), axis=1)
        used = self.corners[0][::2]
        offset = np.zeros(len(lengths))
        offset[used] = self.path[0][::2] - self.first[used] * lengths[used]
        return np.maximum(offset[self.segment] + self.fraction * lengths[self.segment], 0)

    def compute_outline(self) -> tuple[np.ndarray, np.ndarray]:
        """The polyline from the first cell to the last, with the :meth:`compute_arc_lengths` at its vertices.

        The same cells, projected on this, get their own arcs back by linear interpolation.
        """
        segment, fraction = self.corners
        inner = np.arange(segment[0] + 1, segment[-1] + 1)
        lengths = np.linalg.norm(np.diff(self.vertices, axis=0), axis=1)
        starts = np.append(0, np.cumsum(lengths))
        knot_times = starts[segment] + fraction * lengths[segment]
        along, order = np.unique(np.append(knot_times, starts[inner]), return_index=True)
        return np.interp(along, knot_times, self.path[0]), np.vstack([self.path[1], self.vertices[inner]])[order]


def project_on_polyline(coordinates: PaddedCoordinates, vertices: np.ndarray, stretch: float = 0.0) -> Projection:
    """Project on ``vertices``, with each end segment lengthened by ``stretch`` times its length."""
    if len(vertices) == 1:
        vertices = np.repeat(vertices, 2, axis=0)
    padded = np.zeros((len(vertices), len(coordinates.rows)))
    padded[:, : coordinates.n_dims] = vertices - coordinates.origin
    steps = np.diff(padded, axis=0)
    squares = np.einsum("ij,ij->i", steps, steps)
    table = np.zeros((len(steps), 5))
    table[:, 0] = np.einsum("ij,ij->i", padded[:-1], steps)
    table[:, 1] = squares
    np.divide(1, squares, out=table[:, 2], where=squares > 1e-24 * np.square(padded).max())
    table[:, 4] = 1
    table[0, 3] -= stretch
    table[-1, 4] += stretch
    segment, fraction, distance = (
        np.empty(coordinates.n_cells, np.int64),
        np.empty(coordinates.n_cells),
        np.empty(coordinates.n_cells),
    )

    def project_chunk(cells: slice) -> np.ndarray:
        span = np.full((2, len(steps)), np.inf)
        span[1] = -np.inf
        _find_nearest_segments(
            coordinates.rows, cells.start, cells.stop, padded, steps, table, segment, fraction, distance, span
        )
        return span

    spans = np.array(map_slices(project_chunk, coordinates.n_cells, coordinates.chunk_size))
    return Projection(vertices, segment, fraction, distance, spans[:, 0].min(axis=0), spans[:, 1].max(axis=0))


def interpolate_polyline(query_times: np.ndarray, knot_times: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Interpolate ``points``, given at ascending ``knot_times``, at ``query_times``; constant beyond the ends."""
    index = np.interp(query_times, knot_times, np.arange(len(knot_times)))
    left = index.astype(np.int64)
    right = np.minimum(left + 1, len(knot_times) - 1)
    return points[left] + (index - left)[:, None] * (points[right] - points[left])


@compile_kernel(fastmath=True)
def _find_nearest_segments(
    rows: np.ndarray,
    start: int,
    stop: int,
    vertices: np.ndarray,
    steps: np.ndarray,
    table: np.ndarray,
    segment: np.ndarray,
    fraction: np.ndarray,
    distance: np.ndarray,
    span: np.ndarray,
) -> None:
    """Try every segment on tiles of cells, so that the inner loops run across cells and vectorise.

    ``table`` has, for each segment: start · step, step², its inverse, and the minimum and maximum fraction.
    """
    x = np.zeros((len(rows), _TILE_SIZE))  # always whole: a constant length makes the loops three times faster
    dot, offset, best, best_segment = (
        np.empty(_TILE_SIZE),
        np.empty(_TILE_SIZE),
        np.empty(_TILE_SIZE),
        np.empty(_TILE_SIZE),
    )
    for low in range(start, stop, _TILE_SIZE):
        n = min(_TILE_SIZE, stop - low)
        for d in range(len(rows)):
            for c in range(n):
                x[d, c] = rows[d, low + c]
        for c in range(_TILE_SIZE):
            # offset is the squared distance to the segment's start, less that to the first vertex.
            dot[c], offset[c], best[c], best_segment[c] = 0.0, 0.0, np.inf, 0.0
        for j in range(len(steps)):
            for block in range(len(rows) // _UNROLL):
                d = _UNROLL * block
                s0, s1, s2, s3, s4 = steps[j, d], steps[j, d + 1], steps[j, d + 2], steps[j, d + 3], steps[j, d + 4]
                for c in range(_TILE_SIZE):
                    dot[c] += x[d, c] * s0 + x[d + 1, c] * s1 + x[d + 2, c] * s2 + x[d + 3, c] * s3 + x[d + 4, c] * s4
            base, square, inverse, min_fraction, max_fraction = (
                table[j, 0],
                table[j, 1],
                table[j, 2],
                table[j, 3],
                table[j, 4],
            )
            for c in range(_TILE_SIZE):
                along = dot[c] - base
                t = along * inverse
                t = t if t > min_fraction else min_fraction
                t = t if t < max_fraction else max_fraction
                squared = offset[c] - t * (2 * along - t * square)
                closer = squared < best[c]
                best[c] = squared if closer else best[c]
                best_segment[c] = j if closer else best_segment[c]
                offset[c] += square - 2 * along
                dot[c] = 0.0
        for c in range(n):  # recomputed for the nearest segment, free of the running sums' rounding
            j = int(best_segment[c])
            along = 0.0
            for d in range(len(rows)):
                along += (x[d, c] - vertices[j, d]) * steps[j, d]
            t = min(max(along * table[j, 2], table[j, 3]), table[j, 4])
            squared = 0.0
            for d in range(len(rows)):
                residual = x[d, c] - vertices[j, d] - t * steps[j, d]
                squared += residual * residual
            segment[low + c], fraction[low + c], distance[low + c] = j, t, squared
            span[0, j], span[1, j] = min(span[0, j], t), max(span[1, j], t)
