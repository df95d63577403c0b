"""Full-quantile normalisation that treats ties equally and leaves zeros alone.

Ranks are counted down from a cell's largest value, so its zeros never need to be visited.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ...._matrix import Block, Matrix, Transform
from ...._parallel import compile_kernel

_TABLE_SIZE = 4096


@compile_kernel
def _sort_small_counts(indptr: np.ndarray, data: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Sort each row's small counts into ``ordered`` by counting them; return where its unsorted rest begins."""
    histogram, unsorted_starts = np.zeros(_TABLE_SIZE, np.int64), np.empty(len(indptr) - 1, np.int64)
    for row in range(len(unsorted_starts)):
        start, stop, largest = indptr[row], indptr[row + 1], 0
        unsorted_starts[row] = stop
        for index in range(start, stop):
            value = data[index]
            if value >= _TABLE_SIZE:
                unsorted_starts[row] -= 1
                ordered[unsorted_starts[row]] = value
            elif value == int(value):
                histogram[int(value)] += 1
                largest = max(largest, int(value))
            else:
                unsorted_starts[row] = start
                break
        index = start
        for count in range(largest + 1):
            for _ in range(histogram[count]):
                ordered[index] = count
                index += 1
            histogram[count] = 0
        if unsorted_starts[row] == start:
            for index in range(start, stop):
                ordered[index] = data[index]
    return unsorted_starts


def _sort_rows(block: Block) -> np.ndarray:
    ordered = np.empty(len(block.data))
    for start, stop in zip(_sort_small_counts(block.indptr, block.data, ordered), block.indptr[1:], strict=True):
        ordered[start:stop].sort()
    return ordered


def _sum_by_rank(block: Block) -> np.ndarray:
    """The sums of the cells' largest values, second largest and so on; last, the number of cells with any."""
    ordered, sums = _sort_rows(block), np.zeros(block.n_genes + 1)
    for start, stop in zip(block.indptr[:-1], block.indptr[1:], strict=True):
        sums[: stop - start] += ordered[start:stop][::-1]
        sums[-1] += stop > start and ordered[stop - 1] > 0
    return sums


@compile_kernel
def _match_quantiles(indptr: np.ndarray, data: np.ndarray, ordered: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Replace each positive value by ``target`` at its average rank."""
    out, levels, matched, table = (
        np.zeros(len(data)),
        np.empty(len(target)),
        np.empty(len(target)),
        np.empty(_TABLE_SIZE),
    )
    for row in range(len(indptr) - 1):
        start, stop = indptr[row], indptr[row + 1]
        n, top = 0, stop - 1
        while top >= start and ordered[top] > 0:
            value, bottom = ordered[top], top
            while bottom > start and ordered[bottom - 1] == value:
                bottom -= 1
            twice_rank = 2 * (stop - 1) - top - bottom
            levels[n], matched[n] = value, (target[twice_rank // 2] + target[(twice_rank + 1) // 2]) / 2
            if value < _TABLE_SIZE and value == int(value):  # most counts are small, and need no search
                table[int(value)] = matched[n]
            n, top = n + 1, bottom - 1
        for index in range(start, stop):
            value = data[index]
            if value <= 0:
                continue
            if value < _TABLE_SIZE and value == int(value):
                out[index] = table[int(value)]
                continue
            low, high = 0, n - 1
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if levels[middle] > value else (low, middle)
            out[index] = matched[low]
    return out


@dataclass(frozen=True)
class MatchQuantiles(Transform):
    """Give every cell the distribution ``target``, largest value first, before the base transform."""

    target: np.ndarray = field(kw_only=True)

    def __call__(self, block: Block) -> Block:
        """Return the transformed block."""
        return super().__call__(
            block.with_data(_match_quantiles(block.indptr, block.data, _sort_rows(block), self.target))
        )


def compute_mean_quantiles(counts: Matrix) -> np.ndarray:
    """The mean of the sorted cells, largest value first. Empty cells take no part."""
    sums = counts.sum(_sum_by_rank, label="Quantiles")
    return sums[:-1] / max(sums[-1], 1)
