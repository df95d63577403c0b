"""Order statistics without sorting: a histogram leaves only a few values to search."""

from __future__ import annotations

import math

import numpy as np

from .._parallel import compile_kernel

_MAX_BINS = 1024


@compile_kernel
def _partition_range(values: np.ndarray, left: int, right: int, k: int) -> None:
    """Reorder ``values[left : right + 1]`` so that index ``k`` holds its sorted value (quickselect)."""
    while left < right:
        pivot = values[k]
        i, j = left, right
        while i <= j:
            while values[i] < pivot:
                i += 1
            while values[j] > pivot:
                j -= 1
            if i <= j:
                values[i], values[j] = values[j], values[i]
                i += 1
                j -= 1
        if j < k:
            left = i
        if k < i:
            right = j


@compile_kernel
def select_order_statistics(values: np.ndarray, ranks: np.ndarray, out: np.ndarray) -> None:
    """Set ``out`` to ``sorted(values)[ranks]``, for finite values and non-decreasing ranks."""
    n = len(values)
    n_bins = min(_MAX_BINS, n // 2 + 1)
    low = high = values[0]
    for i in range(0, n, 16):  # the end bins take whatever lies outside this range
        low, high = min(low, values[i]), max(high, values[i])
    scale = (n_bins - 1) / max(high - low, 1e-100)
    bins, sizes = np.empty(n, np.uint32), np.zeros(n_bins, np.uint32)
    for i in range(n):
        bins[i] = np.int32(min(max((values[i] - low) * scale, 0.0), n_bins - 1.0))
    for i in range(n):
        sizes[bins[i]] += 1
    is_selected_bin, indices = np.zeros(n_bins, np.uint8), np.empty(len(ranks), np.int64)
    current = below = skipped = 0
    for r in range(len(ranks)):
        while below + sizes[current] <= ranks[r]:
            below += sizes[current]
            skipped += 0 if is_selected_bin[current] else sizes[current]
            current += 1
        is_selected_bin[current], indices[r] = 1, ranks[r] - skipped
    candidates, count = np.empty(n + 1), np.uint64(0)
    for i in range(n):
        candidates[count] = values[i]
        count += is_selected_bin[bins[i]]
    for r in range(len(ranks)):
        _partition_range(candidates, indices[r - 1] if r else 0, np.int64(count) - 1, indices[r])
        out[r] = candidates[indices[r]]


@compile_kernel
def compute_row_quantiles(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """``np.quantile(values, levels, axis=1).T`` for ascending levels at least 0.01 apart."""
    positions = np.empty(len(levels))
    ranks, order_statistics = np.empty(2 * len(levels), np.int64), np.empty(2 * len(levels))
    for k in range(len(levels)):
        positions[k] = levels[k] * (values.shape[1] - 1)
        ranks[2 * k], ranks[2 * k + 1] = math.floor(positions[k]), math.ceil(positions[k])
    out = np.empty((len(values), len(levels)))
    # With few values, adjacent levels have the same ranks, which would not be ascending.
    step = len(levels) if values.shape[1] > 100 else 1
    for row in range(len(values)):
        for first in range(0, 2 * len(levels), 2 * step):
            select_order_statistics(
                values[row], ranks[first : first + 2 * step], order_statistics[first : first + 2 * step]
            )
        for k in range(len(levels)):
            out[row, k] = order_statistics[2 * k] + (positions[k] - ranks[2 * k]) * (
                order_statistics[2 * k + 1] - order_statistics[2 * k]
            )
    return out


def compute_midrank_quantiles(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """The mid-rank of each of ``values`` in ``reference``, from 0 to 1."""
    reference = np.sort(reference)
    return (np.searchsorted(reference, values) + np.searchsorted(reference, values, "right")) / (2 * len(reference))
