"""SAM's highest-weighted genes, as a replacement for Scanpy's highly variable genes."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from .... import _anndata
from ...._anndata import Outputs, public_function
from ...._matrix import Transform, compute_gene_moments
from ...._parallel import limit_threads
from ..solver import FLAVORS, Data, SamFit, fit_sam, variability
from ..storage import HVG
from .inputs import read_sam_data, warn_of_noise

if TYPE_CHECKING:
    from anndata import AnnData

_COUNT_FLAVORS = ("seurat_v3", "seurat_v3_paper", "pearson_residuals")
_SCANPY_FLAVORS = ("seurat", "cell_ranger", *_COUNT_FLAVORS)


@public_function
def highly_variable_genes(
    adata: AnnData,
    *,
    n_top_genes: int | None = 2000,
    layer: str | None = None,
    batch_key: str | None = None,
    subset: bool = False,
    inplace: bool = True,
    flavor: str = "adaptive",
    n_neighbors: int = 20,
    units: _anndata.Units = "auto",
    rng: int | np.random.Generator | None = 0,
    device: Any = None,
    n_jobs: int | None = None,
    out: bool = False,
    min_mean: float | None = None,
    max_mean: float | None = None,
    min_disp: float | None = None,
    max_disp: float | None = None,
    span: float | None = None,
    n_bins: int | None = None,
    check_values: bool | None = None,
    filter_unexpressed_genes: bool | None = None,
) -> pd.DataFrame | None:
    """Mark the genes of largest SAM weight as highly variable: a drop-in for Scanpy's function.

    It builds no graph. :func:`scanpy_sam.tl.sam`, which also uses the weights themselves, is more accurate.

    Parameters
    ----------
    adata
        Counts, linear values or logarithms, whatever the ``flavor``; in memory, backed or Dask.
    n_top_genes
        This many genes are marked, or all that vary if those are fewer. ``None`` is 2,000.
    layer, units, n_neighbors
        As in :func:`scanpy_sam.tl.sam`.
    batch_key
        Score genes within these batches, so that batch genes are not chosen.
    subset
        Keep only the marked genes.
    inplace
        With ``False``, return the columns and leave ``adata`` alone.
    flavor
        ``"adaptive"`` or ``"paper"``. Scanpy's flavours select as ``"adaptive"`` does, and add their own columns.
    out
        ``True`` is Scanpy 1.13's name for ``inplace=False``. Its ``use=`` and ``batch=`` are accepted too.
    span, n_bins
        As in Scanpy, for the columns ``variances_norm`` and ``dispersions_norm``.
    min_mean, max_mean, min_disp, max_disp, check_values, filter_unexpressed_genes
        Accepted so that Scanpy's calls run unchanged, and not used: the weights alone choose the genes, as
        ``n_top_genes`` also overrides the cut-offs in Scanpy.

    Returns
    -------
    A table with ``inplace=False``. Otherwise ``None``, with ``uns['hvg']`` and these columns in ``var``:

    ``highly_variable``, ``highly_variable_rank``, ``highly_variable_weight``
        The choice, the rank from 0 (NaN if not chosen), and the weight.
    ``means``, ``dispersions``, ``dispersions_norm``
        As Scanpy computes them: for ``flavor="cell_ranger"``, or else for its default. They do not decide the choice.
    ``variances``, and ``variances_norm`` or ``residual_variances``
        For the Scanpy flavours that write them. These, and then also ``means``, describe the stored counts.
    ``highly_variable_nbatches``, ``highly_variable_intersection``
        With ``batch_key``: in how many batches the gene is among the ``n_top_genes`` most spatially variable,
        and whether in all.

    Examples
    --------
    >>> import scanpy as sc
    >>> import scanpy_sam as sam
    >>> adata = sc.datasets.pbmc68k_reduced().raw.to_adata()
    >>> sam.pp.highly_variable_genes(adata, n_top_genes=200)
    >>> int(adata.var["highly_variable"].sum())
    200
    """
    inplace = inplace and not out
    n_top_genes = 2000 if n_top_genes is None else n_top_genes
    _anndata.check_min_integer("n_top_genes", n_top_genes, 1)
    _anndata.check_min_integer("n_neighbors", n_neighbors, 2)
    _anndata.check_option("flavor", flavor, [*FLAVORS, *_SCANPY_FLAVORS])
    if subset and inplace and adata.isbacked:
        raise ValueError("subset=True cannot drop genes from a backed file. Leave it out, and subset after loading.")
    staged = Outputs(adata, "highly_variable_genes") if inplace else None
    unused = {"min_mean": min_mean, "max_mean": max_mean, "min_disp": min_disp, "max_disp": max_disp}
    if ignored := [f"{name}={value!r}" for name, value in unused.items() if value is not None]:
        _anndata.logger.warning(
            "Not used: %s. The %d genes of largest SAM weight are chosen.", ", ".join(ignored), n_top_genes
        )
    span, n_bins = 0.3 if span is None else span, 20 if n_bins is None else n_bins
    _anndata.check_range("span", span, 1e-3, 1)
    _anndata.check_min_integer("n_bins", n_bins, 1)
    settings = replace(FLAVORS.get(flavor, FLAVORS["adaptive"]), n_neighbors=n_neighbors)
    with limit_threads(n_jobs), _anndata.use_device(device):
        data, source = read_sam_data(adata, settings, layer=layer, units=units, batch_key=batch_key)
        fit = fit_sam(data, settings, settings.init, _anndata.create_generator(rng), embed=False)
        statistics = _compute_scanpy_columns(data, fit, flavor, span, n_bins)
    warn_of_noise(fit)

    columns = _build_selection_columns(fit, n_top_genes, has_batches=batch_key is not None) | statistics
    if staged is None:
        table = pd.DataFrame(columns, index=adata.var_names)
        return table[columns["highly_variable"]] if subset else table
    staged.var, staged.uns[HVG] = columns, {"flavor": flavor if flavor in _SCANPY_FLAVORS else "sam"}
    staged.write(replace(source, metric=None))
    if subset:
        adata._inplace_subset_var(columns["highly_variable"])
    return None


def _build_selection_columns(fit: SamFit, n_top_genes: int, *, has_batches: bool) -> dict[str, np.ndarray]:
    ranks = fit.genes.ranks
    selected = (ranks < n_top_genes) & fit.genes.usable
    columns = {
        "highly_variable": selected,
        "highly_variable_rank": np.where(selected, ranks, np.nan),
        "highly_variable_weight": fit.genes.weights,
    }
    if has_batches:
        dispersions = fit.genes.batch_dispersions * fit.genes.usable
        dispersions = dispersions[dispersions.any(axis=1)]  # a batch of one or two cells has none
        batch_ranks = np.argsort(np.argsort(-dispersions, axis=1, kind="stable"), axis=1)
        counts = ((batch_ranks < n_top_genes) & (dispersions > 0)).sum(axis=0)
        columns["highly_variable_nbatches"] = counts
        columns["highly_variable_intersection"] = counts == max(len(dispersions), 1)
    return columns


def _compute_scanpy_columns(data: Data, fit: SamFit, flavor: str, span: float, n_bins: int) -> dict[str, np.ndarray]:
    moments = fit.feature_moments if flavor == "cell_ranger" else fit.linear_moments
    table = variability.average_batch_dispersions(moments, flavor, n_bins)
    columns = {name: table[name].to_numpy() for name in table}
    if flavor not in _COUNT_FLAVORS:
        return columns
    counts = data.expression.with_transform(Transform())
    moments = compute_gene_moments(counts, data.batches)
    pooled = moments.pool_groups()
    columns |= {"means": pooled.mean[0], "variances": variability.compute_sample_variances(pooled)[0]}
    if flavor == "pearson_residuals":
        return columns | {"residual_variances": variability.compute_residual_variances(counts, moments, data.batches)}
    return columns | {"variances_norm": variability.compute_standardized_variances(counts, moments, data.batches, span)}
