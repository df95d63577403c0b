"""Stratified sampling of cells."""

from __future__ import annotations

import numpy as np

_MIN_CELLS_PER_STRATUM = 3


def sample_cells(
    labels: list[np.ndarray | None], is_eligible: np.ndarray, size: int, rng: np.random.Generator
) -> np.ndarray:
    """Return at most ``size`` ascending indices: a minimum for each label combination, the rest proportionally."""
    cells = np.flatnonzero(is_eligible)
    if len(cells) <= size:
        return cells
    cells = rng.permutation(cells)
    codes = [np.zeros(len(cells), int), *(label_codes[cells] for label_codes in labels if label_codes is not None)]
    _, strata, sizes = np.unique(np.column_stack(codes), axis=0, return_inverse=True, return_counts=True)
    strata = strata.ravel()
    rank = np.empty(len(cells))
    rank[np.argsort(strata, kind="stable")] = np.arange(len(cells)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    priority = (rank + rng.random(len(sizes))[strata]) / sizes[strata]
    priority[rank < min(_MIN_CELLS_PER_STRATUM, size // (2 * len(sizes)))] -= 1
    return np.sort(cells[np.argsort(priority, kind="stable")[:size]])
