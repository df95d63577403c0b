"""Permuting a fraction of a sparse matrix's entries, without visiting its zeros."""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp


def _sample_distinct(n: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """``count`` of ``range(n)``, ascending, in memory that follows ``count``, which ``Generator.choice`` does not."""
    if 2 * count > n:
        kept = np.ones(n, bool)
        kept[_sample_distinct(n, n - count, rng)] = False
        return np.flatnonzero(kept)
    sample = np.empty(0, np.int64)
    while missing := count - len(sample):
        sample = np.concatenate([sample, np.sort(rng.integers(n, size=missing))])
        sample.sort(kind="stable")  # merges the two runs
        sample = sample.compress(np.concatenate([[True], sample[1:] != sample[:-1]]))
    return sample


def permute_entries(matrix: sp.csr_matrix, fraction: float, rng: np.random.Generator) -> sp.csr_matrix:
    """Choose each entry with probability ``fraction``, zeros too, and permute the chosen ones.

    The chosen non-zeros land on a uniform sample of the chosen indices. Of the chosen zeros only the number matters,
    since those that receive a value are a uniform sample of all zeros. ``matrix`` is canonical, and is not changed.
    """
    n_rows, width = matrix.shape
    row_starts = np.arange(n_rows + 1, dtype=np.int64) * width
    stored = matrix.data != 0
    indices = (np.repeat(row_starts[:-1], np.diff(matrix.indptr)) + matrix.indices)[stored]
    values = matrix.data[stored]
    n_zeros = n_rows * width - len(values)

    moves = rng.random(len(values)) < fraction
    n_moved = int(moves.sum())
    targets = _sample_distinct(n_moved + int(rng.binomial(n_zeros, fraction)), n_moved, rng)
    # compress is several times faster than indexing by a mask that is random.
    refilled = indices.compress(moves)[targets[targets < n_moved]]
    zeros = _sample_distinct(n_zeros, n_moved - len(refilled), rng)
    # From the rank among the zeros to the index in the matrix.
    zeros += np.searchsorted(indices - np.arange(len(indices)), zeros, side="right")

    indices = np.concatenate([indices.compress(~moves), refilled, zeros])
    values = np.concatenate([values.compress(~moves), rng.permutation(values.compress(moves))])
    order = np.argsort(indices, kind="stable")
    indices = indices[order]
    return sp.csr_matrix((values[order], indices % width, np.searchsorted(indices, row_starts)), shape=matrix.shape)
