"""Slingshot's second step, from the stored tree to the staged curves."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .... import _anndata
from .. import storage
from ..solver.anchored_curves import fit_anchored_curves, fit_cluster_curves
from ..solver.curves import Fit, FittedCurves, Placement, Settings, fit_curves
from ..solver.distances import split_by_cluster
from .placement import add_cell_outputs, get_fate_weights, project_cells, project_weighted_cells

if TYPE_CHECKING:
    from ...._anndata import Labels, Outputs
    from .cell_tree import CellResults

_MIN_PATH_CORRELATION = 0.85


def validate_settings(settings: Settings) -> Settings:
    """Return ``settings``, or raise ``ValueError`` if an option is out of range."""
    _anndata.check_range("shrink", settings.shrink, 0, 1)
    _anndata.check_range("stretch", settings.stretch, 0, 1e6)
    _anndata.check_range("df", settings.df, 2, 40)
    _anndata.check_range("tol", settings.tol, 0)
    _anndata.check_min_integer("max_iter", settings.max_iter, 0)
    _anndata.check_option("extend", settings.extend, ("line", "none", "pc1"))
    for name in ("reweight", "reassign", "uncurl"):
        _anndata.check_option(name, getattr(settings, name), (True, False))
    return settings


def add_curves(
    out: Outputs,
    key: str,
    record: dict[str, Any],
    clusters: Labels,
    values: np.ndarray,
    cell_results: CellResults | None,
    settings: Settings,
) -> None:
    """Fit the curves in the rescaled coordinates ``values``, project all cells on them, and stage the results."""
    if record["params"].get("flavor", "r") == "r":  # Trees stored by 0.2.0 have no flavor.
        settings = replace(settings, uncurl=False)
    _anndata.require_memory(
        len(values) * (200 * len(record["names"]) + 32 * values.shape[1]),
        f"Fitting {len(record['names']):,} curves to {len(values):,} cells",
        "Lower n_pcs, or use fewer cells.",
    )
    scales = storage.get_scales(record)
    centers = np.array([cells.mean(axis=0) for cells in split_by_cluster(values, clusters.codes, len(clusters.names))])
    record = {name: value for name, value in record.items() if name != "distance_quantiles"}
    record |= {"centers": centers / scales, "curve_params": asdict(settings)}
    if cell_results is not None and settings.uncurl:
        weights = get_fate_weights(record, cell_results.probabilities)
        fitted_weights = weights * ((clusters.codes >= 0) & ~cell_results.is_outlier)
        if empty := record["names"][~fitted_weights.any(axis=1)].tolist():
            raise ValueError(
                f"The stored lineages are stale: no cells are left in {_anndata.format_first_values(empty)}. "
                "Run `sam.tl.slingshot_lineages` again."
            )
        anchors = np.broadcast_to(cell_results.times, weights.shape)
        fit = fit_anchored_curves(values, anchors, fitted_weights, np.zeros(len(weights)), settings)
        record |= _build_curve_record(fit, scales)
        cells = project_weighted_cells(record, values, weights)
    else:
        record, cells = _fit_to_clusters(record, clusters, values, settings)
    out.uns[key] = record
    if cell_results is None:
        add_cell_outputs(out, key, record, cells, None)
    else:
        add_cell_outputs(out, key, record, cells, cell_results.probabilities, cell_results.is_outlier)


def _build_curve_record(fit: FittedCurves, scales: np.ndarray) -> dict[str, Any]:
    curves = {str(i + 1): asdict(replace(curve, points=curve.points / scales)) for i, curve in enumerate(fit.curves)}
    return {"curves": curves, "n_iter": fit.n_iter, "converged": fit.converged}


def _fit_to_clusters(
    record: dict[str, Any], clusters: Labels, values: np.ndarray, settings: Settings
) -> tuple[dict[str, Any], Placement]:
    """Fit each curve to the cells of its lineage's clusters, and project the other cells."""
    code = {name: index for index, name in enumerate(clusters.names)}
    paths = [[code[name] for name in path] for path in storage.get_paths(record).values()]
    hosts = np.array([*(code[str(name)] for name in record["hosts"]), -1])[clusters.codes]
    is_fitted = np.isin(hosts, np.concatenate(paths))
    fit = (fit_cluster_curves if settings.uncurl else fit_curves)(values[is_fitted], hosts[is_fitted], paths, settings)
    _log_fit_diagnostics(fit, record["names"], settings)
    record = record | _build_curve_record(fit, storage.get_scales(record)) | {"distance_quantiles": fit.quantiles}
    if is_fitted.all():
        return record, fit.cells
    projected, order = project_cells(record, values[~is_fitted]), np.argsort(np.argsort(~is_fitted, kind="stable"))
    arrays = {name: np.hstack([array, getattr(projected, name)])[:, order] for name, array in vars(fit.cells).items()}
    return record, Placement(**arrays)


def _log_fit_diagnostics(fit: Fit, names: np.ndarray, settings: Settings) -> None:
    if not fit.converged and settings.max_iter:
        _anndata.logger.warning("The curves did not converge in max_iter=%d iterations.", settings.max_iter)
    if (fit.path_correlation < _MIN_PATH_CORRELATION).any():
        _anndata.logger.warning(
            "The curve of lineage %s deviates from the order of its clusters; look at `sam.pl.lineage_order`. "
            "A lower df keeps a curve from winding through a wide cluster.",
            _anndata.format_first_values(names[fit.path_correlation < _MIN_PATH_CORRELATION]),
        )
