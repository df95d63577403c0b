"""Pseudobulk: the counts of each sample and group are summed into one library, and libraries are the replicates."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import ndtr

from ..._matrix import GeneMoments, Matrix, compute_gene_moments
from ..arithmetic import divide_or_zero
from .cell_model import select_testable_genes
from .contrasts import Tests
from .counts import NormalizedValues, estimate_count_units
from .log_counts import compute_log_bias, correct_sparse_library_sizes, fit_with_count_weights
from .model import Method, Model, fit_groups
from .score_test import compute_skewed_deviance
from .sums import Design

#: Above this Poisson mean, the bias of ``log2(count + 0.5)`` is under a tenth of its standard deviation.
_MIN_UNBIASED_MEAN = 2.0


@dataclass(frozen=True)
class Libraries:
    """The library of each cell (or -1), and the group and sample of each library, in the order of the groups."""

    codes: np.ndarray
    groups: np.ndarray
    samples: np.ndarray

    @classmethod
    def from_labels(cls, groups: np.ndarray, samples: np.ndarray, min_cells: int) -> Libraries:
        """Exclude libraries of under ``min_cells`` cells, unless their group has no larger one."""
        is_labeled, n_samples = (groups >= 0) & (samples >= 0), samples.max() + 1
        pairs, inverse, sizes = np.unique(
            (groups * n_samples + samples)[is_labeled], return_inverse=True, return_counts=True
        )
        is_kept = (sizes >= min_cells) | ~np.isin(pairs // n_samples, pairs[sizes >= min_cells] // n_samples)
        codes = np.full(len(groups), -1)
        codes[is_labeled] = np.where(is_kept, np.cumsum(is_kept) - 1, -1)[inverse]
        return cls(codes, pairs[is_kept] // n_samples, pairs[is_kept] % n_samples)

    def average_covariates(self, values: np.ndarray) -> np.ndarray:
        """Each library's mean of the cells' covariates."""
        design = Design(self.codes, values)
        return design.sum_covariates(self.codes) / design.sizes[:, None]

    def count_by_group(self, moments: GeneMoments) -> tuple[np.ndarray, np.ndarray]:
        """Each group's number of cells, and of cells that express each gene, given the libraries' moments."""
        starts = np.flatnonzero(np.diff(self.groups, prepend=-1))
        return np.add.reduceat(moments.sizes, starts), np.add.reduceat(moments.detected, starts)


def sum_counts(values: Matrix | NormalizedValues, codes: np.ndarray) -> tuple[np.ndarray, GeneMoments]:
    """Libraries × genes, from a matrix of counts or from normalized values; and the moments of what was summed.

    Normalized values are divided by the value of one count. Where that is unknown for single cells, it is estimated
    for each library.
    """
    if isinstance(values, Matrix):
        moments, units = compute_gene_moments(values, codes), np.ones(1)
    elif values.count_units is not None:
        row_scale = divide_or_zero(
            1.0 if values.linear.row_scale is None else values.linear.row_scale, values.count_units
        )
        counts = values.stored.with_transform(replace(values.linear, row_scale=row_scale))
        moments = compute_gene_moments(counts, codes)
        return np.round(moments.mean * moments.sizes[:, None]), moments
    else:
        moments = compute_gene_moments(values.stored.with_transform(values.linear), codes)
        units = estimate_count_units(moments.mean, moments.squares / np.maximum(moments.sizes - 1, 1)[:, None])
    return np.maximum(np.round(moments.mean * (moments.sizes / units)[:, None], 6), 0), moments


def filter_by_expression(counts: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """As edgeR's ``filterByExpr``: about 10 counts in as many libraries as the smallest group has, and 15 in all."""
    sizes = counts.sum(axis=1)
    min_libraries = float(np.bincount(groups).min())
    min_libraries = min(min_libraries, 10 + 0.7 * (min_libraries - 10))
    passes_min_count = (counts * np.median(sizes) >= 10 * sizes[:, None]) & (counts > 0)
    return (passes_min_count.sum(axis=0) >= min_libraries - 1e-9) & (counts.sum(axis=0) >= 15 - 1e-9)


@dataclass(frozen=True)
class PseudobulkFit:
    """A ``model`` of the genes with indices ``genes``, and the counts and TMM library sizes behind it."""

    model: Model
    genes: np.ndarray
    counts: np.ndarray
    library_sizes: np.ndarray
    groups: np.ndarray

    def run_f_test(self) -> Tests:
        """Test that all groups have the same mean."""
        return self.model.run_f_test()

    def run_t_tests(self, contrasts: np.ndarray) -> Tests:
        """The model's tests, bounded by a Poisson test where the correction of low counts does not apply.

        That correction is made at a gene's rate in all libraries. It misses a gene that is almost absent from the
        groups of a contrast and expressed in others.
        """
        tests, members = self.model.run_t_tests(contrasts), np.arange(contrasts.shape[1])[:, None] == self.groups
        totals, exposures = members @ self.counts, members @ self.library_sizes
        overall_rates, library_means = totals.sum(axis=0) / exposures.sum(), exposures / members.sum(axis=1)
        roots = np.full(tests.scores.shape, np.inf)
        for row, contrast in zip(roots, contrasts, strict=True):
            groups = np.flatnonzero(contrast)
            pooled, exposure = totals[groups].sum(axis=0), exposures[groups].sum()
            rates, fraction = pooled / exposure, exposures[contrast > 0].sum() / exposure
            genes = np.flatnonzero(
                (2 * rates < overall_rates) & (rates * library_means[groups].min() < _MIN_UNBIASED_MEAN)
            )
            inverse_std = divide_or_zero(1.0, np.sqrt(pooled[genes] * fraction * (1 - fraction)))
            z = (totals[np.ix_(contrast > 0, genes)].sum(axis=0) - fraction * pooled[genes]) * inverse_std
            row[genes] = np.sign(z) * np.sqrt(compute_skewed_deviance(z, (1 - 2 * fraction) * inverse_std))
        return tests.apply_bound(roots, 2 * ndtr(-np.abs(roots)))


def fit_pseudobulk(
    counts: np.ndarray,
    groups: np.ndarray,
    covariates: np.ndarray,
    blocks: np.ndarray | None,
    mask: np.ndarray,
    method: Method | None,
    *,
    correct_bias: bool,
) -> PseudobulkFit:
    """The edgeR and limma workflow on libraries × genes ``counts``: ``filterByExpr``, TMM, then a fit of log2 CPM.

    ``method=None`` weights the observations by :func:`fit_with_count_weights`.
    """
    from ..size_factors import estimate_size_factors

    is_usable = filter_by_expression(counts, groups)
    is_usable = is_usable if (is_usable & mask).any() else counts.any(axis=0)
    genes = select_testable_genes(mask & is_usable)
    sizes = estimate_size_factors(counts[:, is_usable], "tmm").effective_totals
    sizes = correct_sparse_library_sizes(counts[:, is_usable], sizes) if correct_bias else sizes
    counts = counts[:, genes]
    logs = np.log2(counts + 0.5)
    if correct_bias:
        logs -= compute_log_bias(np.outer(sizes + 1, counts.sum(axis=0) / sizes.sum()))
    values = np.exp2(logs) - 0.5 if method == "voom" else logs - np.log2((sizes[:, None] + 1) / 1e6)
    fit = partial(fit_groups, values, groups, covariates=covariates, blocks=blocks, library_sizes=sizes)
    model = fit(method=method) if method else fit_with_count_weights(fit, counts, sizes, groups)
    return PseudobulkFit(model, genes, counts, sizes, groups)
