"""Per-cell order statistics and trimmed means, on the parts of a :class:`Block`."""

from __future__ import annotations

import math

import numpy as np

from .._parallel import compile_kernel
from .order_statistics import select_order_statistics

_TABLE_SIZE = 512


@compile_kernel
def _find_untrimmed_range(values: np.ndarray, fraction: float) -> tuple[float, float]:
    """The closed range of values left after trimming ``fraction`` of the average ranks from each end."""
    n, ranks, ends = len(values), np.empty(2, np.int64), np.empty(2)
    cut = int(n * fraction)
    ranks[0], ranks[1] = cut, n - 1 - cut
    select_order_statistics(values, ranks, ends)
    low, high = ends[0], ends[1]
    # Twice the average rank of each boundary value, minus one.
    low_rank = high_rank = np.int64(0)
    for i in range(n):
        low_rank += np.int64(values[i] < low) + np.int64(values[i] <= low)
        high_rank += np.int64(values[i] < high) + np.int64(values[i] <= high)
    if low_rank < 2 * cut + 1:
        low = np.nextafter(low, np.inf)
    if high_rank > 2 * (n - cut) - 1:
        high = np.nextafter(high, -np.inf)
    return low, high


@compile_kernel
def compute_trimmed_log_ratios(
    indptr: np.ndarray,
    indices: np.ndarray | None,
    data: np.ndarray,
    totals: np.ndarray,
    profile: np.ndarray,
    depth: float,
) -> np.ndarray:
    """Each row's weighted, doubly trimmed mean log2 ratio to the reference ``profile``, whose total is ``depth``.

    Ratios are rounded exactly as in edgeR, since rounding decides which of them tie at a trimming boundary.
    """
    width = len(profile)
    reference = np.zeros((width, 3))  # a gene's fraction of the profile, its log2, and the variance of that
    for j in range(width):
        if profile[j] > 0:
            reference[j, 0] = profile[j] / depth
            reference[j, 1] = math.log2(reference[j, 0])
            reference[j, 2] = (1 - reference[j, 0]) / profile[j]
    ratio, level, weight, work = np.empty(width + 1), np.empty(width + 1), np.empty(width + 1), np.empty(width + 1)
    genes = np.empty(width + 1, np.uint32)
    out, logs = np.zeros(len(totals)), np.zeros(_TABLE_SIZE)
    for row in range(len(totals)):
        total, n = totals[row], np.int64(0)
        first = np.uint64(indptr[row])
        for index in range(first, np.uint64(indptr[row + 1])):
            gene = np.uint32(index - first if indices is None else indices[index])
            work[np.uint64(n)], genes[np.uint64(n)] = data[index], gene
            n += (data[index] > 0) & (profile[gene] > 0)
        if n == 0:
            continue
        for small_count in range(1, _TABLE_SIZE):
            logs[small_count] = math.log2(small_count / total)
        for i in range(n):
            count, gene = work[i], genes[i]
            fraction = count / total
            ratio[i] = math.log2(fraction / reference[gene, 0])
            table_index = np.uint32(min(count, _TABLE_SIZE - 1.0))
            level[i] = (logs[table_index] if table_index == count else math.log2(fraction)) + reference[gene, 1]
            weight[i] = count / (1 - fraction + count * reference[gene, 2])
        ratio_low, ratio_high = _find_untrimmed_range(ratio[:n], 0.3)
        level_low, level_high = _find_untrimmed_range(level[:n], 0.05)
        weighted = weights = 0.0
        for i in range(n):
            kept = (
                (ratio[i] >= ratio_low) & (ratio[i] <= ratio_high) & (level[i] >= level_low) & (level[i] <= level_high)
            )
            weighted += kept * weight[i] * ratio[i]
            weights += kept * weight[i]
        if 0 < weights < np.inf:
            out[row] = weighted / weights
    return out


@compile_kernel
def compute_upper_quartiles(indptr: np.ndarray, data: np.ndarray, n_genes: int) -> np.ndarray:
    """Each row's upper quartile among ``n_genes`` values: its positive entries, and zeros for the rest."""
    values, ranks, order_statistics = np.empty(n_genes + 1), np.empty(2, np.int64), np.empty(2)
    position = 0.75 * (n_genes - 1)
    below, above = math.floor(position), math.ceil(position)
    out = np.zeros(len(indptr) - 1)
    for row in range(len(out)):
        n = np.uint64(0)
        for index in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            values[n] = data[index]
            n += np.uint64(data[index] > 0)
        zeros = n_genes - np.int64(n)
        if above >= zeros:
            ranks[0], ranks[1] = below - zeros if below >= zeros else 0, above - zeros
            select_order_statistics(values[:n], ranks, order_statistics)
            low = order_statistics[0] if below >= zeros else 0.0
            out[row] = low + (position - below) * (order_statistics[1] - low)
    return out


@compile_kernel(fastmath=True)
def compute_margins(
    indptr: np.ndarray, indices: np.ndarray | None, data: np.ndarray, n_genes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the row totals, and a (2, n_genes) array of column totals and counts of positive entries."""
    totals, genes = np.zeros(len(indptr) - 1), np.zeros((2, n_genes))
    sums, detected = genes[0], genes[1]
    for row in range(len(totals)):
        values, total = data[indptr[row] : indptr[row + 1]], 0.0
        for index in range(len(values)):
            gene = index if indices is None else indices[indptr[row] + index]
            total += values[index]
            sums[gene] += values[index]
            detected[gene] += values[index] > 0
        totals[row] = total
    return totals, genes
