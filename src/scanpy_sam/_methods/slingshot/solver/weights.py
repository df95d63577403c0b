"""How strongly each cell belongs to each lineage. Arrays here are lineages × cells."""

from __future__ import annotations

import numpy as np

# Curves coincide along a shared trunk, where rounding alone would decide which is nearer. Ties go to the earlier
# lineage, as in R's stable sort, and cells that are equally far from one curve share a rank.
_TIE_BREAK_FACTOR = 1e-7
_TIE_TOLERANCE = 1e-10


def rank_distances(distances: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each distance, the fraction of all membership that lies no further from its curve."""
    distances = _apply_tie_break(distances)
    order = np.argsort(distances, axis=None)
    ordered = distances.ravel()[order]
    running = np.cumsum((weights / weights.sum(axis=0)).ravel()[order])
    running /= running[-1]
    tied = np.flatnonzero(np.diff(ordered) <= _TIE_TOLERANCE * ordered[1:])
    running[tied] = np.inf
    ranks = np.empty(distances.size)
    ranks[order] = np.minimum.accumulate(running[::-1])[::-1].round(10)
    return ranks.reshape(distances.shape)


def compute_weights(ranks: np.ndarray, weights: np.ndarray, *, reweight: bool, reassign: bool) -> np.ndarray:
    """New weights, of which each cell's largest is 1."""
    if reweight:
        member = weights > 0
        closeness = np.where(member, 1 - ranks**2, 0)
        best = closeness.max(axis=0)
        weights = np.divide(closeness, best, out=member.astype(np.float64), where=best > 0)
    if reassign:
        weights = np.where(ranks < 0.5, 1, np.where((ranks > 0.9) & (weights < 0.1), 0, weights))
    return weights


def find_nearest_lineage(weights: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Each cell's nearest curve among those that it weighs on."""
    return np.where(weights > 0, _apply_tie_break(distances), np.inf).argmin(axis=0)


def _apply_tie_break(distances: np.ndarray) -> np.ndarray:
    return distances * (1 + _TIE_BREAK_FACTOR * np.arange(len(distances)))[:, None]
