"""Between-cell normalisation: scaling, quantiles, loess, regression and unwanted factors."""

from .adjust import Adjustment, BatchModel, Regressions
from .methods import Method, Normalized, divide_counts, normalize_counts
from .ruv import estimate_control_factors

__all__ = [
    "Adjustment",
    "BatchModel",
    "Method",
    "Normalized",
    "Regressions",
    "divide_counts",
    "estimate_control_factors",
    "normalize_counts",
]
