"""The counts behind normalized values, and a transform of them whose mean does not depend on sequencing depth.

The mean of ``log1p`` of normalized counts increases with depth, because shallow cells are noisier and the logarithm is
concave. If a count ``x`` is thinned binomially with probability ``p``, the expected harmonic number of the result is

    T(x, p) = sum((1 - (1 - p) ** j) / j for j in 1..x),

which grows as ``p * x`` for small counts and as ``log(p * x)`` for large ones. With ``p`` inversely proportional to a
cell's depth, T has the same mean at every depth: ``Ein(rate)`` for Poisson counts whose thinned mean is ``rate``.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from scipy.special import exp1

from ..._matrix import Block, Matrix, Transform
from ..._parallel import compile_kernel
from ..arithmetic import divide_or_zero
from .lookup import LookupTable

#: The series converges for p < 2, so T stays unbiased in cells that are somewhat shallower than the common depth.
MAX_PROBABILITY = 1.9
#: Values count as scaled integers if this fraction of the cells agrees within this tolerance, in counts.
_MIN_INTEGER_FRACTION, _INTEGER_TOLERANCE = 0.9, 0.02
_MAX_TABLE_SIZE = 2**16
#: T of 2**32 counts is below this.
_MAX_MEAN = 24.0


@dataclass(frozen=True)
class NormalizedValues:
    """A ``stored`` matrix, with the transforms that read it as normalized ``linear`` values and as their ``logs``.

    ``count_units`` is the linear value of one count in each cell (0 in an empty cell), or ``None`` unless the values
    are scaled integers.
    """

    stored: Matrix
    linear: Transform
    logs: Transform
    log_base: float
    count_units: np.ndarray | None

    @classmethod
    def from_logs(cls, logs: Matrix, log_base: float, *, is_integer: bool) -> NormalizedValues:
        """``logs`` yields ``log1p`` in ``log_base``. Unless it stores integer counts, this takes one pass."""
        transform = logs.transform
        linear = replace(transform, log=False, factor=1.0) if transform.log else Transform(unlog=log_base)
        stored = replace(logs, dtype=np.float32, transform=Transform())
        if is_integer and transform.log:
            return cls(stored, linear, transform, log_base, linear.row_scale)
        units, are_multiples = infer_count_units(stored, linear)
        return cls(stored, linear, transform, log_base, units if are_multiples else None)

    def compute_thinning_probabilities(self, is_included: np.ndarray) -> np.ndarray:
        """The probability that thins each cell to the depth of the shallowest included cells.

        A cell beyond ``MAX_PROBABILITY`` shifts a mean by under one standard deviation, so ``sqrt(n_cells) / 10`` of
        them may be ignored. A few nearly empty cells then do not set the scale.
        """
        assert self.count_units is not None
        units = np.sort(self.count_units[is_included & (self.count_units > 0)])[::-1]
        return self.count_units / (units[int(np.sqrt(len(units)) / 10)] if len(units) else 1.0)


def infer_count_units(stored: Matrix, linear: Transform) -> tuple[np.ndarray, bool]:
    """The ``linear`` value of one count in each cell of a float32 matrix, and whether values are multiples of it.

    It is the greatest common divisor of the cell's two smallest values, if nearly all cells have one; otherwise the
    smallest value. It is 0 in an empty cell.
    """
    first, second = np.concatenate(list(stored.map(partial(_read_smallest_values, linear), label="Checking"))).T
    has_two = second > first
    if (first < 0).any() or not has_two.any():
        return first, False
    units = np.where(has_two, np.minimum(first, second - first), first)
    multiples = second[has_two] / units[has_two]
    is_integer = (np.abs(multiples - multiples.round()) < _INTEGER_TOLERANCE) & (multiples < 1 / _INTEGER_TOLERANCE)
    if is_integer.mean() < _MIN_INTEGER_FRACTION:
        return first, False
    # The smallest value is the more precise estimate of the unit.
    return first / np.maximum(np.round(first / np.maximum(units, 1e-300)), 1), True


def _read_smallest_values(linear: Transform, block: Block) -> np.ndarray:
    smallest = np.zeros((block.n_cells, 2))
    _find_two_smallest(block.indptr, block.data, smallest)
    return linear(Block.from_array(smallest, np.float64, offset=block.start)).toarray()


@compile_kernel
def _find_two_smallest(indptr: np.ndarray, data: np.ndarray, out: np.ndarray) -> None:
    """Write each row's two smallest distinct non-zero values, as far as it has them; -1 if it has a negative one."""
    # Positive floats are ordered as their bits, and integer minima vectorize. Subtraction wraps smaller values around.
    bits, sign_bit = data.view(np.uint32), np.uint32(2**31)
    result = np.zeros(1, np.uint32)
    for row in range(len(out)):
        values, lower_bound = bits[indptr[row] : indptr[row + 1]], np.uint32(1)
        largest = np.uint32(0)
        for p in range(len(values)):
            largest = max(largest, values[p])
        if largest > sign_bit:
            out[row, 0] = -1.0
            continue
        for column in range(2):
            distance = np.uint32(2**32 - 1)
            for p in range(len(values)):
                distance = min(distance, np.uint32(values[p] - lower_bound))
            if distance + lower_bound >= sign_bit:
                break
            result[0] = distance + lower_bound
            out[row, column], lower_bound = result.view(np.float32)[0], np.uint32(result[0] + 1)


def transform_counts(linear: Block, count_units: np.ndarray, probabilities: np.ndarray) -> Block:
    """``T(x, p)`` of a block of linear values. The other arguments have one entry for each cell of the matrix."""
    out = np.empty(len(linear.data), np.float32)
    _fill_harmonic(linear.indptr, linear.data, count_units[linear.rows], probabilities[linear.rows], out)
    return linear.with_data(out)


@compile_kernel
def _fill_harmonic(
    indptr: np.ndarray, data: np.ndarray, units: np.ndarray, probabilities: np.ndarray, out: np.ndarray
) -> None:
    table = np.zeros(_MAX_TABLE_SIZE)
    for row in range(len(units)):
        probability = min(probabilities[row], MAX_PROBABILITY)
        scale = probabilities[row] / (probability * units[row]) if units[row] > 0 else 0.0
        last, power = np.uint64(0), 1.0  # the table is filled on demand, up to index `last`
        for p in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            count = np.uint64(np.int64(data[p] * scale + 0.5))
            if count > last:
                while last < count and last < _MAX_TABLE_SIZE - 1 and (abs(power) > 1e-8 or last < 256):
                    power = power * (1 - probability) if abs(power) > 1e-30 else 0.0
                    table[last + np.uint64(1)] = table[last] + (1 - power) / (last + 1)
                    last += np.uint64(1)
                if count > last:
                    out[p] = table[last] + np.log((count + 0.5) / (last + 0.5))
                    continue
            out[p] = table[count]


@cache
def _tabulate_inverse_ein() -> tuple[LookupTable, LookupTable]:
    """As functions of the mean of T: the rate, and the squared derivative of Ein times the rate."""
    rates, means = np.geomspace(1e-4, 1e12, 20_000), np.linspace(0, _MAX_MEAN, 2**13)
    rates = np.interp(means, np.r_[0, exp1(rates) + np.log(rates) + np.euler_gamma], np.r_[0, rates])
    return LookupTable(0, _MAX_MEAN, rates), LookupTable(0, _MAX_MEAN, divide_or_zero(np.expm1(-rates) ** 2, rates))


def compute_thinned_rates(means: np.ndarray) -> np.ndarray:
    """The inverse of Ein: the Poisson rate, at the common depth, at which T has these ``means``."""
    return _tabulate_inverse_ein()[0](means)


def compute_poisson_variance(means: np.ndarray) -> np.ndarray:
    """The sampling variance of T at these ``means``, divided by the thinning probability (delta method)."""
    return _tabulate_inverse_ein()[1](means)


def estimate_count_units(means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """For each group (row) of linear values, the value of one count: the median Fano factor of mid-range genes.

    A group without a variance gets the median of the others.
    """
    average = means.mean(axis=0)
    low, high = np.quantile(average[average > 0], [0.4, 0.8]) if (average > 0).any() else (0, 0)
    is_usable = (average >= low) & (average <= high) & (means > 0) & (variances > 0)
    units = np.array(
        [np.median(v[use] / m[use]) if use.any() else 0 for m, v, use in zip(means, variances, is_usable, strict=True)]
    )
    return np.where(units > 0, units, np.median(units[units > 0]) if units.any() else 1.0)
