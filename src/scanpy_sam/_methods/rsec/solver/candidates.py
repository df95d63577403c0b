"""Candidate clusterings over a grid of settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import scipy.sparse as sp

from ...._numerics.communities import aggregate_graph, find_communities
from ...._numerics.partitions import rank_labels_by_size
from ...._numerics.silhouette import compute_silhouette
from ...._parallel import map_parallel, show_progress
from . import sketch
from .sequential import run_sequential_search
from .space import Method, Resampling, Space, cluster_samples, draw_samples, partition_cells
from .tight import Cut, compute_coclustering, compute_profile_similarity, cut_tight_clusters

Similarity = Literal["profile", "pairs"]

_MIN_CLUSTER_SIZE = 10
_N_RESOLUTIONS = 16
#: On more cells, the candidates share a few partitions into small groups, and cluster those groups.
_MAX_UNGROUPED_CELLS, _N_GROUPINGS, _CELLS_PER_RESOLUTION = 20_000, 2, 400


@dataclass(frozen=True)
class Procedure:
    """What all candidates share."""

    resampling: Resampling | None = "subsample"
    n_subsamples: int = 100
    fraction: float = 0.7
    similarity: Similarity = "profile"
    cut: Cut = "average"
    min_size: int = 5
    min_silhouette: float | None = None


@dataclass(frozen=True)
class Setting:
    """One point of the grid. Without a ``beta`` there is no sequential search."""

    method: Method
    n_pcs: int
    k: int
    alpha: float
    beta: float | None


@dataclass(frozen=True)
class Candidates:
    """Cells × settings labels, and each clustering's mean silhouette width (over the landmarks, on large data)."""

    labels: np.ndarray
    silhouettes: np.ndarray


def choose_dimensions(width: int, n_cells: int) -> list[int]:
    """Up to three widths. The lowest rises with the cells, whose rarer types show only in later columns."""
    lowest = min(width, max(10, width / 5, min(n_cells / 100, 25)))
    return sorted({round(lowest), round(max(width / 2, np.sqrt(lowest * width))), width})


def choose_ks(space: Space, rng: np.random.Generator) -> list[int]:
    """Six values of k that err on the high side, since merging can undo a split but not make one."""
    n = len(space)
    top = max(20.0, np.sqrt(n))
    trials: list[int] = np.unique(np.geomspace(4, min(n // 8, 200), 12).astype(int)).tolist() if n >= 100 else []
    method: Method = "pam" if space.points is None else "kmeans"
    seeds = rng.integers(2**63, size=len(trials))

    def score_trial(i: int) -> float:
        labels = partition_cells(space, method, trials[i], np.random.default_rng(seeds[i]))
        return float(compute_silhouette(space.distances, labels).mean())

    widths = np.array(map_parallel(score_trial, range(len(trials))))
    # Many distinct groups show as a peak at a high k. Noise gives a low, flat curve that says nothing.
    if len(widths) and widths.max() > max(0.1, 1.25 * widths[0]):
        top = max(top, 2.0 * trials[widths.argmax()])
    top = max(min(top, n / 5), 2)
    return np.unique(np.geomspace(max(top / 4, 2), top, 6).round().astype(int)).tolist()


def choose_resolutions(n_cells: int) -> list[float]:
    """Return resolutions that err on the fine side, since merging can undo a split but not make one.

    Modularity cannot resolve clusters that are small relative to the graph, so the highest increases with ``n_cells``.
    """
    highest = np.interp(n_cells, (20, 200, 1000, 6000), (1, 10, 10, 60))
    return [float(f"{resolution:.3g}") for resolution in np.geomspace(0.3, highest, _N_RESOLUTIONS)]


def cluster_graphs(
    spaces: Mapping[int, Space],
    settings: Sequence[tuple[int, float]],
    procedure: Procedure,
    max_cells: int,
    rng: np.random.Generator,
) -> Candidates:
    """Find the Louvain communities of all cells for each (``n_pcs``, resolution); silhouettes use ``max_cells``."""
    highest = max(resolution for _, resolution in settings)
    groupings = {n_pcs: _group_cells(space.graph, highest, rng) for n_pcs, space in spaces.items()}
    sample = np.sort(rng.permutation(len(spaces[max(spaces)]))[:max_cells])
    distances = {n_pcs: space.select_cells(sample).distances for n_pcs, space in spaces.items()}
    seeds = rng.integers(2**63, size=len(settings))

    def fit_setting(index: int) -> tuple[np.ndarray, float]:
        n_pcs, resolution = settings[index]
        graph, groups = groupings[n_pcs][index % len(groupings[n_pcs])]
        labels = find_communities(graph, resolution, np.random.default_rng(seeds[index]))[groups]
        labels = rank_labels_by_size(labels, procedure.min_size)
        return labels, _compute_mean_silhouette(distances[n_pcs], labels[sample])

    columns, silhouettes = zip(*map_parallel(fit_setting, range(len(settings)), label="Clustering"), strict=True)
    return Candidates(np.column_stack(columns), np.array(silhouettes))


def _group_cells(
    graph: sp.csr_matrix, min_resolution: float, rng: np.random.Generator
) -> list[tuple[sp.csr_matrix, np.ndarray]]:
    """Return graphs between small groups of cells, each with the group of every cell; for few cells, ``graph``."""
    n_cells = graph.shape[0]
    if n_cells <= _MAX_UNGROUPED_CELLS:
        return [(graph, np.arange(n_cells))]
    resolution = max(min_resolution, n_cells / _CELLS_PER_RESOLUTION)

    def find_groups(seed: int) -> tuple[sp.csr_matrix, np.ndarray]:
        groups = find_communities(graph, resolution, np.random.default_rng(seed))
        return aggregate_graph(graph, groups), groups

    return map_parallel(find_groups, rng.integers(2**63, size=_N_GROUPINGS))


def _compute_mean_silhouette(distances: np.ndarray, labels: np.ndarray) -> float:
    return float(np.nanmean(compute_silhouette(distances, labels))) if labels.max() >= 0 else 0.0


def cluster_many(
    spaces: Mapping[int, Space],
    settings: Sequence[Setting],
    procedure: Procedure,
    landmarks: np.ndarray,
    rng: np.random.Generator,
) -> Candidates:
    """Cluster the landmarks once for each setting, in ``spaces[setting.n_pcs]``, and label all cells from them."""
    landmark_spaces = {n_pcs: space.select_cells(landmarks) for n_pcs, space in spaces.items()}
    map_parallel(lambda space: space.distances, landmark_spaces.values())  # once, rather than in every thread
    seeds = rng.integers(2**63, size=len(settings))

    def fit_setting(i: int) -> tuple[np.ndarray, float]:
        return _fit_candidate(
            landmark_spaces[settings[i].n_pcs], settings[i], procedure, np.random.default_rng(seeds[i])
        )

    if any(callable(setting.method) for setting in settings):  # the user's function need not be safe in threads
        results = [fit_setting(i) for i in show_progress(range(len(settings)), "Clustering")]
    else:
        results = map_parallel(fit_setting, range(len(settings)), label="Clustering")
    columns = [labels for labels, _ in results]
    for n_pcs, space in spaces.items():
        if len(landmarks) < len(space):
            nearest = sketch.find_nearest_landmarks(space, landmarks)
            for i in (i for i, setting in enumerate(settings) if setting.n_pcs == n_pcs):
                columns[i] = rank_labels_by_size(sketch.extend_labels(columns[i], landmarks, nearest))
    return Candidates(np.column_stack(columns), np.array([width for _, width in results]))


def _fit_candidate(
    space: Space, setting: Setting, procedure: Procedure, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    cluster = partial(_cluster_cells, setting=setting, procedure=procedure, rng=rng)
    if setting.beta is None:
        labels = cluster(space, setting.k)
    else:
        labels = run_sequential_search(
            lambda cells, k: cluster(space.select_cells(cells), k), len(space), setting.k, setting.beta
        )
    if procedure.min_silhouette is not None and labels.max() > 0:
        labels = np.where(compute_silhouette(space.distances, labels) >= procedure.min_silhouette, labels, -1)
    labels = rank_labels_by_size(labels, procedure.min_size)
    return labels, _compute_mean_silhouette(space.distances, labels)


def _cluster_cells(
    space: Space, k: int, setting: Setting, procedure: Procedure, rng: np.random.Generator
) -> np.ndarray:
    if procedure.resampling is None:
        return rank_labels_by_size(partition_cells(space, setting.method, k, rng))
    samples = draw_samples(len(space), procedure.n_subsamples, procedure.resampling, procedure.fraction, rng)
    similarities = compute_coclustering(cluster_samples(space, setting.method, samples, k, rng))
    if procedure.similarity == "pairs":
        return cut_tight_clusters(similarities, setting.alpha, procedure.cut)
    similarities = compute_profile_similarity(similarities)
    labels = cut_tight_clusters(similarities, setting.alpha, procedure.cut)
    # A large homogeneous population with many centres can still be fragmented. A second profile comparison recovers
    # it; requiring more than n / k cells excludes groups of outliers.
    unclustered, min_group_size = (
        np.flatnonzero(rank_labels_by_size(labels, _MIN_CLUSTER_SIZE) < 0),
        max(len(space) // k, _MIN_CLUSTER_SIZE),
    )
    if len(unclustered) >= min_group_size:
        groups = cut_tight_clusters(
            compute_profile_similarity(similarities[unclustered]), setting.alpha, "average", min_group_size
        )
        labels[unclustered[groups >= 0]] = labels.max() + 1 + groups[groups >= 0]
    return rank_labels_by_size(labels)
