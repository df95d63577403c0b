"""Differential expression between two conditions, from pseudobulk counts."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...._numerics.linear_model.pseudobulk import fit_pseudobulk
from .comparisons import CONTRAST, Comparison


@dataclass(frozen=True)
class GeneTests:
    """One entry for each tested gene, in descending order of the score's magnitude. ``genes`` holds indices."""

    genes: np.ndarray
    scores: np.ndarray
    logfoldchanges: np.ndarray
    pvals: np.ndarray
    mean_log_cpm: np.ndarray


def compare_expression(counts: np.ndarray, comparison: Comparison, mask: np.ndarray, correct_bias: bool) -> GeneTests:
    """Test the genes in ``mask``. ``counts`` has one row for each of the comparison's samples."""
    fit = fit_pseudobulk(
        counts,
        comparison.sides,
        comparison.covariates,
        comparison.blocks,
        mask,
        None if correct_bias else "voom",
        correct_bias=correct_bias,
    )
    tests = fit.model.run_t_tests(CONTRAST)
    mean_log_cpm = np.log2((fit.counts + 0.5) / (fit.library_sizes[:, None] + 1) * 1e6).mean(axis=0)
    order = np.argsort(-np.abs(tests.scores[0]), kind="stable")
    columns = fit.genes, tests.scores[0], tests.effects[0], tests.pvals[0], mean_log_cpm
    return GeneTests(*(column[order] for column in columns))
