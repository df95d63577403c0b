"""Merging lineages that run within the noise of another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .projection import PaddedCoordinates, project_on_polyline
from .smoother import fit_smoothing_spline
from .tree import Paths

_DF = 6


@dataclass(frozen=True)
class MergedLineages:
    """The lineages that remain, and for each cluster the one that it now counts as, and how far it was from it."""

    paths: Paths
    hosts: np.ndarray
    separations: np.ndarray


def merge_lineages(clusters: list[np.ndarray], paths: Paths, ends: Sequence[int], threshold: float) -> MergedLineages:
    """Drop each lineage whose exclusive clusters all lie within ``threshold`` standard deviations of another lineage.

    Lineages with the fewest exclusive cells go first; those that finish in ``ends`` stay.
    """
    centers = np.array([cells.mean(axis=0) for cells in clusters])
    separations_by_path = {tuple(path): _compute_separations(clusters, centers, path) for path in paths}
    paths, hosts, separations = list(paths), np.arange(len(clusters)), np.zeros(len(clusters))
    while True:
        uses = Counter(code for path in paths for code in path)
        options = []
        for path in (path for path in paths if path[-1] not in ends):
            exclusive_clusters = [code for code in path if uses[code] == 1]
            size = sum(len(clusters[code]) for code in exclusive_clusters)
            for other in (other for other in paths if other != path and other[0] == path[0]):
                if (separation := separations_by_path[tuple(other)][0][exclusive_clusters].max()) < threshold:
                    options.append((size, round(separation, 9), path, other, exclusive_clusters))
        if not options:
            return MergedLineages(paths, hosts, separations)
        *_, path, other, exclusive_clusters = min(options)
        paths.remove(path)
        standardized, nearest = separations_by_path[tuple(other)]
        separations[exclusive_clusters] = standardized[exclusive_clusters]
        hosts = np.where(np.isin(hosts, exclusive_clusters), nearest[hosts], hosts)


def _compute_separations(
    clusters: list[np.ndarray], centers: np.ndarray, path: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """How far each centre is from the line through ``path``, and the cluster of the path that is nearest.

    The unit is the local standard deviation of the path's cells in the centre's direction. It is taken around a smooth
    curve, because the line through many small clusters follows the noise.
    """
    cells = np.vstack([clusters[code] for code in path])
    coordinates = PaddedCoordinates(cells)
    time = project_on_polyline(coordinates, centers[path], np.inf).compute_arc_lengths()
    curve = fit_smoothing_spline(coordinates, time, np.ones(len(cells)), _DF)(np.linspace(0, time.max(), 100))
    projection = project_on_polyline(coordinates, curve, np.inf)
    residuals = cells - projection.get_points(projection.segment, projection.fraction)
    bounds, half_window = np.cumsum([0, *(len(clusters[code]) for code in path)]), max(1, len(path) // 4)
    windows = (
        residuals[bounds[max(i - half_window, 0)] : bounds[min(i + half_window + 1, len(path))]]
        for i in range(len(path))
    )
    local = np.array([window.T @ window / len(window) for window in windows])
    projection = project_on_polyline(PaddedCoordinates(centers), centers[path])
    offsets = centers - projection.get_points(projection.segment, projection.fraction)
    nearest = projection.segment + (projection.fraction > 0.5)
    stds = np.sqrt(np.maximum(np.einsum("ki,kij,kj->k", offsets, local[nearest], offsets), 0))
    is_on_path = projection.squared_distance <= 1e-20 * centers.var(axis=0).sum()
    standardized = np.divide(projection.squared_distance, stds, out=np.full(len(centers), np.inf), where=stds > 0)
    return np.where(is_on_path, 0, standardized), np.array(path)[nearest]
