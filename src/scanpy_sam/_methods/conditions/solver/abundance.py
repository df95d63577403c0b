"""Differential abundance: moderated tests of each group's log ratio to a baseline of unchanged groups.

Proportions sum to 1, so one group that expands lowers all the others. Ratios between the other groups stay as they
were. The baseline starts as all groups, and loses the most changed one until none differs or half are left.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...._matrix import Matrix
from ...._numerics.linear_model import Tests, Weights, fit_groups, moderate_variances
from ...._numerics.linear_model.log_counts import compute_log_bias
from .comparisons import CONTRAST, Comparison

#: A group leaves the baseline at this Bonferroni-adjusted p-value.
_BASELINE_ALPHA = 0.1
#: The lower bound of the between-sample variance of natural log abundance, which only sets weights.
_MIN_DISPERSION = 0.01


@dataclass(frozen=True)
class AbundanceTests:
    """One entry for each group."""

    scores: np.ndarray
    logfoldchanges: np.ndarray
    pvals: np.ndarray
    is_baseline: np.ndarray


def compare_abundance(counts: np.ndarray, comparison: Comparison) -> AbundanceTests:
    """Test samples × groups cell ``counts``, which has at least two groups and no empty column."""
    n_groups = counts.shape[1]
    is_baseline = np.ones(n_groups, bool)
    while True:
        tests = _run_ratio_tests(counts, comparison, is_baseline)
        is_changed = is_baseline & (tests.pvals[0] * is_baseline.sum() < _BASELINE_ALPHA)
        if not is_changed.any() or is_baseline.sum() - 1 <= n_groups / 2:
            return AbundanceTests(tests.scores[0], tests.effects[0], tests.pvals[0], is_baseline)
        is_baseline[np.argmax(np.abs(tests.effects[0]) * is_changed)] = False


def _run_ratio_tests(counts: np.ndarray, comparison: Comparison, is_baseline: np.ndarray) -> Tests:
    sizes = counts[:, is_baseline].sum(axis=1) + 0.5
    expected = np.outer(sizes, counts.sum(axis=0) / sizes.sum())
    logs = np.log2(counts + 0.5) - compute_log_bias(expected)
    design: dict[str, Any] = {"covariates": comparison.covariates, "blocks": comparison.blocks, "method": "plain"}
    sampling_variances = expected / (expected + 0.5) ** 2  # of the natural logarithm, by the delta method
    total_variances = (
        fit_groups(logs - np.log2(sizes)[:, None], comparison.sides, **design).fit.variance * np.log(2) ** 2
    )
    dispersion = max(float(np.median(total_variances - sampling_variances.mean(axis=0))), _MIN_DISPERSION)
    variances = 1 / (expected + 0.5) + dispersion
    # Each group is compared with the precision-weighted mean of the other baseline groups.
    precisions = is_baseline / variances.mean(axis=0)
    other_precisions = precisions.sum() - precisions
    ratios = logs - ((logs @ precisions)[:, None] - logs * precisions) / other_precisions
    weights = Weights(Matrix.from_array(1 / (variances + 1 / other_precisions)))
    model = fit_groups(ratios, comparison.sides, weights=weights, **design)
    # n groups have n - 1 independent ratios, so the other groups add at most n - 2 independent variances.
    moderation = moderate_variances(model.fit.variance, model.fit.df, max_prior_df=counts.shape[1] - 2)
    return replace(model, moderation=moderation).run_t_tests(CONTRAST)
