"""The labels of cells after their clusters have merged."""

from __future__ import annotations

import numpy as np

from ...._numerics.partitions import compute_cluster_means
from ...._numerics.silhouette import sample_members_evenly
from ...._parallel import map_slices

#: R's cutoff, which ``cutoff="auto"`` means without an embedding.
DEFAULT_CUTOFF = 0.05


def assign_boundary_cells(points: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Merged labels that also take in the unassigned cells that fell between two clusters which are now one.

    Such a cell must lie no farther from the merged cluster's mean than one of its members does.
    """
    merged, unassigned = np.append(groups, -1)[labels], np.flatnonzero(labels < 0)
    if len(groups) < 2 or not len(unassigned):
        return merged
    centres = compute_cluster_means(points, labels)
    half_norms = 0.5 * np.einsum("ij,ij->i", centres, centres)
    parts = map_slices(
        lambda s: groups[np.argpartition(half_norms - points[unassigned[s]] @ centres.T, 1)[:, :2]],
        len(unassigned),
        4096,
    )
    first, second = np.concatenate(parts).T
    means = compute_cluster_means(points, merged)
    members = sample_members_evenly(merged, None)
    radii = np.array([np.linalg.norm(points[m] - mean, axis=1).max() for m, mean in zip(members, means, strict=True)])
    inside = (first == second) & (np.linalg.norm(points[unassigned] - means[first], axis=1) <= radii[first])
    merged[unassigned[inside]] = first[inside]
    return merged
