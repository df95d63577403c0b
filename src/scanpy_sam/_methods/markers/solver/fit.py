"""The fits behind a marker table: of cells or of libraries, by the default model or by limma's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...._matrix import Matrix, compute_gene_moments
from ...._numerics.linear_model import Method, Model, Tests, Weights, fit_groups
from ...._numerics.linear_model.blocks import select_blocks
from ...._numerics.linear_model.cell_model import CellModel, fit_cell_model, is_centered, select_testable_genes
from ...._numerics.linear_model.counts import NormalizedValues
from ...._numerics.linear_model.pseudobulk import Libraries, PseudobulkFit, fit_pseudobulk, sum_counts


@dataclass(frozen=True)
class MarkerFit:
    """A ``model`` of the ``tested`` genes (a mask), with each group's size and the cells that express each gene."""

    model: CellModel | Model | PseudobulkFit
    tested: np.ndarray
    sizes: np.ndarray
    detected: np.ndarray
    means: np.ndarray  # groups × tested genes: log2 expression
    squares: np.ndarray  # each gene's sum of squares about its mean, for every gene of the matrix
    prior_df: float
    #: Whether ``means`` are those of ``log1p``, from which Scanpy derives its fold changes.
    has_log1p_means: bool
    #: Whether the groups on one side of a contrast have equal weights, as in limma, and not those of their sizes.
    is_exact_limma: bool = False
    #: A second model, whose p-values are lower bounds of those of ``model``.
    bound: CellModel | None = None

    def run_tests(self, contrasts: np.ndarray | None) -> Tests:
        """The t tests of ``contrasts``, or with ``None`` the F test."""
        tests, *bounds = (
            model.run_f_test() if contrasts is None else model.run_t_tests(contrasts)
            for model in (self.model, self.bound)
            if model
        )
        return tests.apply_bound(bounds[0].scores, bounds[0].pvals) if bounds else tests

    def weight_contrasts(self, contrasts: np.ndarray) -> np.ndarray:
        """``contrasts`` with each side's cells pooled, so that a small group cannot dominate it."""
        if self.is_exact_limma or not contrasts.any():
            return contrasts
        positive, negative = (self.sizes * (sign * contrasts > 0) for sign in (1, -1))
        return positive / positive.sum(axis=1, keepdims=True) - negative / negative.sum(axis=1, keepdims=True)

    def expand_to_all_genes(self, values: np.ndarray, fill: float, dtype: type) -> np.ndarray:
        """Rows over the tested genes as rows over all genes."""
        out: np.ndarray = np.full((len(values), len(self.tested)), fill, dtype)
        out[:, self.tested] = values
        return out


def fit_cells(values: NormalizedValues, codes: np.ndarray, mask: np.ndarray, covariates: np.ndarray) -> MarkerFit:
    """Treat cells as replicates, in the default model."""
    model = fit_cell_model(values, codes, covariates, mask)
    return MarkerFit(
        model=model,
        tested=np.isin(np.flatnonzero(mask), model.genes),
        sizes=model.moments.sizes,
        detected=model.moments.detected[:, mask],
        means=model.means,
        squares=model.moments.pool_groups().squares[0],
        prior_df=model.test.prior_df,
        has_log1p_means=not (covariates.size or model.is_centered),
    )


def fit_cells_by_limma(
    matrix: Matrix,
    codes: np.ndarray,
    mask: np.ndarray,
    method: Method,
    covariates: np.ndarray,
    weights: Weights | None,
    library_sizes: np.ndarray,
    read_values: Callable[[], NormalizedValues] | None,
) -> MarkerFit:
    """Treat cells as replicates. Genes that no cell expresses would only distort the prior, and are not tested.

    limma's p-values are far too small on sparse data. If most genes are zero in most cells, they are bounded by those
    of the default model of ``read_values()``, unless that is ``None``.
    """
    if method == "voom":
        library_totals = np.bincount(codes[codes >= 0], library_sizes[codes >= 0])
        # An empty cell would read as half a million counts per million of every gene.
        codes = np.where((library_sizes == 0) & (library_totals[codes] > 0), -1, codes)
    moments = compute_gene_moments(matrix, codes)
    genes = select_testable_genes(mask & moments.detected.any(axis=0))
    options: dict[str, Any] = {
        "covariates": covariates,
        "weights": weights,
        "library_sizes": library_sizes,
        "moments": moments,
    }
    model = fit_groups(matrix, codes, method=method, genes=genes, **options)
    bound = None
    if read_values and 2 * np.median(moments.detected.sum(axis=0)[genes]) < moments.sizes.sum():
        bound = fit_cell_model(read_values(), codes, covariates, mask)
    return MarkerFit(
        model=model,
        tested=np.isin(np.flatnonzero(mask), genes),
        sizes=moments.sizes,
        detected=moments.detected[:, mask],
        means=model.means,
        squares=moments.pool_groups().squares[0],
        prior_df=model.moderation.prior_df,
        has_log1p_means=method != "voom" and not is_centered(moments.sizes @ model.means),
        is_exact_limma=bound is None,
        bound=bound,
    )


def fit_libraries(
    values: Matrix | NormalizedValues,
    libraries: Libraries,
    mask: np.ndarray,
    method: Method | None,
    covariates: np.ndarray,
    correct_bias: bool,
) -> MarkerFit:
    """Treat libraries as replicates, and compare groups within the samples that they share."""
    counts, moments = sum_counts(values, libraries.codes)
    blocks = select_blocks(libraries.groups, libraries.samples, covariates)
    fit = fit_pseudobulk(counts, libraries.groups, covariates, blocks, mask, method, correct_bias=correct_bias)
    sizes, detected = libraries.count_by_group(moments)
    return MarkerFit(
        model=fit if correct_bias else fit.model,
        tested=np.isin(np.flatnonzero(mask), fit.genes),
        sizes=sizes,
        detected=detected[:, mask],
        means=fit.model.means,
        squares=moments.pool_groups().squares[0],
        prior_df=fit.model.moderation.prior_df,
        has_log1p_means=False,
        is_exact_limma=not correct_bias,
    )
