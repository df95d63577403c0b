"""Neighbourhoods of some query cells in the subsample, each within the query's batch."""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp

from ...._matrix import GeneMoments, Matrix, load_sparse_rows
from ...._numerics.neighbors import find_neighbor_indices
from ...._parallel import map_parallel
from .inputs import Subsample
from .settings import Settings

#: Neighbourhoods overlap, so those of one cell in six estimate a dispersion nearly as well as all do.
_MIN_QUERIES, _CELLS_PER_QUERY = 500, 6
_N_SAMPLED_CELLS, _N_SAMPLED_EDGES = 500, 3

#: For each batch, queries × k indices into the subsample. Each query is its own first neighbour.
Graph = list[np.ndarray]


class Neighborhoods:
    """A fixed set of query cells (the outliers and a random sample), with their graphs and neighbourhood moments."""

    def __init__(self, subsample: Subsample, settings: Settings, rng: np.random.Generator) -> None:
        self._subsample, self._settings = subsample, settings
        n_cells, batches = len(subsample.rows), subsample.batches
        n_queries = max(_MIN_QUERIES, n_cells // _CELLS_PER_QUERY) if settings.subsample else n_cells
        is_query = (rng.permutation(n_cells) < n_queries) | subsample.is_outlier
        members = (np.flatnonzero(batches == batch) for batch in np.unique(batches[is_query]))
        #: Each batch's cells, and the indices of its queries among them.
        self._groups = [(cells, np.flatnonzero(is_query[cells])) for cells in members]
        self._queries = np.concatenate([cells[queries] for cells, queries in self._groups])
        self.k = self._limit_size(n_cells)

    def _limit_size(self, n_cells: int) -> int:
        # Neighbourhoods that contain most of the cells all have the same mean.
        return min(self._settings.n_neighbors, max(n_cells // 2, 2), n_cells)

    def draw_random_graph(self, rng: np.random.Generator) -> Graph:
        """Neighbours drawn uniformly from each batch."""
        graph = []
        for cells, queries in self._groups:
            n_others = self._limit_size(len(cells)) - 1
            steps = np.array([rng.choice(len(cells) - 1, n_others, replace=False) + 1 for _ in queries], np.int64)
            graph.append(cells[np.column_stack([queries, (queries[:, None] + steps) % len(cells)])])
        return graph

    def find_graph(self, embedding: np.ndarray) -> Graph:
        """The nearest neighbours in ``embedding``."""

        def search_batch(group: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
            cells, queries = group
            k = self._limit_size(len(cells))
            return cells[find_neighbor_indices(embedding[cells], k, self._settings.metric, queries)]

        return map_parallel(search_batch, self._groups)

    def compute_moments(self, graph: Graph) -> GeneMoments:
        """Moments of the neighbourhood means."""
        bounds = np.cumsum(np.concatenate([[0], *(np.full(len(part), part.shape[1]) for part in graph)]))
        # In the order of their first members, neighbourhoods that overlap follow each other and share the cache.
        members = np.concatenate([part[np.argsort(part.min(axis=1), kind="stable")].ravel() for part in graph])
        batches = self._subsample.batches[self._queries]
        return self._subsample.expression.compute_neighborhood_moments(bounds, members, batches)

    def compute_moments_on(self, graph: sp.csr_matrix, expression: Matrix) -> GeneMoments:
        """The same for a graph over all cells, whose neighbours may lie outside the subsample."""
        subsample, queries = self._subsample, self._queries
        if subsample.outlier_scores is None:
            lists = graph[queries]
            values, members = subsample.expression, lists.indices
        else:
            queries = queries[:: -(-len(queries) // _MIN_QUERIES)]
            lists = graph[subsample.rows[queries]]
            cells, members = np.unique(lists.indices, return_inverse=True)
            values = load_sparse_rows(expression, cells)
        return values.compute_neighborhood_moments(lists.indptr, members, subsample.batches[queries])

    def sample_edges(self, graph: Graph) -> np.ndarray:
        """A few edges, as pairs of indices into all cells; from the same cells for every graph."""
        columns = np.arange(1, _N_SAMPLED_EDGES + 1)
        lists = np.concatenate([part[:, [0, *np.minimum(columns, part.shape[1] - 1)]] for part in graph])
        lists = self._subsample.rows[lists[:: -(-len(lists) // _N_SAMPLED_CELLS)]]
        return np.column_stack([np.repeat(lists[:, 0], _N_SAMPLED_EDGES), lists[:, 1:].ravel()]).astype(np.int32)
