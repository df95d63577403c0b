"""A stored matrix with a function applied to its rows, in the same kind of storage."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp

from .stored import to_canonical, validate_rows

RowFunction = Callable[[Any], Any]


class DerivedRows:
    """A matrix on disk, whose rows pass through ``function`` as they are read."""

    def __init__(self, stored: Any, function: RowFunction, n_genes: int) -> None:
        self.stored, self._function, self.shape = stored, function, (stored.shape[0], n_genes)
        self.dtype = function(_create_empty_row(stored)).dtype
        if hasattr(stored, "format"):
            self.format = stored.format

    def __getitem__(self, rows: slice) -> Any:
        return self._function(validate_rows(self.stored[rows]))


def _create_empty_row(stored: Any) -> Any:
    row = np.zeros((1, stored.shape[1]), stored.dtype)
    return sp.csr_matrix(row) if hasattr(getattr(stored, "_meta", stored), "format") else row


def derive_array(stored: Any, function: RowFunction, n_genes: int) -> Any:
    """Apply ``function``, which maps NumPy or CSR rows to new ones with ``n_genes`` columns, to ``Matrix.stored``."""
    if isinstance(stored, np.ndarray) or sp.issparse(stored):
        return function(stored)
    if not hasattr(stored, "map_blocks"):
        return DerivedRows(stored, function, n_genes)
    meta = function(_create_empty_row(stored))[:0, :0]
    chunks = (stored.chunks[0], (n_genes,))
    return stored.map_blocks(lambda rows: function(validate_rows(rows)), chunks=chunks, meta=meta, dtype=meta.dtype)


def select_columns(columns: np.ndarray, rows: Any) -> Any:
    """Those ``columns`` of ``rows``."""
    return to_canonical(rows[:, columns])


def zero_columns(keep: np.ndarray, rows: Any) -> Any:
    """``rows`` with zeros in the columns where ``keep`` is false."""
    if not sp.issparse(rows):
        return np.where(keep, rows, rows.dtype.type(0))
    result = rows.copy()
    result.data[~keep[result.indices]] = 0
    result.eliminate_zeros()
    return result


def undo_log1p(base: float, to_whole: bool, rows: Any) -> Any:
    """The values whose ``log1p`` in ``base`` are ``rows``, in float32; with ``to_whole``, rounded."""
    values = np.multiply(rows.data if sp.issparse(rows) else rows, np.log(base), dtype=np.float32)
    np.expm1(values, out=values)
    if to_whole:
        np.rint(values, out=values)
    return sp.csr_matrix((values, rows.indices, rows.indptr), shape=rows.shape) if sp.issparse(rows) else values
