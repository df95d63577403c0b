"""Consecutive rows of a matrix, in the one form that every kernel reads."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike

from .._parallel import map_parallel
from . import kernels


def _as_read_only(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    # Numba compiles read-only and writable arrays separately; one kind halves the compiling, and guards the input.
    view = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view


@dataclass(frozen=True)
class Block:
    """Rows ``start`` onwards, as CSR without duplicates. A dense block has no ``indices``.

    A kernel takes ``*block.parts`` and serves both kinds with
    ``gene = p - indptr[i] if indices is None else indices[p]``; Numba drops the unused branch. Entries may be zero,
    and the genes of a row may come in any order.
    """

    indptr: np.ndarray
    indices: np.ndarray | None
    data: np.ndarray
    n_genes: int
    start: int = 0

    @classmethod
    def from_array(cls, array: Any, dtype: DTypeLike, rows: slice = slice(None), offset: int = 0) -> Block:
        """Wrap ``rows`` of an array that begins at row ``offset`` of the whole; copies only to change a dtype."""
        first, last, _ = rows.indices(array.shape[0])
        n_genes = array.shape[1]
        if not sp.issparse(array):
            indptr = np.arange(last - first + 1) * n_genes
            data = _as_read_only(np.asarray(array[first:last]), dtype).reshape(-1)
            return cls(_as_read_only(indptr, np.int64), None, data, n_genes, offset + first)
        entries = slice(array.indptr[first], array.indptr[last])
        return cls(
            _as_read_only(array.indptr[first : last + 1] - entries.start, np.int64),
            _as_read_only(array.indices[entries], np.int32).view(
                np.uint32
            ),  # unsigned, so no check for negative indices
            _as_read_only(array.data[entries], dtype),
            n_genes,
            offset + first,
        )

    @property
    def parts(self) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
        """The three arrays, as kernel arguments."""
        return self.indptr, self.indices, self.data

    @property
    def n_cells(self) -> int:
        """The number of rows."""
        return len(self.indptr) - 1

    @property
    def rows(self) -> slice:
        """Where the block lies in the whole matrix."""
        return slice(self.start, self.start + self.n_cells)

    def with_data(self, data: np.ndarray) -> Block:
        """The same pattern of entries, with other values."""
        return replace(self, data=_as_read_only(data, data.dtype))

    def drop_zeros(self) -> Block:
        """A dense block as CSR. Several times faster than SciPy's conversion, which goes through coordinates."""
        entries = np.flatnonzero(self.data != 0)
        indptr = np.searchsorted(entries, self.indptr)
        genes = entries - np.repeat(self.indptr[:-1], np.diff(indptr))
        return Block._from_parts(indptr, genes, self.data[entries], self)

    def slice_rows(self, rows: slice) -> Block:
        """A view of consecutive rows of the block."""
        entries = slice(self.indptr[rows.start], self.indptr[rows.stop])
        indptr = _as_read_only(self.indptr[rows.start : rows.stop + 1] - entries.start, np.int64)
        indices = None if self.indices is None else self.indices[entries]
        return Block(indptr, indices, self.data[entries], self.n_genes, self.start + rows.start)

    def select_genes(self, column: np.ndarray | None = None) -> Block:
        """The non-zero entries as float32 CSR, each gene at its int32 ``column``, or dropped if that is -1."""
        column = np.arange(self.n_genes, dtype=np.int32) if column is None else column
        indptr, capacity = np.zeros(len(self.indptr), np.int64), len(self.data) + 1
        indices, data = np.empty(capacity, np.uint32), np.empty(capacity, np.float32)
        kernels.compress_columns(*self.parts, column, indptr, indices, data)
        arrays = indptr, indices[: indptr[-1]].copy(), data[: indptr[-1]].copy()
        indptr, indices, data = (_as_read_only(array, array.dtype) for array in arrays)
        return Block(indptr, indices, data, int(column.max()) + 1)

    def take(self, rows: np.ndarray) -> Block:
        """A copy of some of the block's rows."""
        lengths = self.indptr[rows + 1] - self.indptr[rows]
        indptr = np.concatenate([[0], np.cumsum(lengths)])
        entries = np.repeat(self.indptr[rows] - indptr[:-1], lengths) + np.arange(indptr[-1])
        return Block._from_parts(
            indptr, None if self.indices is None else self.indices[entries], self.data[entries], self
        )

    @staticmethod
    def stack(blocks: list[Block]) -> Block:
        """The rows of several blocks in one. The list is emptied on the way, so that they are not in memory twice."""
        indptr = np.cumsum(np.concatenate([[0], *(np.diff(block.indptr) for block in blocks)]))
        starts, template = np.cumsum([0, *(len(block.data) for block in blocks)]), blocks[0]
        data = np.empty(indptr[-1], template.data.dtype)
        indices = None if template.indices is None else np.empty(indptr[-1], np.uint32)
        pending = dict(enumerate(blocks))
        blocks.clear()

        def move_block(index: int) -> None:
            block, entries = pending.pop(index), slice(starts[index], starts[index + 1])
            data[entries] = block.data
            if indices is not None:
                indices[entries] = block.indices

        map_parallel(move_block, range(len(pending)))
        return Block._from_parts(indptr, indices, data, template)

    @staticmethod
    def _from_parts(indptr: np.ndarray, indices: np.ndarray | None, data: np.ndarray, like: Block) -> Block:
        indices = None if indices is None else _as_read_only(indices, np.uint32)
        return Block(_as_read_only(indptr, np.int64), indices, _as_read_only(data, data.dtype), like.n_genes)

    def as_matrix(self) -> Any:
        """The block as a NumPy or SciPy array that shares its memory."""
        shape = (self.n_cells, self.n_genes)
        if self.indices is None:
            return self.data.reshape(shape)
        csr = sp.csr_matrix(shape, dtype=self.data.dtype)
        wide = self.indptr[-1] >= 2**31
        csr.data, csr.indptr = self.data, self.indptr.astype(np.int64 if wide else np.int32)
        csr.indices = self.indices.astype(np.int64) if wide else self.indices.view(np.int32)
        return csr

    def array(self) -> Any:
        """The block as a read-only NumPy array, or as a SciPy CSR matrix that may be changed."""
        return self.as_matrix() if self.indices is None else self.as_matrix().copy()

    def toarray(self) -> np.ndarray:
        """The block as a dense array, which may be read-only."""
        return self.as_matrix() if self.indices is None else self.as_matrix().toarray()


@dataclass(frozen=True)
class Transform:
    """What to do to stored values as they are read. Zeros stay zero.

    In order: undo ``log1p`` in base ``unlog``, multiply each cell by ``row_scale``, take ``log1p`` if ``log``,
    multiply by ``factor``, which is one number or one for each cell, and set what is then below ``minimum`` to zero.
    """

    row_scale: np.ndarray | None = None
    log: bool = False
    factor: float | np.ndarray = 1.0
    unlog: float | None = None
    minimum: float | None = None

    def select_rows(self, rows: np.ndarray) -> Transform:
        """The transform for a block that consists of these rows."""
        return replace(
            self,
            row_scale=None if self.row_scale is None else self.row_scale[rows],
            factor=self.factor[rows] if isinstance(self.factor, np.ndarray) else self.factor,
        )

    def __call__(self, block: Block) -> Block:
        """Return the transformed block."""
        data = block.data
        if self.unlog is not None:
            data = data * data.dtype.type(np.log(self.unlog))
            np.expm1(np.minimum(data, 40, out=data), out=data)  # so that even the square is finite
        if self.row_scale is not None and self.log and data.dtype == np.float32:
            values, data = _as_read_only(data, np.float32), np.empty_like(data)
            kernels.scale_and_log(block.indptr, values, self.row_scale[block.rows].astype(np.float32), data)
        else:
            if self.row_scale is not None:
                data = _scale_rows(block, data, self.row_scale)
            if self.log:
                data = np.log1p(data, out=None if data is block.data else data)
        if isinstance(self.factor, np.ndarray):
            data = _scale_rows(block, data, self.factor)
        elif self.factor != 1:
            data = data * data.dtype.type(self.factor)
        if self.minimum is not None:
            data = data * (data >= self.minimum)
        return block if data is block.data else block.with_data(data)


def _scale_rows(block: Block, data: np.ndarray, row_scale: np.ndarray) -> np.ndarray:
    scale = np.repeat(row_scale[block.rows].astype(data.dtype), np.diff(block.indptr))
    return np.multiply(data, scale, out=scale)
