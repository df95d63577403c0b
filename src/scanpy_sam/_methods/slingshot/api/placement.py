"""Cells on Slingshot's curves: projecting new cells, and staging the per-cell slots."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ...._anndata import read_embedding
from .. import storage
from ..solver.curves import Placement
from ..solver.fates import compute_lineage_weights
from ..solver.landmarks import sample_landmarks, transfer_probabilities
from ..solver.placement import compute_placement, locate_on_curves
from ..solver.projection import PaddedCoordinates
from ..solver.weights import find_nearest_lineage
from . import inputs
from .cell_tree import read_cell_results

if TYPE_CHECKING:
    from anndata import AnnData

    from ...._anndata import Outputs


def get_fitted_embedding_key(reference: AnnData, *, key: str = storage.KEY) -> str:
    """The ``obsm`` key of the embedding that the curves lie in."""
    return str(storage.read_record(reference, key, curves=True)["params"]["use_rep"])


def project_on_curves(
    reference: AnnData, coordinates: np.ndarray, out: Outputs, *, key: str = storage.KEY, key_added: str | None = None
) -> None:
    """Stage in ``out`` the pseudotimes, lineages and weights of new cells, named after ``key_added`` or else ``key``.

    ``coordinates`` are rows of the fitted embedding; additional columns are ignored.
    """
    record = storage.read_record(reference, key, curves=True)
    use_rep, n_pcs = record["params"]["use_rep"], int(record["params"]["n_pcs"])
    coordinates = np.asarray(coordinates, np.float64)
    if coordinates.ndim != 2 or coordinates.shape[1] < n_pcs or not np.isfinite(coordinates[:, :n_pcs]).all():
        raise ValueError(f"The curves lie in {n_pcs} columns of obsm[{use_rep!r}]. Give as many finite coordinates.")
    if not inputs.is_embedding_unchanged(reference, key):
        raise ValueError(
            f"The reference's curves are stale: its obsm[{use_rep!r}] has changed since they were fitted. "
            "Run `sam.tl.slingshot` on it again."
        )
    scales, probabilities = storage.get_scales(record), None
    values = coordinates[:, :n_pcs] * scales
    if "distance_quantiles" in record:
        cells = project_cells(record, values)
    else:
        results = read_cell_results(reference, key)
        points = read_embedding(reference, use_rep, n_pcs).values * scales
        landmarks = sample_landmarks(points, np.flatnonzero(~results.is_outlier), np.random.default_rng(0))
        probabilities = transfer_probabilities(points[landmarks], results.probabilities[landmarks], values)
        cells = project_weighted_cells(record, values, get_fate_weights(record, probabilities))
    add_cell_outputs(out, key_added or key, record, cells, probabilities)


def get_fate_weights(record: dict[str, Any], probabilities: np.ndarray) -> np.ndarray:
    """The lineages × cells weights that follow from fate ``probabilities``."""
    weights = compute_lineage_weights(probabilities, record["fate_fractions"]).T
    return weights if record["curve_params"]["reweight"] else np.ceil(weights)


def project_weighted_cells(record: dict[str, Any], values: np.ndarray, weights: np.ndarray) -> Placement:
    """Project cells whose lineage ``weights`` are known on the curves."""
    times, distances = locate_on_curves(PaddedCoordinates(values), inputs.read_curves(record))
    return Placement(times, weights, distances)


def project_cells(record: dict[str, Any], values: np.ndarray) -> Placement:
    """Project cells that were excluded from the fit on its curves, and weight them by their distances."""
    members = np.array([np.isin(record["hosts"], path) for path in storage.get_paths(record).values()])
    options = {name: bool(record["curve_params"][name]) for name in ("reweight", "reassign")}
    return compute_placement(
        values,
        inputs.read_curves(record),
        record["distance_quantiles"],
        record["centers"] * storage.get_scales(record),
        members,
        **options,
    )


def add_cell_outputs(
    out: Outputs,
    key: str,
    record: dict[str, Any],
    cells: Placement,
    probabilities: np.ndarray | None,
    is_outlier: np.ndarray | bool = False,
) -> None:
    """Fill the ``obs`` and ``obsm`` slots. By default the fate probabilities are the normalized weights.

    Outliers are on no lineage, so that they do not enter gene trends, but they keep an overall pseudotime.
    """
    weights = np.where(is_outlier, 0, cells.weights)
    for index, time in enumerate(cells.pseudotime):
        out.obs[storage.get_pseudotime_key(key, index)] = np.where(weights[index] > 0, time, np.nan)
    out.obs[storage.get_pseudotime_key(key)] = np.average(cells.pseudotime, axis=0, weights=cells.weights)
    nearest = np.where(is_outlier, -1, find_nearest_lineage(cells.weights, cells.squared_distance))
    out.obs[storage.get_lineage_key(key)] = pd.Categorical.from_codes(nearest, list(storage.get_paths(record)))
    out.obsm[storage.get_weights_key(key)] = np.ascontiguousarray(weights.T)
    probabilities = (cells.weights / cells.weights.sum(axis=0)).T if probabilities is None else probabilities
    out.obsm[storage.get_probabilities_key(key)] = np.ascontiguousarray(probabilities)
