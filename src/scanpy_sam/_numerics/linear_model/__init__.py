"""Linear models of groups of cells, with limma's moderated tests."""

from .contrasts import Tests, build_one_vs_all_contrasts, build_pairwise_contrasts
from .model import Method, Model, fit_groups
from .moderation import Moderation, moderate_variances
from .sums import Weights

__all__ = [
    "Method",
    "Model",
    "Moderation",
    "Tests",
    "Weights",
    "build_one_vs_all_contrasts",
    "build_pairwise_contrasts",
    "fit_groups",
    "moderate_variances",
]
