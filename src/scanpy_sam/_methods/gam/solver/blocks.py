"""Reading the non-zero entries of a matrix a few genes at a time, and summing them over a design's pools of cells."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from ...._matrix import Block, Matrix, compute_gene_moments, index_columns
from ...._parallel import compile_kernel, imap_parallel, show_progress
from .design import ENTRIES_PER_BLOCK, Design, choose_block_size

R = TypeVar("R")

_ENTRIES_PER_PASS = 2**25
#: Integer counts below this are listed once for each gene, however often they occur.
_MAX_TABULATED_COUNT = 4096


class Entries(NamedTuple):
    """The non-zero entries of some genes, one gene after another."""

    indptr: np.ndarray
    cells: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class GeneSummary:
    """For every gene of a matrix: its mean over the cells in the model, and its number of entries in all cells."""

    mean: np.ndarray
    n_entries: np.ndarray

    @classmethod
    def from_matrix(cls, matrix: Matrix, used: np.ndarray) -> GeneSummary:
        """Make one pass."""
        moments = compute_gene_moments(matrix, used.astype(np.int64), 2)
        return cls(moments.mean[1], moments.detected.sum(axis=0))


@dataclass(frozen=True)
class Pooled:
    """All that the likelihoods need of some genes."""

    #: Genes × pools: the sum of the cells' values, and their sum of squares about the pool's mean.
    sums: np.ndarray
    scatter: np.ndarray
    #: The number of cells that are not zero, and of those above the gene's lowest value.
    detected: np.ndarray
    n_above_minimum: np.ndarray
    #: Genes × 2: each gene's range of rows in ``value_counts``, which holds a non-zero value and how often it occurs.
    bounds: np.ndarray
    value_counts: np.ndarray

    @classmethod
    def from_entries(cls, entries: Entries, design: Design) -> Pooled:
        """Leave out the cells that have no pool, and sum the others."""
        shape = (len(entries.indptr) - 1, len(design.count))
        sums, scatter = np.zeros(shape), np.zeros(shape)
        numbers, value_counts = np.empty((shape[0], 4), np.int64), np.empty((len(entries.values), 2))
        _accumulate_pools(
            *entries,
            design.pool,
            design.count,
            design.n_cells,
            np.full(_MAX_TABULATED_COUNT, -1),
            sums,
            scatter,
            numbers,
            value_counts,
        )
        return cls(sums, scatter, numbers[:, 0], numbers[:, 1], numbers[:, 2:].copy(), value_counts)

    def select_genes(self, gene_mask: np.ndarray) -> Pooled:
        """Return the rows in ``gene_mask``."""
        if gene_mask.all():
            return self
        return replace(self, **{name: rows[gene_mask] for name, rows in vars(self).items() if name != "value_counts"})


def map_genes(
    function: Callable[[Entries, np.ndarray], R],
    matrix: Matrix,
    genes: np.ndarray,
    gene_summary: GeneSummary,
    n_pools: int,
    label: str,
) -> list[R]:
    """Call ``function(entries, gene_indices)`` on blocks of ``genes``, on the threads."""
    loads = np.maximum(gene_summary.n_entries[genes], ENTRIES_PER_BLOCK // choose_block_size(n_pools))
    blocks = _partition_by_load(loads, ENTRIES_PER_BLOCK)

    def process_block(parts: list[Entries], first: int, block: slice) -> R:
        return function(_concatenate_entries(parts, slice(block.start - first, block.stop - first + 1)), genes[block])

    def iter_results() -> Iterator[R]:
        for batch in _partition_by_load(
            np.array([gene_summary.n_entries[genes[block]].sum() for block in blocks]), _ENTRIES_PER_PASS
        ):
            first, last = blocks[batch.start].start, blocks[batch.stop - 1].stop
            read = partial(_transpose_block, index_columns(genes[first:last], matrix.shape[1]))
            yield from imap_parallel(partial(process_block, list(matrix.map(read)), first), blocks[batch])

    return list(show_progress(iter_results(), label, total=len(blocks)))


def _partition_by_load(loads: np.ndarray, limit: int) -> list[slice]:
    """Partition indices into slices of near-equal load, each about ``limit`` at most."""
    before, total = np.cumsum(loads) - loads, max(loads.sum(), 1)
    starts = np.unique(before * -(-total // limit) // total, return_index=True)[1]
    return list(map(slice, starts, [*starts[1:], len(loads)]))


def _transpose_block(column: np.ndarray, block: Block) -> Entries:
    """Count each gene's entries, then scatter them. Index 0 of ``ends`` is for genes without a ``column``."""
    ends = np.zeros(column.max() + 2, np.int32)
    _scatter_entries(*block.parts, column, ends, 0, np.empty(0, np.uint32), np.empty(0, block.data.dtype))
    indptr = np.cumsum(ends, dtype=np.int32)
    cells, values = np.empty(indptr[-1], np.uint32), np.empty(indptr[-1], block.data.dtype)
    _scatter_entries(*block.parts, column, np.roll(indptr, 1), block.start, cells, values)
    return Entries(indptr, cells, values)


def _concatenate_entries(parts: list[Entries], bounds: slice) -> Entries:
    """The genes within ``bounds`` of ``indptr``, from parts that hold consecutive cells."""
    indptr = np.sum([part.indptr[bounds] for part in parts], axis=0)
    indptr -= indptr[0]
    cells, values = np.empty(indptr[-1], np.uint32), np.empty(indptr[-1], parts[0].values.dtype)
    filled = indptr.copy()
    for part in parts:
        _append_entries(part.indptr[bounds], part.cells, part.values, filled, cells, values)
    return Entries(indptr, cells, values)


@compile_kernel
def _append_entries(
    indptr: np.ndarray,
    cells: np.ndarray,
    values: np.ndarray,
    filled: np.ndarray,
    all_cells: np.ndarray,
    all_values: np.ndarray,
) -> None:
    for g in range(len(indptr) - 1):
        source, target, count = np.uint64(indptr[g]), np.uint64(filled[g]), indptr[g + 1] - indptr[g]
        for p in range(np.uint64(count)):
            all_cells[target + p], all_values[target + p] = cells[source + p], values[source + p]
        filled[g] += count


@compile_kernel
def _scatter_entries(
    indptr: np.ndarray,
    indices: np.ndarray | None,
    data: np.ndarray,
    column: np.ndarray,
    ends: np.ndarray,
    start: int,
    cells: np.ndarray,
    values: np.ndarray,
) -> None:
    """Advance each gene's end by its non-zero entries, and write them there unless ``cells`` is empty."""
    for i in range(len(indptr) - 1):
        first = np.uint64(indptr[i])
        for p in range(first, np.uint64(indptr[i + 1])):
            gene = p - first if indices is None else indices[p]
            row, present = np.uint32(column[gene] + 1), data[p] != 0
            if row:
                index = np.uint32(ends[row])
                ends[row] = index + present
                if len(cells) and present:
                    values[index], cells[index] = data[p], start + i


@compile_kernel(fastmath=True)
def _accumulate_pools(
    indptr: np.ndarray,
    cells: np.ndarray,
    values: np.ndarray,
    pool: np.ndarray,
    count: np.ndarray,
    n_cells: int,
    row_of: np.ndarray,
    sums: np.ndarray,
    scatter: np.ndarray,
    numbers: np.ndarray,
    value_counts: np.ndarray,
) -> None:
    """Fill the arrays of :class:`Pooled`; ``numbers`` takes ``detected``, ``n_above_minimum`` and ``bounds``.

    ``row_of`` starts at -1, and caches the row of ``value_counts`` for each small integer.
    """
    n_rows = 0
    for g in range(len(sums)):
        total, squares, first_row = sums[g], scatter[g], n_rows
        detected, lowest, ties = 0, np.inf, 0
        for p in range(np.uint64(indptr[g]), np.uint64(indptr[g + 1])):
            j, value = pool[cells[p]], np.float64(values[p])
            if j < 0:
                continue
            total[j] += value
            squares[j] += value * value
            detected += 1
            if value < lowest:
                lowest, ties = value, 0
            ties += value == lowest
            # Counts that were recovered from float32 logarithms are integers up to rounding.
            is_integer = 0 < value < len(row_of) - 1 and abs(value - np.rint(value)) < 1e-5 * value
            integer_value = int(value + 0.5) if is_integer else 0
            if integer_value and row_of[integer_value] >= first_row:
                value_counts[row_of[integer_value], 1] += 1
            else:
                value_counts[n_rows, 0], value_counts[n_rows, 1], row_of[integer_value] = value, 1, n_rows
                n_rows += 1
        for j in range(len(count)):
            squares[j] = max(squares[j] - total[j] * total[j] / count[j], 0)
        n_above_minimum = detected if detected < n_cells and lowest > 0 else n_cells - ties
        numbers[g, 0], numbers[g, 1], numbers[g, 2], numbers[g, 3] = detected, n_above_minimum, first_row, n_rows
