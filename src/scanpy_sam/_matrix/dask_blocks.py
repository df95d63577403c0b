"""Row blocks of a Dask array, computed on local threads or on the user's cluster."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import dask
import numpy as np

from .._parallel import get_thread_count, show_progress, split_range
from .stored import READ_ERRORS, build_read_error, is_storage_error, validate_rows

R = TypeVar("R")

_MAX_ROW_CHUNK_ENTRIES = 5e8


def split_by_rows(array: Any) -> Any:
    """The array with chunks that span all genes."""
    if np.isnan(array.shape).any():
        raise ValueError("The Dask matrix has chunks of unknown size. Call `adata.X.compute_chunk_sizes()` first.")
    if array.numblocks[1] == 1:
        return array
    if max(array.chunks[0]) * array.shape[1] > _MAX_ROW_CHUNK_ENTRIES:
        raise ValueError(
            f"The Dask matrix is cut by genes, into chunks of {max(array.chunks[0]):,} cells, and must be read by "
            "cells. Store it as CSR, and open it with `read_elem_lazy(group['X'], chunks=(5000, n_vars))`."
        )
    return array.rechunk({1: -1})


def _apply_to_chunk(apply: Callable[[Any, slice, int], R], chunk: Any, offset: int, size: int) -> list[R]:
    chunk = validate_rows(chunk)
    return [apply(chunk, rows, offset) for rows in split_range(chunk.shape[0], size)]


def _get_client() -> Any:
    """The client of the cluster that Dask would use, if any."""
    scheduler = dask.base.get_scheduler()
    owner = getattr(scheduler, "__self__", None)
    return owner if "distributed" in sys.modules and isinstance(owner, sys.modules["distributed"].Client) else None


def _compute_on_threads(tasks: list[Any]) -> Iterator[Any]:
    # In batches, so that the results of only a few chunks wait in memory.
    for batch in split_range(len(tasks), 8 * get_thread_count()):
        yield from dask.compute(*tasks[batch], num_workers=get_thread_count())


def _compute_on_cluster(client: Any, tasks: list[Any]) -> Iterator[Any]:
    # The function carries a number or two for each cell. It travels in the graph, large as that makes it, because
    # scattered data would be lost with a worker.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "10GB"}):
        futures = client.compute(tasks)[::-1]
    try:
        while futures:
            yield futures.pop().result()
    finally:
        client.cancel(futures)


def map_rows(array: Any, apply: Callable[[Any, slice, int], R], size: int, label: str | None) -> Iterator[R]:
    """Yield ``apply(chunk, rows, offset)`` over all chunks in order, for at most ``size`` rows at a time."""
    bounds = np.cumsum((0, *array.chunks[0])).tolist()
    shared = dask.delayed(apply, traverse=False)
    tasks = [
        dask.delayed(_apply_to_chunk)(shared, chunk, start, size)
        for chunk, start, stop in zip(array.to_delayed().ravel(), bounds, bounds[1:], strict=False)
        if stop > start
    ]
    client = _get_client()
    results = _compute_on_threads(tasks) if client is None else _compute_on_cluster(client, tasks)
    n_completed = 0
    try:
        for parts in show_progress(results, label, total=len(tasks)) if label else results:
            yield from parts
            n_completed += 1
    except READ_ERRORS as error:
        if not is_storage_error(error):
            raise
        raise build_read_error(f"A chunk from cell {sorted(set(bounds))[n_completed]:,} on", error) from error
