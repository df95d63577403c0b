"""From what is stored to rows that the kernels can trust."""

from __future__ import annotations

from pathlib import Path
from traceback import walk_tb
from typing import Any

import numpy as np
import scipy.sparse as sp

from .._parallel import compile_kernel, map_slices

#: What h5py, zarr and their codecs raise for a damaged file.
READ_ERRORS = (OSError, RuntimeError, ValueError, KeyError, EOFError)
_STORAGE_MODULES = {"h5py", "zarr", "numcodecs", "sparse_dataset.py", "lazy_methods.py"}


def _has_canonical_format(csr: Any) -> bool:
    """SciPy's ``has_canonical_format``, on all threads for a large matrix."""

    def is_ascending(rows: slice) -> bool:
        indptr = csr.indptr[rows.start : rows.stop + 1]
        indices, ascends = csr.indices[indptr[0] : indptr[-1]], np.ones(indptr[-1] - indptr[0] + 1, bool)
        np.greater(indices[1:], indices[:-1], out=ascends[1:-1])
        ascends[indptr - indptr[0]] = True
        return bool(ascends.all())

    if csr.nnz < 2**22 or (np.diff(csr.indptr) < 0).any():
        return bool(csr.has_canonical_format)
    return all(map_slices(is_ascending, csr.shape[0], 2**21 * csr.shape[0] // csr.nnz))


def to_canonical(array: Any) -> Any:
    """An in-memory array as NumPy, or as CSR with each entry stored once. The input is not changed."""
    if not sp.issparse(array):
        return np.asarray(array)
    csr = array.tocsr()
    if not _has_canonical_format(csr):
        csr = csr.copy() if csr is array else csr
        csr.sum_duplicates()
    return csr


@compile_kernel
def _check_rows(indptr: np.ndarray, indices: np.ndarray, n_genes: int) -> tuple[bool, bool, bool]:
    """Whether any index is out of range, any row has only index 0, and any row is unsorted or has repeats."""
    out_of_range = all_zero = unsorted = False
    for i in range(len(indptr) - 1):
        genes = indices[indptr[i] : indptr[i + 1]]
        any_gene = False
        for p in range(len(genes)):
            out_of_range |= (genes[p] < 0) | (genes[p] >= n_genes)
            any_gene |= genes[p] != 0
        later = genes[1:]
        for p in range(len(later)):
            unsorted |= later[p] <= genes[p]
        all_zero |= len(genes) > 10 and not any_gene
    return out_of_range, all_zero, unsorted


def validate_rows(chunk: Any) -> Any:
    """:func:`to_canonical`, for rows from a file. A damaged file can give wrong numbers without an error of its own."""
    if not sp.issparse(chunk) or chunk.format != "csr":
        return to_canonical(chunk)
    if (np.diff(chunk.indptr) < 0).any() or not chunk.indptr[-1] <= len(chunk.data) == len(chunk.indices):
        raise OSError("its sparse offsets are out of order")
    out_of_range, all_zero, unsorted = _check_rows(chunk.indptr, chunk.indices, chunk.shape[1])
    if out_of_range:
        raise OSError("its sparse indices are out of range")
    if all_zero:  # zarr reads a missing chunk as zeros
        raise OSError("all gene indices of a cell are zero, as when part of a file is missing")
    return to_canonical(chunk) if unsorted else chunk


def is_storage_error(error: BaseException) -> bool:
    """Whether ``error`` was raised while a file was read, and not by the user's own computation on it."""
    paths = [Path(frame.f_code.co_filename) for frame, _ in walk_tb(error.__traceback__)]
    return any(path == Path(__file__) or _STORAGE_MODULES & {*path.parts[-5:]} for path in paths)


def build_read_error(what: str, error: BaseException) -> OSError:
    """The error for stored rows that cannot be read."""
    return OSError(
        f"{what} could not be read; the file may be truncated, damaged or closed. ({type(error).__name__}: {error})"
    )
