"""Projecting additional cells on fitted curves."""

from __future__ import annotations

import numpy as np

from .curves import RANKS, Curve, Placement
from .projection import PaddedCoordinates, project_on_polyline
from .weights import compute_weights, find_nearest_lineage


def locate_cells(coordinates: PaddedCoordinates, curve: Curve) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's pseudotime on ``curve``, and its squared distance from it."""
    projection = project_on_polyline(coordinates, curve.points)
    time = np.interp(projection.segment + projection.fraction, np.arange(len(curve.pseudotime)), curve.pseudotime)
    return np.maximum(time, 0), projection.squared_distance


def locate_on_curves(coordinates: PaddedCoordinates, curves: list[Curve]) -> tuple[np.ndarray, np.ndarray]:
    """The results of :func:`locate_cells`, as curves × cells arrays."""
    times, distances = zip(*(locate_cells(coordinates, curve) for curve in curves), strict=True)
    return np.array(times), np.array(distances)


def compute_placement(
    values: np.ndarray,
    curves: list[Curve],
    quantiles: np.ndarray,
    centers: np.ndarray,
    members: np.ndarray,
    *,
    reweight: bool,
    reassign: bool,
) -> Placement:
    """Compute pseudotimes and weights of new cells by the rules of the fit.

    A cell starts on its nearest curve and on the lineages of its nearest cluster (``members`` is lineages × clusters).
    """
    from scipy.spatial import KDTree

    coordinates = PaddedCoordinates(values)
    time, distances = locate_on_curves(coordinates, curves)
    weights = members[:, KDTree(centers).query(values)[1]].astype(np.float64)
    weights[find_nearest_lineage(np.ones(weights.shape), distances), np.arange(len(values))] = 1
    ranks = np.asarray(np.interp(distances, quantiles, RANKS))
    return Placement(time, compute_weights(ranks, weights, reweight=reweight, reassign=reassign), distances)
