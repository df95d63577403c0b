"""voom's precision weights (Law et al. 2014), made for a few cells at a time and never stored."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..._parallel import compile_kernel
from ..lowess import Lowess
from .fit import GroupFit

_BINS = 4096


@dataclass(frozen=True)
class VoomWeights:
    """A first fit, and a piecewise-linear map from its fitted log2 counts to the root of the standard deviation."""

    means: np.ndarray
    slopes: np.ndarray
    segments: np.ndarray  # where each ends, its intercept and its slope
    first_segment: np.ndarray  # for each of equal-width bins, which avoids a binary search
    low: float
    high: float

    @classmethod
    def from_fit(cls, fit: GroupFit, log_counts: np.ndarray, expressed: np.ndarray) -> VoomWeights:
        """Fit the trend to the ``expressed`` genes, whose mean log2 counts are given."""
        used = expressed & (fit.df > 0)
        x, y = np.zeros(1), np.ones(1)
        if fit.variance[used].any():
            roots = fit.variance[used] ** 0.25
            x, y = Lowess(log_counts[used], span=0.5).compute_curve(roots)
            y = np.maximum(y, 0.01 * roots.mean())  # a trend of zero would give infinite weights
        slopes = np.append(np.diff(y) / np.diff(x), 0)
        segments = np.column_stack([np.append(x[1:], np.inf), y - slopes * x, slopes])
        first = np.searchsorted(x, np.linspace(x[0], x[-1], _BINS + 1), side="right") - 1
        means, effects = np.array(fit.means, order="C"), np.array(fit.slopes, order="C")
        return cls(means, effects, segments, first.astype(np.uint32), float(x[0]), float(x[-1]))

    def fill_weights(self, codes: np.ndarray, z: np.ndarray, log_millions: np.ndarray, out: np.ndarray) -> None:
        """Write the weights of some cells, given their groups, covariates and log2 library sizes in millions."""
        _fill_weights(
            self.means, self.slopes, self.segments, self.first_segment, self.low, self.high, codes, z, log_millions, out
        )


@compile_kernel
def add_multiple(target: np.ndarray, factor: float, values: np.ndarray) -> None:
    """``target += factor * values``, over the length of ``target``."""
    for g in range(len(target)):
        target[g] += factor * values[g]


@compile_kernel
def _fill_weights(
    means: np.ndarray,
    slopes: np.ndarray,
    segments: np.ndarray,
    first_segment: np.ndarray,
    low: float,
    high: float,
    codes: np.ndarray,
    z: np.ndarray,
    log_millions: np.ndarray,
    out: np.ndarray,
) -> None:
    bins_per_unit = _BINS / (high - low) if high > low else 0.0
    for r in range(len(codes)):
        output_row, mean, offset = out[r], means[codes[r]], log_millions[r]
        for g in range(len(output_row)):
            output_row[g] = mean[g] + offset
        for a in range(z.shape[1]):
            if z[r, a] != 0:
                add_multiple(output_row, z[r, a], slopes[a])
        for g in range(len(output_row)):
            x = min(output_row[g], high) if output_row[g] > low else low
            segment = np.uint64(first_segment[np.uint32((x - low) * bins_per_unit)])
            while x > segments[segment, 0]:
                segment += np.uint64(1)
            output_row[g] = segments[segment, 1] + segments[segment, 2] * x
        for g in range(len(output_row)):
            square = output_row[g] * output_row[g]
            output_row[g] = 1 / (square * square)
