"""The passes of :mod:`..passes` and :mod:`..loading`, which document them, on a device."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from ..._dispatch import Implementations
from .. import loading, passes
from ..block import Transform
from ..matrix import Matrix
from .device import Device, download_array
from .reader import TileReader
from .rows import DeviceRows, allocate_sums, compute_tile_moments, multiply_tiles, to_moments
from .tile import Tile


def _scan_matrix(reader: TileReader, matrix: Matrix) -> passes.Scan:
    totals, statistics, sample = [], [], []
    for tile in reader.iter_tiles(matrix):
        data = tile.data
        totals.append(tile.reduce_rows(data.double(), "sum", 0))
        if len(data):
            flags = data, ~data.isfinite(), data < 0, data.frac()
            statistics.append(torch.stack([data.max().double(), *(flag.count_nonzero().double() for flag in flags)]))
        if (n_sampled := min(passes.N_SAMPLE_CELLS - tile.start, tile.n_cells)) > 0:
            bounds = download_array(tile.indptr[: n_sampled + 1])
            rows = np.split(download_array(data[: bounds[-1]]), bounds[1:-1])
            sample += [row[row != 0].astype(np.float64) for row in rows]
    table = np.array([np.zeros(5), *map(download_array, statistics)])
    nonzero, non_finite, negative, fractional = map(int, table[:, 1:].sum(axis=0))
    maximum = float(table[:, 0].max())
    return passes.Scan(download_array(torch.cat(totals)), maximum, nonzero, non_finite, negative, fractional, sample)


def _compute_gene_moments(
    reader: TileReader, matrix: Matrix, groups: np.ndarray | None = None, n_groups: int | None = None
) -> passes.GeneMoments:
    codes = np.zeros(matrix.shape[0], np.int64) if groups is None else np.asarray(groups, np.int64)
    return compute_tile_moments(reader.device, reader.iter_tiles(matrix), matrix.shape[1], codes, n_groups or 1)


def _multiply_right(reader: TileReader, matrix: Matrix, right: np.ndarray) -> np.ndarray:
    genes = np.flatnonzero(right.any(axis=1))
    return _project_cells(reader, matrix, genes, right[genes])


def _summarize_matrix(
    reader: TileReader, matrix: Matrix, base: float, groups: np.ndarray, rows: np.ndarray
) -> loading.MatrixSummary:
    sizes, subsample = np.bincount(groups), []
    log_sums, linear_sums = (allocate_sums(reader.device, 3, len(sizes), matrix.shape[1]) for _ in range(2))
    for tile in reader.iter_tiles(matrix):
        tile.add_moments(groups, log_sums)
        tile.apply_transform(Transform(unlog=base)).add_moments(groups, linear_sums[:2])
        first, last = np.searchsorted(rows, [tile.rows.start, tile.rows.stop])
        subsample.append(tile.take_rows(rows[first:last] - tile.start))
    linear_sums[2] = log_sums[2]
    values: Any = DeviceRows(subsample)
    return loading.MatrixSummary(to_moments(sizes, log_sums), to_moments(sizes, linear_sums), values)


def _load_sparse_rows(reader: TileReader, matrix: Matrix, rows: np.ndarray) -> DeviceRows:
    return DeviceRows(list(reader.iter_tiles(matrix, rows)))


def _load_outliers(
    reader: TileReader, matrix: Matrix, mean: np.ndarray, std: np.ndarray, thresholds: np.ndarray
) -> tuple[np.ndarray, DeviceRows]:
    scores, outliers = [], []
    for tile in reader.iter_tiles(matrix):
        scores.append(download_array(tile.score_outliers(mean, std)))
        outliers.append(tile.take_rows(np.flatnonzero(scores[-1] > thresholds[tile.rows])))
    return np.concatenate(scores), DeviceRows(outliers)


def _iter_genes(reader: TileReader, matrix: Matrix, genes: np.ndarray, rows: np.ndarray | None) -> Iterator[Tile]:
    column = reader.device.upload_array(passes.index_columns(genes, matrix.shape[1]))
    return (tile.select_genes(column, len(genes)) for tile in reader.iter_tiles(matrix, rows))


def _load_sparse_genes(
    reader: TileReader, matrix: Matrix, genes: np.ndarray, rows: np.ndarray | None = None
) -> DeviceRows:
    return DeviceRows(list(_iter_genes(reader, matrix, genes, rows)))


def _project_cells(reader: TileReader, matrix: Matrix, genes: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    return multiply_tiles(reader.device, _iter_genes(reader, matrix, genes, None), matrix.shape[0], loadings)


def bind_passes(device: Device) -> Implementations:
    """Map each pass on the host to its implementation on ``device``."""
    implementations: Implementations = {
        passes.scan_matrix: _scan_matrix,
        passes.compute_gene_moments: _compute_gene_moments,
        passes.multiply_right: _multiply_right,
        loading.summarize_matrix: _summarize_matrix,
        loading.load_sparse_rows: _load_sparse_rows,
        loading.load_outliers: _load_outliers,
        loading.load_sparse_genes: _load_sparse_genes,
        loading.project_cells: _project_cells,
    }
    reader = TileReader(device)
    return {primitive: partial(function, reader) for primitive, function in implementations.items()}
