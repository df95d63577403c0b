"""The samples, and the pairing, with which one condition is compared with the reference."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...._numerics.linear_model.blocks import select_blocks
from ...._numerics.linear_model.sums import Design

TESTED = "tested"
#: The condition minus the reference.
CONTRAST = np.array([[-1.0, 1.0]])


@dataclass(frozen=True)
class Comparison:
    """``rows`` are indices of samples; ``sides`` is 0 for the reference. ``status`` is ``TESTED``, or why not."""

    rows: np.ndarray
    sides: np.ndarray
    covariates: np.ndarray
    blocks: np.ndarray | None
    status: str

    @property
    def sizes(self) -> np.ndarray:
        """The number of samples in the reference and in the condition."""
        return np.bincount(self.sides, minlength=2)


def build_comparison(
    condition: int, conditions: np.ndarray, subjects: np.ndarray, covariates: np.ndarray, min_samples: int
) -> Comparison:
    """Compare the samples whose ``conditions`` is ``condition`` with those where it is 0; the others take no part."""
    rows = np.flatnonzero((conditions == 0) | (conditions == condition))
    sides, covariates, blocks = (conditions[rows] > 0).astype(np.int64), covariates[rows], None
    if np.bincount(sides, minlength=2).min() < min_samples:
        status = "too few samples"
    elif (design := Design.from_codes(sides, covariates)).confounded:
        status = "confounded with covariates"
    elif design.residual_df < 1:
        status = "no residual degrees of freedom"
    else:
        status, blocks = TESTED, select_blocks(sides, subjects[rows], covariates)
    return Comparison(rows, sides, covariates, blocks, status)
