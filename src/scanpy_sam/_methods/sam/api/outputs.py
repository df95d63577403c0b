"""Staging the results of :func:`scanpy_sam.tl.sam`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ...._anndata import Outputs, is_replaceable
from ...._numerics import neighbors
from ..solver import Manifold, SamFit
from ..storage import SamKeys

if TYPE_CHECKING:
    from anndata import AnnData

#: Scanpy's PCA slots. Its 2.0 preview uses "pca" for the first two.
_PCA_SLOTS = (("obsm", "X_pca"), ("obsm", "pca"), ("varm", "PCs"), ("varm", "pca"), ("uns", "pca"))


def stage_fit(out: Outputs, keys: SamKeys, fit: SamFit, mask: np.ndarray, record: dict[str, Any]) -> None:
    """Stage the gene columns, the linear map, and ``record`` completed with the fit's diagnostics."""
    genes, manifold, linear = fit.genes, fit.manifold, fit.linear_moments.pool_groups()
    assert manifold is not None
    out.var |= {keys.weight: genes.weights, keys.dispersion: genes.dispersions, keys.rank: genes.ranks}
    out.varm[keys.loadings] = manifold.loadings
    out.varm[keys.moments] = np.column_stack([manifold.means, linear.mean[0], linear.within, mask])
    out.uns[keys.fit] = record | {
        "changes": genes.changes,
        "converged": genes.converged,
        "structure": fit.structure.ratio,
        "structure_pvalue": fit.structure.pvalue,
        "above_null": fit.structure.is_significant,
        "variance": manifold.variances,
        "embedding_std": manifold.std,
        "origin": manifold.origin,
        "n_loaded_genes": int(manifold.loadings.any(axis=1).sum()),
        "n_working_cells": fit.n_subsample_cells,
        "edges": genes.edges,
    }


def stage_graph(out: Outputs, keys: SamKeys, nearest: neighbors.Neighbors, params: dict[str, Any]) -> None:
    """Stage the graph as ``sc.pp.neighbors`` writes it."""
    out.obsp[keys.connectivities] = neighbors.compute_connectivities(nearest)
    out.obsp[keys.distances] = neighbors.build_distance_matrix(nearest)
    out.uns[keys.neighbors] = {
        "connectivities_key": keys.connectivities,
        "distances_key": keys.distances,
        "params": params | {"method": "umap", "random_state": 0},
    }


def has_foreign_pca(adata: AnnData) -> bool:
    """Whether any of Scanpy's PCA slots holds a value that this package did not write."""
    return not all(is_replaceable(adata, slot, key) for slot, key in _PCA_SLOTS)


def stage_pca(out: Outputs, embedding: np.ndarray, manifold: Manifold) -> None:
    """Stage the embedding as Scanpy's PCA, so that Scanpy's functions do not compute an unweighted one."""
    out.obsm["X_pca"], out.varm["PCs"] = embedding.copy(), manifold.loadings.copy()
    out.uns["pca"] = {
        "params": {"zero_center": True, "use_highly_variable": False},
        "variance": manifold.variances,
        "variance_ratio": manifold.variances / (manifold.total_variance or 1),
    }
