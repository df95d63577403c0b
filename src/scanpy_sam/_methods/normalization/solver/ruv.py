"""Removing unwanted variation (Risso et al. 2014): three estimates of W in ``log counts = W α + X β``."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...._matrix import Matrix, compute_gene_moments, load_dense
from ...._numerics.linear_model.moderation import moderate_variances
from ...._numerics.regression import Corrected, Groups, find_independent_columns, require_residual_df
from ...._numerics.svd import Svd, compute_truncated_svd, standardize_columns
from .residuals import replace_by_residuals


@dataclass(frozen=True)
class Ruv:
    """The unwanted factors, cells × k, and the logarithms without them."""

    factors: np.ndarray
    corrected: Corrected


def _compute_nonzero_svd(centered: np.ndarray, k: int) -> Svd:
    """At most ``k`` singular triplets. Centring a constant leaves rounding error, which is not a direction."""
    svd = compute_truncated_svd(centered, k)
    rank = np.count_nonzero(svd.s > max(1e-6 * svd.s.max(initial=0), 1e-8))
    return Svd(svd.u[:, :rank], svd.s[:rank], svd.v[:, :rank])


def _require_rank(rank: int, k: int, subject: str) -> None:
    if rank < k:
        raise ValueError(f"{subject} vary in only {rank} directions, so {k} factors cannot be found. Ask for fewer.")


def _compute_factors(values: np.ndarray, k: int) -> np.ndarray:
    values -= values.mean(axis=0)
    return _compute_nonzero_svd(values, k).u


def _project_out(logs: Corrected, factors: np.ndarray) -> Ruv:
    require_residual_df(np.eye(factors.shape[1] + 1), len(factors))
    return Ruv(factors, logs.subtract_product(factors, logs.multiply_transposed(factors)))


def estimate_control_factors(logs: Corrected, controls: np.ndarray, k: int) -> np.ndarray:
    """The leading directions of the centred control genes; fewer than ``k`` if there are no more."""
    return _compute_factors(logs.load_genes(controls), k) if k and len(controls) else np.empty((len(logs.left), 0))


def fit_ruvg(logs: Corrected, controls: np.ndarray, k: int) -> Ruv:
    """RUVg: the leading directions of the control genes."""
    factors = estimate_control_factors(logs, controls, k)
    _require_rank(factors.shape[1], k, "The control genes")
    return _project_out(logs, factors)


def fit_ruvr(
    logs: Corrected,
    counts: Matrix,
    depth: np.ndarray,
    groups: Groups,
    covariates: np.ndarray,
    genes: np.ndarray,
    k: int,
) -> Ruv:
    """RUVr: the leading directions of the residuals on groups, batches and ``covariates``."""
    design = np.hstack([groups.build_kept_columns(), groups.build_batch_columns(), standardize_columns(covariates)])
    design = design[:, find_independent_columns(design.T @ design)]
    require_residual_df(design.T @ design, len(design))
    values = load_dense(counts, genes=genes[compute_gene_moments(counts).detected[0, genes] > 0])
    if not values.size:
        raise ValueError("The control genes have no counts. Choose genes that are expressed.")
    replace_by_residuals(values, design, np.where(depth > 0, depth / depth.mean(), 1e-12))
    factors = _compute_factors(values, k)
    _require_rank(factors.shape[1], k, "The residuals")
    return _project_out(logs, factors)


def fit_ruvs(logs: Corrected, replicates: np.ndarray, controls: np.ndarray, k: int) -> Ruv:
    """RUVs: directions among genes from differences between replicates, then each cell's coordinates."""
    values = logs.load_genes(np.arange(logs.logs.shape[1]))
    values[replicates < 0] = 0
    for group in range(replicates.max() + 1):
        values[replicates == group] -= values[replicates == group].mean(axis=0)
    svd = _compute_nonzero_svd(values, k)
    _require_rank(len(svd.s), k, "The replicates")
    effects = (svd.v * svd.s).T
    if np.linalg.matrix_rank(svd.v[controls], tol=1e-8) < k:
        raise ValueError(f"The {len(controls)} control genes cannot tell {k} factors apart. Ask for fewer.")
    weights = np.zeros((len(svd.v), k))
    weights[controls] = np.linalg.pinv(effects[:, controls])
    factors = logs.multiply_right(weights)
    return Ruv(factors, logs.subtract_product(factors, effects))


def select_empirical_controls(logs: Matrix, bio: np.ndarray, max_genes: int) -> np.ndarray:
    """Of the better-detected half of the genes, the half that differs least between groups, by a moderated F test."""
    moments = compute_gene_moments(logs, bio)
    pooled = moments.pool_groups()
    varies, df = pooled.squares[0] > 0, moments.sizes.sum() - np.count_nonzero(moments.sizes)
    if not varies.any():
        raise ValueError("No gene varies between cells, so there are no empirical controls.")
    detected = pooled.detected[0]
    genes = np.flatnonzero(varies & (detected >= np.median(detected[varies])))
    within = moments.squares.sum(axis=0)[genes]
    variance = moderate_variances(within / max(df, 1), df, trend=pooled.mean[0, genes]).variance
    order = np.argsort((pooled.squares[0, genes] - within) / variance, kind="stable")
    return np.sort(genes[order[: min(max_genes, (len(genes) + 1) // 2)]])
