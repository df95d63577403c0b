"""Slingshot's smoothing and shrinkage steps, with the cells held in a given order, their anchor times.

Iterating them with the projection step lowers the error by winding a curve through wide populations, which reverses
its ends and loops at the root. A regression on fixed times cannot turn back.
"""

from __future__ import annotations

import numpy as np
from scipy.ndimage import gaussian_filter1d

from ...._numerics.arithmetic import divide_or_zero
from .curves import Curve, Fit, FittedCurves, Placement, Settings, build_fit, initialize_curves
from .placement import locate_on_curves
from .projection import PaddedCoordinates, interpolate_polyline, project_on_polyline
from .smoother import fit_smoothing_spline
from .tree import Paths

N_GRID_POINTS = 60
MAX_CELLS_PER_CURVE = 5000
#: Beyond each end a curve continues along the chord of this fraction of its length.
CHORD_FRACTION = 0.2


def fit_anchored_curves(
    values: np.ndarray, anchors: np.ndarray, weights: np.ndarray, roots: np.ndarray, settings: Settings
) -> FittedCurves:
    """Fit one curve to each row of ``weights``, lineages × cells.

    ``anchors`` has that shape and one common unit. Lineages with equal ``roots`` start at the same time.
    """
    members = [_sample_members(anchor, row) for anchor, row in zip(anchors, weights, strict=True)]
    lines, grids, overlaps = [], [], []
    durations = np.array([np.ptp(anchor[cells]) for anchor, cells in zip(anchors, members, strict=True)])
    # The longest lineage has ``settings.df``, and shorter ones the same flexibility per unit of time.
    dfs = 2.01 + max(settings.df - 2.01, 0) * divide_or_zero(durations, durations.max())
    for lineage, cells in enumerate(members):
        times = anchors[lineage, cells]
        grids.append(np.linspace(times.min(), times.max(), N_GRID_POINTS))
        spline = fit_smoothing_spline(PaddedCoordinates(values[cells]), times, weights[lineage, cells], dfs[lineage])
        lines.append(spline(grids[-1]))
        overlaps.append(_compute_overlaps(grids[-1], times, weights[:, cells], lineage))
    lines = _shrink_lines(lines, grids, overlaps, settings.shrink)
    stretch = 0.0 if settings.extend == "none" else settings.stretch
    curves = _extend_lines(lines, [values[cells] for cells in members], roots[:, None] == roots, stretch)
    return FittedCurves(curves, n_iter=1, converged=True)


def fit_cluster_curves(values: np.ndarray, codes: np.ndarray, paths: Paths, settings: Settings) -> Fit:
    """Fit one curve to each of ``paths``, anchored to the polyline through its cluster centers."""
    coordinates = PaddedCoordinates(values)
    states = initialize_curves(coordinates, values, codes, paths, settings.extend)
    weights = np.array([state.weights for state in states])
    anchors = np.array([s.time - np.median(s.time[codes == path[0]]) for s, path in zip(states, paths, strict=True)])
    roots, is_outward = np.array([path[0] for path in paths]), np.ones(weights.shape, bool)
    for lineage, path in enumerate(paths):
        # Where lineages leave a root by different edges, each is fitted to the root cells on its own side.
        siblings = [other[0] == path[0] and other[1:2] != path[1:2] for other in paths]
        cells = np.flatnonzero(codes == path[0])
        is_outward[lineage, cells] = anchors[lineage, cells] >= anchors[siblings][:, cells].max(axis=0, initial=-np.inf)
    fitted = fit_anchored_curves(values, anchors, weights * is_outward, roots, settings)
    times, distances = locate_on_curves(coordinates, fitted.curves)
    return build_fit(fitted, Placement(times, weights, distances), np.where(weights > 0, anchors, np.nan), settings)


def _sample_members(anchor: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """At most ``MAX_CELLS_PER_CURVE`` cells with positive weight, at evenly spaced ranks of ``anchor``."""
    cells = np.flatnonzero(weights > 0)
    ranks = np.linspace(0, len(cells) - 1, min(len(cells), MAX_CELLS_PER_CURVE)).round().astype(np.int64)
    return cells[np.argsort(anchor[cells], kind="stable")[ranks]]


def _compute_overlaps(grid: np.ndarray, times: np.ndarray, weights: np.ndarray, lineage: int) -> np.ndarray:
    """Lineages × ``grid``: the local fraction of the cells of ``lineage`` that each lineage shares."""
    bins = np.rint(np.interp(times, grid, np.arange(len(grid)))).astype(np.int64)
    sums = np.array([np.bincount(bins, np.minimum(row, weights[lineage]), len(grid)) for row in weights])
    occupied = np.flatnonzero(sums[lineage] > 0)
    fractions = [np.interp(np.arange(len(grid)), occupied, row[occupied] / sums[lineage, occupied]) for row in sums]
    # Lineages that have separated stay separate, even if they end in the same cluster.
    return gaussian_filter1d(np.minimum.accumulate(fractions, axis=1), len(grid) / 20, axis=1, mode="nearest")


def _shrink_lines(
    lines: list[np.ndarray], grids: list[np.ndarray], overlaps: list[np.ndarray], shrink: float
) -> list[np.ndarray]:
    """Move each line towards the mean of the lines that share its cells at the same time."""
    shrunk = []
    for line, grid, overlap in zip(lines, grids, overlaps, strict=True):
        others = np.array([interpolate_polyline(grid, *pair) for pair in zip(grids, lines, strict=True)])
        mean = np.einsum("lt,ltd->td", overlap, others) / overlap.sum(axis=0)[:, None]
        shrunk.append(line + shrink * (mean - line))
    return shrunk


def _extend_lines(
    lines: list[np.ndarray], members: list[np.ndarray], shares_root: np.ndarray, stretch: float
) -> list[Curve]:
    """Continue the ends in straight lines as far as their cells reach.

    Lines that share their root continue backwards along the mean of their chords, and less if they diverge.
    """
    chords = np.array([_compute_end_chords(line) for line in lines])
    chord_lengths = np.linalg.norm(chords[:, 0], axis=1, keepdims=True)
    averaging = shares_root / shares_root.sum(axis=1, keepdims=True)
    directions = averaging @ divide_or_zero(chords[:, 0], chord_lengths)
    coherence = np.linalg.norm(directions, axis=1, keepdims=True)
    chords[:, 0] = directions * np.maximum(2 * coherence - 1, 0) * (averaging @ chord_lengths)
    lines = [
        np.vstack([line[0] + stretch * first, line, line[-1] + stretch * last])
        for line, (first, last) in zip(lines, chords, strict=True)
    ]
    arc_lengths, spans = [], []
    for line, cells in zip(lines, members, strict=True):
        lengths = _compute_arc_lengths(line)
        arc_lengths.append(lengths - lengths[1])
        projection = project_on_polyline(PaddedCoordinates(cells), line)
        times = np.interp(projection.segment + projection.fraction, np.arange(len(line)), arc_lengths[-1])
        spans.append((min(times.min(), 0), max(times.max(), arc_lengths[-1][-2])))
    origins = np.where(shares_root, np.array(spans)[:, 0], 0).min(axis=1)
    curves = []
    for line, lengths, origin, (_, end) in zip(lines, arc_lengths, origins, spans, strict=True):
        times = np.concatenate([[origin], lengths[1:-1], [end]])
        curves.append(Curve(interpolate_polyline(times, lengths, line), times - origin))
    return curves


def _compute_arc_lengths(line: np.ndarray) -> np.ndarray:
    return np.append(0, np.cumsum(np.linalg.norm(np.diff(line, axis=0), axis=1)))


def _compute_end_chords(line: np.ndarray) -> np.ndarray:
    """The outward vectors over the first and the last ``CHORD_FRACTION`` of ``line``."""
    lengths = _compute_arc_lengths(line)
    return line[[0, -1]] - interpolate_polyline(
        lengths[-1] * np.array([CHORD_FRACTION, 1 - CHORD_FRACTION]), lengths, line
    )
