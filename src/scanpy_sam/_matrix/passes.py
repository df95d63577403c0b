"""The passes that solvers make over a :class:`Matrix`. Each reads it once."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from .._dispatch import device_primitive
from .._parallel import map_slices
from . import kernels
from .block import Block, Transform
from .matrix import Matrix

N_SAMPLE_CELLS = 32


@dataclass(frozen=True)
class Scan:
    """What a checking pass finds. ``sample`` holds the non-zero values of the first few cells."""

    totals: np.ndarray
    maximum: float
    n_nonzero: int
    n_non_finite: int
    n_negative: int
    n_fractional: int
    sample: list[np.ndarray]


def _scan_block(block: Block) -> tuple[np.ndarray, float, tuple[int, ...], list[np.ndarray]]:
    totals = np.empty(block.n_cells)
    counts = kernels.scan_rows(block.indptr, block.data, totals)
    n_sampled = min(block.n_cells, N_SAMPLE_CELLS - block.start)
    rows = (block.data[block.indptr[i] : block.indptr[i + 1]] for i in range(n_sampled))
    return totals, float(block.data.max(initial=0)), counts, [row[row != 0].astype(np.float64) for row in rows]


@device_primitive
def scan_matrix(matrix: Matrix) -> Scan:
    """Sum each cell, and count the values that decide units and errors."""
    totals, maxima, counts, samples = zip(*matrix.map(_scan_block, label="Checking"), strict=True)
    nonzero, non_finite, negative, fractional = map(int, np.sum(counts, axis=0))
    sample = [row for rows in samples for row in rows]
    return Scan(np.concatenate(totals), max(maxima), nonzero, non_finite, negative, fractional, sample)


@dataclass(frozen=True)
class GeneMoments:
    """Per group and gene: the mean, the sum of squares about it, and the number of non-zero cells."""

    sizes: np.ndarray
    mean: np.ndarray
    squares: np.ndarray
    detected: np.ndarray

    def pool_groups(self) -> GeneMoments:
        """The moments of all groups together, as one group."""
        size = self.sizes.sum()
        mean = self.sizes @ self.mean / max(size, 1)
        squares = self.squares.sum(axis=0) + self.sizes @ (self.mean - mean) ** 2
        return GeneMoments(np.array([size]), mean[None], squares[None], self.detected.sum(axis=0)[None])

    def select_genes(self, genes: np.ndarray) -> GeneMoments:
        """The moments of these genes."""
        return GeneMoments(self.sizes, self.mean[:, genes], self.squares[:, genes], self.detected[:, genes])

    @property
    def within(self) -> np.ndarray:
        """Each gene's variance about the means of the groups (divided by n)."""
        return self.squares.sum(axis=0) / max(self.sizes.sum(), 1)

    @classmethod
    def from_sums(cls, sizes: np.ndarray, sums: np.ndarray) -> GeneMoments:
        """From groups × genes × (sum, sum of squares, number non-zero)."""
        mean = sums[..., 0] / np.maximum(sizes, 1)[:, None]
        squares = sums[..., 1] - sums[..., 0] * mean
        # What is left of a constant gene is the rounding of a float64 sum, which must not pass for variance.
        squares[squares <= sums[..., 1] * 1e-12] = 0
        return cls(sizes, mean, squares, sums[..., 2].astype(np.int64))


def sum_block_moments(codes: np.ndarray, blocks: list[Block]) -> tuple[np.ndarray, np.ndarray]:
    """The groups among the rows' ``codes``, and blocks × those groups × genes × (sum, squares, number non-zero)."""
    present = np.unique(codes[codes >= 0])
    local = np.where(codes < 0, -1, np.searchsorted(present, codes))
    sums = np.zeros((len(blocks), len(present), blocks[0].n_genes, 3))
    for block, out in zip(blocks, sums, strict=True):
        kernels.add_moments(*block.parts, local, out)
    return present, sums


def _sum_group_moments(groups: np.ndarray, unlog: float | None, block: Block) -> tuple[np.ndarray, np.ndarray]:
    return sum_block_moments(groups[block.rows], [block] if unlog is None else [block, Transform(unlog=unlog)(block)])


def _compute_moments(
    matrix: Matrix, groups: np.ndarray | None, n_groups: int | None, unlog: float | None
) -> list[GeneMoments]:
    codes = np.zeros(matrix.shape[0], np.int64) if groups is None else np.asarray(groups, np.int64)
    sizes = np.bincount(codes[codes >= 0], minlength=n_groups or 1)
    sums = np.zeros((1 if unlog is None else 2, len(sizes), matrix.shape[1], 3))
    for present, part in matrix.map(partial(_sum_group_moments, codes, unlog), label="Gene moments"):
        sums[:, present] += part
    return [GeneMoments.from_sums(sizes, scale) for scale in sums]


@device_primitive
def compute_gene_moments(matrix: Matrix, groups: np.ndarray | None = None, n_groups: int | None = None) -> GeneMoments:
    """Moments of each gene within ``groups``, given as codes; cells coded -1 are left out."""
    return _compute_moments(matrix, groups, n_groups, None)[0]


def compute_log_and_linear_moments(matrix: Matrix, base: float, groups: np.ndarray | None = None) -> list[GeneMoments]:
    """:func:`compute_gene_moments` of logarithms in ``base``, and of the values that they are the logarithms of."""
    return _compute_moments(matrix, groups, None, base)


def index_columns(genes: np.ndarray, n_genes: int) -> np.ndarray:
    """For each gene, its index in ``genes``, or -1."""
    column = np.full(n_genes, -1, np.int32)
    column[genes] = np.arange(len(genes))
    return column


def select_block_rows(rows: np.ndarray, block: Block) -> np.ndarray:
    """Those of the ascending ``rows`` that lie in ``block``, as indices into it."""
    first, last = np.searchsorted(rows, (block.rows.start, block.rows.stop))
    return rows[first:last] - block.start


def gather_rows(block: Block, column: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
    """Rows of one block as a dense array, with the genes ordered by :func:`index_columns`."""
    selection = np.arange(block.n_cells) if rows is None else rows
    out = np.empty((len(selection), column.max() + 1), block.data.dtype)
    map_slices(
        lambda part: kernels.gather_columns(*block.parts, selection[part], column, out[part]), len(selection), 512
    )
    return out


def _gather_block(rows: np.ndarray, column: np.ndarray, block: Block) -> np.ndarray:
    return gather_rows(block, column, select_block_rows(rows, block))


def _as_indices(selection: np.ndarray | slice | None, n: int) -> np.ndarray:
    return np.arange(n) if selection is None else np.arange(n)[selection]


def load_dense(
    matrix: Matrix, rows: np.ndarray | slice | None = None, genes: np.ndarray | slice | None = None
) -> np.ndarray:
    """Chosen cells and genes as a new dense array. Each choice is a mask, a slice, or positions without repeats."""
    cells, kept = _as_indices(rows, matrix.shape[0]), _as_indices(genes, matrix.shape[1])
    order = np.argsort(cells, kind="stable")
    out, done = np.empty((len(cells), len(kept)), matrix.dtype), 0
    for part in matrix.map(partial(_gather_block, cells[order], index_columns(kept, matrix.shape[1]))):
        out[order[done : done + len(part)]] = part
        done += len(part)
    return out


def _take_block_rows(rows: np.ndarray, block: Block) -> Block:
    return block.take(select_block_rows(rows, block))


def load_rows(matrix: Matrix, rows: np.ndarray | None = None) -> Block:
    """Chosen cells (ascending positions) as one transformed block in memory. All cells as stored cost no copy."""
    if rows is not None:
        return Block.stack(list(matrix.map(partial(_take_block_rows, rows), label="Reading")))
    if matrix.storage == "memory":
        return matrix.transform(Block.from_array(matrix.stored, matrix.dtype))
    return load_rows(matrix, np.arange(matrix.shape[0]))


def _multiply_block(right: np.ndarray, block: Block) -> np.ndarray:
    return block.as_matrix() @ right


@device_primitive
def multiply_right(matrix: Matrix, right: np.ndarray) -> np.ndarray:
    """``X @ right``, for a genes × k array."""
    return np.concatenate(list(matrix.map(partial(_multiply_block, np.ascontiguousarray(right, matrix.dtype)))))


def _multiply_transposed_block(left: np.ndarray, block: Block) -> np.ndarray:
    return np.asarray(left[block.rows].T @ block.as_matrix(), np.float64).T  # for BLAS, the faster way round


def multiply_transposed(matrix: Matrix, left: np.ndarray) -> np.ndarray:
    """``X.T @ left``, for a cells × k array."""
    return matrix.sum(partial(_multiply_transposed_block, np.ascontiguousarray(left, matrix.dtype)))
