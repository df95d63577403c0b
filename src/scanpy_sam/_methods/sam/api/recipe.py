"""The preprocessing of the SAM paper."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse as sp

from .... import _anndata, _matrix
from ...._anndata import Outputs, public_function
from ...._anndata.checksums import is_in_memory
from ...._matrix import Matrix, Transform, build_layer
from ...._parallel import limit_threads
from ..storage import RECIPE, RECIPE_MASK

if TYPE_CHECKING:
    from anndata import AnnData


@public_function
def recipe_sam(
    adata: AnnData,
    *,
    target_sum: float | None = None,
    min_expression: float = 1.0,
    min_fraction: float = 0.01,
    max_fraction: float = 0.99,
    units: _anndata.Units = "auto",
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Rewrite ``X`` as the paper does: ``log2(x + 1)``, with values near the detection limit set to zero.

    :func:`scanpy_sam.tl.sam` does not need this. To follow the paper, go on with
    ``sam.tl.sam(adata, flavor="paper", mask_var="sam_mask")``. A second call starts again from the kept input.

    Parameters
    ----------
    adata
        Counts, linear values such as TPM, or logarithms, which are converted to base 2.
    target_sum
        Each cell is scaled to this total. By default counts are scaled to the median total, and the rest not at all.
    min_expression
        Logarithms below this become zero.
    min_fraction, max_fraction
        The mask holds the genes that are expressed in this range of fractions of the cells.
    units
        As in :func:`scanpy_sam.tl.sam`.

    Returns
    -------
    ``None``, or the copy, with

    ``X``, ``uns['log1p']``
        The float32 logarithms, sparse if the input was, and their base.
    ``layers['counts']``
        The input; ``layers['input']`` if it is not counts. A name that is taken gets a number.
    ``var['sam_mask']``, ``uns['recipe_sam']``
        The mask, and the name of the ``layer`` that holds the input.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.branching(200, 300)
    >>> sam.pp.recipe_sam(adata)
    >>> adata.uns["log1p"], adata.uns["recipe_sam"]["layer"]
    ({'base': 2}, 'counts')
    """
    out = Outputs(adata, "recipe_sam", copy=copy)
    _anndata.check_range("min_expression", min_expression, 0)
    _anndata.check_range("min_fraction", min_fraction, 0, 1)
    _anndata.check_range("max_fraction", max_fraction, min_fraction, 1)
    if target_sum is not None:
        _anndata.check_range("target_sum", target_sum, 1e-12)
    with limit_threads(n_jobs):
        expression = _read_input(adata, units)
        values = build_layer(expression.matrix.with_transform(_build_transform(expression, target_sum, min_expression)))
        if sp.issparse(values):
            values.eliminate_zeros()
        moments = _matrix.compute_gene_moments(Matrix(values, "memory", np.float32))
    detected_fraction = moments.detected[0] / adata.n_obs

    kept = _keep_input(adata, out, expression.source, copy=copy or adata.is_view)
    out.X = values
    out.var[RECIPE_MASK] = (detected_fraction >= min_fraction) & (detected_fraction <= max_fraction)
    out.uns["log1p"] = {"base": 2}
    out.uns[RECIPE] = {
        "layer": kept,
        "units": expression.source.units,
        "base": expression.base,
        "total": float(moments.mean.sum() * adata.n_obs),
    }
    return out.write()


def _is_recipe_result(adata: AnnData) -> bool:
    """Whether ``X`` is still the result of an earlier call, whose input is still there."""
    earlier = adata.uns.get(RECIPE)
    if not earlier or earlier.get("layer", "") not in adata.layers or not is_in_memory(adata.X):
        return False
    return math.isclose(_matrix.scan_matrix(Matrix.from_array(adata.X, np.float32)).totals.sum(), earlier["total"])


def _keep_input(adata: AnnData, out: Outputs, source: _anndata.Source, *, copy: bool) -> str:
    """Stage a layer for the user's ``X``, unless one holds it. Return the layer that holds what was read."""
    if adata.X is None or _is_recipe_result(adata):
        return source.layer or ""
    is_read = source.layer is None and not source.raw
    name = _find_available_layer_name(
        adata, "counts" if is_read and source.units == "counts" and source.looked_like != "log" else "input"
    )
    if name not in adata.layers:
        out.given_layers[name] = adata.X.copy() if copy else adata.X
    return name if is_read else source.layer or ""


def _read_input(adata: AnnData, units: _anndata.Units) -> _anndata.Expression:
    """``X``, or the input that an earlier call kept if ``X`` is still its result."""
    earlier = adata.uns.get(RECIPE)
    if _is_recipe_result(adata):
        input_units = earlier["units"] if units == "auto" else units
        expression = _anndata.read_expression(adata, earlier["layer"], input_units, need="any", dtype=np.float32)
        # uns['log1p'] is ours by now
        expression = replace(expression, source=replace(expression.source, base=earlier["base"]))
    else:
        expression = _anndata.read_expression(adata, None, units, need="any", dtype=np.float32)
    expression.check_units_known()
    expression.check_non_negative("Run the recipe on counts or on unscaled expression.")
    return expression


def _build_transform(expression: _anndata.Expression, target_sum: float | None, minimum: float) -> Transform:
    unlog = expression.base if expression.source.units == "log" else None
    totals = (
        _matrix.scan_matrix(expression.matrix.with_transform(Transform(unlog=unlog))).totals
        if unlog
        else expression.library_sizes
    )
    scale = (
        _anndata.compute_total_scaling(totals, target_sum)
        if target_sum or expression.source.units == "counts"
        else None
    )
    return Transform(scale, log=True, factor=1 / math.log(2), unlog=unlog, minimum=minimum)


def _find_available_layer_name(adata: AnnData, name: str) -> str:
    """``name`` if it is unused or already holds ``X``, else the first such numbered name."""
    candidate, number = name, 1
    while candidate in adata.layers and (sp.csr_matrix(adata.layers[candidate]) != sp.csr_matrix(adata.X)).nnz:
        number += 1
        candidate = f"{name}_{number}"
    return candidate
