"""Multiple testing."""

from __future__ import annotations

import numpy as np


def adjust_benjamini_hochberg(pvals: np.ndarray) -> np.ndarray:
    """False discovery rates over all entries together. NaN entries are not counted as tests, and stay NaN."""
    # scipy.stats has this too, but refuses NaN and takes a second to import.
    flat = np.asarray(pvals, np.float64).ravel()
    order = np.argsort(flat)[: np.count_nonzero(~np.isnan(flat))]
    rates = flat[order] * len(order) / np.arange(1, len(order) + 1)
    adjusted = np.full(flat.shape, np.nan)
    adjusted[order] = np.minimum.accumulate(rates[::-1])[::-1]
    return adjusted.reshape(np.shape(pvals))
