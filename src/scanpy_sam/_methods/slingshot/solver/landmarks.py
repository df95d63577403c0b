"""The cell-level tree in time linear in the number of cells: fitted on landmarks, and transferred to the rest."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse.csgraph import dijkstra

from ...._numerics.neighbors import Neighbors, find_neighbors
from ...._parallel import split_range
from . import graph
from .fates import Fates, find_fates
from .population import is_one_population

MAX_LANDMARKS = 5000
_N_TRANSFER_NEIGHBORS = 5
_N_QUERIES_PER_BLOCK = 100_000


@dataclass(frozen=True)
class Root:
    """Where lineages start: one of a cell's index, a mask of early cells, and a score that is highest there."""

    cell: int | None = None
    mask: np.ndarray | None = None
    scores: np.ndarray | None = None


@dataclass(frozen=True)
class CellTree:
    """The fates of all cells. Indices refer to all cells."""

    fates: Fates
    root: int
    is_outlier: np.ndarray
    has_trajectory: bool


def sample_landmarks(values: np.ndarray, cells: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """At most ``MAX_LANDMARKS`` of ``cells``, in an order that does not depend on the order of the rows."""
    cells = cells[np.argsort(values[cells, 0], kind="stable")]
    return (
        cells if len(cells) <= MAX_LANDMARKS else cells[np.sort(rng.choice(len(cells), MAX_LANDMARKS, replace=False))]
    )


def find_cell_tree(
    values: np.ndarray,
    is_eligible: np.ndarray,
    root: Root,
    constraints: graph.Constraints,
    end_scores: list[np.ndarray],
    rng: np.random.Generator,
    *,
    is_ordered: bool,
) -> CellTree:
    """Find fates among the cells with ``is_eligible``. Each of ``end_scores`` is highest at a known terminal state."""
    landmarks = sample_landmarks(values, np.flatnonzero(is_eligible), rng)
    required = [np.flatnonzero(constraints.ends == end) for end in range(constraints.ends.max() + 1)]
    required += [] if root.mask is None else [np.flatnonzero(root.mask)]
    for cells in required:
        if not np.isin(cells, landmarks).any():
            landmarks = np.append(landmarks, cells[: graph.N_SMOOTHING_NEIGHBORS])
    n_neighbors = graph.choose_neighbor_count(len(landmarks))
    neighbors = find_neighbors(values[landmarks], n_neighbors)
    max_distances = graph.compute_outlier_thresholds(values[landmarks], neighbors)
    is_excluded = neighbors.distances.mean(axis=1) > max_distances
    ends = constraints.ends[landmarks]
    for end, scores in enumerate(end_scores, ends.max() + 1):
        ends[neighbors.indices[_find_score_maximum(scores[landmarks], neighbors, is_excluded)]] = end
    constraints = graph.Constraints(ends, constraints.stages[landmarks])
    is_excluded &= ends < 0
    root_cell = _find_root_cell(values, landmarks, root, neighbors, is_excluded)

    def find_root_index(indices: np.ndarray) -> int:
        return int(np.square(values[landmarks[indices]] - values[root_cell]).sum(axis=1).argmin())

    kept = np.flatnonzero(~is_excluded)
    is_foreign = np.zeros(len(landmarks), bool)
    is_foreign[kept] = graph.find_foreign_cells(
        values[landmarks[kept]], find_root_index(kept), constraints.select_cells(kept)
    )
    kept = np.flatnonzero(~is_excluded & ~is_foreign)
    points = values[landmarks[kept]]
    has_trajectory = not is_one_population(points, rng)
    is_early = np.zeros(len(kept), bool)
    if root.mask is not None and root.mask[landmarks].mean() < 0.5:  # A larger root cluster may hold whole lineages.
        is_early = root.mask[landmarks[kept]]
    fates = find_fates(
        points,
        find_root_index(kept),
        is_early,
        constraints.select_cells(kept),
        rng,
        is_ordered=is_ordered,
        can_branch=has_trajectory,
    )

    # The columns are the fate probabilities and the time.
    landmark_results = np.column_stack([fates.probabilities, fates.times])
    results, is_outlier = np.empty((len(values), landmark_results.shape[1])), np.zeros(len(values), bool)
    results[landmarks[kept]] = landmark_results
    other_cells = np.setdiff1d(np.arange(len(values)), landmarks[kept], assume_unique=True)
    for block in split_range(len(other_cells), _N_QUERIES_PER_BLOCK):
        cells = other_cells[block]
        nearest = find_neighbors(points, _N_TRANSFER_NEIGHBORS, queries=values[cells])
        results[cells] = landmark_results[nearest.indices].mean(axis=1)
        is_outlier[cells] = nearest.distances.mean(axis=1) > max_distances[kept[nearest.indices[:, 0]]]
        if is_foreign.any():
            foreign = find_neighbors(values[landmarks[is_foreign]], 1, queries=values[cells])
            is_outlier[cells] |= foreign.distances[:, 0] < nearest.distances[:, 0]
    is_outlier[landmarks] = is_excluded | is_foreign
    fates = replace(
        fates,
        tips=landmarks[kept[fates.tips]],
        support=fates.support * has_trajectory,
        probabilities=results[:, :-1],
        times=results[:, -1],
    )
    return CellTree(fates, root_cell, is_outlier, has_trajectory)


def transfer_probabilities(points: np.ndarray, probabilities: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """The mean ``probabilities`` of the nearest ``points`` of each query."""
    return probabilities[find_neighbors(points, _N_TRANSFER_NEIGHBORS, queries=queries).indices].mean(axis=1)


def _find_score_maximum(scores: np.ndarray, neighbors: Neighbors, is_excluded: np.ndarray) -> int:
    """The landmark with the highest score after two steps of averaging over neighbors."""
    for _ in range(2):
        scores = scores[neighbors.indices].mean(axis=1)
    return int(np.where(is_excluded, -np.inf, scores).argmax())


def _find_root_cell(
    values: np.ndarray, landmarks: np.ndarray, root: Root, neighbors: Neighbors, is_excluded: np.ndarray
) -> int:
    if root.cell is not None:
        return root.cell
    if root.scores is not None:
        return int(landmarks[_find_score_maximum(root.scores[landmarks], neighbors, is_excluded)])
    assert root.mask is not None
    # The root is deep inside the early cells: at their far end, or in their middle if lineages leave on all sides.
    # A cell counts as early only if most of its neighbors do, so that a mislabelled cell cannot be the root.
    is_early = root.mask[landmarks]
    purity = np.where(is_early, is_early[neighbors.indices].mean(axis=1), 0)
    is_inside, is_outside = purity >= purity.max() / 2, ~is_early
    points = values[landmarks]
    if not is_outside.any():
        is_outside = np.arange(len(points)) == np.square(points - points.mean(axis=0)).sum(axis=1).argmin()
    unconstrained = graph.Constraints(np.full(len(points), -1), np.full(len(points), np.nan))
    adjacency = graph.build_cell_graph(points, np.arange(len(points)), int(purity.argmax()), unconstrained).adjacency
    is_late = is_outside & (is_outside[neighbors.indices].mean(axis=1) > 0.5)
    depths = dijkstra(adjacency, indices=np.flatnonzero(is_late if is_late.any() else is_outside), min_only=True)
    candidates = np.flatnonzero(is_inside)
    deepest = candidates[depths[candidates] >= np.quantile(depths[candidates], 0.8)]
    return int(landmarks[deepest[np.square(points[deepest] - np.median(points[deepest], axis=0)).sum(axis=1).argmin()]])
