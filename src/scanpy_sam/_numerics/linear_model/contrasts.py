"""Contrasts between group means, and their moderated tests. A contrast is a row of coefficients, one for each group."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import fdtrc, stdtr

from ..._parallel import map_slices
from .fit import EMPTY, GroupFit
from .moderation import Moderation


@dataclass(frozen=True)
class Tests:
    """Contrasts × genes: the estimated difference, its t (or F) statistic, and the two-sided p-value."""

    effects: np.ndarray
    scores: np.ndarray
    pvals: np.ndarray

    def apply_bound(self, scores: np.ndarray, pvals: np.ndarray) -> Tests:
        """These tests, with another test's ``scores`` and ``pvals`` where that one is less significant."""
        is_bounded = pvals > self.pvals
        return Tests(self.effects, np.where(is_bounded, scores, self.scores), np.where(is_bounded, pvals, self.pvals))


def build_one_vs_all_contrasts(n_groups: int) -> np.ndarray:
    """Each group's mean minus the unweighted mean of the others' means."""
    return np.where(np.eye(n_groups, dtype=bool), 1.0, -1 / (n_groups - 1))


def build_pairwise_contrasts(n_groups: int) -> np.ndarray:
    """Each group's mean minus that of each later group."""
    first, second = np.triu_indices(n_groups, 1)
    return np.eye(n_groups)[first] - np.eye(n_groups)[second]


def run_t_tests(fit: GroupFit, moderation: Moderation, contrasts: np.ndarray) -> Tests:
    """Moderated t tests, exact under any weights. A non-estimable contrast has effect 0 and p-value 1."""
    effects, scores, pvals = np.empty((3, len(contrasts), fit.means.shape[1]))
    n_groups, n_covariates, width = fit.shared.shape
    inverse_weights, shared = 1 / fit.weights, fit.shared.reshape(n_groups, n_covariates * width)
    std = np.sqrt(moderation.variance)

    def compute_rows(rows: slice) -> None:
        block = contrasts[rows]
        unscaled = block**2 @ inverse_weights
        unscaled += ((block @ shared) ** 2).reshape(len(block), n_covariates, width).sum(axis=1)
        effects[rows] = np.where(unscaled < 1e-10 / EMPTY, block @ fit.means, 0)
        errors = np.sqrt(unscaled) * std
        scores[rows] = np.divide(effects[rows], errors, out=np.zeros_like(effects[rows]), where=errors > 0)
        pvals[rows] = 2 * stdtr(moderation.df, -np.abs(scores[rows]))

    map_slices(compute_rows, len(contrasts), 4)
    return Tests(effects, scores, pvals)


def run_f_test(fit: GroupFit, moderation: Moderation) -> Tests:
    """The moderated test that all means are equal, as one contrast. Its effect is the range of the means."""
    present = np.broadcast_to(fit.weights > EMPTY, fit.means.shape)
    df = np.maximum(present.sum(axis=0) - 1, 1)
    scores = np.divide(fit.between / df, moderation.variance, out=np.zeros(len(df)), where=moderation.variance > 0)
    mean_range = fit.means.max(axis=0, where=present, initial=-np.inf) - fit.means.min(
        axis=0, where=present, initial=np.inf
    )
    return Tests(np.maximum(mean_range, 0)[None], scores[None], fdtrc(df, moderation.df, scores)[None])
