"""What ``tl.markers`` fits: the matrix, the observations, their covariates and their weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np
from anndata import AnnData

from .... import _anndata
from ...._anndata import get_source
from ...._anndata.samples import read_normalized_values, read_pseudobulk_expression, read_summable_values
from ...._matrix import select_native_dtype
from ...._numerics.linear_model import Method, Weights
from ...._numerics.linear_model.counts import NormalizedValues
from ...._numerics.linear_model.pseudobulk import Libraries
from ...._numerics.linear_model.sums import Design
from ..solver.fit import MarkerFit, fit_cells, fit_cells_by_limma, fit_libraries

WeightType = Literal["auto", "precision", "probability"]


@dataclass(frozen=True)
class Observations:
    """The group and covariates of each cell, or with ``libraries`` of each library."""

    codes: np.ndarray
    covariates: np.ndarray
    libraries: Libraries | None


def read_observations(
    adata: AnnData,
    labels: _anndata.Labels,
    covariates: str | Sequence[str] | None,
    sample_key: str | None,
    min_cells: int,
) -> Observations:
    """Check the design, before the matrix is read."""
    _anndata.check_min_integer("min_cells", min_cells, 1)
    codes, values, libraries = labels.codes, _anndata.build_design(adata, covariates).to_numpy(), None
    if sample_key is not None:
        samples = _anndata.read_labels(adata, sample_key).codes
        if missing := np.count_nonzero((samples < 0) & (codes >= 0)):
            raise ValueError(f"adata.obs[{sample_key!r}] has {missing:,} missing values. Label or drop those cells.")
        libraries = Libraries.from_labels(codes, samples, min_cells)
        codes, values = libraries.groups, libraries.average_covariates(values)
    design = Design.from_codes(codes, values)
    if design.confounded:
        raise ValueError(
            f"covariates={covariates!r} are confounded with the groups of adata.obs[{labels.key!r}], so their effects "
            "cannot be told apart. Drop that covariate; if it names replicates, pass it as sample_key instead."
        )
    if design.residual_df < 1:
        unit = "cells" if libraries is None else f"pools of cells by {sample_key!r}"
        raise ValueError(
            f"There are {design.sizes.sum():,} {unit} in {len(labels.names):,} groups, which leaves no replicates to "
            "estimate a variance. Use fewer groups or covariates, or more replicates."
        )
    return Observations(codes, values, libraries)


def select_model(method: Method | None, *, is_pooled: bool, is_weighted: bool, check_rare: bool) -> Method | None:
    """The limma method to fit, or ``None`` for the default model."""
    if method or (check_rare and not is_weighted):
        return method
    return "voom" if is_pooled else "trend"


def read_expression(
    adata: AnnData,
    groupby: str,
    layer: str | None,
    units: _anndata.Units,
    use_raw: bool | None,
    *,
    need: Literal["log", "counts", "pseudobulk"],
    all_genes: bool,
) -> tuple[AnnData, _anndata.Expression]:
    """The object that holds the matrix (``adata``, or its ``raw``), and the matrix.

    Where ``raw`` stands in for ``X``, ``all_genes`` also tests the genes that only ``raw`` has.
    """

    def read_matrix(data: AnnData, search: bool) -> _anndata.Expression:
        inherit = get_source(adata, "obs", groupby) if data is adata and search else None
        if need == "pseudobulk":
            return read_pseudobulk_expression(data, layer, units, inherit, search=search)
        return _anndata.read_expression(data, layer, units, need=need, inherit=inherit, out_of_core=True, search=search)

    if use_raw and (adata.raw is None or layer is not None):
        raise ValueError("use_raw=True needs adata.raw, and no layer. Pass use_raw=False.")
    if not use_raw:
        expression = read_matrix(adata, True)
        if expression.source.raw and use_raw is not None:
            return adata, read_matrix(adata, False)
        if not (expression.source.raw and all_genes and adata.raw.n_vars > adata.n_vars):
            return adata, expression
    raw = _anndata.read_raw(adata)
    expression = read_matrix(raw, False)
    return raw, replace(expression, source=replace(expression.source, raw=True))


def fit_markers(
    adata: AnnData,
    expression: _anndata.Expression,
    observations: Observations,
    mask: np.ndarray,
    method: Method | None,
    weights_layer: str | None,
    weight_type: WeightType,
    check_rare: bool,
) -> MarkerFit:
    """Fit the result of :func:`select_model` to cells or to libraries."""
    _anndata.check_option("weight_type", weight_type, get_args(WeightType))
    codes, covariates, libraries = observations.codes, observations.covariates, observations.libraries
    if libraries and weights_layer is not None:
        raise ValueError("weights_layer weighs single cells, and sample_key pools them. Pass only one of the two.")
    n_groups, n_covariates = codes.max() + 1, covariates.shape[1]
    per_gene = 10 * len(codes) if libraries else 4 * n_groups * (n_covariates + 5)
    if libraries or method == "voom" or weights_layer is not None:
        n_samples = len(np.unique(libraries.samples)) if libraries else 0
        n_means, n_slopes = max(n_groups, n_samples), n_covariates + min(n_groups, n_samples)
        per_gene += 6 * (n_means + n_slopes / 2) * (n_slopes + 2)
    _anndata.require_memory(8 * per_gene * adata.n_vars, "This model", "Use fewer groups, samples or covariates.")
    if libraries:
        fit = fit_libraries(read_summable_values(expression), libraries, mask, method, covariates, check_rare)
        if untested := np.count_nonzero(~fit.tested):
            _anndata.logger.warning("%d of %d genes have too few counts to test.", untested, len(fit.tested))
        return fit
    if method is None:
        return fit_cells(read_normalized_values(expression), codes, mask, covariates)

    def read_values() -> NormalizedValues:
        return read_normalized_values(_anndata.apply_log_normalization(expression) if method == "voom" else expression)

    # voom's kernels widen each count as they read it, so the native dtype avoids a copy.
    matrix = select_native_dtype(expression.matrix) if method == "voom" else expression.to_log2()
    weights = None if weights_layer is None else _read_weights(adata, weights_layer, weight_type, expression)
    return fit_cells_by_limma(
        matrix, codes, mask, method, covariates, weights, expression.library_sizes, read_values if check_rare else None
    )


def _read_weights(adata: AnnData, key: str, kind: WeightType, expression: _anndata.Expression) -> Weights:
    if key not in adata.layers:
        raise ValueError(
            f"weights_layer={key!r} is not a layer of the matrix being tested. `sam.tl.zinbwave` can write one. "
            f"Layers present: {_anndata.format_first_values(name for name in adata.layers if name) or 'none'}."
        )
    weights = _anndata.read_expression(adata, key, "linear", need="any", out_of_core=True)
    weights.check_non_negative("Weights cannot be negative.")
    if not weights.scan.n_nonzero:
        raise ValueError(f"{weights.name} holds only zeros, so no cell has any weight. Pass another weights_layer.")
    if kind == "probability" and weights.scan.maximum > 1:
        raise ValueError(f"{weights.name} reaches {weights.scan.maximum:.3g}. Pass weight_type='precision' for these.")
    # ZINB weights are at most 1, and exactly 1 wherever the count is positive.
    ones = weights.scan.n_nonzero - weights.scan.n_fractional
    zinb = weights.scan.maximum == 1 and (ones >= expression.scan.n_nonzero or bool(get_source(adata, "layers", key)))
    return Weights(weights.matrix, probabilities=zinb if kind == "auto" else kind == "probability")
