"""The statistics that each of Scanpy's gene selections reports. SAM's selection reports them too, and uses none."""

from __future__ import annotations

from functools import partial

import numpy as np
import pandas as pd

from ...._matrix import Block, GeneMoments, Matrix
from ...._numerics.arithmetic import divide_or_zero

#: The overdispersion of analytic Pearson residuals (Lause, Berens and Kobak 2021).
_THETA = 100
_N_LOESS_POINTS = 100


def compute_sample_variances(moments: GeneMoments) -> np.ndarray:
    """Groups × genes, divided by n - 1."""
    return divide_or_zero(moments.squares, moments.sizes[:, None] - 1)


def normalize_dispersions(mean: np.ndarray, variance: np.ndarray, flavor: str, n_bins: int = 20) -> pd.DataFrame:
    """``means``, ``dispersions`` and ``dispersions_norm`` of the flavour ``"seurat"`` or ``"cell_ranger"``."""
    dispersions = pd.Series(divide_or_zero(variance, mean))
    if flavor == "cell_ranger":
        bins = np.searchsorted(np.percentile(mean, np.arange(10, 105, 5)), mean)
        center = dispersions.groupby(bins).transform("median")
        scale = (dispersions - center).abs().groupby(bins).transform("median") * 1.482602218505602
    else:
        mean, dispersions = np.log1p(mean), np.log(dispersions.where(dispersions > 0))
        groups = dispersions.groupby(pd.cut(mean, n_bins, labels=False))
        center, scale = groups.transform("mean"), groups.transform("std")
        # The only gene of a bin gets a normalised dispersion of 1.
        center, scale = center.where(scale.notna(), 0), scale.fillna(center)
    return pd.DataFrame({"means": mean, "dispersions": dispersions, "dispersions_norm": (dispersions - center) / scale})


def average_batch_dispersions(moments: GeneMoments, flavor: str, n_bins: int) -> pd.DataFrame:
    """:func:`normalize_dispersions` within each batch, of the genes that it expresses, and then averaged."""
    variances, genes = compute_sample_variances(moments), np.arange(moments.mean.shape[1])
    if len(moments.sizes) == 1:
        return normalize_dispersions(moments.mean[0], variances[0], flavor, n_bins)
    tables = [
        normalize_dispersions(mean[mean > 0], variance[mean > 0], flavor, n_bins)
        .set_axis(genes[mean > 0])
        .reindex(genes, fill_value=0)
        for mean, variance in zip(moments.mean, variances, strict=True)
        if mean.any()
    ]
    return pd.concat(tables).groupby(level=0).mean()


def _fit_loess(x: np.ndarray, y: np.ndarray, span: float) -> np.ndarray:
    """Local quadratic regression with tricube weights, evaluated on a grid and interpolated."""
    grid = np.union1d(
        np.quantile(x, np.linspace(0, 1, _N_LOESS_POINTS // 2)), np.linspace(x.min(), x.max(), _N_LOESS_POINTS // 2)
    )
    n_local, fitted = min(max(int(span * len(x)), 4), len(x)), []
    for point in grid:
        distances = np.abs(x - point)
        radius = np.partition(distances, n_local - 1)[n_local - 1] * (1 + 1e-9) + 1e-12
        is_local = distances < radius
        design = np.vander((x[is_local] - point) / radius, 3)
        weighted = design.T * (1 - (distances[is_local] / radius) ** 3) ** 3
        fitted.append(np.linalg.lstsq(weighted @ design, weighted @ y[is_local], rcond=None)[0][-1])
    return np.interp(x, grid, fitted)


def _sum_clipped_excess(
    batches: np.ndarray, mean: np.ndarray, std: np.ndarray, limit: np.ndarray, block: Block
) -> np.ndarray:
    """Batches × genes: by how much clipping z-scores at ``limit`` lowers their sum of squares."""
    entries = block.select_genes().as_matrix().tocoo()
    index = batches[block.rows][entries.row] * block.n_genes + entries.col
    scores = divide_or_zero(entries.data - mean.ravel()[index], std.ravel()[index])
    excess = np.maximum(np.maximum(scores, 0) ** 2 - limit[index // block.n_genes] ** 2, 0)
    return np.bincount(index, excess, mean.size).reshape(mean.shape)


def compute_standardized_variances(
    counts: Matrix, moments: GeneMoments, batches: np.ndarray, span: float
) -> np.ndarray:
    """``variances_norm`` of the flavour ``"seurat_v3"`` (Stuart et al. 2019), averaged over batches."""
    variances = compute_sample_variances(moments)
    std = np.zeros_like(variances)
    for batch, is_variable in enumerate(variances > 0):
        if is_variable.any():
            x, y = (np.log(values[batch, is_variable]) for values in (moments.mean, variances))
            std[batch, is_variable] = np.exp(_fit_loess(x, y, span) / 2)
    excess = counts.sum(partial(_sum_clipped_excess, batches, moments.mean, std, np.sqrt(moments.sizes)))
    return divide_or_zero(divide_or_zero(moments.squares, std**2) - excess, moments.sizes[:, None] - 1).mean(axis=0)


def _sum_pearson_residuals(batches: np.ndarray, fractions: np.ndarray, limit: np.ndarray, block: Block) -> np.ndarray:
    """Batches × (sum, sum of squares) × genes."""
    sums, codes, counts = np.zeros((len(fractions), 2, block.n_genes)), batches[block.rows], block.toarray()
    for batch in np.unique(codes):
        values = counts[codes == batch]
        expected = values.sum(axis=1, keepdims=True) * fractions[batch]
        std = np.sqrt(np.maximum(expected + expected**2 / _THETA, 1e-30))
        residuals = np.clip((values - expected) / std, -limit[batch], limit[batch])
        sums[batch] = residuals.sum(axis=0, dtype=np.float64), np.square(residuals).sum(axis=0, dtype=np.float64)
    return sums


def compute_residual_variances(counts: Matrix, moments: GeneMoments, batches: np.ndarray) -> np.ndarray:
    """``residual_variances`` of the flavour ``"pearson_residuals"``, averaged over batches."""
    fractions = divide_or_zero(moments.mean, moments.mean.sum(axis=1, keepdims=True)).astype(np.float32)
    limit = np.sqrt(moments.sizes).astype(np.float32)
    means = counts.sum(partial(_sum_pearson_residuals, batches, fractions, limit)) / moments.sizes[:, None, None]
    return (means[:, 1] - means[:, 0] ** 2).mean(axis=0)
