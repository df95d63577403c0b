"""The expression components that are enriched for a gene set, and the slope of every gene on them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...._matrix import GeneMoments, Matrix, compute_gene_moments, load_dense, multiply_right, multiply_transposed
from ...._numerics.gene_statistics import compute_excess_over_trend, compute_median_nonzero_square
from ...._numerics.neighbors import find_neighbors
from ...._numerics.svd import compute_pca, compute_signs, compute_truncated_svd
from ...._parallel import multiply_matrices
from ...hdbknn.solver import fit_hdbknn

_MAX_CELLS, _N_VARIABLE_GENES, _MAX_COMPONENTS = 10_000, 2000, 30
#: Added to each gene's variance before standardising, as a fraction of the median squared non-zero value.
_VARIANCE_FLOOR = 0.03
#: Cells beyond this number get the cluster of their nearest clustered cell.
_MAX_CLUSTERED_CELLS = 2000
#: The number of control genes of similar mean for each gene of the set.
_N_CONTROLS = 25
#: Singular values count as signal from this multiple of the largest that noise gives.
_MIN_SINGULAR_VALUE_RATIO = 1.05
#: A component is selected if the set's mean absolute loading exceeds the controls' by this ratio and z-score.
_MIN_ENRICHMENT, _MIN_Z_SCORE = 1.5, 3.0


@dataclass(frozen=True)
class GeneSetFit:
    """``scores @ effects`` is the programme's part of the matrix. Scores are centred and of unit variance."""

    scores: np.ndarray
    effects: np.ndarray
    #: For each component: the mean absolute correlation of the listed genes with it, over that of their controls.
    enrichment: np.ndarray
    #: The groups of cells within which the effects were estimated.
    n_groups: int


def _select_control_genes(means: np.ndarray, set_genes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Match each of ``set_genes`` by mean, with repeats, because correlations grow with mean expression."""
    others = others[np.argsort(means[others].astype(np.float32), kind="stable")]
    count = min(_N_CONTROLS, len(others))
    first = np.clip(np.searchsorted(means[others], means[set_genes]) - count // 2, 0, len(others) - count)
    return others[first[:, None] + np.arange(count)].ravel()


def _find_signal_directions(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the principal directions of centred ``values`` whose singular values exceed a sign-flip null."""
    svd = compute_truncated_svd(values, _MAX_COMPONENTS, rough=True)
    bits = np.unpackbits(np.frombuffer(rng.bytes(-(-values.size // 8)), np.uint8), count=values.size)
    null_singular_value = compute_truncated_svd(
        values * (2 * bits.view(np.int8) - 1).reshape(values.shape), 1, rough=True
    ).s[0]
    return svd.v[:, svd.s > _MIN_SINGULAR_VALUE_RATIO * null_singular_value]


def _compute_signal_basis(
    log_matrix: Matrix, moments: GeneMoments, set_genes: np.ndarray, usable: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Cells × components, orthogonal and of unit variance: the signal of the variable genes and of the gene set."""
    variable = np.argsort(-np.where(usable, compute_excess_over_trend(moments, usable), -np.inf), kind="stable")
    genes = np.union1d(variable[: min(_N_VARIABLE_GENES, usable.sum())], set_genes)
    # The floor keeps genes that are seen in a few cells from making components of their own.
    scale = 1 / np.sqrt(moments.within[genes] + _VARIANCE_FLOOR * compute_median_nonzero_square(moments, usable))
    values = load_dense(log_matrix, np.sort(rng.permutation(log_matrix.shape[0])[:_MAX_CELLS]), genes)
    values -= values.mean(axis=0, dtype=np.float64).astype(values.dtype)
    values *= scale.astype(values.dtype)
    directions = _find_signal_directions(values, rng)

    # A component below the noise level of all genes can exceed that of the gene set alone.
    is_in_set = np.isin(genes, set_genes)
    scores = multiply_matrices(values, directions)
    explained = scores.T @ values[:, is_in_set] / (scores**2).sum(axis=0)[:, None]
    set_directions = _find_signal_directions(values[:, is_in_set] - scores @ explained, rng)
    loadings = np.zeros((log_matrix.shape[1], directions.shape[1] + set_directions.shape[1]))
    if not loadings.size:
        return np.empty((log_matrix.shape[0], 0))
    loadings[genes, : directions.shape[1]] = directions * scale[:, None]
    loadings[genes[is_in_set], directions.shape[1] :] = set_directions * scale[is_in_set, None]
    basis = compute_pca(multiply_right(log_matrix, loadings).astype(np.float64), loadings.shape[1], scale=True)
    return basis.u[:, basis.s > 0] * np.sqrt(log_matrix.shape[0])


def _select_gene_set_components(
    set_correlations: np.ndarray, controls: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Order components by excess loading of the gene set. Return the rotation, the selection mask and enrichments.

    PCA mixes a programme with any component of like variance, so no single PC need be the programme.
    """
    excess = set_correlations.T @ set_correlations / len(set_correlations) - controls.T @ controls / len(controls)
    rotation = np.linalg.eigh(excess)[1][:, ::-1]
    rotation = rotation * compute_signs(set_correlations @ rotation)
    set_loadings, control_loadings = np.abs(set_correlations @ rotation), np.abs(controls @ rotation)
    enrichment = set_loadings.mean(axis=0) / np.maximum(control_loadings.mean(axis=0), 1e-12)
    # A few markers of a cell type in the list raise its mean, and even more its standard error.
    error = np.maximum(set_loadings.std(axis=0), control_loadings.std(axis=0)) / np.sqrt(len(set_loadings))
    is_selected = (enrichment > _MIN_ENRICHMENT) & (
        set_loadings.mean(axis=0) - control_loadings.mean(axis=0) > _MIN_Z_SCORE * error
    )
    return rotation, is_selected, enrichment[is_selected]


def _cluster_cells(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if not points.shape[1]:
        return np.zeros(len(points), np.int64)
    if len(points) <= _MAX_CLUSTERED_CELLS:
        return fit_hdbknn(points, "euclidean").codes
    sample = points[rng.permutation(len(points))[:_MAX_CLUSTERED_CELLS]]
    codes = fit_hdbknn(sample, "euclidean").codes[find_neighbors(sample, 1, queries=points).indices[:, 0]]
    return np.unique(codes, return_inverse=True)[1]


def fit_gene_set(log_matrix: Matrix, set_genes: np.ndarray, rng: np.random.Generator) -> GeneSetFit:
    """The components on which ``set_genes`` load more than others do, and each gene's slope on them."""
    n_cells, n_genes = log_matrix.shape
    moments = compute_gene_moments(log_matrix)
    usable = moments.within > 0
    set_genes = np.sort(set_genes[usable[set_genes]])
    others = np.setdiff1d(np.flatnonzero(usable), set_genes)
    if len(set_genes) < 3 or len(others) < 3:
        raise ValueError(
            f"{len(set_genes):,} of the listed genes vary between cells, and {len(others):,} others do. At least 3 of "
            "each are needed. To regress out one gene, copy it to adata.obs and use `sam.pp.adjust(covariates=...)`."
        )
    basis = _compute_signal_basis(log_matrix, moments, set_genes, usable, rng)
    empty_fit = GeneSetFit(np.empty((n_cells, 0)), np.empty((0, n_genes)), np.empty(0), 1)
    if not basis.shape[1]:
        return empty_fit
    covariances = multiply_transposed(log_matrix, basis) / n_cells
    correlations = covariances / np.sqrt(np.where(usable, moments.within, 1))[:, None]
    controls = _select_control_genes(moments.mean[0], set_genes, others)
    rotation, is_selected, enrichment = _select_gene_set_components(correlations[set_genes], correlations[controls])
    if not is_selected.any():
        return empty_fit

    # Across cell types, slopes are confounded by type-specific means of the scores, so they are fitted within
    # clusters of the unselected components.
    scores, unselected = basis @ rotation[:, is_selected], rotation[:, ~is_selected]
    groups = _cluster_cells(basis @ unselected * np.linalg.norm(correlations @ unselected, axis=0), rng)
    means = np.column_stack([np.bincount(groups, column) for column in scores.T]) / np.bincount(groups)[:, None]
    within = scores - means[groups]
    effects = np.linalg.lstsq(within.T @ within, multiply_transposed(log_matrix, within).T)[0]
    return GeneSetFit(scores, effects * usable, enrichment, int(groups.max()) + 1)
