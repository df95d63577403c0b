"""A cells × genes matrix that is read one block of rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, TypeVar

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike

from .._dispatch import has_device
from .._parallel import imap_parallel, show_progress, split_range
from .block import Block, Transform
from .cupy_rows import CupyRows
from .stored import READ_ERRORS, build_read_error, to_canonical, validate_rows

R = TypeVar("R")

#: A block has this many cells, within these bounds on its entries; fewer if that gives all threads work.
_BLOCK_CELLS, _BLOCK_ENTRIES = 1024, (2**21, 2**25)


@dataclass(frozen=True)
class Matrix:
    """Stored values, and how to read them: as which ``dtype``, and through which ``transform``.

    Build one with :meth:`from_array`, and change how it is read with :func:`dataclasses.replace`.
    """

    stored: Any
    storage: Literal["memory", "backed", "dask"]
    dtype: DTypeLike = np.float64
    transform: Transform = field(default_factory=Transform)

    @classmethod
    def from_array(cls, array: Any, dtype: DTypeLike = np.float64) -> Matrix:
        """Wrap a NumPy, SciPy, Dask or on-disk matrix."""
        if isinstance(array, np.ndarray) or sp.issparse(array):
            return cls(to_canonical(array), "memory", dtype)
        library = type(array).__module__.partition(".")[0]
        if library in {"cupy", "cupyx"}:
            if has_device():
                return cls(CupyRows(array), "backed", dtype)
            raise ValueError(
                "A CuPy matrix is read only with device='cuda', by tl.sam, pp.highly_variable_genes and tl.project. "
                "For other calls, move it to the host first: `adata.X = adata.X.get()`."
            )
        if library == "dask":
            from .dask_blocks import split_by_rows

            return cls(split_by_rows(array), "dask", dtype)
        if getattr(array, "format", "csr") != "csr":
            raise ValueError(
                "A backed matrix must be dense or CSR, since it is read by cells; this one is CSC. "
                "Load it with `adata.to_memory()`, or save it again after `adata.X = adata.X.tocsr()`."
            )
        return cls(array, "backed", dtype)

    @property
    def shape(self) -> tuple[int, int]:
        """Cells and genes."""
        return int(self.stored.shape[0]), int(self.stored.shape[1])

    @property
    def is_sparse(self) -> bool:
        """Whether blocks come with ``indices``."""
        return hasattr(self.stored._meta if self.storage == "dask" else self.stored, "format")

    def with_transform(self, transform: Transform) -> Matrix:
        """The same stored values, read through another transform."""
        return replace(self, transform=transform)

    def map(self, function: Callable[[Block], R], *, label: str | None = None) -> Iterator[R]:
        """Make one pass: yield ``function(block)`` for each block of rows, in order.

        On a Dask cluster the function runs in another process, so it returns its result and changes nothing else.
        """
        n_cells, n_genes = self.shape
        # Bounds depend on the shape alone, so that sums come out the same for any storage and thread count.
        min_rows, max_rows = (entries // max(n_genes, 1) for entries in _BLOCK_ENTRIES)
        size = max(16, min(max_rows, max(min_rows, _BLOCK_CELLS), max(128, n_cells // 8 + 1)))
        apply = partial(_apply_to_block, function, self.dtype, self.transform)
        bounds = split_range(n_cells, size)
        if self.storage == "dask":
            from .dask_blocks import map_rows

            return map_rows(self.stored, apply, size, label)
        if self.storage == "memory":
            results = imap_parallel(lambda rows: apply(self.stored, rows, 0), bounds)
        else:
            results = imap_parallel(lambda rows: apply(self._read_rows(rows), slice(None), rows.start), bounds)
        return iter(show_progress(results, label, total=len(bounds))) if label else results

    def sum(self, function: Callable[[Block], Any], *, label: str | None = None) -> Any:
        """Make one pass, and add up the arrays that ``function`` returns."""
        results = self.map(function, label=label)
        total = np.array(next(results))
        for result in results:
            total += result
        return total

    def read_rows(self, rows: np.ndarray) -> Block:
        """These rows of a matrix in memory, transformed."""
        return self.transform.select_rows(rows)(Block.from_array(self.stored[rows], self.dtype))

    def _read_rows(self, rows: slice) -> Any:
        try:
            return validate_rows(self.stored[rows])
        except READ_ERRORS as error:
            raise build_read_error(f"Cells {rows.start:,} to {rows.stop - 1:,}", error) from error


def _apply_to_block(
    function: Callable[[Block], R], dtype: DTypeLike, transform: Transform, array: Any, rows: slice, offset: int
) -> R:
    return function(transform(Block.from_array(array, dtype, rows, offset)))
