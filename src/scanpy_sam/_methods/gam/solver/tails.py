"""Tail probabilities as logarithms, which do not underflow."""

from __future__ import annotations

import numpy as np
from scipy import special


def compute_log_tail_probability(statistic: np.ndarray, weights: np.ndarray, residual_df: np.ndarray) -> np.ndarray:
    """For each row, ``log P(sum(weights * chi2(1)) > statistic * chi2(residual_df) / residual_df)``.

    With equal weights this is the F distribution. Otherwise, and where that underflows, it is the saddlepoint
    approximation (Barndorff-Nielsen's r*), which keeps its relative accuracy far into the tail.
    """
    largest = np.maximum(weights.max(axis=1), 1e-100)
    x, weights = np.clip(statistic / largest, 1e-12, 1e100), np.clip(weights / largest[:, None], 1e-12, None)
    out = _approximate_log_tail(x, weights, residual_df)
    exact = special.fdtrc(weights.shape[1], residual_df, x / weights.shape[1])
    equal = (weights.min(axis=1) > 1 - 1e-9) & (exact > 1e-300)
    out[equal] = np.log(exact[equal])
    return out


def _approximate_log_tail(x: np.ndarray, weights: np.ndarray, residual_df: np.ndarray) -> np.ndarray:
    # The formula is 0 / 0 at the mean itself.
    mean = weights.sum(axis=1)
    x = np.where(np.abs(x / mean - 1) < 1e-4, mean * (1 + 1e-4), x)
    scales = np.column_stack([weights, -x / residual_df])
    df = np.column_stack([np.ones(weights.shape), residual_df])
    # With u = 1 - 2s, the slope of the cumulant generating function falls from +inf at 0 to -inf.
    low, high = np.full(len(x), -40.0), np.log1p(residual_df / x)
    for _ in range(45):
        middle = (low + high) / 2
        is_positive = (df * scales / (1 + scales * np.expm1(middle)[:, None] + 1e-300)).sum(axis=1) > 0
        low, high = np.where(is_positive, middle, low), np.where(is_positive, high, middle)
    s = -np.expm1(high) / 2
    shifts = np.maximum(-2 * s[:, None] * scales, 1e-16 - 1)
    w = np.sign(s) * np.sqrt(np.maximum((df * np.log1p(shifts)).sum(axis=1), 1e-300))
    v = s * np.sqrt(2 * (df * (scales / (1 + shifts)) ** 2).sum(axis=1))
    return special.log_ndtr(-(w + np.log(v / w) / w))
