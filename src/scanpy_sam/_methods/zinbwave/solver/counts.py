"""The counts of a fit: held sparse, and expanded one tile at a time."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike

from ...._matrix import Block, Matrix
from ...._parallel import compile_kernel

Selection = slice | np.ndarray


@compile_kernel
def _fill_tile(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, cells: np.ndarray, first_gene: int, out: np.ndarray
) -> None:
    for row in range(len(cells)):
        low, high = indptr[cells[row]], indptr[cells[row] + 1]
        stop = high
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if indices[middle] < first_gene else (low, middle)
        for entry in range(np.uint64(low), np.uint64(stop)):
            column = np.int64(indices[entry]) - first_gene
            if column >= out.shape[1]:
                break
            out[row, np.uint64(column)] = data[entry]


@dataclass(frozen=True)
class SparseCounts:
    """Positive counts as sorted CSR. ``counts[rows, columns]`` is a dense float32 tile."""

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray
    #: For each gene, the number of cells that detect it.
    n_detected: np.ndarray
    #: Whether the rows are genes.
    is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""
        n_cells, n_genes = len(self.indptr) - 1, len(self.n_detected)
        return (n_genes, n_cells) if self.is_transposed else (n_cells, n_genes)

    @property
    def T(self) -> SparseCounts:
        """The transpose, without a copy."""
        return replace(self, is_transposed=not self.is_transposed)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Selection | tuple[Selection, Selection]) -> np.ndarray:
        """Return a tile. Slices have step 1, and an array of genes is ascending."""
        cells, genes = (key if isinstance(key, tuple) else (key, slice(None)))[:: -1 if self.is_transposed else 1]
        cells = np.arange(*cells.indices(len(self.indptr) - 1)) if isinstance(cells, slice) else cells
        first, stop = genes.indices(len(self.n_detected))[:2] if isinstance(genes, slice) else (genes[0], genes[-1] + 1)
        tile = np.zeros((len(cells), stop - first), np.float32)
        _fill_tile(self.indptr, self.indices, self.data, cells, int(first), tile)
        tile = tile if isinstance(genes, slice) else tile.take(genes - first, axis=1)
        return tile.T if self.is_transposed else tile


def _scan_block(gene_mask: np.ndarray, block: Block) -> tuple[np.ndarray, np.ndarray]:
    is_positive = block.with_data((block.data > 0).astype(np.float32)).as_matrix()
    has_counts = is_positive @ gene_mask.astype(np.float32) > 0
    return has_counts, (has_counts.astype(np.float32) @ is_positive).astype(np.int64)


def find_informative(matrix: Matrix, gene_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask of cells with a count in ``gene_mask``, and for each gene how many of them detect it."""
    masks, n_detected = [], np.zeros(matrix.shape[1], np.int64)
    for has_counts, block_detected in matrix.map(partial(_scan_block, gene_mask)):
        masks.append(has_counts)
        n_detected += block_detected
    return np.concatenate(masks), n_detected


def _select_block(cell_mask: np.ndarray, genes: np.ndarray, block: Block) -> sp.csr_matrix:
    rows = (block.drop_zeros() if block.indices is None else block).as_matrix()
    part = rows[np.flatnonzero(cell_mask[block.rows])][:, genes]
    part.eliminate_zeros()
    part.sort_indices()
    return part


def load_counts(
    matrix: Matrix, cell_mask: np.ndarray, genes: np.ndarray, n_detected: np.ndarray, dtype: DTypeLike
) -> SparseCounts:
    """Read some cells and genes as ``dtype``, given the result of :func:`find_informative`."""
    n_entries, lengths, start = n_detected[genes].sum(), [np.zeros(1, np.int64)], 0
    indices, data = np.empty(n_entries, np.uint16 if len(genes) <= 2**16 else np.uint32), np.empty(n_entries, dtype)
    for part in matrix.map(partial(_select_block, cell_mask, genes), label="Reading"):
        entries = slice(start, start := start + part.nnz)
        indices[entries], data[entries] = part.indices, part.data
        lengths.append(np.diff(part.indptr))
    return SparseCounts(np.cumsum(np.concatenate(lengths)), indices, data, n_detected[genes])
