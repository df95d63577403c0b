"""Least squares for one mean per group plus covariates, for every gene, from sums over the cells.

Genes lie along the last axis of every array. Where all genes share their weights, that axis has length 1.
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from ..._parallel import map_slices

EMPTY = 1e-200  # replaces a group's total weight of 0, so that the variance of its mean is effectively infinite
NEGLIGIBLE = 1e-10  # the fraction of a covariate's sum of squares below which it is treated as collinear


@dataclass(frozen=True)
class Sums:
    """Sums of weights ``w``, values ``y`` and covariates ``z``. Those of separate blocks of cells add up."""

    w: np.ndarray  # groups × genes
    wy: np.ndarray  # groups × genes
    wyy: np.ndarray  # genes
    wz: np.ndarray  # groups × covariates × genes
    wzz: np.ndarray  # pairs of covariates (the lower triangle, row by row) × genes
    wzy: np.ndarray  # covariates × genes
    n: np.ndarray  # genes: the number of observations

    @classmethod
    def create_zeros(cls, n_groups: int, n_covariates: int, n_genes: int, *, weighted: bool) -> Sums:
        """The sums over no cells."""
        width = n_genes if weighted else 1
        return cls(
            w=np.zeros((n_groups, width)),
            wy=np.zeros((n_groups, n_genes)),
            wyy=np.zeros(n_genes),
            wz=np.zeros((n_groups, n_covariates, width)),
            wzz=np.zeros((n_covariates * (n_covariates + 1) // 2, width)),
            wzy=np.zeros((n_covariates, n_genes)),
            n=np.zeros(width),
        )

    def __iadd__(self, other: Sums) -> Self:
        for field in fields(self):
            getattr(self, field.name)[...] += getattr(other, field.name)
        return self

    def select_genes(self, genes: slice | np.ndarray) -> Sums:
        """The sums of some of the genes."""
        parts = (getattr(self, field.name) for field in fields(self))
        return Sums(*(part[..., genes] if part.shape[-1] == len(self.wyy) else part for part in parts))

    def pool_groups(self) -> Sums:
        """The sums with all cells in one group."""
        w, wy, wz = (part.sum(axis=0, keepdims=True) for part in (self.w, self.wy, self.wz))
        return Sums(w, wy, self.wyy, wz, self.wzz, self.wzy, self.n)


@dataclass(frozen=True)
class GroupFit:
    """The fitted model. Per unit of variance, ``means`` have covariance ``diag(1 / weights) + shared @ shared.T``."""

    means: np.ndarray  # groups × genes, where the covariates are zero
    slopes: np.ndarray  # covariates × genes
    slope_factors: np.ndarray  # covariates × covariates × genes: a square root of the slopes' covariance
    weights: np.ndarray  # groups × genes
    shared: np.ndarray  # groups × covariates × genes
    residual: np.ndarray  # genes: the residual sum of squares
    between: np.ndarray  # genes: the sum of squares that the groups explain beyond the covariates
    df: np.ndarray  # genes: residual degrees of freedom

    @property
    def variance(self) -> np.ndarray:
        """The residual variance, or 0 without degrees of freedom."""
        return np.divide(self.residual, self.df, out=np.zeros(len(self.df)), where=self.df > 0)


def solve_least_squares(sums: Sums) -> GroupFit:
    """Fit every gene."""
    if sums.w.shape[1] == 1 or not len(sums.wzy):
        return _solve_genes(sums)
    parts = map_slices(lambda genes: _solve_genes(sums.select_genes(genes)), len(sums.wyy), 256)
    return GroupFit(*(np.concatenate([getattr(part, f.name) for part in parts], axis=-1) for f in fields(GroupFit)))


def _solve_genes(sums: Sums) -> GroupFit:
    means, slopes, shared, explained, rank, slope_factors = _regress_covariates(sums)
    rounding_error = 1e-12 * sums.wyy
    residual, between = sums.wyy - explained, explained - _regress_covariates(sums.pool_groups())[3]
    df = sums.n - np.count_nonzero(sums.w, axis=0) - rank
    return GroupFit(
        means=means,
        slopes=slopes,
        slope_factors=slope_factors,
        weights=np.maximum(sums.w, EMPTY),
        shared=shared,
        residual=np.where(residual > rounding_error, residual, 0),
        between=np.where(between > rounding_error / 100, between, 0),
        df=np.broadcast_to(np.where(df > 0.5, df, 0.0), residual.shape),
    )


def _regress_covariates(sums: Sums) -> tuple[np.ndarray, ...]:
    """Centre within groups, then regress on the covariates: only their small system is left to solve."""
    weights, n_covariates = np.maximum(sums.w, EMPTY), len(sums.wzy)
    means = sums.wy / weights
    explained = (means * sums.wy).sum(axis=0)
    if not n_covariates:
        return means, sums.wzy, sums.wz, explained, np.zeros(1), sums.wz[:0]
    totals = np.ascontiguousarray(sums.wz.transpose(2, 0, 1))  # genes first, for NumPy's stacked algebra
    centers = totals / weights.T[:, :, None]
    gram = np.zeros((len(totals), n_covariates, n_covariates))
    gram[:, *np.tril_indices(n_covariates)] = sums.wzz.T
    scales = np.sqrt(np.maximum(np.diagonal(gram, axis1=1, axis2=2), EMPTY))[:, :, None]
    gram -= centers.mT @ totals
    values, vectors = np.linalg.eigh(gram / scales / scales.mT, UPLO="L")
    estimable = values > NEGLIGIBLE
    # A non-estimable direction gets slope 0, and a scale of 1e8 in any contrast that depends on it.
    whiten = vectors / scales / np.sqrt(np.where(estimable, values, 1e-16))[:, None, :]
    effects = (whiten.mT @ (sums.wzy.T[:, :, None] - totals.mT @ means.T[:, :, None])) * estimable[:, :, None]
    slopes = whiten @ effects
    means = means - (centers @ slopes)[:, :, 0].T
    explained = explained + (effects**2).sum(axis=(1, 2))
    shared = (centers @ whiten).transpose(1, 2, 0)
    return means, slopes[:, :, 0].T, shared, explained, estimable.sum(axis=1), whiten.transpose(1, 2, 0)
