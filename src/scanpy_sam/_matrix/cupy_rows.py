"""CuPy matrices, as rapids-singlecell leaves them in an AnnData."""

from __future__ import annotations

from typing import Any


class CupyRows:
    """A dense or CSR CuPy ``array``. Device passes read it in place; indexing copies rows to the host, like a file."""

    def __init__(self, array: Any) -> None:
        if hasattr(array, "tocsr"):
            array, self.format = array.tocsr(), "csr"
            if not array.has_canonical_format:
                array = array.copy()
                array.sum_duplicates()
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, rows: slice) -> Any:
        return self.array[rows].get()
