"""The merge tree of a function on a connected graph: its local maxima, and the levels at which they join."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ...._parallel import compile_kernel

if TYPE_CHECKING:
    import scipy.sparse as sp


@dataclass(frozen=True)
class MergeTree:
    """The connected components of the superlevel sets of ``levels``.

    Peaks are the local maxima, numbered by descending level. Each peak but the first joins a higher one, its parent,
    at its saddle level. Its persistence is its level minus its saddle level.
    """

    levels: np.ndarray
    #: For each vertex, the highest peak of its component at its own level.
    owners: np.ndarray
    #: For each peak, its vertex.
    peaks: np.ndarray
    parents: np.ndarray
    saddle_levels: np.ndarray
    #: For each peak, the number of vertices in its component above the saddle level.
    sizes: np.ndarray

    @property
    def persistence(self) -> np.ndarray:
        """The height of each peak above its saddle."""
        return self.levels[self.peaks] - self.saddle_levels

    def find_leaves(self, is_kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Prune the peaks without ``is_kept``; return each vertex's peak and its relative height in that leaf.

        The height runs from 0 at the leaf's last branch point to 1 at its peak, and is 0 outside the leaves.
        """
        hosts, ceilings = np.arange(len(self.peaks)), np.full(len(self.peaks), np.inf)
        bases = np.zeros(len(self.peaks))
        for peak in range(1, len(self.peaks)):
            parent = self.parents[peak]
            level = min(self.saddle_levels[peak], ceilings[parent])
            if is_kept[peak]:
                bases[peak], bases[hosts[parent]] = self.saddle_levels[peak], max(bases[hosts[parent]], level)
            else:
                hosts[peak], ceilings[peak] = hosts[parent], level
        leaves = hosts[self.owners]
        heights = np.minimum(self.levels, ceilings[self.owners]) - bases[leaves]
        lengths = (self.levels[self.peaks] - bases)[leaves]
        return leaves, np.divide(heights, lengths, out=np.zeros(len(leaves)), where=heights > 0)

    def compute_join_levels(self, vertex: int) -> np.ndarray:
        """For each vertex, the highest level at which it is in one component with ``vertex``."""
        joins = np.full(len(self.peaks), np.nan)
        peak, level = self.owners[vertex], self.levels[vertex]
        while peak >= 0:
            joins[peak] = level
            peak, level = self.parents[peak], min(level, self.saddle_levels[peak])
        for peak in np.flatnonzero(np.isnan(joins)):
            joins[peak] = min(self.saddle_levels[peak], joins[self.parents[peak]])
        return np.minimum(self.levels, joins[self.owners])


def build_merge_tree(graph: sp.csr_matrix, levels: np.ndarray) -> MergeTree:
    """The merge tree of the non-negative ``levels`` on the symmetric, connected ``graph``."""
    order = np.argsort(-levels, kind="stable")
    return MergeTree(
        levels, *_merge_components(graph.indptr.astype(np.int64), graph.indices.astype(np.int64), levels, order)
    )


@compile_kernel()
def _merge_components(
    indptr: np.ndarray, indices: np.ndarray, levels: np.ndarray, order: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Union-find over the peaks, adding vertices in ``order``."""
    n_vertices, n_peaks = len(levels), 0
    owners, parents = np.full(n_vertices, -1), np.full(n_vertices, -1)
    peaks, sizes = np.zeros(n_vertices, np.int64), np.zeros(n_vertices, np.int64)
    representatives, saddle_levels = np.arange(n_vertices), np.zeros(n_vertices)
    for vertex in order:
        owner = -1
        for entry in range(indptr[vertex], indptr[vertex + 1]):
            peak = owners[indices[entry]]
            if peak < 0:
                continue
            while representatives[peak] != peak:
                representatives[peak] = representatives[representatives[peak]]
                peak = representatives[peak]
            if owner < 0:
                owner = peak
            elif peak != owner:
                owner, lower = min(owner, peak), max(owner, peak)
                representatives[lower], parents[lower], saddle_levels[lower] = owner, owner, levels[vertex]
                sizes[owner] += sizes[lower]
        if owner < 0:
            owner, peaks[n_peaks] = n_peaks, vertex
            n_peaks += 1
        owners[vertex] = owner
        sizes[owner] += 1
    return owners, peaks[:n_peaks], parents[:n_peaks], saddle_levels[:n_peaks], sizes[:n_peaks]
