"""Full PCA of a table with few columns, as R's ``prcomp(metrics, scale=TRUE)``."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .svd import standardize_columns


@dataclass(frozen=True)
class StandardizedPca:
    """Every component with non-zero variance, in descending order."""

    scores: np.ndarray
    """Cells by components; centred, with variances ``variance``."""
    loadings: np.ndarray
    """Metrics by components; zero for a constant metric."""
    variance: np.ndarray
    variance_ratio: np.ndarray


def compute_standardized_pca(metrics: np.ndarray) -> StandardizedPca:
    """Decompose a cells-by-metrics table.

    Constant and redundant metrics add no component, so the scores have full rank and may have no columns. The
    largest loading of each component is positive.
    """
    standardized = standardize_columns(metrics)
    _, singular, right = np.linalg.svd(standardized, full_matrices=False)
    # Metrics stored in single precision, such as percentages that add up to 100, are redundant only to about 1e-7.
    kept = singular > 1e-6 * singular[0]
    loadings = right[kept].T
    # Two metrics always tie in absolute loading; rounding selects the first on every machine.
    largest = np.abs(loadings).round(9).argmax(axis=0)
    loadings = loadings * np.sign(loadings[largest, np.arange(len(largest))])
    squares = singular[kept] ** 2
    return StandardizedPca(
        standardized @ loadings, loadings, squares / max(1, len(standardized) - 1), squares / squares.sum()
    )
