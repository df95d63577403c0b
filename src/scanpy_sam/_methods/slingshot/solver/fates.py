"""Terminal states and fate probabilities, as the consensus of merge trees on perturbed neighbor graphs."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from ...._parallel import compile_kernel, map_parallel
from .graph import Constraints, build_cell_graph, choose_neighbor_count
from .merge_tree import MergeTree, build_merge_tree

N_REPLICATES = 32
SAMPLE_FRACTION = 0.8
#: Every replicate keeps this many components, and all whose standard deviation is this fraction of the largest.
MIN_DIMENSIONS, MIN_RELATIVE_STD = 6, 0.4
#: A peak is a terminal state if its persistence exceeds these fractions of the local noise and of the trajectory.
MIN_PERSISTENCE_TO_NOISE = 0.45
MIN_PERSISTENCE_TO_LENGTH = 0.05
MIN_SUPPORT = 0.6
MIN_WEIGHT = 0.25
#: The range of exponents on the standard deviations of the components. 1 leaves them as they are.
STD_EXPONENTS = (0.6, 1.0)


@dataclass(frozen=True)
class Fates:
    """The consensus over the replicates. Matrices are cells × fates."""

    #: For each fate, the cell at its end.
    tips: np.ndarray
    #: For each fate, the index of the known terminal state, or -1.
    ends: np.ndarray
    #: For each fate, the fraction of replicates in which it is a leaf of its own.
    support: np.ndarray
    #: For each fate, its probability at the root.
    fractions: np.ndarray
    probabilities: np.ndarray
    #: For each cell, the geodesic distance from the root; on a pruned branch, that of its branch point.
    times: np.ndarray
    #: Fates × fates: the time at which two lineages separate.
    split_times: np.ndarray

    def reorder_fates(self, order: np.ndarray) -> Fates:
        """The same result with the fates in ``order``."""
        vectors = {name: getattr(self, name)[order] for name in ("tips", "ends", "support", "fractions")}
        split_times = self.split_times[np.ix_(order, order)]
        return replace(self, **vectors, probabilities=self.probabilities[:, order], split_times=split_times)


@dataclass(frozen=True)
class _Replicate:
    tree: MergeTree
    adjacency: sp.csr_matrix
    #: For each cell: its vertex, and the results of :meth:`MergeTree.find_leaves`.
    vertices: np.ndarray
    leaves: np.ndarray
    heights: np.ndarray


def find_fates(
    points: np.ndarray,
    root: int,
    is_early: np.ndarray,
    constraints: Constraints,
    rng: np.random.Generator,
    *,
    is_ordered: bool,
    can_branch: bool,
) -> Fates:
    """Find the terminal states that most replicates have.

    A replicate subsamples the cells. If ``is_ordered``, the columns are principal components, and it also changes
    their number and their relative scales. Without ``can_branch``, only the first or the known tips are returned.
    A tip among the cells with ``is_early`` is variation within the root, and is dropped.
    """
    n_cells, n_dims = points.shape
    stds = points.std(axis=0)
    stds = np.where(stds > 0, stds / (stds.max() or 1), 1) if is_ordered else np.ones(n_dims)
    min_dims = min(max(MIN_DIMENSIONS, np.flatnonzero(stds >= MIN_RELATIVE_STD)[-1] + 1), n_dims)
    dimensions = np.geomspace(min_dims, n_dims, N_REPLICATES).round()
    exponents = rng.permutation(np.linspace(*STD_EXPONENTS, N_REPLICATES))
    samples = [np.sort(rng.permutation(n_cells)[: int(np.ceil(SAMPLE_FRACTION * n_cells))]) for _ in dimensions]

    def run_replicate(index: int) -> _Replicate:
        scaled = (points * stds ** (exponents[index] - 1))[:, : int(dimensions[index])]
        return _build_replicate(np.ascontiguousarray(scaled), samples[index], root, constraints)

    replicates = map_parallel(run_replicate, range(N_REPLICATES), label="Finding terminal states")
    tips, support = _select_tips(replicates, constraints.ends, MIN_SUPPORT if can_branch else 1.0)
    is_kept = ~is_early[tips] | (constraints.ends[tips] >= 0)
    if is_kept.any():
        tips, support = tips[is_kept], support[is_kept]
    return _summarize_replicates(replicates, tips, constraints.ends[tips], support)


def _build_replicate(points: np.ndarray, sample: np.ndarray, root: int, constraints: Constraints) -> _Replicate:
    graph = build_cell_graph(points, sample, root, constraints)
    tree = build_merge_tree(graph.adjacency, graph.distances)
    threshold = np.maximum(
        MIN_PERSISTENCE_TO_NOISE * graph.noise[tree.peaks], MIN_PERSISTENCE_TO_LENGTH * graph.distances.max()
    )
    is_kept = (tree.persistence > threshold) & (tree.sizes >= choose_neighbor_count(len(points)))
    leaves, heights = tree.find_leaves(is_kept)
    return _Replicate(tree, graph.adjacency, graph.vertices, leaves[graph.vertices], heights[graph.vertices])


def _select_tips(replicates: list[_Replicate], ends: np.ndarray, min_support: float) -> tuple[np.ndarray, np.ndarray]:
    """Greedily take the cell that is in the most leaves, and highest in them. Each leaf supports one tip.

    Known terminal states come first, and are returned whatever their support.
    """
    leaves = np.array([replicate.leaves for replicate in replicates])
    heights = np.array([replicate.heights for replicate in replicates])
    mean_levels = np.mean([replicate.tree.levels[replicate.vertices] for replicate in replicates], axis=0)
    known_ends = np.unique(ends[ends >= 0]).tolist()
    tips: list[int] = []
    support: list[float] = []
    while True:
        scores = np.sum((heights > 0) + heights, axis=0)
        if is_known := len(tips) < len(known_ends):
            cells = np.flatnonzero(ends == known_ends[len(tips)])
            tip = cells[np.lexsort([mean_levels[cells], scores[cells]])[-1]]
        else:
            is_supported = np.mean(heights > 0, axis=0) > min_support
            tip = np.where(is_supported & (ends < 0), scores, -1).argmax() if tips else scores.argmax()
        is_in_leaf = heights[:, tip] > 0
        if tips and not is_known and (is_in_leaf.mean() <= min_support or ends[tip] >= 0):
            return np.array(tips), np.array(support)
        tips.append(int(tip))
        support.append(is_in_leaf.mean())
        heights[(leaves == leaves[:, [tip]]) & is_in_leaf[:, None]] = 0


def _summarize_replicates(
    replicates: list[_Replicate], tips: np.ndarray, ends: np.ndarray, support: np.ndarray
) -> Fates:
    """Average the times and the absorption probabilities of the replicates."""
    probabilities, times, split_times = np.zeros((len(replicates[0].vertices), len(tips))), [], []
    mean_level = np.mean([replicate.tree.levels.mean() for replicate in replicates])
    for replicate in replicates:
        tree, vertices, adjacency = replicate.tree, replicate.vertices, replicate.adjacency
        joins = np.column_stack([tree.compute_join_levels(vertex) for vertex in vertices[tips]])
        is_reachable = joins == joins.max(axis=1, keepdims=True)
        absorbed = _absorb_forward_walks(
            adjacency.indptr.astype(np.int64), adjacency.indices.astype(np.int64), tree.levels, is_reachable
        )
        probabilities += (absorbed / absorbed.sum(axis=1, keepdims=True))[vertices] / len(replicates)
        joins = joins[vertices] * mean_level / (tree.levels.mean() or 1)
        times.append(joins.max(axis=1))
        split_times.append(joins[tips])
    mean_times = np.mean(times, axis=0)
    fractions = probabilities[np.argsort(mean_times, kind="stable")[: choose_neighbor_count(len(mean_times))]].mean(
        axis=0
    )
    return Fates(tips, ends, support, fractions, probabilities, mean_times, np.median(split_times, axis=0))


@compile_kernel()
def _absorb_forward_walks(
    indptr: np.ndarray, indices: np.ndarray, levels: np.ndarray, is_reachable: np.ndarray
) -> np.ndarray:
    """Vertices × fates: the probability that a random walk to ever higher levels ends in each fate.

    A walk is absorbed where only one fate ``is_reachable``. One that stops at a pruned peak has a negligible weight,
    which decides only where all walks stop so.
    """
    absorbed = np.zeros(is_reachable.shape)
    for vertex in np.argsort(-levels):
        n_reachable, n_steps = 0, 0
        for fate in range(absorbed.shape[1]):
            n_reachable += is_reachable[vertex, fate]
        for entry in range(indptr[vertex], indptr[vertex + 1]):
            if n_reachable > 1 and levels[indices[entry]] > levels[vertex]:
                n_steps += 1
                for fate in range(absorbed.shape[1]):
                    absorbed[vertex, fate] += absorbed[indices[entry], fate]
        for fate in range(absorbed.shape[1]):
            floor = is_reachable[vertex, fate] * (1.0 if n_reachable == 1 else 1e-9)
            absorbed[vertex, fate] = absorbed[vertex, fate] / max(n_steps, 1) + floor
    return absorbed


def compute_lineage_weights(probabilities: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Cells × lineages: the likelihood of each fate relative to the cell's largest, or 0 under ``MIN_WEIGHT``."""
    likelihoods = probabilities / fractions
    weights = (likelihoods / likelihoods.max(axis=1, keepdims=True)).round(6)
    return np.where(weights >= MIN_WEIGHT, weights, 0)
