"""RSEC from an embedding to merged clusters, in one call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .... import _anndata
from ...._anndata import public_function
from ...._numerics.linear_model import Method as Test
from ...._parallel import limit_threads
from .. import storage
from ..solver.candidates import Procedure, Similarity
from ..solver.hierarchy import Level
from ..solver.space import Method, Resampling
from ..solver.tight import Cut
from .cluster_many import Grid, find_candidates
from .consensus import ConsensusOptions, find_consensus
from .cut import Cutoff, CutOptions, cut_tree, read_batches
from .inputs import read_geometry
from .tree import MergeOptions, Tree, fit_tree, read_test_inputs

if TYPE_CHECKING:
    from anndata import AnnData


@public_function
def rsec(
    adata: AnnData,
    use_rep: str | None = None,
    *,
    n_pcs: int | Sequence[int] | None = None,
    k: int | Sequence[int] | None = None,
    method: Method | Sequence[Method] | None = None,
    resolution: float | Sequence[float] | None = None,
    metric: str | None = None,
    distances: str | np.ndarray | None = None,
    resampling: Resampling | None = "subsample",
    n_subsamples: int = 100,
    fraction: float = 0.7,
    similarity: Similarity = "profile",
    cut: Cut = "average",
    alpha: float | Sequence[float] = 0.1,
    sequential: bool = False,
    beta: float | Sequence[float] = 0.9,
    min_size: int = 5,
    min_silhouette: float | None = None,
    max_cells: int = 2500,
    proportion: float = 0.7,
    level: Level | int = "types",
    cutoff: Cutoff = "auto",
    assign: bool = True,
    batch_key: str | Sequence[str] | None = None,
    tree: Tree | None = None,
    test: Test | None = None,
    min_logfc: float | None = None,
    covariates: str | Sequence[str] | None = None,
    layer: str | None = None,
    units: _anndata.Units = "auto",
    mask_var: Any = None,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Find stable clusters and their hierarchy, with a test of each split, after R's clusterExperiment.

    Runs :func:`rsec_cluster_many`, :func:`rsec_consensus` and :func:`rsec_merge`, each of which can then be redone
    alone. There is no number of clusters to choose, and data that are one population give one cluster.

    Parameters
    ----------
    adata
        Annotated data with an embedding. The matrix may be backed or a Dask array.
    use_rep
        Key in ``obsm``. By default ``X_sam``, else ``X_pca``.
    n_pcs, k, method, resolution, alpha, beta
        The grid of candidate clusterings: one value or several for each. See :func:`rsec_cluster_many`.
    metric, distances, resampling, n_subsamples, fraction, similarity, cut, sequential, min_silhouette
        Options of R's resampling, which replaces the default Louvain candidates if ``k`` or one of these is passed.
        See :func:`rsec_cluster_many`.
    min_size
        The fewest cells in a cluster.
    max_cells
        On larger data, only this many landmark cells are resampled, and the others follow their nearest landmarks.
    proportion
        Fraction of the candidates that must join a cell with the others of its consensus cluster.
    level
        Where to cut the hierarchy: ``"broad"`` types, ``"types"``, ``"subtypes"`` (every significant split), or a
        maximum number of clusters. The levels are nested, and none keeps a split that is not significant.
    cutoff
        A number gives R's rule in place of the test: branches merge if under this fraction of the genes differ.
    assign
        Give every cell a cluster. ``False`` leaves the uncertain cells missing.
    batch_key
        Columns of ``obs``; a warning names the splits that follow one of them. By default that of :func:`sam`, and
        those with names such as ``batch``, ``sample`` or ``donor``. It does not change the clusters.
    tree, test, min_logfc, covariates, layer, units, mask_var
        The tree over the clusters, and the tests at its nodes. See :func:`rsec_merge`.
    key_added
        Replaces ``rsec`` in every key.

    Returns
    -------
    A copy if ``copy=True``, else ``None``.

    ``obs['rsec']``
        Categorical clusters, largest first.
    ``obs['rsec_uncertain']``
        The cells that no stable cluster holds.
    ``obs['rsec_confidence']``
        From 0 to 1, how far the candidates support each cell's label.
    ``obs['rsec_unmerged']``
        The clusters before merging.
    ``obsm['rsec_clusterings']``
        DataFrame of int32 labels, one column for each candidate. Unassigned cells have -1.
    ``uns['rsec']``
        The settings, a table of the candidates, and the tree with the adjusted p-value of each split.
    ``uns['dendrogram_rsec']``
        The tree over the final clusters, for :func:`markers` and Scanpy's plots.

    Examples
    --------
    >>> import scanpy as sc
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.batches(240, n_groups=3, unwanted=0)
    >>> sc.pp.normalize_total(adata)
    >>> sc.pp.log1p(adata)
    >>> sc.pp.pca(adata, n_comps=10)
    >>> sam.tl.rsec(adata)
    >>> adata.obs["rsec"].nunique()
    3
    """
    out = storage.create_outputs(adata, key_added, copy)
    key = key_added or storage.KEY
    procedure = Procedure(resampling, n_subsamples, fraction, similarity, cut, min_size, min_silhouette)
    grid = Grid(n_pcs, k, method, alpha, beta if sequential else None, resolution)
    consensus_options = ConsensusOptions(proportion, min_size)
    options = MergeOptions(tree, None, None, test, None, min_logfc, covariates, layer, units, mask_var)
    cut_options = CutOptions(cutoff, level, assign, read_batches(adata, batch_key))
    with limit_threads(n_jobs):
        # The matrix is checked first, so that a mistake does not cost the whole clustering.
        source = (
            _anndata.read_embedding(adata, use_rep).source
            if distances is None
            else read_geometry(adata, storage.Run(), use_rep)[1]
        )
        inputs, source = read_test_inputs(adata, options, source)
        run = find_candidates(
            adata, use_rep, metric, distances, grid, procedure, max_cells, _anndata.create_generator(rng)
        )
        run = find_consensus(
            run, list(run.record[storage.CANDIDATES].index), consensus_options, _anndata.create_generator(rng)
        )
        assert run.labels is not None
        assert run.consensus is not None
        clusters = _anndata.Labels(
            storage.get_unmerged_key(key), run.labels.astype(np.int64), list(run.consensus.categories)
        )
        geometry = read_geometry(adata, run, None)[0]
        fit = fit_tree(adata, run, clusters, None, inputs, geometry, options, allow_sampling=cutoff == "auto")
        run = cut_tree(run, fit, clusters.codes, geometry, cut_options, key)
    return storage.write_run(adata, out, key_added, replace(run, source=source))
