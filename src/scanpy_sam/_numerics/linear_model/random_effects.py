"""Comparing conditions by estimates of unequal precision, one for each sample (random-effects meta-regression).

An estimate's variance is its sampling variance plus a between-sample variance, which is estimated by moments
(DerSimonian and Laird 1986). Tests use the weighted residual variance (Knapp and Hartung 2003).
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from scipy import special

from .blocks import build_block_design, build_indicators, select_blocks


@dataclass(frozen=True)
class SampleModel:
    """The design: one mean for each block, effects of the conditions, and covariates."""

    #: The subject of each sample if the design is paired, else 0.
    blocks: np.ndarray
    #: Samples × (indicators of all conditions but the first, covariates), of full rank within blocks.
    columns: np.ndarray
    #: The codes of the conditions that have samples, ascending.
    conditions: np.ndarray

    @property
    def n_contrasts(self) -> int:
        """The number of conditions that are compared with the first."""
        return len(self.conditions) - 1

    @property
    def residual_df(self) -> int:
        """The residual degrees of freedom."""
        return len(self.blocks) - int(self.blocks.max()) - 1 - self.columns.shape[1]


@dataclass(frozen=True)
class SampleFit:
    """One row for each feature. Variances refer to a sample of average precision."""

    #: Features × contrasts: each condition minus the first.
    effects: np.ndarray
    #: Features × contrasts × contrasts: their covariance, divided by ``residual_variance``.
    unscaled_covariance: np.ndarray
    residual_variance: np.ndarray
    sampling_variance: np.ndarray


def build_sample_model(conditions: np.ndarray, subjects: np.ndarray, covariates: np.ndarray) -> SampleModel | None:
    """The model of these samples; ``None`` unless two conditions have replicates and all effects are estimable."""
    present, groups, sizes = np.unique(conditions, return_inverse=True, return_counts=True)
    if np.count_nonzero(sizes > 1) < 2:
        return None
    blocks = select_blocks(groups, subjects, covariates)
    blocks = np.zeros(len(groups), np.int64) if blocks is None else blocks
    scaled = covariates / np.maximum(np.abs(covariates).max(axis=0), 1e-300)
    vectors, lengths, _ = np.linalg.svd(_center_within_blocks(scaled[None], np.ones((1, len(blocks))), blocks)[0])
    columns = np.hstack([build_indicators(groups), vectors[:, : np.count_nonzero(lengths > 1e-8)]])
    model = SampleModel(blocks, columns, present)
    is_estimable = build_block_design(groups, blocks, covariates).residual_df == model.residual_df
    return model if is_estimable and model.residual_df > 0 else None


def fit_sample_model(model: SampleModel, estimates: np.ndarray, variances: np.ndarray) -> SampleFit:
    """Fit features × samples ``estimates``, whose sampling variances are ``variances``."""
    fixed_effects = _fit_weighted(model, estimates, 1 / variances)
    sampling_variance = 1 / np.mean(1 / variances, axis=1)
    between_variance = np.maximum(fixed_effects[2] - sampling_variance, 0)
    return SampleFit(*_fit_weighted(model, estimates, 1 / (variances + between_variance[:, None])), sampling_variance)


def combine_log_pvalues(log_p: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Combine the columns by the Cauchy method (Liu and Xie 2020), whose tail does not depend on their correlation."""
    weights = weights / weights.sum()
    statistic = 1 / np.tan(np.pi * np.exp(log_p.clip(-30, -1e-12))) @ weights
    # Far in the tail the combination is the weighted harmonic mean.
    harmonic = -special.logsumexp(-log_p, axis=1, b=weights)
    return np.where(log_p.min(axis=1) < -30, harmonic, np.log(np.arctan2(1, statistic) / np.pi))


def _fit_weighted(
    model: SampleModel, estimates: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Weighted least squares, with ``weights`` scaled to mean 1: the first three fields of :class:`SampleFit`."""
    weights = weights / weights.mean(axis=1, keepdims=True)
    x = np.broadcast_to(model.columns, (len(estimates), *model.columns.shape))
    scaled = _center_within_blocks(np.dstack([x, estimates]), weights, model.blocks) * np.sqrt(weights)[..., None]
    x, y = scaled[..., :-1], scaled[..., -1:]
    inverse = np.linalg.inv(x.swapaxes(1, 2) @ x + 1e-12 * np.eye(x.shape[2]))
    coefficients = inverse @ (x.swapaxes(1, 2) @ y)
    residual_variance = np.square(y - x @ coefficients).sum(axis=(1, 2)) / model.residual_df
    contrasts = slice(model.n_contrasts)
    return coefficients[:, contrasts, 0], inverse[:, contrasts, contrasts], residual_variance


def _center_within_blocks(values: np.ndarray, weights: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Subtract the blocks' weighted means from features × samples × columns ``values``."""
    n_features, n_samples, n_columns = values.shape
    members = sp.csr_matrix((np.ones(n_samples), (blocks, np.arange(n_samples))))
    weighted = (values * weights[..., None]).swapaxes(0, 1).reshape(n_samples, n_features * n_columns)
    sums = (members @ weighted).reshape(members.shape[0], n_features, n_columns)
    return values - (sums / (members @ weights.T)[..., None])[blocks].swapaxes(0, 1)
