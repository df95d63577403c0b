"""Consecutive rows of a matrix on a device."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from ..._parallel import split_range
from ..block import Transform
from .device import Device


@dataclass(frozen=True)
class Tile:
    """Rows ``start`` onwards as float32 CSR, which may store zeros. Offsets count from the tile's first entry."""

    device: Device
    indptr: torch.Tensor
    indices: torch.Tensor
    data: torch.Tensor
    n_genes: int
    start: int = 0

    @classmethod
    def from_dense(cls, device: Device, values: torch.Tensor, start: int) -> Tile:
        """The non-zero entries of ``values``."""
        n_cells, n_genes = values.shape
        entries = values.reshape(-1).nonzero()[:, 0]
        indptr = torch.searchsorted(entries, torch.arange(n_cells + 1, device=device.name) * n_genes)
        return cls(device, indptr, (entries % n_genes).int(), values.reshape(-1)[entries].float(), n_genes, start)

    @property
    def n_cells(self) -> int:
        """The number of rows."""
        return len(self.indptr) - 1

    @property
    def rows(self) -> slice:
        """Where the tile lies in the whole matrix."""
        return slice(self.start, self.start + self.n_cells)

    def repeat_by_row(self, values: torch.Tensor) -> torch.Tensor:
        """For each entry, the element of ``values`` for its row."""
        return values.repeat_interleave(self.indptr.diff().int(), output_size=len(self.data))

    def reduce_rows(self, values: torch.Tensor, reduction: str, initial: float) -> torch.Tensor:
        """The ``"sum"`` or ``"min"`` over each row of ``values``, which has one element for each entry."""
        return torch.segment_reduce(values, reduction, offsets=self.indptr, initial=initial, unsafe=True)

    def apply_transform(self, transform: Transform) -> Tile:
        """See :class:`Transform`, whose arrays are indexed by :attr:`rows`."""

        def multiply_rows(data: torch.Tensor, factors: np.ndarray) -> torch.Tensor:
            return self.repeat_by_row(self.device.upload_array(factors[self.rows], torch.float32)).mul_(data)

        data = self.data
        if transform.unlog is not None:
            data = (data * math.log(transform.unlog)).clamp_(max=40).expm1_()
        if transform.row_scale is not None:
            data = multiply_rows(data, transform.row_scale)
        if transform.log:
            data = data.log1p()
        if isinstance(transform.factor, np.ndarray):
            data = multiply_rows(data, transform.factor)
        elif transform.factor != 1:
            data = data * float(transform.factor)
        if transform.minimum is not None:
            data = data * (data >= transform.minimum)
        return replace(self, data=data)

    def take_rows(self, rows: np.ndarray) -> Tile:
        """A copy of these rows of the tile."""
        selected = self.device.upload_array(rows, torch.int64)
        first = self.indptr[selected]
        lengths = self.indptr[selected + 1] - first
        indptr = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        entries = (first - indptr[:-1]).repeat_interleave(lengths)
        entries += torch.arange(len(entries), device=self.device.name)
        return replace(self, indptr=indptr, indices=self.indices[entries], data=self.data[entries])

    def select_genes(self, column: torch.Tensor, n_genes: int) -> Tile:
        """A copy in which gene ``j`` is ``column[j]`` of ``n_genes``, or is left out if that is negative."""
        indices = column.index_select(0, self.indices)
        entries = (indices >= 0).nonzero()[:, 0]
        indptr = torch.searchsorted(entries, self.indptr)
        return replace(self, indptr=indptr, indices=indices[entries], data=self.data[entries], n_genes=n_genes)

    def iter_dense(self) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yield slices of :attr:`rows` as dense tensors of at most ``device.dense_entries`` elements."""
        parts = split_range(self.n_cells, max(self.device.dense_entries // max(self.n_genes, 1), 1))
        for part in parts:
            indptr, size = self.indptr[part.start : part.stop + 1], part.stop - part.start
            entries = slice(0, len(self.data)) if len(parts) == 1 else slice(*indptr[[0, -1]].tolist())
            offsets = torch.arange(size, device=self.device.name) * self.n_genes
            positions = offsets.repeat_interleave(indptr.diff(), output_size=entries.stop - entries.start)
            dense = self.data.new_zeros(size * self.n_genes)
            dense[positions.add_(self.indices[entries])] = self.data[entries]
            yield slice(self.start + part.start, self.start + part.stop), dense.view(size, self.n_genes)

    def add_moments(self, groups: np.ndarray, sums: torch.Tensor) -> None:
        """Add to float64 ``sums``: (sum, sum of squares, and if it has three rows, number non-zero) × groups · genes.

        ``groups`` codes all rows of the matrix. Rows coded -1 are left out.
        """
        index, values, codes = self.indices, self.data.double(), groups[self.rows]
        if codes.any():
            row_groups = self.repeat_by_row(self.device.upload_array(codes, torch.int64))
            index, values = row_groups.clamp(min=0) * self.n_genes + index, values * (row_groups >= 0)
        sums[0].index_add_(0, index, values)
        sums[1].index_add_(0, index, values.square())
        if len(sums) == 3:
            sums[2].index_add_(0, index, (values != 0).double())

    def score_outliers(self, mean: np.ndarray, std: np.ndarray) -> torch.Tensor:
        """See :func:`~scanpy_sam._matrix.sparse_rows.score_outliers`."""
        precision = np.divide(1, std**2, out=np.zeros(len(std)), where=std > 0)
        thresholds, weights = (self.device.upload_array(v, torch.float32) for v in (mean + 2 * std, precision))
        minima = self.reduce_rows(self.data.where(self.data > 0, math.inf), "min", math.inf)
        excess = (self.data - self.repeat_by_row(minima)).sub_(thresholds.index_select(0, self.indices))
        excess.clamp_(min=0).square_().mul_(weights.index_select(0, self.indices))
        return self.reduce_rows(excess, "sum", 0).double()
