"""Starting values. Only positive counts are used for the means, since any zero may be a dropout."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.special import logit

from ...._numerics.svd import compute_truncated_svd
from ...._parallel import map_slices, multiply_matrices
from .counts import SparseCounts
from .model import AxisParameters, Model, compute_pseudoinverse, normalize_parameters

_BLOCK_ENTRIES = 2**18
# The first loadings come from a dense sample of cells, which is smaller if there are many genes.
_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE, _SAMPLE_ENTRIES = 500, 2000, 2**22
_N_IMPUTATIONS = 4


def _get_sample_size(n_cells: int, n_genes: int) -> int:
    return min(n_cells, _MAX_SAMPLE_SIZE, max(_MIN_SAMPLE_SIZE, _SAMPLE_ENTRIES // n_genes))


def _get_block_size(counts: SparseCounts) -> int:
    return max(16, _BLOCK_ENTRIES // counts.shape[1])


def _compute_log_ratios(counts: np.ndarray, cell_levels: np.ndarray, gene_levels: np.ndarray) -> np.ndarray:
    """Logarithms less the two levels, and 0 for a zero count."""
    positive = counts > 0
    logs = np.add(counts, ~positive, dtype=np.float32)
    np.log(logs, out=logs)
    logs -= cell_levels[:, None].astype(np.float32)
    logs -= gene_levels.astype(np.float32)
    return np.multiply(logs, positive, out=logs)


def _compute_mean_ratios(counts: SparseCounts, row_levels: np.ndarray, column_levels: np.ndarray) -> np.ndarray:
    """The mean of :func:`_compute_log_ratios` over the positive counts of each row."""

    def compute_means(rows: slice) -> np.ndarray:
        tile = counts[rows]
        ratios = _compute_log_ratios(tile, row_levels[rows], column_levels)
        return ratios.sum(axis=1, dtype=np.float64) / np.count_nonzero(tile, axis=1)

    return np.concatenate(map_slices(compute_means, len(counts), _get_block_size(counts)))


def initialize_genes(counts: SparseCounts, cells: AxisParameters, design: np.ndarray, ridge: float) -> AxisParameters:
    """Intercepts for genes, given the cells; everything else is zero."""
    n_genes = counts.shape[1]
    coefficients = np.zeros((2, n_genes, cells.design.shape[1]))
    coefficients[0, :, 0] = _compute_mean_ratios(counts.T, np.zeros(n_genes), cells.coefficients[0, :, 0])
    coefficients[1, :, 0] = logit(np.clip(1 - counts.n_detected / len(counts), 0.02, 0.9))
    return AxisParameters(design, coefficients, np.zeros((2, n_genes, cells.latent.shape[2])), ridge)


def _estimate_loadings(ratios: np.ndarray, missing: np.ndarray, design: np.ndarray, n_comps: int) -> np.ndarray:
    """Leading right singular vectors, with covariates regressed out and zeros imputed from the fit."""
    solve, design = compute_pseudoinverse(design).astype(np.float32), design.astype(np.float32)
    filled = ratios.copy()
    for _ in range(_N_IMPUTATIONS):
        effects = multiply_matrices(solve, filled)
        filled -= multiply_matrices(design, effects)
        svd = compute_truncated_svd(filled, n_comps, rough=True)
        filled = multiply_matrices(np.hstack([design, svd.scores]), np.vstack([effects, svd.v.T]))
        filled *= missing
        filled += ratios
    return np.pad(svd.v, [(0, 0), (0, n_comps - svd.v.shape[1])])


def _initialize_factors(counts: SparseCounts, model: Model, rng: np.random.Generator) -> Model:
    cells, genes = model.cells, model.genes
    cell_levels, gene_levels = cells.coefficients[0, :, 0], genes.coefficients[0, :, 0]
    sample = np.sort(rng.permutation(len(counts))[: _get_sample_size(*counts.shape)])
    ratios = _compute_log_ratios(counts[sample], cell_levels[sample], gene_levels)
    loadings = _estimate_loadings(ratios, counts[sample] == 0, cells.design[sample], cells.latent.shape[2])

    def project_rows(rows: slice) -> np.ndarray:
        tile = counts[rows]
        ratios, missing = _compute_log_ratios(tile, cell_levels[rows], gene_levels), tile == 0
        scores = ratios @ loadings
        for _ in range(_N_IMPUTATIONS - 1):
            scores = (ratios + missing * (scores @ loadings.T)) @ loadings
        return scores

    factors = np.vstack(map_slices(project_rows, len(counts), _get_block_size(counts)))
    # A factor that starts at exactly zero stays there, as all would if every positive count were 1.
    unused = ~loadings.any(axis=0)
    factors[:, unused] = rng.standard_normal((len(counts), unused.sum()))
    loadings[:, unused] = 0.01 * rng.standard_normal((len(genes), unused.sum()))
    latent = np.stack([loadings, np.zeros(loadings.shape)])
    return Model(
        replace(cells, latent=factors[None].astype(np.float64)), replace(genes, latent=latent), model.log_theta
    )


def initialize_model(
    counts: SparseCounts,
    cell_design: np.ndarray,
    gene_design: np.ndarray,
    n_comps: int,
    epsilon: float,
    rng: np.random.Generator,
) -> Model:
    """Return starting values for Newton's method."""
    n_cells, n_genes = counts.shape
    levels = np.zeros((2, n_cells, gene_design.shape[1]))
    cells = AxisParameters(cell_design, levels, np.zeros((1, n_cells, n_comps)), epsilon / n_cells)
    gene_levels = np.zeros(n_genes)
    for _ in range(2):
        levels[0, :, 0] = _compute_mean_ratios(counts, np.zeros(n_cells), gene_levels)
        genes = initialize_genes(counts, cells, gene_design, epsilon / n_genes)
        gene_levels = genes.coefficients[0, :, 0]
    model = Model(cells, genes, np.zeros(n_genes))
    return normalize_parameters(_initialize_factors(counts, model, rng) if n_comps else model, orthogonal=True)


def estimate_initialization_memory(n_cells: int, n_genes: int) -> float:
    """The bytes that :func:`initialize_model` needs."""
    return 16.0 * _get_sample_size(n_cells, n_genes) * n_genes
