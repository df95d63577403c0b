"""Pearson and Spearman correlations between the columns of two arrays."""

from __future__ import annotations

import numpy as np

from .svd import standardize_columns


def compute_correlations(left: np.ndarray, right: np.ndarray, *, ranks: bool) -> np.ndarray:
    """Correlate each column of ``left`` with each column of ``right``; 0 where either is constant."""
    if ranks:
        from scipy.stats import rankdata

        left, right = rankdata(left, axis=0), rankdata(right, axis=0)
    left, right = (standardize_columns(np.asarray(values, np.float64)) for values in (left, right))
    return np.clip(left.T @ right / max(len(left) - 1, 1), -1, 1)
