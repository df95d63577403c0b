"""Empirical Bayes shrinkage of the genes' variances (Smyth 2004), as in limma's ``squeezeVar``."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import digamma, polygamma

from .. import splines


@dataclass(frozen=True)
class Moderation:
    """The fitted prior, and each gene's posterior ``variance`` with its degrees of freedom."""

    prior_df: float
    prior_variance: np.ndarray
    variance: np.ndarray
    df: np.ndarray


def moderate_variances(
    variance: np.ndarray, df: np.ndarray | float, *, trend: np.ndarray | None = None, max_prior_df: float = np.inf
) -> Moderation:
    """Shrink residual variances towards a constant, or towards a spline of ``trend`` (mean expression).

    Genes with no degrees of freedom are excluded from the fit of the prior, and receive the prior variance.
    """
    df = np.broadcast_to(np.asarray(df, np.float64), variance.shape)
    used = df > 0
    if not used.any():
        raise ValueError("No residual degrees of freedom are left to estimate a variance: more replicates are needed.")
    prior_df, prior = _fit_prior(variance, df, used, trend)
    prior_df = min(prior_df, max_prior_df)
    if np.isinf(prior_df):
        posterior = prior
    else:
        posterior = np.divide(df * variance + prior_df * prior, df + prior_df, out=prior.copy(), where=used)
    return Moderation(prior_df, prior, posterior, np.minimum(np.where(df + prior_df > 0, df + prior_df, 1), df.sum()))


def _fit_prior(
    variance: np.ndarray, df: np.ndarray, used: np.ndarray, trend: np.ndarray | None
) -> tuple[float, np.ndarray]:
    """Match the mean and variance of the log variances to those of a scaled F distribution."""
    observed, half = variance[used], df[used] / 2
    observed = np.maximum(observed, 1e-5 * (np.median(observed) or 1.0))
    if len(observed) == 1:
        return 0.0, np.full(len(variance), observed[0])
    logs = np.log(observed) - digamma(half) + np.log(half)
    design = _build_trend_design(trend, used)
    coefficients, _, rank, _ = np.linalg.lstsq(design[used], logs, rcond=1e-10)
    expected = design @ coefficients
    excess = np.sum((logs - expected[used]) ** 2) / (len(logs) - rank) - np.mean(polygamma(1, half))
    if excess <= 0:
        return np.inf, np.exp(expected) if rank > 1 else np.full(len(variance), observed.mean())
    prior_half = _invert_trigamma(excess)
    return 2 * prior_half, np.exp(expected + digamma(prior_half) - np.log(prior_half))


def _build_trend_design(trend: np.ndarray | None, used: np.ndarray) -> np.ndarray:
    if trend is not None:
        used_trend = trend[used]
        n_knots = min(1 + sum(len(used_trend) >= min_genes for min_genes in (3, 6, 30)), len(np.unique(used_trend)))
        knots = np.quantile(used_trend, np.linspace(0, 1, n_knots))
        knots = knots[np.diff(knots, prepend=-np.inf) > 1e-9 * np.abs(knots).max()]  # tied quantiles count once
        if len(knots) > 1:
            return splines.evaluate_basis(np.clip(trend, knots[0], knots[-1]), knots)
    return np.ones((len(used), 1))


def _invert_trigamma(value: float) -> float:
    """Newton's method on 1 / trigamma, which is nearly linear."""
    root = 0.5 + 1 / value
    for _ in range(100):
        current = polygamma(1, root)
        step = current * (1 - current / value) / polygamma(2, root)
        root += step
        if abs(step) < 1e-12 * root:
            break
    return float(root)
