"""Damage that h5py and zarr read as zeros, without an error: truncated files and missing chunks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from scipy import ndimage

from .stored import READ_ERRORS, build_read_error

#: A stored chunk with so many non-zero entries makes an all-zero neighbour implausible.
_MIN_NEIGHBOR_ENTRIES = 50


def check_storage(array: Any, name: str) -> None:
    """Raise ``OSError`` if the file behind a backed or Dask matrix is damaged. Only metadata and offsets are read."""
    try:
        for source in _find_sources(array):
            _check_source(source)
    except READ_ERRORS as error:
        raise build_read_error(name, error) from error


def _get_library(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _find_sources(value: Any) -> Iterator[Any]:
    """The h5py and zarr arrays and sparse groups that ``value`` reads, also from within a Dask graph."""
    library = _get_library(value)
    if library in {"h5py", "zarr"}:
        yield value
    elif isinstance(value, Path):  # anndata's tasks open the file themselves
        if value.is_file() and h5py.is_hdf5(value):
            with h5py.File(value, "r") as file:
                yield file
    elif library == "anndata" and hasattr(value, "group"):
        yield value.group
    elif hasattr(value, "__dask_graph__"):
        graph = value.__dask_graph__()
        for layer in getattr(graph, "layers", {"": graph}).values():
            # A blockwise layer has one task for all blocks. Of other layers, only those without inputs read files.
            tasks = [layer.task] if hasattr(layer, "task") else layer.values() if len(layer) == 1 else ()
            yield from _find_sources([*tasks, *(argument for argument, _ in getattr(layer, "indices", ()))])
    elif isinstance(value, partial):
        yield from _find_sources([value.func, *value.args, *value.keywords.values()])
    elif library == "dask":
        parts = [getattr(value, name, None) for name in ("func", "args", "kwargs", "value")]
        yield from _find_sources([part for part in parts if part is not None])
    elif isinstance(value, list | tuple | dict) and len(value) < 100:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _find_sources(item)


def _check_source(source: Any) -> None:
    if _get_library(source) == "h5py":
        file, path = source.file, Path(source.file.filename)
        # HDF5 checks the length only when it opens a file.
        if file.mode == "r" and path.is_file() and path.stat().st_size < file.id.get_filesize():
            raise OSError(f"the file has {path.stat().st_size:,} of its {file.id.get_filesize():,} bytes")
    if not hasattr(source, "dtype"):
        if "indptr" in source:
            _check_sparse_group(source)
    elif _get_library(source) == "zarr" and source.ndim == 2:
        _check_dense_chunks(source)


def _list_chunks(array: Any) -> tuple[np.ndarray, tuple[int, ...]]:
    """Whether each chunk (or shard) of a zarr array is stored, and the shape of one. All-zero chunks need not be."""
    from zarr.core.sync import collect_aiterator

    size = tuple(array.shards or array.chunks)
    is_stored = np.ones([-(-length // step) for length, step in zip(array.shape, size, strict=True)], bool)
    if array.store.supports_listing:
        prefix = f"{array.path}/" if array.path else ""
        keys = set(collect_aiterator(array.store.list_prefix(prefix)))
        for index in product(*map(range, is_stored.shape)):
            is_stored[index] = prefix + array.metadata.encode_chunk_key(index) in keys
    return is_stored, size


def _check_sparse_group(group: Any) -> None:
    indptr, shape = np.asarray(group["indptr"][:], np.int64), tuple(group.attrs.get("shape", ()))
    lengths = np.diff(indptr)
    if (lengths < 0).any() or indptr[-1] != group["data"].shape[0] or (shape and lengths.max() > max(shape)):
        raise OSError("its sparse offsets do not match its entries, as when a chunk of indptr is missing")
    if _get_library(group) != "zarr":
        return
    if indptr[-1] and not _list_chunks(group["indptr"])[0][0]:
        # Either the first cells are empty, or all their entries now seem to belong to the next one.
        first_row = group["indices"][: int(lengths[np.flatnonzero(lengths)[0]])]
        if len(np.unique(first_row)) < len(first_row):
            raise OSError("the first chunk of indptr is missing")
    for name in ("data", "indices"):
        is_stored, (size,) = _list_chunks(array := group[name])
        edges = np.flatnonzero(np.diff(np.r_[True, is_stored, True])) * size
        for start, stop in zip(edges[::2], np.minimum(edges[1::2], indptr[-1]), strict=True):
            # A run of stored zeros would not end exactly where a chunk does.
            if all(array[int(index)] != 0 for index in (start - 1, stop) if 0 <= index < indptr[-1]):
                raise OSError(f"a chunk of {name} is missing, from entry {start:,} on")


def _check_dense_chunks(array: Any) -> None:
    """A block of true zeros rarely ends exactly at chunk borders, so one that data borders on all sides is missing."""
    is_stored, size = _list_chunks(array)
    if not is_stored.any():
        raise OSError("none of its chunks is stored")
    # Genes are compared with themselves in other cells, unless each chunk spans all cells.
    axis = 0 if len(is_stored) > 1 else 1
    if size[axis] < 8:  # so few empty cells, or silent genes, are ordinary
        return
    regions, _ = ndimage.label(~is_stored)
    for region in ndimage.find_objects(regions):
        bounds = [slice(part.start * step, part.stop * step) for part, step in zip(region, size, strict=True)]
        borders = list(_read_borders(array, bounds, axis, 1 if axis == 0 else 8))
        depth = bounds[axis].stop - bounds[axis].start
        is_bordered = all(np.count_nonzero(border) * depth >= _MIN_NEIGHBOR_ENTRIES for border in borders)
        if borders and is_bordered and all(border.any() for border in _read_borders(array, bounds, 1 - axis, 8)):
            raise OSError(f"the chunk at cell {bounds[0].start:,} and gene {bounds[1].start:,} is missing")


def _read_borders(array: Any, bounds: list[slice], axis: int, width: int) -> Iterator[np.ndarray]:
    """The strips just before and after a block along ``axis``."""
    start, stop = bounds[axis].start, bounds[axis].stop
    for strip in (slice(max(start - width, 0), start), slice(stop, min(stop + width, array.shape[axis]))):
        if strip.stop > strip.start:
            yield array[(strip, bounds[1]) if axis == 0 else (bounds[0], strip)]
