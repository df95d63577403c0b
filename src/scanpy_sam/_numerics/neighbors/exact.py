"""The largest inner products, from tiles of points and a running top-k list for each query.

A point ``p`` is stored as ``(p, -|p|² / 2)`` and a query ``q`` as ``(q, 1)``, so that the nearest point scores highest.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..._matrix.simd import LANES, allocate_table, count_trailing_zeros, score_tile
from ..._parallel import compile_kernel, map_slices

#: The queries of a task stay in the second-level cache, and the current tile in the first.
MAX_TASK_QUERIES = 256
#: A task compares at least this many pairs, which outweighs starting it.
_MIN_TASK_PAIRS = 200_000


@compile_kernel
def _scan_lists(
    queries: np.ndarray,
    tiles: np.ndarray,
    point_indices: np.ndarray,
    tile_bounds: np.ndarray,
    lists: np.ndarray,
    score_bounds: np.ndarray,
    best_scores: np.ndarray,
    best_indices: np.ndarray,
    active: np.ndarray,
    scores: np.ndarray,
) -> None:
    last = best_scores.shape[1] - 1
    for list_index in lists:
        n_active = 0
        for query in range(len(queries)):
            active[n_active] = query
            n_active += best_scores[query, last] < score_bounds[list_index, query]
        for tile in range(tile_bounds[list_index], tile_bounds[list_index + 1]):
            for position in range(n_active):
                query = active[position]
                mask = score_tile(queries, query, tiles, tile, queries.shape[1], best_scores[query, last], scores)
                while mask:
                    lane = np.uint64(count_trailing_zeros(mask))
                    mask &= mask - 1
                    score, rank = scores[lane], np.uint64(last)
                    if score > best_scores[query, rank]:
                        while rank and best_scores[query, rank - np.uint64(1)] < score:
                            previous = rank - np.uint64(1)
                            best_scores[query, rank] = best_scores[query, previous]
                            best_indices[query, rank] = best_indices[query, previous]
                            rank = previous
                        best_scores[query, rank], best_indices[query, rank] = score, point_indices[tile, lane]


@dataclass(frozen=True)
class TiledPoints:
    """Points in lists. List ``i`` has the ``tiles`` from ``tile_bounds[i]``, each of coordinates × ``LANES`` points."""

    tiles: np.ndarray
    point_indices: np.ndarray
    tile_bounds: np.ndarray

    @classmethod
    def from_lists(cls, points: np.ndarray, order: np.ndarray, sizes: np.ndarray) -> TiledPoints:
        """``order`` has the indices of the points, list after list, and ``sizes`` the lengths of the lists."""
        tile_bounds = np.concatenate([[0], np.cumsum(-(-sizes // LANES))])
        point_indices = np.full((tile_bounds[-1], LANES), -1, np.int32)
        padding = tile_bounds[:-1] * LANES - (np.cumsum(sizes) - sizes)
        point_indices.ravel()[np.arange(len(order)) + np.repeat(padding, sizes)] = order
        tiles = allocate_table(len(point_indices), points.shape[1], zeroed=False)

        def fill_tiles(part: slice) -> None:
            tiles[part] = points[point_indices[part]].transpose(0, 2, 1)
            tiles[part, -1][point_indices[part] < 0] = -np.inf

        map_slices(fill_tiles, len(tiles), 128)
        return cls(tiles, point_indices, tile_bounds)

    def search_lists(
        self, queries: np.ndarray, k: int, lists: np.ndarray, score_bounds: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ``k`` best scores of each query in descending order, and their points.

        The ``lists`` are searched in their order. A query skips list ``i`` if its ``k``-th score so far is at least
        ``score_bounds[i, query]``.
        """
        best_scores = np.full((len(queries), k), -np.inf, np.float32)
        best_indices = np.full((len(queries), k), -1, np.int32)
        buffers = np.empty(len(queries), np.uint32), allocate_table()
        arrays = self.tiles, self.point_indices, self.tile_bounds
        _scan_lists(np.ascontiguousarray(queries), *arrays, lists, score_bounds, best_scores, best_indices, *buffers)
        return best_scores, best_indices


def search_exact(queries: np.ndarray, points: np.ndarray, k: int) -> np.ndarray:
    """For each query, the ``k`` points of largest inner product, best first."""
    # Files are often sorted by cell type or time; in that order the top lists would be rewritten all the way through.
    order = np.random.default_rng(0).permutation(len(points))
    tiled, out = TiledPoints.from_lists(points, order, np.array([len(points)])), np.empty((len(queries), k), np.int32)

    def search_task(part: slice) -> None:
        no_bounds = np.full((1, part.stop - part.start), np.inf, np.float32)
        out[part] = tiled.search_lists(queries[part], k, np.zeros(1, np.int64), no_bounds)[1]

    task_size = max(min(len(queries) // 16, MAX_TASK_QUERIES), _MIN_TASK_PAIRS // max(len(points), 1), 16)
    map_slices(search_task, len(queries), task_size)
    return out
