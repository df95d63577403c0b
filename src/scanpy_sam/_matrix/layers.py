"""Changing how a matrix is stored. Layers are in single precision."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from .._parallel import map_slices
from .block import Block
from .matrix import Matrix

#: So many entries fit the processor's cache.
CACHED_ENTRIES = 2**18


def select_native_dtype(matrix: Matrix) -> Matrix:
    """For kernels that compute in double precision whatever they read: single-precision values need no copy."""
    return replace(matrix, dtype=np.float32 if matrix.stored.dtype == np.float32 else np.float64)


def compress_if_sparse(matrix: Matrix, n_nonzero: int) -> Matrix:
    """Convert a dense in-memory matrix with at most 25% non-zero entries to CSR, for repeated passes."""
    if matrix.is_sparse or n_nonzero > np.prod(matrix.shape) / 4:
        return matrix
    stored = select_native_dtype(Matrix.from_array(matrix.stored))
    return replace(
        matrix, stored=Block.stack(_map_cached_blocks(stored, Block.drop_zeros, matrix.shape[1])).as_matrix()
    )


def _map_cached_blocks(matrix: Matrix, function: Callable[[Block], Any], row_entries: int) -> list[Any]:
    """:meth:`Matrix.map` for a matrix in memory, in blocks so small that they stay in the cache."""

    def process_rows(rows: slice) -> Any:
        return function(matrix.transform(Block.from_array(matrix.stored, matrix.dtype, rows)))

    return map_slices(process_rows, matrix.shape[0], max(16, CACHED_ENTRIES // row_entries))


def build_dense_layer(matrix: Matrix, change: Callable[[np.ndarray, slice], np.ndarray] | None = None) -> np.ndarray:
    """An in-memory matrix as a dense array, after ``change(values, rows)`` has been applied to each few rows."""
    out = np.empty(matrix.shape, np.float32)

    def fill_block(block: Block) -> None:
        out[block.rows] = block.toarray() if change is None else change(block.toarray(), block.rows)

    _map_cached_blocks(matrix, fill_block, matrix.shape[1])
    return out


def build_layer(matrix: Matrix) -> Any:
    """An in-memory matrix whose transform keeps zeros: CSR if it is sparse, else dense."""
    if not matrix.is_sparse:
        return build_dense_layer(matrix)
    stored, indptr = matrix.stored, matrix.stored.indptr
    data, indices = np.empty(indptr[-1], np.float32), np.empty(indptr[-1], stored.indices.dtype)

    def fill_block(block: Block) -> None:
        entries = slice(indptr[block.rows.start], indptr[block.rows.stop])
        data[entries], indices[entries] = block.data, stored.indices[entries]

    _map_cached_blocks(matrix, fill_block, len(data) // matrix.shape[0] + 1)
    return sparse.csr_matrix((data, indices, indptr.copy()), shape=matrix.shape)
