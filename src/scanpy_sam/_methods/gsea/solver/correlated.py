"""A competitive gene set test of signed statistics that allows for correlated genes, after CAMERA (Wu and Smyth 2012).

The genes of a pathway vary together between replicates, so they rise or fall together in a ranking by chance. Random
gene sets do not. The variance of a set's mean score is therefore taken from the residuals of the replicates.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from scipy.special import ndtri, stdtr

from ...._numerics.arithmetic import divide_or_zero
from ...._numerics.multiple_testing import adjust_benjamini_hochberg
from .enrichment import Enrichment, compute_score

_NORMAL_INTERQUARTILE_RANGE = 1.349


@dataclass(frozen=True)
class Residuals:
    """Replicates × genes, each column of unit length or zero, with their degrees of freedom."""

    values: np.ndarray
    df: float

    @classmethod
    def from_regression(cls, logs: np.ndarray, design: np.ndarray, weights: np.ndarray) -> Residuals:
        """The residuals of the weighted regression of replicates × genes ``logs`` on ``design``."""
        roots = np.sqrt(weights)[:, None]
        design = design * roots * divide_or_zero(1.0, np.linalg.norm(design, axis=0))
        vectors, singular_values, _ = np.linalg.svd(design, full_matrices=False)
        basis, values = vectors[:, singular_values > 1e-8 * singular_values[0]], logs * roots
        residuals = values - basis @ (basis.T @ values)
        norms = np.linalg.norm(residuals, axis=0)
        scales = divide_or_zero(norms > 1e-6 * np.linalg.norm(values, axis=0), norms)
        return cls(residuals * scales, len(logs) - basis.shape[1])


def compute_correlated_enrichment(
    weights: np.ndarray, z_scores: np.ndarray, members: sp.csr_matrix, strata: np.ndarray, residuals: Residuals
) -> Enrichment:
    """Test each row of ``members`` (sets × genes) two-sidedly. Genes are in descending order of ``z_scores``.

    Ranks are turned into normal scores within each of the ``strata``. ``weights`` only shape the running sum.
    """
    scores, noise = np.zeros(len(z_scores)), np.zeros_like(residuals.values)
    independent_variance = np.zeros(members.shape[0])
    for code in np.unique(strata):
        genes = np.flatnonzero(strata == code)
        scores[genes] = -ndtri((np.arange(len(genes)) + 0.5) / len(genes))
        # Sampling noise has variance 1 on the scale of z. The rest of the variance is due to true effects.
        std = np.ptp(np.quantile(z_scores[genes], [0.25, 0.75])) / _NORMAL_INTERQUARTILE_RANGE
        noise_fraction, columns = 1 / max(std, 1) ** 2, residuals.values[:, genes]
        noise[:, genes] = np.sqrt(noise_fraction) * (columns - columns.mean(axis=1, keepdims=True))
        in_stratum = members[:, genes]
        unexplained = in_stratum @ (1 - noise_fraction * columns.any(axis=0))
        independent_variance += unexplained * (1 - in_stratum.getnnz(axis=1) / len(genes))
    correlated_variance = ((members @ noise.T) ** 2).sum(axis=1)
    variance = independent_variance + correlated_variance
    statistics = divide_or_zero(members @ scores, np.sqrt(variance))
    df = residuals.df / np.maximum(divide_or_zero(correlated_variance, variance), 1e-3) ** 2  # Satterthwaite
    pvals = 2 * stdtr(df, -np.abs(statistics))
    running_sum_peaks = np.array(
        [compute_score(weights, ranks) for ranks in np.split(members.indices, members.indptr[1:-1])]
    )
    return Enrichment(running_sum_peaks, statistics, pvals, adjust_benjamini_hochberg(pvals))
