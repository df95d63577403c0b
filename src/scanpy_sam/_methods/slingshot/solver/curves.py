"""Simultaneous principal curves, as R's slingshot fits them."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from ...._parallel import show_progress
from .projection import PaddedCoordinates, Projection, interpolate_polyline, project_on_polyline
from .smoother import fit_smoothing_spline
from .tree import Paths
from .weights import compute_weights, rank_distances

_N_CURVE_POINTS = 150
_COSINE_HALF_WIDTH = 1 / np.sqrt(1 / 3 - 2 / np.pi**2)  # half the width of the cosine kernel of unit variance
#: The ranks at which a fit keeps its cells' distances; closer together in the tail, where weights change fastest.
RANKS = 1 - np.linspace(1, 0, 201) ** 2


@dataclass(frozen=True)
class Settings:
    """The options of ``tl.slingshot_curves``."""

    shrink: float = 1.0
    stretch: float = 2.0
    extend: str = "line"
    reweight: bool = True
    reassign: bool = True
    uncurl: bool = True
    df: float = 5.0
    tol: float = 1e-3
    max_iter: int = 15


@dataclass(frozen=True)
class Curve:
    """A polyline, and the pseudotime at its vertices."""

    points: np.ndarray
    pseudotime: np.ndarray


@dataclass(frozen=True)
class Placement:
    """Lineages × cells arrays, which are filled whether or not a cell is on the lineage."""

    pseudotime: np.ndarray
    weights: np.ndarray
    squared_distance: np.ndarray


@dataclass(frozen=True)
class FittedCurves:
    """The curves, and the course of the iteration."""

    curves: list[Curve]
    n_iter: int
    converged: bool


@dataclass(frozen=True)
class Fit(FittedCurves):
    """The curves, the cells on them, and the members' squared distances at :data:`RANKS`."""

    cells: Placement
    quantiles: np.ndarray
    #: For each lineage, the correlation of its pseudotime with that along the straight lines between its clusters.
    path_correlation: np.ndarray


@dataclass(frozen=True)
class CurveState:
    """A curve being fitted: its resampled points, and every cell's projection on it."""

    points: np.ndarray
    time: np.ndarray
    weights: np.ndarray
    projection: Projection
    zero: float = 0.0

    @property
    def grid(self) -> np.ndarray:
        """The times that averaging and blending give to ``points``: those of all cells, as in R."""
        return _build_grid(self.time, self.time.max())


def fit_curves(values: np.ndarray, codes: np.ndarray, paths: Paths, settings: Settings) -> Fit:
    """Fit one curve to each of ``paths``. Every cell's code must be on one of them."""
    coordinates = PaddedCoordinates(values)
    states = initialize_curves(coordinates, values, codes, paths, settings.extend)
    weights = np.array([state.weights for state in states])
    initial_times = np.where(weights > 0, [state.time for state in states], np.nan)
    groups, rejoined = _group_lineages(paths) if settings.shrink > 0 else ([], [])
    undivided = ~np.isin(codes, rejoined)
    distances = _stack_distances(states)
    error, n_iter, converged = distances[weights > 0].sum(), 0, False
    absolute_tolerance = 1e-20 * np.square(coordinates.rows).sum()
    for _ in show_progress(range(settings.max_iter), "Fitting curves"):
        weights = _update_weights(distances, weights, settings)
        states = [
            _update_principal_curve(coordinates, state, member, settings)
            for state, member in zip(states, weights, strict=True)
        ]
        states, groups = _shrink_curves(coordinates, states, groups, undivided, settings)
        distances = _stack_distances(states)
        previous_error, error, n_iter = error, distances[weights > 0].sum(), n_iter + 1
        if converged := bool(abs(previous_error - error) <= settings.tol * previous_error + absolute_tolerance):
            break
    cells = Placement(np.maximum([state.time for state in states], 0), weights, distances)
    return build_fit(FittedCurves(list(map(_to_curve, states)), n_iter, converged), cells, initial_times, settings)


def initialize_curves(
    coordinates: PaddedCoordinates, values: np.ndarray, codes: np.ndarray, paths: Paths, extend: str
) -> list[CurveState]:
    """The polyline through the cluster centers of each path."""
    centers = {code: values[codes == code].mean(axis=0) for code in set().union(*paths)}
    return [
        _initialize_curve(coordinates, values, codes, path, np.array([centers[code] for code in path]), extend)
        for path in paths
    ]


def build_fit(fitted: FittedCurves, cells: Placement, initial_times: np.ndarray, settings: Settings) -> Fit:
    """Update the weights once more, and summarize. ``initial_times`` is NaN outside each lineage's clusters."""
    distances = cells.squared_distance
    weights = _update_weights(distances, cells.weights, settings)
    fractions = (weights / weights.sum(axis=0))[weights > 0]
    quantiles = np.quantile(distances[weights > 0], RANKS, weights=fractions, method="inverted_cdf")
    path_correlation = [
        _compute_correlation(initial[np.isfinite(initial)], final[np.isfinite(initial)])
        for initial, final in zip(initial_times, cells.pseudotime, strict=True)
    ]
    cells = replace(cells, weights=weights)
    return Fit(fitted.curves, fitted.n_iter, fitted.converged, cells, quantiles, np.array(path_correlation))


def _compute_correlation(a: np.ndarray, b: np.ndarray) -> float:
    return np.corrcoef(a, b)[0, 1] if np.ptp(a) > 0 and np.ptp(b) > 0 else 1.0


def _stack_distances(states: list[CurveState]) -> np.ndarray:
    return np.array([state.projection.squared_distance for state in states])


def _update_weights(distances: np.ndarray, weights: np.ndarray, settings: Settings) -> np.ndarray:
    if len(weights) == 1 or not (settings.reweight or settings.reassign):
        return weights
    new = compute_weights(
        rank_distances(distances, weights), weights, reweight=settings.reweight, reassign=settings.reassign
    )
    is_empty = ~new.any(axis=1)
    new[is_empty] = weights[is_empty]
    return new


def _to_curve(state: CurveState) -> Curve:
    time, points = state.projection.compute_outline()
    return Curve(points, time - state.zero)


def _build_grid(time: np.ndarray, end: float) -> np.ndarray:
    """Where a curve is sampled: evenly, or at the cells themselves if they are few."""
    return np.linspace(time.min(), end, _N_CURVE_POINTS) if len(time) > _N_CURVE_POINTS else np.sort(time)


def _project_and_resample(
    coordinates: PaddedCoordinates, vertices: np.ndarray, stretch: float, weights: np.ndarray, *, trim: bool = False
) -> CurveState:
    """Project all cells, and resample their path. With ``trim``, time spans the cells that have weight."""
    projection = project_on_polyline(coordinates, vertices, stretch)
    time = projection.compute_arc_lengths()
    span = time[weights > 0] if trim else time
    points = interpolate_polyline(_build_grid(time, span.max()), *projection.path)
    zero = span.min()
    return CurveState(points, time - zero, weights, projection, zero)


def _compute_principal_axis(values: np.ndarray) -> tuple[np.ndarray, float]:
    """The first principal axis, signed so that its first loading is negative, and the standard deviation along it."""
    centered = values - values.mean(axis=0)
    variances, axes = np.linalg.eigh(centered.T @ centered / max(len(values) - 1, 1))
    axis = axes[:, -1]
    return axis * -np.sign(axis[np.abs(axis) > 1e-6][0]), np.sqrt(max(variances[-1], 0))


def _initialize_curve(
    coordinates: PaddedCoordinates,
    values: np.ndarray,
    codes: np.ndarray,
    path: list[int],
    centers: np.ndarray,
    extend: str,
) -> CurveState:
    """The polyline through the centres, as far as the lineage's own cells reach."""
    weights = np.isin(codes, path).astype(np.float64)
    members = values[weights > 0]
    if len(path) == 1:
        axis, deviation = _compute_principal_axis(members)
        centers = centers + np.outer([-1, 1], axis * deviation)
    elif extend == "pc1":
        tips = []
        for end, inner in ((0, 1), (-1, -2)):
            axis, deviation = _compute_principal_axis(values[codes == path[end]])
            tips.append(centers[end] + np.copysign(deviation, axis @ (centers[end] - centers[inner])) * axis)
        centers = np.vstack([tips[0], centers, tips[1]])
    projection = project_on_polyline(
        PaddedCoordinates(members), centers, 0.0 if extend == "none" and len(path) > 1 else np.inf
    )
    return _project_and_resample(coordinates, projection.path[1], 0.0, weights)


def _update_principal_curve(
    coordinates: PaddedCoordinates, state: CurveState, weights: np.ndarray, settings: Settings
) -> CurveState:
    """One step of a principal curve: smooth with the weights that the track has, and give it the new ones."""
    spline = fit_smoothing_spline(coordinates, state.time, state.weights, settings.df)
    times = np.sort(state.time)
    grid = _build_grid(times, state.time[state.weights > 0].max())
    # The spline is followed where there are cells, and gaps are crossed in a straight line.
    after = np.searchsorted(times, grid).clip(1, len(times) - 1)
    occupied_times = np.unique(times[np.append(after - 1, after)])
    return _project_and_resample(
        coordinates,
        interpolate_polyline(grid, occupied_times, spline(occupied_times)),
        settings.stretch,
        weights,
        trim=True,
    )


def _group_lineages(paths: Paths) -> tuple[list[frozenset[int]], list[int]]:
    """The sets of lineages that begin alike, smallest first; and the clusters where given lineages meet again."""
    sharing: dict[tuple[int, ...], set[int]] = {}
    for lineage, path in enumerate(paths):
        for length in range(1, len(path) + 1):
            sharing.setdefault(tuple(path[:length]), set()).add(lineage)
    groups = {frozenset(group) for group in sharing.values() if len(group) > 1}
    routes = Counter(beginning[-1] for beginning in sharing)
    return sorted(groups, key=lambda group: (len(group), sorted(group))), [c for c, n in routes.items() if n > 1]


def _shrink_curves(
    coordinates: PaddedCoordinates,
    states: list[CurveState],
    groups: list[frozenset[int]],
    undivided: np.ndarray,
    settings: Settings,
) -> tuple[list[CurveState], list[frozenset[int]]]:
    """Pull curves towards their average where they share cells; return them with the groups that stay tied."""
    nodes, top = list(states), list(range(len(states)))  # top: the latest average that holds each lineage
    shrinkage_steps, active_groups = [], []
    for group in groups:
        children = sorted({top[lineage] for lineage in group})
        parts = [nodes[child] for child in children]
        common = undivided & np.all([part.weights > 0 for part in parts], axis=0)
        fractions = [_compute_shrinkage_weights(part, common) for part in parts]
        if all(fraction.any() for fraction in fractions):
            active_groups.append(group)
            shrinkage_steps.append((len(nodes), children, fractions))
        top = [len(nodes) if lineage in group else node for lineage, node in enumerate(top)]
        nodes.append(_average_curves(coordinates, parts, settings.stretch))
    for parent, children, fractions in reversed(shrinkage_steps):
        for child, fraction in zip(children, fractions, strict=True):
            state, shrinkage = nodes[child], settings.shrink * fraction[:, None]
            target = interpolate_polyline(state.grid, nodes[parent].grid, nodes[parent].points)
            nodes[child] = _project_and_resample(
                coordinates, shrinkage * target + (1 - shrinkage) * state.points, settings.stretch, state.weights
            )
    return nodes[: len(states)], active_groups


def _average_curves(coordinates: PaddedCoordinates, parts: list[CurveState], stretch: float) -> CurveState:
    grid = np.linspace(0, min(part.time.max() for part in parts), len(parts[0].points))
    points = np.mean([interpolate_polyline(grid, part.grid, part.points) for part in parts], axis=0)
    return _project_and_resample(coordinates, points, stretch, np.sum([part.weights for part in parts], axis=0))


def _compute_shrinkage_weights(state: CurveState, common: np.ndarray) -> np.ndarray:
    """From 1 to 0 between the boxplot whiskers of the shared cells' times, at the track's points."""
    times = np.sort(state.time[common])
    if not len(times):
        return np.zeros(len(state.points))
    depth = ((len(times) + 3) // 2) / 2 - 1
    lower, upper = np.interp([depth, len(times) - 1 - depth], np.arange(len(times)), times)
    inside = times[(times >= lower - 1.5 * (upper - lower)) & (times <= upper + 1.5 * (upper - lower))]
    if inside[-1] - inside[0] <= 1e-9 * np.ptp(state.time):
        return np.zeros(len(state.points))
    return evaluate_shrink_profile((state.grid - inside[0]) / (inside[-1] - inside[0]))


def evaluate_shrink_profile(position: np.ndarray) -> np.ndarray:
    """The survival function of the cosine kernel, with ±3 standard deviations at ``position`` 0 and 1."""
    x = (6 * position - 3 + 3 / 511) / _COSINE_HALF_WIDTH  # R sums the density on 512 points, which adds half a step
    return np.where(x >= 1, 0, np.where(x <= -1, 1, (1 - x - np.sin(np.pi * x) / np.pi) / 2))
