"""Reading any :class:`Matrix` as tiles on a device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from ..._parallel import split_range
from ..block import Block, Transform
from ..cupy_rows import CupyRows
from ..matrix import Matrix
from .device import Device, download_array
from .tile import Tile


class TileReader:
    """For the length of one call, keeps the matrices that fit on the device. Others are uploaded in every pass."""

    def __init__(self, device: Device) -> None:
        self.device, self._free_bytes = device, device.cache_bytes
        #: By the ``id`` of each stored matrix: that matrix, so that its ``id`` is not reused, and its tiles.
        self._cache: dict[int, tuple[Any, list[Tile]]] = {}

    def iter_tiles(self, matrix: Matrix, rows: np.ndarray | None = None) -> Iterator[Tile]:
        """Make one pass over the transformed matrix, or over its ascending ``rows``, which are numbered from 0."""
        transform = matrix.transform if rows is None else matrix.transform.select_rows(rows)
        for tile in self._iter_stored_tiles(matrix):
            if rows is None:
                yield tile.apply_transform(transform)
            else:
                first, last = np.searchsorted(rows, [tile.rows.start, tile.rows.stop]).tolist()
                yield replace(tile.take_rows(rows[first:last] - tile.start), start=first).apply_transform(transform)

    def _iter_stored_tiles(self, matrix: Matrix) -> Iterator[Tile]:
        if isinstance(matrix.stored, CupyRows):
            yield from self._iter_cupy_tiles(matrix.stored.array)
        elif id(matrix.stored) in self._cache:
            yield from self._cache[id(matrix.stored)][1]
        else:
            tiles: list[Tile] = []
            n_bytes = 0
            for tile in map(self._upload_block, self._iter_blocks(matrix)):
                n_bytes += tile.indptr.nbytes + tile.indices.nbytes + tile.data.nbytes
                tiles = [*tiles, tile] if n_bytes <= self._free_bytes else []
                yield tile
            if tiles:
                self._cache[id(matrix.stored)] = matrix.stored, tiles
                self._free_bytes -= n_bytes

    def _split_rows(self, shape: tuple[int, int], indptr: np.ndarray | None) -> list[slice]:
        if indptr is None:
            return split_range(shape[0], self.device.tile_entries // shape[1])
        cuts = np.searchsorted(indptr, np.arange(0, int(indptr[-1]), self.device.tile_entries))
        return [slice(*bounds) for bounds in pairwise(np.unique([0, *cuts, shape[0]]).tolist())]

    def _iter_blocks(self, matrix: Matrix) -> Iterator[Block]:
        if matrix.storage != "memory":
            return _merge_blocks(
                replace(matrix, dtype=np.float32, transform=Transform()).map(_return_block), self.device
            )
        parts = self._split_rows(matrix.shape, getattr(matrix.stored, "indptr", None))
        return (Block.from_array(matrix.stored, np.float32, rows) for rows in parts)

    def _upload_block(self, block: Block) -> Tile:
        data = self.device.upload_array(block.data)
        if block.indices is None:
            return Tile.from_dense(self.device, data.view(block.n_cells, block.n_genes), block.start)
        indptr, indices = map(self.device.upload_array, (block.indptr, block.indices.view(np.int32)))
        return Tile(self.device, indptr, indices, data, block.n_genes, block.start)

    def _iter_cupy_tiles(self, array: Any) -> Iterator[Tile]:
        """Views of CuPy's memory; a tile is copied only to change its dtype or its device."""
        name = self.device.name
        if not hasattr(array, "indptr"):
            values = torch.from_dlpack(array)
            for rows in self._split_rows(array.shape, None):
                yield Tile.from_dense(self.device, values[rows].to(name), rows.start)
            return
        indptr, indices, data = map(torch.from_dlpack, (array.indptr, array.indices, array.data))
        offsets = download_array(indptr)
        for rows in self._split_rows(array.shape, offsets):
            entries = slice(int(offsets[rows.start]), int(offsets[rows.stop]))
            yield Tile(
                self.device,
                indptr[rows.start : rows.stop + 1].to(name, torch.int64) - entries.start,
                indices[entries].to(name, torch.int32),
                data[entries].to(name, torch.float32),
                array.shape[1],
                rows.start,
            )


def _return_block(block: Block) -> Block:
    return block


def _merge_blocks(blocks: Iterable[Block], device: Device) -> Iterator[Block]:
    """Join consecutive blocks until they fill a tile."""
    pending: list[Block] = []
    start = 0
    for block in blocks:
        if pending and sum(len(each.data) for each in (*pending, block)) > device.tile_entries:
            yield replace(Block.stack(pending), start=start)
            pending, start = [], block.start
        pending.append(block)
    yield replace(Block.stack(pending), start=start)
