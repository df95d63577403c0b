"""Cyclic loess, as limma's ``normalizeCyclicLoess``."""

from __future__ import annotations

from functools import partial
from itertools import combinations
from typing import Literal

import numpy as np

from ...._matrix import Matrix, Transform, build_dense_layer
from ...._numerics.lowess import Lowess
from ...._parallel import imap_parallel, map_parallel, map_slices, show_progress

Cycle = Literal["fast", "pairs", "affy"]

_SPAN = 0.7
_N_ITERATIONS = 3
_MAX_PAIRWISE_ENTRIES = 5e8
"""The maximum of cell pairs times genes, which takes a few minutes."""


def normalize_cyclic_loess(counts: Matrix, cycle: Cycle = "fast") -> np.ndarray:
    """Normalised ``log1p`` counts, in single precision. Empty cells and all-zero genes stay zero."""
    n_cells, n_genes = counts.shape
    if cycle != "fast" and n_cells * (n_cells - 1) / 2 * n_genes > _MAX_PAIRWISE_ENTRIES:
        raise ValueError(
            f"cycle={cycle!r} fits every pair of cells, which is too slow for {n_cells:,} cells and {n_genes:,} genes. "
            "Use cycle='fast', which fits each cell against the mean."
        )
    logs = build_dense_layer(counts.with_transform(Transform(log=True)))
    cells, is_undetected = np.flatnonzero(logs.any(axis=1)), ~logs.any(axis=0)
    if len(cells) < 2:
        return logs
    if cycle == "fast":
        _normalize_against_mean(logs, cells)
    else:
        values = logs[cells].astype(np.float64)
        for _ in range(_N_ITERATIONS):
            (_normalize_pairs_sequentially if cycle == "pairs" else _normalize_pairs_simultaneously)(values)
        logs[cells] = values
    logs[:, is_undetected] = 0  # limma leaves the fitted curves there, which would be read as expression
    return logs


def _normalize_against_mean(logs: np.ndarray, cells: np.ndarray) -> None:
    def subtract_trend(smoother: Lowess, mean: np.ndarray, part: slice) -> np.ndarray:
        total = np.zeros(len(mean))
        for cell in cells[part]:
            values = logs[cell].astype(np.float64)
            values -= smoother.fit(values - mean)
            logs[cell] = values
            total += values
        return total

    mean = logs.sum(axis=0, dtype=np.float64) / len(cells)
    for _ in range(_N_ITERATIONS):
        work = partial(subtract_trend, Lowess(mean, span=_SPAN), mean)
        mean = np.sum(map_slices(work, len(cells), max(16, len(cells) // 256), label="Loess"), axis=0) / len(cells)


def _fit_pair_difference(values: np.ndarray, pair: tuple[int, int]) -> np.ndarray:
    first, second = values[pair[0]], values[pair[1]]
    return Lowess((first + second) / 2, span=_SPAN).fit(second - first)


def _normalize_pairs_sequentially(values: np.ndarray) -> None:
    n = len(values)
    # Pairs with the same sum of indices are disjoint, and need only the pairs with smaller sums.
    for total in show_progress(range(1, 2 * n - 2), "Loess"):
        pairs = [(i, total - i) for i in range(max(0, total - n + 1), (total + 1) // 2)]
        for (i, j), fit in zip(pairs, map_parallel(partial(_fit_pair_difference, values), pairs), strict=True):
            values[i] += fit / 2
            values[j] -= fit / 2


def _normalize_pairs_simultaneously(values: np.ndarray) -> None:
    pairs, shift = list(combinations(range(len(values)), 2)), np.zeros_like(values)
    fits = show_progress(imap_parallel(partial(_fit_pair_difference, values), pairs), "Loess", total=len(pairs))
    for (i, j), fit in zip(pairs, fits, strict=True):
        shift[i] += fit
        shift[j] -= fit
    values += shift / len(values)
