"""What each test asks: which cells it uses, which coefficients its null sets to zero, and which effect it reports."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import combinations
from typing import Literal

import numpy as np

from .align import Profiles, align_axes
from .axes import Axes, Extents, build_progress_axes
from .curves import Cells, Curves, choose_knots, drop_close_knots
from .design import Design, build_design

Test = Literal["association", "start_end", "end", "pattern", "early", "condition"]

_N_POINTS = 30
#: Tests of shape get more knots than the fit, so that what the shared spline misses is not taken for a difference.
_EXTRA_KNOTS = 2
_EXTRA_SHARED_KNOTS = 4
#: In tests of shape, a curve keeps this fraction of its degrees of freedom; the roughest shapes count least.
_SHAPE_DF = 0.6
_CELLS_PER_KNOT = 5


@dataclass(frozen=True)
class Comparison:
    """Two curves, or two points on one, whose difference is an effect."""

    first: int
    first_times: np.ndarray
    second: int
    second_times: np.ndarray


@dataclass(frozen=True)
class Hypothesis:
    """The null is ``tested @ coefficients == 0``; the rows of ``tested`` and ``free`` are an orthonormal basis."""

    test: Test
    design: Design
    tested: np.ndarray
    free: np.ndarray
    #: Projects on the shapes that are penalized: a single curve's, or the differences between curves. What curves
    #: share is not, since its smoothing bias would be taken for a difference.
    projection: np.ndarray
    #: The degrees of freedom to which those shapes are smoothed; ``None`` if the gene's own penalty alone does so.
    shape_df: float | None
    comparisons: list[Comparison]

    @property
    def is_pointwise(self) -> bool:
        """Whether single points of the fitted trends are compared, rather than whole shapes."""
        return self.test in ("start_end", "end")


def group_curves(test: Test, curves: Curves, lineages: list[int]) -> list[list[int]]:
    """The curves that the test takes together: each alone, a condition's lineages, or a lineage's conditions."""
    indices = [int(curve) for lineage in lineages for curve in np.flatnonzero(curves.lineage == lineage)]
    if test in ("association", "start_end"):
        return [[curve] for curve in indices if np.ptp(curves.span[curve])]
    shared = curves.lineage if test == "condition" else curves.condition
    groups = [[curve for curve in indices if shared[curve] == code] for code in np.unique(shared[indices])]
    return [group for group in groups if len(group) > 1]


def get_early_window(curves: Curves, lineages: list[int]) -> tuple[float, float]:
    """From the start to halfway between where the lineages part and where they end."""
    spans = {lineage: curves.get_lineage_span(lineage) for lineage in lineages}
    middles = [(curves.splits[a, b] + (spans[a][1] + spans[b][1]) / 2) / 2 for a, b in combinations(lineages, 2)]
    return min(first for first, _ in spans.values()), float(max(middles))


def build_hypothesis(
    test: Test,
    cells: Cells,
    curves: Curves,
    lineages: list[int],
    window: tuple[float, float],
    profiles: Profiles | None,
    *,
    has_common_end: bool = True,
) -> Hypothesis:
    """The hypothesis for ``lineages``, for which :func:`group_curves` is not empty.

    Only ``early`` uses ``window``. With ``profiles``, the lineages are aligned before they are compared. Without
    ``has_common_end``, ``end`` compares the fitted splines at each lineage's last cell, as tradeSeq does.
    """
    uses_fit_knots = test == "start_end" or (test == "end" and not has_common_end)
    axes = _build_axes(test, cells, curves, lineages)
    axes = axes if profiles is None else align_axes(profiles, axes)
    groups = group_curves(test, curves, lineages)
    kept = [curve for group in groups for curve in group]
    new_index = np.full(len(curves) + 1, -1)
    new_index[kept] = np.arange(len(kept))
    cells = replace(cells, curve=new_index[cells.curve])
    comparisons = [
        comparison
        for group in groups
        for comparison in _build_comparisons(test, curves, group, axes, window, has_common_end=has_common_end)
    ]
    if not uses_fit_knots:
        cells = _map_to_axes(test, cells, curves, kept, axes, window)
    design = build_design(
        cells, len(kept), curves.knots if uses_fit_knots else _choose_design_knots(test, cells, curves.knots, len(kept))
    )
    shapes = _build_shape_contrasts(
        design, [new_index[group] for group in ([[c] for c in kept] if uses_fit_knots else groups)]
    )
    if test in ("start_end", "end"):

        def build_rows(curve: int, times: np.ndarray) -> np.ndarray:
            times = np.interp(times, *axes[curves.lineage[curve]]) if not uses_fit_knots else times
            return design.build_rows(new_index[curve], times)

        contrasts = [build_rows(c.first, c.first_times) - build_rows(c.second, c.second_times) for c in comparisons]
    else:
        contrasts = [shapes]
    shape_df = max(_SHAPE_DF * min(len(design.knots), len(curves.knots) + _EXTRA_KNOTS), 3)
    tested, free = _split_row_space(np.vstack(contrasts))
    smoothed = _split_row_space(shapes)[0]
    return Hypothesis(
        test, design, tested, free, smoothed.T @ smoothed, None if uses_fit_knots else shape_df, comparisons
    )


def _split_row_space(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal bases of the span of ``rows`` and of its complement."""
    _, lengths, basis = np.linalg.svd(rows)
    rank = np.count_nonzero(lengths > 1e-7 * lengths[0])
    return basis[:rank], basis[rank:]


def _choose_design_knots(test: Test, cells: Cells, fit_knots: np.ndarray, n_curves: int) -> np.ndarray:
    time = cells.time[cells.curve >= 0]
    if test == "association":
        return choose_knots(time, min(len(fit_knots) + _EXTRA_KNOTS, max(len(time) // (_CELLS_PER_KNOT * n_curves), 2)))
    return choose_test_knots(time, len(fit_knots), n_curves)


def choose_test_knots(time: np.ndarray, n_fit_knots: int, n_curves: int) -> np.ndarray:
    """Knots for a trend that curves share: halfway between quantiles and even spacing, so sparse regions get some."""
    n_knots = min(n_fit_knots + _EXTRA_SHARED_KNOTS, max(len(time) // (_CELLS_PER_KNOT * n_curves), 2))
    distinct = np.unique(time)
    position = np.linspace(0, 1, len(distinct)) + (distinct - distinct[0]) / (np.ptp(distinct) or 1)
    return drop_close_knots(np.interp(np.linspace(0, 2, min(n_knots, len(distinct))), position, distinct))


def _build_axes(test: Test, cells: Cells, curves: Curves, lineages: list[int]) -> Axes:
    if test in ("pattern", "end"):
        return build_progress_axes(curves, Extents.from_cells(cells, curves, lineages))
    return {lineage: (np.array(curves.get_lineage_span(lineage)),) * 2 for lineage in lineages}


def _build_comparisons(
    test: Test, curves: Curves, group: list[int], axes: Axes, window: tuple[float, float], *, has_common_end: bool
) -> list[Comparison]:
    if len(group) == 1:
        (curve,), span = group, curves.span[group[0]]
        times = np.linspace(span[0], span[1], _N_POINTS) if test == "association" else span[1:]
        return [Comparison(curve, times, curve, span[:1])]

    def get_times(curve: int, other: int) -> np.ndarray:
        if test == "end" and not has_common_end:
            return np.array(curves.get_lineage_span(curves.lineage[curve])[1:])
        if test == "end":  # the last coordinate that all lineages reach
            end = min(np.interp(curves.get_lineage_span(code)[1], *axes[code]) for code in curves.lineage[group])
            return np.interp([end], *axes[curves.lineage[curve]][::-1])
        spans = [np.interp(curves.span[each], *axes[curves.lineage[each]]) for each in (curve, other)]
        first, last = max(spans[0][0], spans[1][0], window[0]), min(spans[0][1], spans[1][1], window[1])
        aligned_times = np.linspace(first, last, _N_POINTS) if first < last else np.array([(first + last) / 2])
        return np.interp(aligned_times, *axes[curves.lineage[curve]][::-1])

    # Each condition is compared with the first, which is the reference if that has cells on the lineage.
    pairs = [(curve, group[0]) for curve in group[1:]] if test == "condition" else list(combinations(group, 2))
    return [Comparison(a, get_times(a, b), b, get_times(b, a)) for a, b in pairs]


def _map_to_axes(
    test: Test, cells: Cells, curves: Curves, kept: list[int], axes: Axes, window: tuple[float, float]
) -> Cells:
    """The cells that a test of shape uses, on the time axis along which it compares them."""
    inside, time = (cells.time >= window[0]) & (cells.time <= window[1]), cells.time.copy()
    for new_index, curve in enumerate(kept):
        curve_mask = cells.curve == new_index
        axis = (curves.span[curve], np.array([0, 1])) if test == "association" else axes[curves.lineage[curve]]
        time[curve_mask] = np.interp(time[curve_mask], *axis)
    return replace(cells, curve=np.where(inside, cells.curve, -1), time=time)


def _build_shape_contrasts(design: Design, groups: list[np.ndarray]) -> np.ndarray:
    """For a lone curve, all but its level; for several, their differences from the first."""
    blocks = np.eye(design.width)[: design.n_spline].reshape(design.n_curves, len(design.knots), -1)
    rows = [blocks[group[0], 1:] if len(group) == 1 else blocks[group[1:]] - blocks[group[0]] for group in groups]
    return np.vstack([part.reshape(-1, design.width) for part in rows])
