"""Which curve each cell informs, where the lineages part, and where the knots go."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from ...._numerics.splines import compute_quantile_knots, evaluate_basis

_GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2
#: Knots closer than this fraction of the range would make the penalty numerically singular.
_MIN_KNOT_GAP = 1e-3
#: After a split, a trend returns to its own spline within this fraction of the range of pseudotime.
_TRANSITION_FRACTION = 0.25


@dataclass(frozen=True)
class Curves:
    """One curve for each lineage and condition that has cells."""

    lineage: np.ndarray
    condition: np.ndarray
    #: Curves × 2: the first and last pseudotime of each curve's cells.
    span: np.ndarray
    #: Lineages × lineages: the pseudotime up to which two lineages share their cells.
    splits: np.ndarray
    knots: np.ndarray

    def __len__(self) -> int:
        return len(self.lineage)

    def get_lineage_span(self, lineage: int) -> tuple[float, float]:
        """The first and last pseudotime of a lineage, over all conditions."""
        spans = self.span[self.lineage == lineage]
        return float(spans.min()), float(spans.max())


@dataclass(frozen=True)
class Cells:
    """The predictors of each cell. ``curve`` is -1 for excluded cells."""

    curve: np.ndarray
    time: np.ndarray
    size: np.ndarray
    covariates: np.ndarray


def draw_lineages(times: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Give each cell one lineage, with probabilities in proportion to its weights; -1 if it has none.

    The draws form a low-discrepancy sequence along pseudotime, so shared cells are distributed evenly, and in the same
    way whatever their order.
    """
    cumulative = np.cumsum(weights, axis=1)
    shared = np.flatnonzero((weights > 0).sum(axis=1) > 1)
    draws = np.full(len(weights), 0.5)
    draws[shared[np.lexsort(times[shared].T)]] = (rng.random() + _GOLDEN_RATIO_CONJUGATE * np.arange(len(shared))) % 1
    lineage = (cumulative <= draws[:, None] * cumulative[:, -1:]).sum(axis=1)
    return np.where(cumulative[:, -1] > 0, lineage, -1)


def find_splits(times: np.ndarray, member: np.ndarray) -> np.ndarray:
    """For each pair of lineages, the pseudotime by which most of their shared cells have passed."""
    splits = np.full((member.shape[1],) * 2, times[member].min())
    for a, b in combinations(range(len(splits)), 2):
        if (both := member[:, a] & member[:, b]).any():
            splits[a, b] = splits[b, a] = np.quantile((times[both, a] + times[both, b]) / 2, 0.95)
    return splits


def choose_knots(time: np.ndarray, n_knots: int, ends: np.ndarray | None = None) -> np.ndarray:
    """Knots at quantiles. As in tradeSeq, the inner knot nearest to each of the lineages' ``ends`` moves there."""
    knots = compute_quantile_knots(time, n_knots)
    free = np.ones(len(knots), bool)
    free[[0, -1]] = False
    for end in () if ends is None else np.sort(ends)[::-1]:
        nearest = np.abs(knots - end).argmin()
        if free[nearest]:
            knots[nearest], free[nearest] = end, False
    return drop_close_knots(knots)


def drop_close_knots(knots: np.ndarray) -> np.ndarray:
    """Ascending ``knots`` without the inner ones that nearly coincide with another."""
    gap = _MIN_KNOT_GAP * (knots[-1] - knots[0])
    kept = [knots[0]]
    for knot in knots[1:-1]:
        if min(knot - kept[-1], knots[-1] - knot) > gap:
            kept.append(knot)
    return np.array([*kept, knots[-1]])


def build_curves(
    lineage: np.ndarray, condition: np.ndarray, time: np.ndarray, splits: np.ndarray, n_knots: int
) -> tuple[Curves, np.ndarray]:
    """The curves, and each cell's curve. Cells whose ``lineage`` or ``condition`` is -1 get none."""
    used = (lineage >= 0) & (condition >= 0)
    n_conditions = condition.max() + 1
    pairs, codes = np.unique(lineage[used] * n_conditions + condition[used], return_inverse=True)
    curve = np.full(len(time), -1)
    curve[used] = codes
    span = np.array(
        [(curve_time.min(), curve_time.max()) for curve_time in (time[curve == code] for code in range(len(pairs)))]
    )
    lineages, conditions = np.divmod(pairs, n_conditions)
    ends = np.array([span[lineages == code].max() for code in np.unique(lineages)])
    return Curves(lineages, conditions, span, splits, choose_knots(time[used], n_knots, ends)), curve


def assign_pseudotime_bins(code: np.ndarray, time: np.ndarray, max_bins: int, min_cells: int) -> np.ndarray:
    """Number up to ``max_bins`` equal-count pseudotime bins within each ``code``. Cells with code -1 get -1."""
    bins = np.full(len(code), -1)
    for value in np.unique(code[code >= 0]):
        indices = np.flatnonzero(code == value)
        n_bins = np.clip(len(indices) // min_cells, 1, max_bins)
        bins[indices] = value * max_bins + np.searchsorted(np.sort(time[indices]), time[indices]) * n_bins // len(
            indices
        )
    bins[bins >= 0] = np.unique(bins[bins >= 0], return_inverse=True)[1]
    return bins


def build_trend_basis(curves: Curves, curve: int, times: np.ndarray, *, shared_trunk: bool) -> np.ndarray:
    """Times × curves × knots: the coefficients that take the splines' values at the knots to the trend of ``curve``.

    Shared cells are divided among their lineages, so up to a split the trend is the mean of those lineages' splines,
    which uses all of the cells. The step that this leaves at the split is removed by a decaying offset.
    """
    lineage_ends = np.array([curves.get_lineage_span(code)[1] for code in curves.lineage])
    splits = np.minimum(curves.splits[curves.lineage[curve], curves.lineage], lineage_ends)
    is_partner = shared_trunk & (curves.condition == curves.condition[curve]) & (splits > curves.span.min())
    splits = np.where(is_partner, splits, -np.inf)
    splits[curve] = np.inf

    def build_mean(is_included: np.ndarray, time: np.ndarray) -> np.ndarray:
        weights = is_included / is_included.sum(axis=-1, keepdims=True)
        return weights[..., None] * evaluate_basis(time, curves.knots)[:, None]

    basis = build_mean(times[:, None] <= splits, times)
    for split in np.unique(splits[np.isfinite(splits) & (splits < times.max())]):
        step = build_mean(splits >= split, split[None]) - build_mean(splits > split, split[None])
        length = min(_TRANSITION_FRACTION * np.ptp(curves.knots), lineage_ends[curve] - split)
        basis += ((times > split) * np.maximum(1 - (times - split) / length, 0) ** 2)[:, None, None] * step
    return basis
