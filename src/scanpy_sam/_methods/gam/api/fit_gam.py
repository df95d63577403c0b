"""Smooth trends of expression along lineages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from .... import _anndata
from ...._anndata import Outputs, Units, check_key_available, public_function
from ...._parallel import limit_threads
from .. import storage
from ..solver import design
from ..solver.blocks import GeneSummary
from ..solver.fit import NOT_CONVERGED, SKIPPED, STATUSES, Fits, fit_genes
from ..solver.inference import Fitted
from ..solver.replicates import build_replicates, compute_component_statistics, compute_sample_covariance
from . import fit_inputs, lineage_inputs

if TYPE_CHECKING:
    from anndata import AnnData


@public_function
def fit_gam(
    adata: AnnData,
    pseudotime: str | Sequence[str] | None = None,
    *,
    weights: str | np.ndarray | None = None,
    lineage_key: str | None = None,
    genes: Any = None,
    mask_var: Any = None,
    family: Literal["auto", "nb", "gaussian"] = "auto",
    condition_key: str | None = None,
    sample_key: str | None = None,
    reference: Any = None,
    replicates: Literal["samples", "cells"] = "samples",
    covariates: str | Sequence[str] | None = None,
    size_factors: str | np.ndarray = "stable",
    n_knots: int = 6,
    smoothing: Literal["reml", "gcv", "none"] = "reml",
    shared_trunk: bool = True,
    min_cells: int = 5,
    layer: str | None = None,
    units: Units = "auto",
    slingshot_key: str = "slingshot",
    key_added: str | None = None,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Fit a smooth trend along each lineage to every gene.

    Each trend is a penalised cubic spline of pseudotime, as in tradeSeq and mgcv. Test them with
    :func:`~scanpy_sam.tl.lineage_genes`, and draw them with :func:`~scanpy_sam.pl.gene_trends`.

    Parameters
    ----------
    adata
        Cells × genes. The matrix may be backed or a Dask array.
    pseudotime
        A column of ``obs``, or one for each lineage; cells without a finite value are off that lineage.
        By default, the lineages of :func:`~scanpy_sam.tl.slingshot`, or else ``'dpt_pseudotime'``.
    weights
        Cells × lineages, or its key in ``obsm``. Each cell is drawn into one lineage in proportion to its weights.
    lineage_key
        A column of ``obs`` that names each cell's lineage, in place of ``weights``.
    genes, mask_var
        Fit only these: names, a mask or a Boolean column of ``var``. Size factors still use all genes.
    family
        ``'nb'`` is negative binomial on counts, and ``'gaussian'`` is least squares on logarithms.
        ``'auto'`` takes the first wherever counts are found.
    condition_key
        A column of ``obs``. Each of its labels gets a trend of its own on each lineage.
    sample_key
        The column of ``obs`` that names each cell's sample or donor; required with ``condition_key``. The
        ``'condition'`` test and the confidence bands then include the variance between samples. The design is paired
        if a label occurs in several conditions.
    reference
        The condition that fold changes are relative to; by default the first.
    replicates
        ``'cells'`` allows ``condition_key`` without ``sample_key``. It is valid only if conditions were assigned to
        individual cells, as in a pooled screen.
    covariates
        Columns of ``obs`` or arrays of ``obsm`` to adjust for, such as the batch.
    size_factors
        ``'stable'`` sums the genes that stay level along the lineages; ``'total'`` is the library size; ``'tmm'`` is
        tradeSeq's choice. These are scaled to mean 1. A column of ``obs``, or an array, is used as it is.
        Logarithms are never rescaled.
    n_knots
        Knots of each spline. More allow sharper turns.
    smoothing
        How each gene's smoothness is chosen: restricted likelihood, generalised cross-validation (Gaussian only), or
        no penalty.
    shared_trunk
        Lineages have one trend for as long as they share their cells. ``False`` keeps them separate, as in tradeSeq.
    min_cells
        Genes detected in fewer cells are flagged ``'nearly_empty'``, and get a flat trend.
    layer, units
        The matrix, and what it holds.
    slingshot_key
        The ``key_added`` of :func:`~scanpy_sam.tl.slingshot`.
    key_added
        Replaces ``'gam'`` in the keys below. Later calls take it as ``gam_key``.
    rng
        The random seed or generator that assigns each shared cell to one lineage.

    Returns
    -------
    ``None``, or the copy. Tests of an earlier fit are removed. Genes that were left out hold NaN.

    ``varm['gam_coefficients']``, ``varm['gam_covariance']``
        Each spline's values at the knots, and their covariance. Read them with :func:`~scanpy_sam.get.gene_trends`.
    ``var['gam_status']``
        ``'fitted'``, ``'not_converged'``, ``'nearly_empty'`` or ``'skipped'``.
    ``var['gam_mean', 'gam_dispersion', 'gam_smoothing', 'gam_edf']``
        The mean; 1/θ or the residual variance; the smoothing parameter; the effective degrees of freedom.
    ``obsm['gam_cells']``
        Each cell's curve (-1 for none), pseudotime, size factor and covariates.
    ``obsm['gam_samples']``
        With ``sample_key``: the code of each cell's label.
    ``uns['gam']``
        The parameters, lineages, conditions and knots.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.branching(300, 40)
    >>> sam.tl.fit_gam(adata, "true_time", weights="true_weights")
    >>> adata.varm["gam_coefficients"].shape
    (40, 12)
    """
    out, key = storage.create_outputs(adata, key_added, copy=copy), key_added or storage.KEY
    check_key_available(adata, "uns", None if key == storage.KEY else key, storage.STEP)
    _anndata.check_option("family", family, ("auto", "nb", "gaussian"))
    _anndata.check_option("smoothing", smoothing, ("reml", "gcv", "none"))
    _anndata.check_min_integer("n_knots", n_knots, 3)
    _anndata.check_min_integer("min_cells", min_cells, 1)
    generator, gene_indices = _anndata.create_generator(rng), fit_inputs.select_fit_genes(adata, genes, mask_var)
    lineage_set = lineage_inputs.read_lineages(adata, pseudotime, weights, lineage_key, slingshot_key)
    conditions, subjects = fit_inputs.read_conditions(adata, condition_key, sample_key, reference, replicates)
    covariate_table = _anndata.build_design(adata, covariates)
    user_sizes = fit_inputs.read_user_size_factors(adata, size_factors)

    with limit_threads(n_jobs):
        expression, model = fit_inputs.read_model_expression(adata, layer, units, family, lineage_set.source)
        if smoothing == "gcv" and model == "nb":
            raise ValueError("smoothing='gcv' is for family='gaussian'. Counts use 'reml' or 'none'.")
        curves, cells = fit_inputs.assign_cells(expression, lineage_set, conditions, user_sizes, n_knots, generator)
        fit_inputs.check_model_size(adata, replace(cells, covariates=covariate_table.to_numpy()), curves, smoothing)
        cells = replace(cells, covariates=fit_inputs.drop_redundant_covariates(cells, covariate_table))
        if expression.source.units != "log":
            cells = replace(
                cells,
                size=fit_inputs.compute_size_factors(expression, cells, size_factors)
                if user_sizes is None
                else user_sizes,
            )
        matrix = lineage_inputs.build_response(expression.matrix.stored, model, expression.source.units, cells.size)
        gene_summary, model_design = (
            GeneSummary.from_matrix(matrix, cells.curve >= 0),
            design.build_design(cells, len(curves), curves.knots),
        )
        fits = fit_genes(matrix, gene_indices, gene_summary, model_design, model, smoothing, min_cells)
        if subjects is not None:
            design_replicates = build_replicates(cells, curves, subjects)
            lineage_inputs.select_replicated_lineages(
                lineage_set.names, np.unique(curves.lineage).tolist(), design_replicates.lineages
            )
            fitted = Fitted.from_fits(fits, gene_indices, adata.n_vars, model, min_cells)
            statistics = compute_component_statistics(matrix, gene_indices, gene_summary, fitted, design_replicates)
            added = compute_sample_covariance(statistics, design_replicates, cells, curves, subjects)
            fits = replace(fits, covariance=fits.covariance + added)
            out.obsm[f"{key}_samples"] = subjects[:, None]

    if n_not_converged := np.count_nonzero(fits.status == NOT_CONVERGED):
        _anndata.warn_user(
            f"The fits of {n_not_converged:,} genes did not converge; adata.var['{key}_status'] marks them."
        )
    _write_fits(out, key, fits, gene_indices, gene_summary.mean)
    out.obsm[f"{key}_cells"] = np.column_stack([cells.curve, np.nan_to_num(cells.time), cells.size, cells.covariates])
    params = {
        "family": model,
        "n_knots": n_knots,
        "smoothing": smoothing,
        "min_cells": min_cells,
        "size_factors": size_factors if isinstance(size_factors, str) else "array",
        "covariates": list(covariate_table.columns) or None,
        "lineage_key": lineage_set.key,
        "condition_key": condition_key,
        "sample_key": sample_key,
        "shared_trunk": bool(shared_trunk),
    }
    out.uns[key] = {
        "params": {name: value for name, value in params.items() if value is not None},
        "lineages": lineage_set.names,
        "pseudotime": lineage_set.columns,
        "curves": asdict(curves),
        "n_cells": model_design.n_cells,
        "note": storage.NOTE,
    } | ({} if conditions is None else {"conditions": conditions.names})
    return out.write(expression.source)


def _write_fits(out: Outputs, key: str, fits: Fits, genes: np.ndarray, mean: np.ndarray) -> None:
    n_genes = len(mean)
    status = np.full(n_genes, SKIPPED)
    status[genes] = fits.status
    out.var[f"{key}_status"] = pd.Categorical.from_codes(status, STATUSES)
    out.var[f"{key}_mean"] = storage.expand_to_all_genes(mean[genes], genes, n_genes)
    for name in ("dispersion", "smoothing", "edf"):
        out.var[f"{key}_{name}"] = storage.expand_to_all_genes(getattr(fits, name), genes, n_genes)
    out.varm[f"{key}_coefficients"] = storage.expand_to_all_genes(fits.values.reshape(len(genes), -1), genes, n_genes)
    out.varm[f"{key}_covariance"] = storage.expand_to_all_genes(
        storage.pack_covariance(fits.covariance), genes, n_genes
    )
