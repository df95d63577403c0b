"""The query's genes and matrix, and their linear map into the reference's embedding."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ... import _anndata
from ..._anndata import Source, get_source
from ..._anndata.annotations import SYMBOL_COLUMNS
from ..sam.solver import normalize_cell_norms, project_cells
from ..sam.storage import IN_MASK, LINEAR_MEAN, MEAN, SamKeys
from .solver import normalize_to_reference

if TYPE_CHECKING:
    from anndata import AnnData


def match_query_genes(query: AnnData, reference: AnnData) -> np.ndarray:
    """For each gene of the reference, its index in the query, or -1."""
    if query.var_names.equals(reference.var_names):
        return np.arange(query.n_vars)
    columns = [reference.var[column].astype(str) for column in SYMBOL_COLUMNS if column in reference.var]
    candidates = [_match_names(query, pd.Index(names)) for names in (reference.var_names, *columns)]
    return max(candidates, key=lambda indices: np.count_nonzero(indices >= 0))


def _match_names(query: AnnData, reference_names: pd.Index) -> np.ndarray:
    names = pd.Series(reference_names.str.strip())
    matches = _anndata.match_genes(query, names)
    # A name that repeats is matched in order: the second with the second.
    options = zip((matches.get(name, []) for name in names), names.groupby(names).cumcount(), strict=True)
    indices = np.array(
        [candidates[occurrence] if occurrence < len(candidates) else -1 for candidates, occurrence in options]
    )
    # Of reference genes that differ only in case, the one that is spelled as in the query keeps the match.
    is_exact = names.to_numpy(object) == query.var_names.str.strip().to_numpy(object)[indices]
    return np.where(pd.Series(indices).duplicated(keep=False) & ~is_exact, -1, indices)


def find_missing_genes(
    reference: AnnData, keys: SamKeys, fit: dict[str, Any], indices: np.ndarray, max_missing: float
) -> tuple[np.ndarray, float]:
    """Which of the fit's genes the query lacks, and their fraction of its weight."""
    is_loaded, weights = np.asarray(reference.varm[keys.loadings]).any(axis=1), reference.var[keys.weight].to_numpy()
    if is_loaded.sum() != fit["n_loaded_genes"]:
        raise ValueError("The reference's fit is stale: genes were dropped since. Run `sam.tl.sam(reference)` again.")
    missing = is_loaded & (indices < 0)
    missing_weight = float(weights[missing].sum() / weights[is_loaded].sum())
    message = (
        f"The query lacks {missing.sum():,} of the fit's {is_loaded.sum():,} genes, "
        f"with {missing_weight:.0%} of their weight"
    )
    if missing_weight > max_missing or missing.sum() == is_loaded.sum():
        raise ValueError(
            f"{message}: {_anndata.format_first_values(reference.var_names[missing], 5)}. Check that both use the "
            "same kind of gene names, or fit the reference on the shared genes with "
            "`sam.tl.sam(reference, mask_var=...)`."
        )
    if missing.any():
        _anndata.logger.warning("%s. They count as being at their means in the reference.", message)
    return missing, missing_weight


def read_query_expression(
    query: AnnData, reference: AnnData, fit: dict[str, Any], source: Source, layer: str | None, units: _anndata.Units
) -> _anndata.Expression:
    """Read ``layer``; by default the layer in ``source``, that of the reference's fit, if ``query`` has it."""
    if layer is None and source.layer is not None and source.layer in query.layers:
        layer = source.layer
    expression = _anndata.read_expression(query, layer, units, need="any", dtype=np.float32, out_of_core=True)
    expression.check_units_known()
    is_corrected = "dispersion_layer" in fit["params"] or get_source(reference, "layers", source.layer) is not None
    if expression.source.units != "log" or not (is_corrected or units == "log"):
        expression.check_non_negative(
            "The reference was not fitted on scaled values: project `query.raw.to_adata()`, or name a layer of "
            "counts or logarithms. If these are corrected logarithms, pass units='log'."
        )
    return expression


def compute_linear_coordinates(
    expression: _anndata.Expression,
    gene_indices: np.ndarray,
    reference: AnnData,
    keys: SamKeys,
    fit: dict[str, Any],
    source: Source,
) -> np.ndarray:
    """Return ``(x - mean) @ loadings + origin`` for the query, normalised as the reference was."""
    moments, loadings = np.asarray(reference.varm[keys.moments]), np.asarray(reference.varm[keys.loadings])
    is_shared = gene_indices >= 0
    query_base = expression.base if expression.source.units == "log" else None
    total = None if query_base and expression.scan.n_negative else moments[is_shared, LINEAR_MEAN].sum()
    matrix = normalize_to_reference(
        expression.matrix, query_base, source.base or math.e, gene_indices[is_shared], total
    )
    if fit["params"]["scaling"] == "cells":
        mask = np.isin(np.arange(matrix.shape[1]), gene_indices[moments[:, IN_MASK] > 0])
        matrix = normalize_cell_norms(matrix, mask)
    is_used = is_shared & loadings.any(axis=1)
    coordinates = project_cells(matrix, gene_indices[is_used], loadings[is_used])
    return coordinates + (fit["origin"] - moments[is_used, MEAN] @ loadings[is_used]).astype(np.float32)
