"""Transformed cells on a device, with the methods of :class:`~scanpy_sam._matrix.SparseRows`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch

from ..._parallel import split_range
from ..passes import GeneMoments, index_columns
from .device import Device, download_array
from .tile import Tile


def allocate_sums(device: Device, n_statistics: int, n_groups: int, n_genes: int) -> torch.Tensor:
    """Zeros for :meth:`Tile.add_moments`."""
    return torch.zeros(n_statistics, n_groups * n_genes, dtype=torch.float64, device=device.name)


def to_moments(sizes: np.ndarray, sums: torch.Tensor) -> GeneMoments:
    """The moments of groups of these ``sizes``, from all three rows of ``sums``."""
    return GeneMoments.from_sums(sizes, download_array(sums).reshape(3, len(sizes), -1).transpose(1, 2, 0))


def compute_tile_moments(
    device: Device, tiles: Iterable[Tile], n_genes: int, groups: np.ndarray, n_groups: int
) -> GeneMoments:
    """Moments of each gene within ``groups``, given as codes; cells coded -1 are left out."""
    sizes = np.bincount(groups[groups >= 0], minlength=n_groups)
    sums = allocate_sums(device, 3, len(sizes), n_genes)
    for tile in tiles:
        tile.add_moments(groups, sums)
    return to_moments(sizes, sums)


def multiply_tiles(device: Device, tiles: Iterable[Tile], n_cells: int, right: np.ndarray) -> np.ndarray:
    """The float32 product of the tiles' ``n_cells`` rows with a genes × k array."""
    factor, out = device.upload_array(right, torch.float32), np.empty((n_cells, right.shape[1]), np.float32)
    for tile in tiles:
        for rows, dense in tile.iter_dense():
            torch.from_numpy(out[rows]).copy_(dense @ factor)
    return out


class DeviceRows:
    """The rows of ``tiles``, one after another. Arguments and results are NumPy arrays."""

    def __init__(self, tiles: list[Tile]) -> None:
        starts = np.cumsum([0, *(tile.n_cells for tile in tiles)]).tolist()
        self._tiles = [replace(tile, start=start) for tile, start in zip(tiles, starts, strict=False)]
        self._device, self.shape = tiles[0].device, (starts[-1], tiles[0].n_genes)

    def select_genes(self, genes: np.ndarray) -> DeviceRows:
        """A copy with only these genes, in their order."""
        column = self._device.upload_array(index_columns(genes, self.shape[1]))
        return DeviceRows([tile.select_genes(column, len(genes)) for tile in self._tiles])

    def append_rows(self, other: DeviceRows) -> DeviceRows:
        """These rows and then those of ``other``."""
        return DeviceRows([*self._tiles, *other._tiles])

    def _densify_genes(self, genes: np.ndarray | None) -> torch.Tensor:
        tiles = (self if genes is None else self.select_genes(genes))._tiles
        return torch.cat([dense for tile in tiles for _, dense in tile.iter_dense()])

    def to_dense(self, genes: np.ndarray | None = None) -> np.ndarray:
        """These genes, by default all, as a new dense array."""
        return download_array(self._densify_genes(genes))

    def multiply(self, right: np.ndarray) -> np.ndarray:
        """``rows @ right``, in float32, for a genes × k array."""
        return multiply_tiles(self._device, self._tiles, self.shape[0], right)

    def multiply_transposed(self, left: np.ndarray) -> np.ndarray:
        """``rows.T @ left``, in float32, for a cells × k array."""
        factor = self._device.upload_array(left, torch.float32)
        total = factor.new_zeros(self.shape[1], left.shape[1])
        for tile in self._tiles:
            for rows, dense in tile.iter_dense():
                total.addmm_(dense.T, factor[rows])
        return download_array(total)

    def compute_moments(self, groups: np.ndarray, n_groups: int) -> GeneMoments:
        """Moments of each gene within ``groups``, given as codes."""
        return compute_tile_moments(self._device, self._tiles, self.shape[1], groups, n_groups)

    def compute_neighborhood_moments(self, bounds: np.ndarray, members: np.ndarray, groups: np.ndarray) -> GeneMoments:
        """See :func:`~scanpy_sam._matrix.compute_neighborhood_moments`."""
        (n_cells, n_genes), sizes = self.shape, np.bincount(groups)
        offsets, cells, codes = (self._device.upload_array(v, torch.int64) for v in (bounds[:-1], members, groups))
        sums = allocate_sums(self._device, 3, len(sizes), n_genes).view(3, len(sizes), n_genes)
        for genes in split_range(n_genes, self._device.dense_entries // max(n_cells, len(groups))):
            dense = self._densify_genes(None if genes == slice(0, n_genes) else np.arange(n_genes)[genes])
            means = torch.nn.functional.embedding_bag(cells, dense, offsets, mode="mean").double()
            sums[0, :, genes].index_add_(0, codes, means)
            sums[1, :, genes].index_add_(0, codes, means.square_())
        return to_moments(sizes, sums)

    def compute_outlier_scores(self, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
        """See :func:`~scanpy_sam._matrix.sparse_rows.score_outliers`."""
        return download_array(torch.cat([tile.score_outliers(mean, std) for tile in self._tiles]))
