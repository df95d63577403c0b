"""``tl.zinbwave``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import DTypeLike

from ... import _anndata
from ..._anndata import Outputs, Source, public_function
from ..._parallel import limit_threads
from .solver.counts import SparseCounts, find_informative, load_counts
from .solver.fit import Fit, fit_additional_genes, fit_model
from .solver.initialization import estimate_initialization_memory
from .solver.layers import fill_residuals, fill_weights
from .solver.model import Model
from .solver.steps import estimate_step_memory
from .storage import ZinbKeys, get_zinb_keys

#: Genes that were fitted together: their indices, their counts and their model.
Part = tuple[np.ndarray, SparseCounts, Model]


@public_function
def zinbwave(
    adata: AnnData,
    n_comps: int = 10,
    *,
    batch_key: str | None = None,
    covariates: str | Sequence[str] | None = None,
    gene_covariates: str | Sequence[str] | None = None,
    common_dispersion: bool = True,
    epsilon: float | None = None,
    weights: bool = False,
    residuals: bool = False,
    mask_var: Any = None,
    layer: str | None = None,
    units: _anndata.Units = "auto",
    max_iter: int = 100,
    tol: float = 1e-4,
    key_added: str | None = None,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Find factors of the counts with a zero-inflated negative binomial model (ZINB-WaVE).

    The log mean and the log odds of a dropout are each a sum of cell covariates, gene covariates and shared factors.
    Every cell has its own intercepts, so the counts need no normalisation.

    Parameters
    ----------
    adata
        Cells by genes.
    n_comps
        Number of factors. With 0, only the covariates are fitted.
    batch_key
        Column of ``obs`` whose labels, even if they are numbers, are adjusted for.
    covariates
        Further things to adjust for: columns of ``obs`` (numbers or labels), or arrays in ``obsm``.
    gene_covariates
        Columns of ``var``, such as GC content, whose effect differs from cell to cell.
    common_dispersion
        One dispersion for all genes, or else one for each, shrunk to their mean.
    epsilon
        Strength of the ridge penalties; by default the number of genes that are fitted.
    weights
        Whether to store observational weights, for :func:`~scanpy_sam.tl.markers`.
    residuals
        Whether to store residuals: expression with depth and covariates removed, and the factors left in.
    mask_var
        The genes that determine the factors: a Boolean column of ``var``, a mask or names. Time grows with their
        number. Weights and residuals cover the other genes too, which are then fitted on those factors.
    layer, units
        Where the counts are, and whether they are counts. By default they are looked for.
    max_iter, tol
        Stop after this many iterations, or once the relative change of the penalised log-likelihood is below ``tol``.
    key_added
        Replaces ``X_zinbwave``, and ``zinbwave`` in the other keys.
    rng
        Seed or generator; it picks the sample of cells that gives the starting values.

    Returns
    -------
    ``None``, or the copy, with

    ``obsm['X_zinbwave']``
        The factors, strongest first (unless ``n_comps=0``).
    ``layers['zinbwave_weights']``, ``layers['zinbwave_residuals']``
        On request; dense float32. A weight is the probability that a count is not a dropout.
    ``var['zinbwave_theta', 'zinbwave_fitted']``
        The inverse dispersion, and whether the gene was fitted.
    ``obsm`` and ``varm['zinbwave_mu', 'zinbwave_pi']``
        Coefficients of the log mean and of the log odds; in ``varm`` they end with the loadings.
    ``uns['zinbwave_fit']``
        ``params``, ``log_likelihood``, ``penalty``, ``trace``, ``converged`` and the names of the coefficients.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.batches(120, 100)
    >>> sam.tl.zinbwave(adata, 2, batch_key="batch", weights=True)
    >>> adata.obsm["X_zinbwave"].shape, adata.layers["zinbwave_weights"].shape
    ((120, 2), (120, 100))
    """
    out, keys = Outputs(adata, "zinbwave", key_added, copy=copy), get_zinb_keys(key_added)
    _anndata.check_min_integer("n_comps", n_comps, 0)
    _anndata.check_min_integer("max_iter", max_iter, 1)
    _anndata.check_range("tol", tol, 0, 1)
    for name, flag in (("common_dispersion", common_dispersion), ("weights", weights), ("residuals", residuals)):
        _anndata.check_option(name, flag, (True, False))
    if epsilon is not None:
        _anndata.check_range("epsilon", epsilon, 1e-6, 1e15)
    generator, mask = _anndata.create_generator(rng), _anndata.read_gene_mask(adata, mask_var)
    loaded_genes = np.arange(adata.n_vars) if weights or residuals else np.flatnonzero(mask)
    cell_terms = _read_cell_terms(adata, batch_key, covariates)
    gene_terms = _anndata.build_design(
        AnnData(var=adata.var.iloc[loaded_genes].set_axis(loaded_genes.astype(str))), gene_covariates, axis="var"
    )
    n_terms = n_comps + 1 + max(cell_terms.shape[1], gene_terms.shape[1])
    _check_size(n_comps, adata.n_obs, int(mask.sum()), cell_terms, gene_terms)
    with limit_threads(n_jobs):
        expression = _anndata.read_expression(adata, layer, units, need="counts", dtype=np.float32, out_of_core=True)
        cell_mask, n_detected = find_informative(expression.matrix, mask)
        cells, is_detected, is_fitted = np.flatnonzero(cell_mask), n_detected[loaded_genes] > 0, mask[loaded_genes]
        fitted_genes, other_genes = np.flatnonzero(is_detected & is_fitted), np.flatnonzero(is_detected & ~is_fitted)
        load_genes = partial(
            load_counts, expression.matrix, cell_mask, n_detected=n_detected, dtype=_select_count_dtype(expression)
        )
        _check_size(n_comps, len(cells), len(fitted_genes), cell_terms, gene_terms)
        _check_memory(
            adata,
            len(loaded_genes),
            n_terms,
            n_layers=int(weights) + int(residuals),
            n_entries=int(n_detected[loaded_genes].sum()),
        )
        cell_design, gene_design = _build_design(cell_terms, cells), _build_design(gene_terms, fitted_genes)
        epsilon = float(len(fitted_genes) if epsilon is None else epsilon)
        options: dict[str, Any] = {
            "n_comps": n_comps,
            "epsilon": epsilon,
            "common_dispersion": common_dispersion,
            "max_iter": max_iter,
            "tol": tol,
        }
        fitted_counts = load_genes(loaded_genes[fitted_genes])
        fitted = fit_model(fitted_counts, cell_design[cells], gene_design[fitted_genes], rng=generator, **options)
        parts = [(loaded_genes[fitted_genes], fitted_counts, fitted.model)]
        if len(other_genes):
            other_counts = load_genes(loaded_genes[other_genes])
            other_model = fit_additional_genes(other_counts, gene_design[other_genes], fitted, tol)
            parts.append((loaded_genes[other_genes], other_counts, other_model))
        if weights:
            out.layers[keys.weights] = _fill_layer(np.ones(adata.shape, np.float32), fill_weights, cells, parts)
        if residuals:
            out.layers[keys.residuals] = _fill_layer(np.zeros(adata.shape, np.float32), fill_residuals, cells, parts)
    _warn_about_fit(fitted, adata.n_obs - len(cells))
    _store_cell_parameters(out, keys, fitted.model, cells, adata.n_obs)
    _store_gene_parameters(out, keys, parts, adata.n_vars)
    out.uns[keys.record] = {
        "params": options | {"layer": expression.source.layer},
        "covariates": ["intercept", *cell_terms.columns],
        "gene_covariates": ["intercept", *gene_terms.columns],
        "log_likelihood": fitted.log_likelihood,
        "penalty": fitted.penalty,
        "trace": fitted.trace,
        "converged": fitted.converged,
    }
    out.sources["obsm", keys.factors] = replace(expression.source, metric="euclidean")
    out.sources["layers", keys.weights] = Source(expression.source.layer, "linear")
    out.sources["layers", keys.residuals] = Source(expression.source.layer, "log")
    return out.write(expression.source)


def _read_cell_terms(adata: AnnData, batch_key: str | None, covariates: str | Sequence[str] | None) -> pd.DataFrame:
    terms = _anndata.build_design(adata, covariates)
    if batch_key is None:
        return terms
    batches = _anndata.read_labels(adata, batch_key, allow_missing=False)
    if len(batches.names) > adata.n_obs / 2:
        raise ValueError(
            f"adata.obs[{batch_key!r}] has {len(batches.names):,} labels for {adata.n_obs:,} cells, too many to be "
            "batches. Pass a measurement as covariates=... instead."
        )
    indicators = {f"{batch_key}[{name}]": batches.codes == code for code, name in enumerate(batches.names) if code}
    return pd.DataFrame(indicators | dict(terms.items()), index=terms.index, dtype=np.float64)


def _check_size(n_comps: int, n_cells: int, n_genes: int, cell_terms: pd.DataFrame, gene_terms: pd.DataFrame) -> None:
    if min(n_cells, n_genes) < 2:
        raise ValueError(f"The model needs 2 cells and 2 genes with counts; there are {n_cells} and {n_genes}.")
    max_comps = min(n_cells - cell_terms.shape[1], n_genes - gene_terms.shape[1]) - 1
    if n_comps > max_comps:
        raise ValueError(
            f"{n_cells:,} cells with {cell_terms.shape[1]:,} covariate columns, and {n_genes:,} genes with "
            f"{gene_terms.shape[1]:,}, leave room for {max(max_comps, 0)} factors, not n_comps={n_comps}. "
            "Lower n_comps, or use fewer covariates."
        )


def _build_design(terms: pd.DataFrame, fitted: np.ndarray) -> np.ndarray:
    """An intercept, and the covariates centred on the rows that are fitted."""
    values = terms.to_numpy()
    centered = values - values[fitted].mean(axis=0)
    # What centring leaves of a constant is rounding error.
    return np.column_stack([np.ones(len(values)), centered * (np.ptp(values[fitted], axis=0) > 0)])


def _select_count_dtype(expression: _anndata.Expression) -> DTypeLike:
    """Return a compact type that holds the counts."""
    fits_integer = not expression.scan.n_fractional and expression.scan.maximum < 2**16
    return np.uint16 if fits_integer else np.float32


def _check_memory(adata: AnnData, n_genes: int, n_terms: int, *, n_layers: int, n_entries: int) -> None:
    n_cells = adata.n_obs
    data = 6.0 * n_entries + 4.0 * n_layers * n_cells * n_genes
    parameters = 160.0 * n_terms * (n_cells + n_genes)
    _anndata.require_memory(
        data + parameters + estimate_initialization_memory(n_cells, n_genes) + estimate_step_memory(n_terms),
        f"ZINB-WaVE on {n_cells:,} cells and {n_genes:,} genes, with {n_terms:,} factors and covariates,",
        "Choose fewer genes with mask_var=..., or fewer covariates. Weights and residuals cover every gene: "
        "for those, subset adata.",
    )


def _fill_layer(out: np.ndarray, fill: Callable[..., None], cells: np.ndarray, parts: list[Part]) -> np.ndarray:
    for genes, counts, model in parts:
        fill(counts, model, out, (cells, genes))
    return out


def _warn_about_fit(fitted: Fit, n_empty: int) -> None:
    if n_empty:
        _anndata.warn_user(
            f"{n_empty:,} cells have no counts in the chosen genes and were not fitted: their factors and residuals "
            "are 0, and their weights 1. `sam.pp.filter_cells_qc` drops empty cells."
        )
    if not fitted.converged:
        from sklearn.exceptions import ConvergenceWarning

        _anndata.warn_user(
            f"ZINB-WaVE did not converge in {len(fitted.trace)} iterations. Raise max_iter.", ConvergenceWarning
        )


def _store_cell_parameters(out: Outputs, keys: ZinbKeys, model: Model, cells: np.ndarray, n_cells: int) -> None:
    for key, values in zip(
        (keys.factors, keys.mu, keys.pi), (*model.cells.latent, *model.cells.coefficients), strict=True
    ):
        if values.size:
            out.obsm[key] = np.zeros((n_cells, values.shape[1]), np.float32)
            out.obsm[key][cells] = values


def _store_gene_parameters(out: Outputs, keys: ZinbKeys, parts: list[Part], n_genes: int) -> None:
    first = parts[0][2]
    parameters = np.zeros((2, n_genes, len(first.genes.get_predictor_indices()[0])), np.float32)
    theta, fitted = np.full(n_genes, np.exp(first.log_theta.mean())), np.zeros(n_genes, bool)
    for genes, _, model in parts:
        parameters[:, genes] = np.concatenate([model.genes.coefficients, model.genes.latent], axis=2)
        theta[genes], fitted[genes] = np.exp(model.log_theta), True
    out.varm[keys.mu], out.varm[keys.pi] = parameters
    out.var[keys.theta], out.var[keys.fitted] = theta, fitted
