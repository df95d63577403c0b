"""From the arguments of ``tl.fit_gam`` to the genes, the matrix and the cells that the model sees."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .... import _anndata
from ...._anndata import Expression, Labels, Units, format_first_values, logger
from ...._anndata.samples import read_sample_design
from ...._parallel import get_thread_count
from ..solver import design
from ..solver.curves import Cells, Curves, build_curves, draw_lineages, find_splits
from ..solver.size_factors import MIN_GENES, estimate_stable_size_factors

if TYPE_CHECKING:
    import pandas as pd
    from anndata import AnnData

    from ...._anndata import Source
    from ..solver.fit import Family
    from .lineage_inputs import Lineages

_MIN_CELLS = 5


def select_fit_genes(adata: AnnData, genes: Any, mask_var: Any) -> np.ndarray:
    """The ascending indices of the genes to fit."""
    if genes is not None and mask_var is not None:
        raise ValueError("Pass genes or mask_var, not both.")
    if genes is None:
        return np.flatnonzero(_anndata.read_gene_mask(adata, mask_var))
    return np.sort(_anndata.select_genes(adata, genes, "genes"))


def read_conditions(
    adata: AnnData, condition_key: str | None, sample_key: str | None, reference: Any, replicates: str
) -> tuple[Labels | None, np.ndarray | None]:
    """The conditions with ``reference`` first, and each cell's code in ``sample_key``."""
    _anndata.check_option("replicates", replicates, ("samples", "cells"))
    if condition_key is None:
        if sample_key is not None or reference is not None:
            raise ValueError(
                "sample_key and reference are for comparing conditions, and need condition_key. "
                "To adjust the trends for samples, pass their column as covariates=..."
            )
        return None, None
    if sample_key is not None:
        if replicates == "cells":
            raise ValueError("Pass sample_key or replicates='cells', not both.")
        samples = read_sample_design(adata, condition_key, sample_key, reference)
        codes, subjects = (np.append(values, -1)[samples.codes] for values in (samples.conditions, samples.subjects))
        return Labels(condition_key, codes, samples.condition_names), subjects
    labels = _anndata.read_labels(adata, condition_key)
    if replicates == "samples":
        raise ValueError(
            f"condition_key={condition_key!r} needs sample_key, the column of adata.obs that names each cell's sample "
            "or donor: cells of one sample are not independent replicates. If conditions were assigned to individual "
            "cells, pass replicates='cells'."
        )
    first = 0 if reference is None else labels.find(reference, "reference")
    order = [first, *(code for code in range(len(labels.names)) if code != first)]
    codes = np.append(np.argsort(order), -1)[labels.codes]
    return Labels(condition_key, codes, [labels.names[code] for code in order]), None


def read_model_expression(
    adata: AnnData, layer: str | None, units: Units, family: str, inherit: Source | None
) -> tuple[Expression, Family]:
    """The matrix as it is stored, and the family that suits it."""
    if inherit and inherit.layer is not None and inherit.layer not in adata.layers:
        inherit = None
    if family != "gaussian":
        try:
            return _anndata.read_expression(adata, layer, units, need="counts", inherit=inherit, out_of_core=True), "nb"
        except ValueError:
            if family == "nb":
                raise
    expression = _anndata.read_expression(adata, layer, units, need="any", inherit=inherit, out_of_core=True)
    if expression.source.units == "ambiguous":
        # This raises, with a hint.
        _anndata.read_expression(adata, layer, units, need="log", inherit=inherit, out_of_core=True)
    if expression.source.units != "log":
        expression.check_non_negative("Counts and linear values cannot be negative; for logarithms pass units='log'.")
        logger.warning(
            "%s is read divided by size factors and log-transformed. The matrix is not changed.", expression.name
        )
    elif (family, layer, units) == ("auto", None, "auto"):
        logger.warning("%s holds logarithms and no counts were found, so the trends are Gaussian.", expression.name)
    return expression, "gaussian"


def read_user_size_factors(adata: AnnData, size_factors: str | np.ndarray) -> np.ndarray | None:
    """The user's size factors, or ``None`` for the name of a method."""
    if isinstance(size_factors, str):
        if size_factors in ("stable", "total", "tmm"):
            return None
        if size_factors not in adata.obs:
            raise ValueError(
                f"size_factors must be 'stable', 'total', 'tmm', an obs column or an array; got {size_factors!r}."
            )
        size_factors = _anndata.read_numeric(adata, size_factors)
    values = np.asarray(size_factors, np.float64)
    if values.shape != (adata.n_obs,):
        raise ValueError(f"size_factors must hold one value for each of the {adata.n_obs:,} cells.")
    if n_invalid := np.count_nonzero(~np.isfinite(values) | (values < 0)):
        raise ValueError(
            f"size_factors has {n_invalid:,} negative, NaN or infinite values. Pass factors, not logarithms."
        )
    return values


def assign_cells(
    expression: Expression,
    lineage_set: Lineages,
    conditions: Labels | None,
    sizes: np.ndarray | None,
    n_knots: int,
    rng: np.random.Generator,
) -> tuple[Curves, Cells]:
    """Give each cell a curve and a time; size factors and covariates come later."""
    lineage, n_cells = draw_lineages(lineage_set.times, lineage_set.weights, rng), len(lineage_set.times)
    time = np.where(lineage >= 0, lineage_set.times[np.arange(n_cells), lineage], np.nan)
    condition = np.zeros(n_cells, np.int64) if conditions is None else conditions.codes
    lineage[(condition < 0) | _find_empty_cells(expression, sizes)] = -1
    _check_cells(time, lineage)
    curves, curve = build_curves(
        lineage, condition, time, find_splits(lineage_set.times, lineage_set.membership), n_knots
    )
    return curves, Cells(curve, time, np.ones(n_cells), np.empty((n_cells, 0)))


def _find_empty_cells(expression: Expression, user_sizes: np.ndarray | None) -> np.ndarray:
    """Mask the cells whose size factor is 0."""
    n_cells, n_genes = expression.matrix.shape
    if expression.source.units == "log" or (user_sizes is None and n_genes < MIN_GENES):
        return np.zeros(n_cells, bool)
    return (expression.library_sizes if user_sizes is None else user_sizes) == 0


def _check_cells(time: np.ndarray, lineage: np.ndarray) -> None:
    used = lineage >= 0
    if used.sum() < _MIN_CELLS or not np.ptp(time[used]):
        raise ValueError(
            f"Trends need at least {_MIN_CELLS} cells with expression and a pseudotime that varies; there are "
            f"{used.sum():,} cells, at {len(np.unique(time[used]))} pseudotimes."
        )
    if not used.all():
        logger.warning("%d cells are empty, or have no pseudotime or condition, and are left out.", (~used).sum())


def check_model_size(adata: AnnData, cells: Cells, curves: Curves, smoothing: str) -> None:
    """Raise ``ValueError`` if the model is too large for the cells or for the memory."""
    n_curves, n_knots = len(curves), len(curves.knots)
    n_cells, n_covariates = int(np.count_nonzero(cells.curve >= 0)), cells.covariates.shape[1]
    n_free = n_curves * (n_knots if smoothing == "none" else 2) + n_covariates
    hint = "Use fewer lineages, conditions, covariates or knots."
    if n_free >= n_cells:
        raise ValueError(f"{n_curves} curves and {n_covariates} covariates are too many for {n_cells} cells. {hint}")
    width = n_curves * n_knots + n_covariates
    n_dense = n_knots + np.count_nonzero(np.count_nonzero(cells.covariates, axis=0) > adata.n_obs / 2)
    entries = (
        10 * get_thread_count() * design.choose_block_size(n_cells) * width**2
        + n_cells * (n_dense**2 / 2 + 4 * n_covariates)
        + 2 * adata.n_vars * n_curves * n_knots**2
    )
    _anndata.require_memory(8 * entries, f"A model with {width:,} coefficients for each gene", hint)


def drop_redundant_covariates(cells: Cells, table: pd.DataFrame) -> np.ndarray:
    """The covariates, without collinear columns. Raises ``ValueError`` if one is confounded with the curves."""
    cells = replace(cells, covariates=table.to_numpy())
    redundant = design.find_confounded_covariates(cells)
    if not redundant:
        return cells.covariates
    collinear = design.find_confounded_covariates(
        replace(cells, curve=np.minimum(cells.curve, 0), time=np.zeros(len(cells.time)))
    )
    if confounded := [j for j in redundant if j not in collinear]:
        raise ValueError(
            f"The covariates {format_first_values(table.columns[confounded])} are confounded with the lineages, "
            "the conditions or pseudotime; adjusting for them would remove the trends. Remove them."
        )
    return np.delete(cells.covariates, redundant, axis=1)


def compute_size_factors(expression: Expression, cells: Cells, method: Any) -> np.ndarray:
    """Each cell's depth by the named ``method``, scaled to mean 1."""
    sizes = expression.library_sizes
    if expression.matrix.shape[1] < MIN_GENES:
        _anndata.warn_user(
            f"Cannot estimate size factors from adata.n_vars={expression.matrix.shape[1]} (minimum {MIN_GENES}); "
            "using size_factors=1 for all cells. Pass size_factors=..., or all genes with genes=..."
        )
        return np.ones(len(sizes))
    if method == "stable":
        sizes = estimate_stable_size_factors(expression.matrix, sizes, cells.curve, cells.time)
    elif method == "tmm":
        from ...._numerics import size_factors as scaling

        if expression.matrix.storage != "memory":
            raise ValueError("size_factors='tmm' needs the matrix in memory. Use 'stable', or `adata.to_memory()`.")
        sizes = scaling.estimate_size_factors(expression.matrix.stored, "tmm").effective_totals
    return sizes / sizes[cells.curve >= 0].mean()
