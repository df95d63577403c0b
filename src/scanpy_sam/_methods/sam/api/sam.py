"""SAM: gene weights, weighted principal components and the neighbour graph."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from .... import _anndata
from ...._anndata import Outputs, hash_names, public_function
from ...._numerics import neighbors
from ...._parallel import limit_threads
from ...integration.api import read_conditions
from ...integration.solver import integrate_batches
from ..solver import FLAVORS, SamFit, Settings, fit_sam
from ..storage import SamKeys
from .graph import check_transformer, find_cell_neighbors, read_initial_graph
from .inputs import read_sam_data, warn_of_noise
from .outputs import has_foreign_pca, stage_fit, stage_graph, stage_pca

if TYPE_CHECKING:
    from anndata import AnnData


@public_function
def sam(
    adata: AnnData,
    *,
    n_neighbors: int = 20,
    flavor: Literal["adaptive", "paper"] = "adaptive",
    layer: str | None = None,
    dispersion_layer: str | None = None,
    batch_key: str | None = None,
    condition_key: str | None = None,
    mask_var: Any = None,
    init: Any = None,
    metric: Literal["cosine", "correlation", "euclidean"] | None = None,
    units: _anndata.Units = "auto",
    n_comps: int | None = None,
    scaling: Literal["genes", "cells"] = "genes",
    n_saturated: int = 50,
    max_iter: int = 15,
    tol: float | None = None,
    transformer: Any = None,
    key_added: str | None = None,
    rng: int | np.random.Generator | None = 0,
    device: Any = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Weight genes by how they vary along the neighbour graph, and build that graph from the weighted genes.

    This one call replaces ``sc.pp.highly_variable_genes``, ``sc.pp.pca`` and ``sc.pp.neighbors``. It warns if the
    data show no more structure than noise does, or if the weights do not converge. See :doc:`/methods/sam`.

    Parameters
    ----------
    adata
        Counts, linear values or logarithms; in memory, backed or Dask. The matrix is not changed.
    n_neighbors
        The size of a neighbourhood, which counts the cell itself; at most half of the cells.
    flavor
        ``"adaptive"`` is faster and more accurate. ``"paper"`` follows the equations of Tarashansky et al. (2019).
    layer
        The matrix for the principal components; ``None`` is ``X``.
    dispersion_layer
        The matrix for the dispersions, without negative values. By default ``layer``, or the parent of a layer
        that this package corrected.
    batch_key
        A column of ``obs``. Dispersions are scored within batches, and the populations that batches share are
        merged in the embedding. See :doc:`/methods/integration`.
    condition_key
        A column of ``obs``, such as disease or treatment, whose effects the integration keeps.
    mask_var
        The genes that may get weight: a Boolean ``var`` column, a mask or names. By default all.
    init
        The initial state: ``"dispersion"`` (each gene's own variance; the adaptive default), ``"random"`` (a
        random graph; the paper's default), a key of a graph in ``uns`` or ``obsp`` such as ``"neighbors"``, or a
        cells × cells matrix.
    metric
        By default ``"cosine"``, and ``"correlation"`` for the paper's flavour.
    units
        Of ``layer``; by default inferred from its values.
    n_comps
        By default 50. For the paper's flavour, all components up to 1,000 cells and 150 beyond.
    scaling
        Standardise ``"genes"``, or scale ``"cells"`` to unit length, before weighting.
    n_saturated
        Weights reach 1 at the mean score of this many top genes.
    max_iter, tol
        The iteration stops when the weights change by less than ``tol``: by default 10% of their norm up to 1,000
        cells and 20% from 4,000, or a root mean square of 0.005 for the paper's flavour.
    transformer
        Another search for the final graph, as in :func:`scanpy.pp.neighbors`: ``"pynndescent"``, ``"sklearn"``, or an
        instance like :class:`sklearn.neighbors.KNeighborsTransformer`, whose own ``n_neighbors`` then applies.
    key_added
        With ``"x"``, the outputs are ``x_weight``, ``X_x``, ``x_distances``, ``uns['x_fit']`` and so on, and
        Scanpy finds the graph with ``neighbors_key="x"``.

    Returns
    -------
    ``None``, or the copy, with

    ``var['sam_weight']``, ``var['sam_dispersion']``, ``var['sam_rank']``
        Weights from 0 to 1, spatial dispersions, and ranks from 0 for the highest-weighted gene.
    ``obsm['X_sam']``, ``varm['sam_loadings']``, ``varm['sam_moments']``
        The embedding (float32), and what maps expression into it.
    ``obsm['sam_batch_correction']``
        With ``batch_key``: the shift that integration added to each cell's coordinates.
    ``obsp['distances']``, ``obsp['connectivities']``, ``uns['neighbors']``
        The graph, as ``sc.pp.neighbors`` writes it.
    ``obsm['X_pca']``, ``varm['PCs']``, ``uns['pca']``
        The embedding again, as ``sc.pp.pca`` writes it. Not with ``key_added``, nor if another PCA is there.
    ``uns['sam']``
        ``params``, the ``changes`` of each iteration, ``converged``; ``structure``, the leading eigenvalue over
        that of noise, and its ``structure_pvalue``.

    Examples
    --------
    >>> import scanpy as sc
    >>> import scanpy_sam as sam
    >>> adata = sc.datasets.pbmc68k_reduced().raw.to_adata()
    >>> sam.tl.sam(adata)
    >>> adata.obsm["X_sam"].shape, adata.uns["sam"]["converged"]
    ((700, 50), True)
    """
    out = Outputs(adata, "sam", key_added, copy=copy)
    _anndata.check_option("flavor", flavor, FLAVORS)
    if key_added == "neighbors":
        raise ValueError("key_added='neighbors' is where the graph goes by default. Leave key_added out.")
    options: dict[str, Any] = {"metric": metric, "n_comps": n_comps, "tol": tol}
    settings = replace(
        FLAVORS[flavor].adapt_to_size(max(adata.n_obs, 1)),
        n_neighbors=n_neighbors,
        scaling=scaling,
        n_saturated=n_saturated,
        max_iter=max_iter,
        **{name: value for name, value in options.items() if value is not None},
    )
    _check_settings(settings)
    check_transformer(transformer)
    settings = replace(settings, n_neighbors=min(n_neighbors, max(adata.n_obs // 2, 2)))
    init = settings.init if init is None else init
    start, generator = read_initial_graph(adata, init), _anndata.create_generator(rng)
    conditions = read_conditions(adata, batch_key, condition_key)
    keys = SamKeys.from_key(key_added)

    with limit_threads(n_jobs), _anndata.use_device(device):
        data, source = read_sam_data(
            adata,
            settings,
            layer=layer,
            units=units,
            dispersion_layer=dispersion_layer,
            batch_key=batch_key,
            mask_var=mask_var,
        )
        fit = fit_sam(data, settings, start, generator)
        manifold = fit.manifold
        assert manifold is not None
        embedding = integrate_batches(manifold.embedding, data.batches, conditions, settings.metric, generator)
        nearest = find_cell_neighbors(embedding, settings, transformer, generator)
        graph_params = {"n_neighbors": nearest.indices.shape[1], "metric": settings.metric}
        representation: dict[str, Any] = {"use_rep": keys.embedding}
        if key_added is None and not has_foreign_pca(adata):
            stage_pca(out, embedding, manifold)
            # sc.tl.ingest applies varm['PCs'] to a query's X only if the graph names no use_rep.
            if (source.units, source.layer, source.raw, scaling) == ("log", None, False, "genes"):
                representation = {"n_pcs": embedding.shape[1]}
        stage_graph(out, keys, nearest, graph_params | representation)
    _warn_about_fit(fit, settings)

    out.obsm[keys.embedding] = embedding
    if batch_key is not None:
        out.obsm[keys.correction] = embedding - manifold.embedding
    optional_params = {"layer": layer, "dispersion_layer": dispersion_layer, "batch_key": batch_key}
    optional_params["condition_key"] = condition_key
    params = (
        graph_params
        | {"flavor": flavor, "init": init if isinstance(init, str) else "graph", "n_comps": embedding.shape[1]}
        | {"scaling": scaling, "n_saturated": n_saturated, "max_iter": max_iter, "tol": settings.tol}
        | {name: value for name, value in optional_params.items() if value is not None}
    )
    stage_fit(out, keys, fit, data.mask, {"params": params, "cells": hash_names(adata.obs_names)})
    return out.write(source)


def _check_settings(settings: Settings) -> None:
    _anndata.check_min_integer("n_neighbors", settings.n_neighbors, 2)
    _anndata.check_min_integer("n_saturated", settings.n_saturated, 1)
    _anndata.check_min_integer("max_iter", settings.max_iter, 1)
    _anndata.check_range("tol", settings.tol, 0)
    _anndata.check_option("metric", settings.metric, neighbors.METRICS)
    _anndata.check_option("scaling", settings.scaling, ("genes", "cells"))
    if settings.n_comps is not None:
        _anndata.check_min_integer("n_comps", settings.n_comps, 3 if settings.metric == "correlation" else 2)


def _warn_about_fit(fit: SamFit, settings: Settings) -> None:
    warn_of_noise(fit)
    if not fit.genes.converged:
        from sklearn.exceptions import ConvergenceWarning  # importing scikit-learn takes half a second

        _anndata.warn_user(
            f"SAM did not converge in {settings.max_iter} iterations: the last change was {fit.genes.changes[-1]:.3g}, "
            f"and tol is {settings.tol:g}. See `sam.pl.convergence(adata)`; if it decreases, raise max_iter.",
            ConvergenceWarning,
        )
