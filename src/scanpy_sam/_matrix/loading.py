"""Passes that bring part of a :class:`Matrix` into memory as :class:`SparseRows`, or project it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from .._dispatch import device_primitive
from .._parallel import imap_parallel, map_slices, split_range
from .block import Block
from .matrix import Matrix
from .passes import GeneMoments, index_columns, select_block_rows, sum_block_moments
from .sparse_rows import SparseRows, score_outliers

_TASK_CELLS = 512


@dataclass(frozen=True)
class MatrixSummary:
    """Moments of all cells within groups, of the logarithms and on the linear scale, and a subsample of the cells."""

    log_moments: GeneMoments
    linear_moments: GeneMoments
    subsample: SparseRows


def _sum_moments(codes: np.ndarray, base: float, block: Block) -> tuple[np.ndarray, np.ndarray]:
    # NumPy vectorises exp, and not expm1. The cap keeps squares finite.
    linear = block.data * np.float32(np.log(base))
    np.exp(np.minimum(linear, 40, out=linear), out=linear)
    linear -= 1
    return sum_block_moments(codes, [block, block.with_data(linear)])


def _summarize_block(
    groups: np.ndarray, base: float, rows: np.ndarray | None, block: Block
) -> tuple[np.ndarray, np.ndarray, Block | None]:
    return *_sum_moments(groups[block.rows], base, block), None if rows is None else _compress_block(None, rows, block)


@device_primitive
def summarize_matrix(matrix: Matrix, base: float, groups: np.ndarray, rows: np.ndarray) -> MatrixSummary:
    """In one pass over float32 logarithms in ``base``: moments within ``groups``, and the ascending ``rows``."""
    sizes, in_memory = np.bincount(groups), matrix.storage == "memory"
    # Reading a few rows of a matrix in memory again is faster than copying them out of the blocks.
    kept_rows = None if in_memory and len(rows) < len(groups) else rows
    results: Iterator[tuple[np.ndarray, np.ndarray, Block | None]]
    if in_memory and np.count_nonzero(np.diff(groups)) > 2 * len(sizes):
        # A block needs one array of sums for each of its groups, so interleaved groups are read one after another.
        order = np.argsort(groups, kind="stable")
        results = imap_parallel(
            lambda part: (*_sum_moments(groups[order[part]], base, matrix.read_rows(order[part])), None),
            split_range(len(order), _TASK_CELLS),
        )
    else:
        results = matrix.map(partial(_summarize_block, groups, base, kept_rows), label="Gene moments")
    sums = np.zeros((2, len(sizes), matrix.shape[1], 3))
    blocks: list[Block] = []
    for present, block_sums, block in results:
        for index, group in enumerate(present):
            sums[:, group] += block_sums[:, index]
        if block is not None:
            blocks.append(block)
    subsample = SparseRows(blocks) if blocks else load_sparse_rows(matrix, rows)
    return MatrixSummary(GeneMoments.from_sums(sizes, sums[0]), GeneMoments.from_sums(sizes, sums[1]), subsample)


@device_primitive
def load_sparse_rows(matrix: Matrix, rows: np.ndarray) -> SparseRows:
    """All genes of the ascending ``rows``. Of a matrix in memory, only those rows are read."""
    if matrix.storage != "memory":
        return load_sparse_genes(matrix, np.arange(matrix.shape[1]), rows)
    blocks = map_slices(lambda part: matrix.read_rows(rows[part]).select_genes(), len(rows), _TASK_CELLS // 2)
    return SparseRows(blocks)


def _find_block_outliers(
    mean: np.ndarray, std: np.ndarray, thresholds: np.ndarray, block: Block
) -> tuple[np.ndarray, Block]:
    scores = score_outliers(block, mean, std)
    return scores, block.take(np.flatnonzero(scores > thresholds[block.rows])).select_genes()


@device_primitive
def load_outliers(
    matrix: Matrix, mean: np.ndarray, std: np.ndarray, thresholds: np.ndarray
) -> tuple[np.ndarray, SparseRows]:
    """In one pass: every cell's :func:`score_outliers`, and all genes of the cells that exceed their ``thresholds``."""
    function = partial(_find_block_outliers, mean, std, thresholds)
    scores, blocks = map(list, zip(*matrix.map(function, label="Finding rare cells"), strict=True))
    return np.concatenate(scores), SparseRows(blocks)


def _compress_block(column: np.ndarray | None, rows: np.ndarray | None, block: Block) -> Block:
    if rows is not None and len(selected := select_block_rows(rows, block)) < block.n_cells:
        block = block.take(selected)
    return block.select_genes(column)


@device_primitive
def load_sparse_genes(matrix: Matrix, genes: np.ndarray, rows: np.ndarray | None = None) -> SparseRows:
    """In one pass: these ``genes`` of the ascending ``rows``, by default of all."""
    function = partial(_compress_block, index_columns(genes, matrix.shape[1]), rows)
    return SparseRows(list(matrix.map(function, label="Reading genes")))


def _project_block(column: np.ndarray, loadings: np.ndarray, block: Block) -> tuple[slice, np.ndarray]:
    return block.rows, SparseRows([block.select_genes(column)]).multiply(loadings)


@device_primitive
def project_cells(matrix: Matrix, genes: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """``matrix[:, genes] @ loadings``, in float32 and in one pass."""
    out = np.empty((matrix.shape[0], loadings.shape[1]), np.float32)
    function = partial(_project_block, index_columns(genes, matrix.shape[1]), loadings.astype(np.float32))
    for rows, product in matrix.map(function, label="Projecting"):
        out[rows] = product
    return out
