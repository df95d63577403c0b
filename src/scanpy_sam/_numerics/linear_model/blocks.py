"""Paired designs: a fixed effect for each block of observations, such as a donor, at a cost linear in the blocks."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .fit import GroupFit
from .sums import Design


def build_indicators(codes: np.ndarray) -> np.ndarray:
    """One float64 column for each code but 0."""
    return (codes[:, None] == np.arange(1, codes.max() + 1)).astype(np.float64)


def build_block_design(groups: np.ndarray, blocks: np.ndarray, covariates: np.ndarray) -> Design:
    """The design with one mean for each block, whose leading covariates are the indicators of ``groups``."""
    return Design.from_codes(blocks, np.hstack([build_indicators(groups), covariates]))


def select_blocks(groups: np.ndarray, subjects: np.ndarray, covariates: np.ndarray) -> np.ndarray | None:
    """``subjects`` as consecutive codes if all ``groups`` can be compared within subjects, else ``None``.

    Subjects with one observation contribute nothing to a paired test. Where they are so many that pairing leaves under
    a quarter of the residual degrees of freedom, the unpaired test is used, which is conservative.
    """
    blocks = np.unique(subjects, return_inverse=True)[1]
    paired_df = build_block_design(groups, blocks, covariates).residual_df
    is_estimable = Design.from_codes(blocks, covariates).residual_df - paired_df == groups.max()
    has_replicates = 4 * paired_df >= max(Design.from_codes(groups, covariates).residual_df, 1)
    return blocks if is_estimable and has_replicates else None


def extract_group_effects(fit: GroupFit, design: Design, n_groups: int) -> GroupFit:
    """Convert the fit of a :func:`build_block_design` to one whose means are the groups', in the average block."""
    effects, factors = fit.slopes[: n_groups - 1], fit.slope_factors[: n_groups - 1]
    intercept = design.sizes @ fit.means / design.sizes.sum()
    covariance = np.einsum("apg,bpg->gab", factors, factors, optimize=True)
    between = (effects.T * np.linalg.solve(covariance, effects.T[:, :, None])[:, :, 0]).sum(axis=1)
    return replace(
        fit,
        means=np.vstack([intercept, intercept + effects]),
        slopes=np.vstack([np.zeros_like(effects), fit.slopes[n_groups - 1 :]]),
        weights=np.full((n_groups, factors.shape[2]), np.inf),
        shared=np.concatenate([np.zeros_like(factors[:1]), factors]),
        between=between,
    )
