"""Transformed cells in memory, on which an iterative solver does its heavy work."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from .._parallel import map_parallel, map_slices, split_range
from . import kernels
from .block import Block
from .matrix import Matrix
from .neighborhoods import compute_neighborhood_moments
from .passes import GeneMoments, compute_gene_moments, index_columns
from .simd import LANES, allocate_table

R = TypeVar("R")

#: A task has about this many entries, which outweighs allocating and adding its partial result.
_MIN_TASK_ENTRIES, _MAX_TASKS = 400_000, 128


class SparseRows:
    """Cells × genes as float32 CSR without stored zeros, whatever the storage that they were read from.

    It takes over the list ``blocks``. They are copied into one only if an operation needs random access to the rows.
    """

    def __init__(self, blocks: list[Block]) -> None:
        self._blocks = blocks
        self.shape = sum(block.n_cells for block in blocks), blocks[0].n_genes

    def _merge_blocks(self) -> Block:
        if len(self._blocks) > 1:
            self._blocks = [Block.stack(self._blocks)]
        return self._blocks[0]

    def _split_into_tasks(self) -> list[list[Block]]:
        """Runs of consecutive blocks with similar numbers of entries. Each block has its ``start`` in these rows."""
        task_entries = max(sum(len(block.data) for block in self._blocks) // _MAX_TASKS, _MIN_TASK_ENTRIES)
        tasks: list[list[Block]] = []
        start, n_entries = 0, task_entries
        for block in self._blocks:
            n_parts = max(len(block.data) // task_entries, 1)
            for rows in split_range(block.n_cells, -(-block.n_cells // n_parts)):
                if n_entries >= task_entries // 2:
                    tasks.append([])
                    n_entries = 0
                part = replace(block if n_parts == 1 else block.slice_rows(rows), start=start + rows.start)
                tasks[-1].append(part)
                n_entries += len(part.data)
            start += block.n_cells
        return tasks

    def _map_blocks(self, function: Callable[[Block], R]) -> list[R]:
        results = map_parallel(lambda task: [function(block) for block in task], self._split_into_tasks())
        return [result for task_results in results for result in task_results]

    def select_genes(self, genes: np.ndarray) -> SparseRows:
        """A copy with only these genes, in their order."""
        column = index_columns(genes, self.shape[1])
        self._merge_blocks()  # so that sums do not depend on the blocks in which the rows were read
        return SparseRows(self._map_blocks(lambda block: block.select_genes(column)))

    def append_rows(self, other: SparseRows) -> SparseRows:
        """These rows and then those of ``other``, sharing their memory."""
        return SparseRows([*self._blocks, *other._blocks])

    def to_dense(self, genes: np.ndarray | None = None) -> np.ndarray:
        """These genes, by default all, as a new dense array."""
        genes = np.arange(self.shape[1]) if genes is None else genes
        column, out = index_columns(genes, self.shape[1]), np.zeros((self.shape[0], len(genes)), np.float32)
        self._map_blocks(lambda block: block.select_genes(column).as_matrix().toarray(out=out[block.rows]))
        return out

    def multiply(self, right: np.ndarray) -> np.ndarray:
        """``rows @ right``, in float32, for a genes × k array."""
        return _join_tables([self._multiply(table) for table in _split_into_tables(right)], right.shape[1])

    def _multiply(self, table: np.ndarray) -> np.ndarray:
        out = allocate_table(self.shape[0], zeroed=False)
        self._map_blocks(lambda block: kernels.multiply_rows(*block.parts, table, out[block.rows]))
        return out

    def multiply_transposed(self, left: np.ndarray) -> np.ndarray:
        """``rows.T @ left``, in float32, for a cells × k array."""
        return _join_tables([self._multiply_transposed(table) for table in _split_into_tables(left)], left.shape[1])

    def _multiply_transposed(self, table: np.ndarray) -> np.ndarray:
        def multiply_task(task: list[Block]) -> np.ndarray:
            out = allocate_table(self.shape[1])
            for block in task:
                kernels.add_transposed_product(*block.parts, table[block.rows], out)
            return out

        total, *others = map_parallel(multiply_task, self._split_into_tasks())

        def add_parts(genes: slice) -> None:
            for part in others:
                total[genes] += part[genes]

        map_slices(add_parts, self.shape[1], 512 if len(others) > 8 else self.shape[1])
        return total

    def compute_moments(self, groups: np.ndarray, n_groups: int) -> GeneMoments:
        """Moments of each gene within ``groups``, given as codes."""
        return compute_gene_moments(Matrix(self._merge_blocks().as_matrix(), "memory", np.float32), groups, n_groups)

    def compute_neighborhood_moments(self, bounds: np.ndarray, members: np.ndarray, groups: np.ndarray) -> GeneMoments:
        """See :func:`compute_neighborhood_moments`."""
        return compute_neighborhood_moments(self._merge_blocks(), bounds, members, groups)

    def compute_outlier_scores(self, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
        """See :func:`score_outliers`."""
        return np.concatenate(self._map_blocks(lambda block: score_outliers(block, mean, std)))


def score_outliers(block: Block, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """For each cell, the sum over genes of ``max(x - x_min - mean - 2 * std, 0) ** 2 / std ** 2``.

    ``x_min`` is the cell's smallest positive value. Genes with ``std == 0`` are left out. The markers of a type with a
    fraction ``p`` of the cells lie about ``p ** -0.5`` standard deviations out, so rarer types score higher.
    """
    out, precision = np.zeros(block.n_cells), np.divide(1, std**2, out=np.zeros(len(std)), where=std > 0)
    kernels.accumulate_outlier_scores(*block.parts, (mean + 2 * std).astype(np.float32), precision, out)
    return out


def _split_into_tables(values: np.ndarray) -> list[np.ndarray]:
    """The columns in groups of ``LANES``, the last padded with zeros."""
    if values.shape[1] == LANES and values.dtype == np.float32 and values.flags.carray and not values.ctypes.data % 64:
        return [values]
    tables = []
    for start in range(0, values.shape[1], LANES):
        columns = values[:, start : start + LANES]
        tables.append(allocate_table(len(values)))
        tables[-1][:, : columns.shape[1]] = columns
    return tables


def _join_tables(tables: list[np.ndarray], n_columns: int) -> np.ndarray:
    return (tables[0] if len(tables) == 1 else np.hstack(tables))[:, :n_columns]
