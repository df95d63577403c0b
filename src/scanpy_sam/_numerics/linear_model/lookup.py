"""Smooth functions of one variable, tabulated on a uniform grid."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class LookupTable:
    """``values`` at equal steps from ``low`` to ``high``. Unlike :func:`numpy.interp`, it needs no binary search."""

    low: float
    high: float
    values: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Interpolate linearly; constant outside the grid."""
        n_steps = len(self.values) - 1
        offsets = np.clip((x - self.low) * (n_steps / (self.high - self.low)), 0, n_steps)
        indices = np.minimum(offsets.astype(np.intp), n_steps - 1)
        return self.values.take(indices) + (offsets - indices) * np.diff(self.values).take(indices)
