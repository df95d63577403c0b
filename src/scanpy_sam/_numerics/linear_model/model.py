"""From a matrix and its groups to a moderated fit, in a fixed number of passes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ..._matrix import GeneMoments, Matrix, compute_gene_moments, scan_matrix
from .blocks import build_block_design, build_indicators, extract_group_effects
from .contrasts import Tests, run_f_test, run_t_tests
from .fit import GroupFit, solve_least_squares
from .moderation import Moderation, moderate_variances
from .sums import Design, Weights, compute_dense_sums, compute_unweighted_sums
from .voom import VoomWeights

Method = Literal["plain", "trend", "voom"]


@dataclass(frozen=True)
class Model:
    """A moderated fit. ``means`` (groups × genes) are taken at the average covariates."""

    fit: GroupFit
    moderation: Moderation
    means: np.ndarray

    def run_t_tests(self, contrasts: np.ndarray) -> Tests:
        """Test each row of ``contrasts`` (contrasts × groups)."""
        return run_t_tests(self.fit, self.moderation, contrasts)

    def run_f_test(self) -> Tests:
        """Test that all groups have the same mean."""
        return run_f_test(self.fit, self.moderation)


def fit_groups(
    matrix: Matrix | Any,
    codes: np.ndarray,
    *,
    method: Method = "trend",
    covariates: np.ndarray | None = None,
    blocks: np.ndarray | None = None,
    weights: Weights | None = None,
    genes: np.ndarray | None = None,
    library_sizes: np.ndarray | None = None,
    moments: GeneMoments | None = None,
) -> Model:
    """Fit one mean per group for every gene, and moderate the variances, as limma's ``lmFit`` and ``eBayes`` do.

    Parameters
    ----------
    matrix
        Cells × genes: counts for ``"voom"``, otherwise logarithms. An array or a :class:`Matrix` of float64.
    codes
        Each cell's group, using every code from 0 up; -1 excludes a cell.
    method
        A constant prior variance, one that follows mean expression, or voom's weights.
    covariates
        Cells × covariates, without an intercept.
    blocks
        Consecutive codes of a blocking factor, from :func:`select_blocks`. It excludes ``moments`` and code -1.
    weights
        Observation weights. They multiply voom's weights.
    genes
        Indices of the genes to fit; the model holds only these.
    library_sizes, moments
        Row sums (for voom) and the matrix's moments in these groups, if precomputed.
    """
    matrix = matrix if isinstance(matrix, Matrix) else Matrix.from_array(matrix)
    covariates = np.zeros((len(codes), 0)) if covariates is None else covariates
    # The solver is linear in the number of means and cubic in the covariates, so the larger factor gets the means.
    if blocks is not None and blocks.max() <= codes.max():
        covariates, blocks = np.hstack([covariates, build_indicators(blocks)]), None
    design = Design.from_codes(codes, covariates) if blocks is None else build_block_design(codes, blocks, covariates)
    genes = np.arange(matrix.shape[1]) if genes is None else genes
    moments = moments or compute_gene_moments(matrix, design.codes)
    if method == "voom":
        totals = scan_matrix(matrix).totals if library_sizes is None else library_sizes
        fit = _fit_voom(matrix, design, genes, weights, totals, expressed=moments.detected.any(axis=0)[genes])
    elif weights:
        fit = solve_least_squares(compute_dense_sums(matrix, design, genes, weights=weights))
    else:
        fit = solve_least_squares(compute_unweighted_sums(matrix, design, moments).select_genes(genes))
    if blocks is not None:
        fit = extract_group_effects(fit, design, codes.max() + 1)
    average = (moments.sizes @ moments.mean / moments.sizes.sum())[genes]
    moderation = moderate_variances(fit.variance, fit.df, trend=average if method == "trend" else None)
    return Model(fit, moderation, fit.means + design.covariates[design.codes >= 0].mean(axis=0) @ fit.slopes)


def _fit_voom(
    matrix: Matrix,
    design: Design,
    genes: np.ndarray,
    weights: Weights | None,
    library_sizes: np.ndarray,
    expressed: np.ndarray,
) -> GroupFit:
    log_millions = np.log2((library_sizes + 1) / 1e6)
    first = plain = compute_dense_sums(matrix, design, genes, log_millions=log_millions)
    if weights:
        first = compute_dense_sums(matrix, design, genes, weights=weights, log_millions=log_millions)
    log_counts = plain.wy.sum(axis=0) / plain.n + log_millions[design.codes >= 0].mean()
    voom = VoomWeights.from_fit(solve_least_squares(first), log_counts, expressed)
    return solve_least_squares(
        compute_dense_sums(matrix, design, genes, weights=weights, log_millions=log_millions, voom=voom)
    )
