"""Expression profiles of clusters, which add up when clusters merge, and the genes that differ between two of them."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.special import ndtri

from ...._matrix import GeneMoments

#: A marker is detected in this fraction of a cluster's cells, at this multiple of the other cluster's mean.
_MIN_DETECTION, _MIN_MARKER_FOLD, _MIN_MARKER_Z = 0.5, 8, 3
#: An even mixture of two Gaussians is bimodal if their means lie more than two standard deviations apart.
_BIMODAL_DISTANCE = 2
#: Normalization is never exact, so smaller fold changes do not count as a difference beyond depth.
_MIN_FOLD, _LEVEL = 1.5, 0.01
_N_GRID_CELLS = 16


@dataclass(frozen=True)
class Profile:
    """Sums over a cluster's cells. Linear means of normalized counts, unlike log means, do not depend on depth."""

    n_cells: int
    gene_sums: np.ndarray
    """3 × genes: linear expression, its square, and the number of cells in which it is detected."""
    depth_sums: np.ndarray
    """Log library size, its square, and the linear value of one count."""

    def __add__(self, other: Profile) -> Profile:
        return Profile(
            self.n_cells + other.n_cells, self.gene_sums + other.gene_sums, self.depth_sums + other.depth_sums
        )


def build_profiles(linear: GeneMoments, genes: np.ndarray, labels: np.ndarray, log_depths: np.ndarray) -> list[Profile]:
    """Return one profile for each label, over those ``genes`` that are detected in half of some cluster's cells."""
    sizes = linear.sizes[:, None]
    genes = genes[(linear.detected > _MIN_DETECTION * sizes).any(axis=0)[genes]]
    means = linear.mean[:, genes]
    gene_sums = np.stack([sizes * means, linear.squares[:, genes] + sizes * means**2, linear.detected[:, genes]], 1)
    # In a weakly expressed gene, the mean of the non-zero values is that of one count.
    count_units = [np.quantile(s[0, s[2] > 0] / s[2, s[2] > 0], 0.1) if s[2].any() else 0.0 for s in gene_sums]
    depth_sums = [*(np.bincount(labels + 1, log_depths**power)[1:] for power in (1, 2)), linear.sizes * count_units]
    return [Profile(*fields) for fields in zip(linear.sizes, gene_sums, np.transpose(depth_sums), strict=True)]


def find_nearest_profiles(profiles: list[Profile]) -> np.ndarray:
    """Return the index of each profile's nearest other one, by the distance between square roots of mean expression."""
    roots = np.sqrt(np.abs([profile.gene_sums[0] / profile.n_cells for profile in profiles]))
    distances = (roots**2).sum(axis=1) - 2 * roots @ roots.T
    np.fill_diagonal(distances, np.inf)
    return distances.argmin(axis=1)


def count_markers(first: Profile, second: Profile) -> int:
    """Count the genes that are on in one cluster and off in the other."""
    return int(np.count_nonzero(_compute_squared_z_scores(first, second, _MIN_MARKER_FOLD) > _MIN_MARKER_Z**2))


def compute_median_marker_count(profiles: list[Profile]) -> float:
    """Return the median marker count between the clusters of two cells, over an even grid of pairs."""
    ends = np.cumsum([profile.n_cells for profile in profiles])
    grid = np.searchsorted(ends, (np.arange(_N_GRID_CELLS) + 0.5) / _N_GRID_CELLS * ends[-1])
    counts = [count_markers(profiles[i], profiles[j]) for i, j in combinations(grid, 2) if i != j]
    return float(np.median(counts or [0]))


def is_depth_bimodal(first_moments: np.ndarray, second_moments: np.ndarray) -> np.ndarray:
    """Whether library sizes form separate modes, given clusters' ``depth_sums / n_cells`` along the last axis."""
    variances = sum(moments[..., 1] - moments[..., 0] ** 2 for moments in (first_moments, second_moments)) / 2
    return (first_moments[..., 0] - second_moments[..., 0]) ** 2 > _BIMODAL_DISTANCE**2 * variances + 1e-6


def differ_only_in_depth(first: Profile, second: Profile) -> bool:
    """Whether the library sizes of two clusters form separate modes, while no gene differs in its linear mean."""
    if not is_depth_bimodal(first.depth_sums / first.n_cells, second.depth_sums / second.n_cells):
        return False
    squared_scores = _compute_squared_z_scores(first, second, _MIN_FOLD)
    n_genes = max(first.gene_sums.shape[1], 1)
    # A few genes may differ strongly, or many weakly: by chance, the squared scores of all genes sum to n_genes.
    return squared_scores.max(initial=0) < ndtri(_LEVEL / (2 * n_genes)) ** 2 and squared_scores.sum() < n_genes


def _compute_squared_z_scores(first: Profile, second: Profile, min_fold: float) -> np.ndarray:
    """Compare the linear means of the genes that one cluster detects, at over ``min_fold`` times the other's mean."""
    sizes = np.array([[first.n_cells], [second.n_cells]])
    means, squares, detection = np.stack([first.gene_sums, second.gene_sums], axis=1) / sizes
    genes = ((means > min_fold * np.maximum(means[::-1], 0)) & (detection > _MIN_DETECTION)).any(axis=0)
    # A gene without counts in a shallow cluster has no sample variance, so the Poisson variance is a lower bound.
    count_units = [profile.depth_sums[2] / profile.n_cells for profile in (first, second)]
    means, squares = means[:, genes], squares[:, genes]
    poisson_variances = np.outer(count_units, np.average(means, axis=0, weights=sizes[:, 0]))
    errors = (np.maximum(squares - means**2, poisson_variances) / np.maximum(sizes - 1, 1)).sum(axis=0)
    return (means[0] - means[1]) ** 2 / np.maximum(errors, 1e-30)
