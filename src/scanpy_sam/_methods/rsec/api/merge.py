"""The third step of RSEC: a tree over the clusters, and merging those that do not differ."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .... import _anndata
from ...._anndata import get_source, public_function
from ...._anndata.clusters import read_clusters
from ...._numerics.linear_model import Method
from ...._parallel import limit_threads
from .. import storage
from ..solver.hierarchy import Level
from ..solver.nodes import Estimator
from .cut import Cutoff, CutOptions, cut_tree, read_batches
from .inputs import read_geometry
from .tree import MergeOptions, Tree, compute_fit_digest, fit_tree, read_test_inputs

if TYPE_CHECKING:
    from anndata import AnnData


@public_function
def rsec_merge(
    adata: AnnData,
    groupby: str | None = None,
    *,
    level: Level | int = "types",
    cutoff: Cutoff = "auto",
    assign: bool = True,
    batch_key: str | Sequence[str] | None = None,
    tree: Tree | None = None,
    use_rep: str | None = None,
    n_genes: int | None = None,
    test: Method | None = None,
    estimator: Estimator | None = None,
    min_logfc: float | None = None,
    covariates: str | Sequence[str] | None = None,
    layer: str | None = None,
    units: _anndata.Units = "auto",
    mask_var: Any = None,
    n_jobs: int | None = None,
    key: str | None = None,
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Build a tree over the clusters, test each split, and merge the branches below a level.

    A call that gives only ``level``, ``cutoff``, ``assign`` or ``batch_key`` cuts the stored tree again, without
    reading the matrix. Any other option, or a change of cells, genes or labels, fits it anew, as does the
    first numeric ``cutoff`` on over 20,000 cells, whose genes ``"auto"`` compares on a sample.
    The matrix may be backed or a Dask array.

    Parameters
    ----------
    adata
        Annotated data.
    groupby
        Column of ``obs`` with the clusters, which is not changed. By default those of the last merging, else the
        consensus. Missing values and the label -1 mean unassigned.
    level
        Where to cut the hierarchy: ``"broad"`` types, ``"types"``, ``"subtypes"`` (every significant split), or a
        maximum number of clusters. The levels are nested, and none keeps a split that is not significant.
    cutoff
        A number gives R's rule in place of the test: a branch merges if under this fraction of the genes differ at
        each of its nodes. Without an embedding, ``"auto"`` means 0.05.
    assign
        Give every cell a cluster. ``False`` leaves the uncertain cells missing.
    batch_key
        Columns of ``obs``; a warning names the splits that follow one of them. By default that of :func:`sam`, and
        those with names such as ``batch``, ``sample`` or ``donor``. It does not change the clusters.
    tree
        ``"embedding"``, the default if there is one: the clusters that are most connected in a neighbor graph join
        first.
        ``"genes"``, as in R: complete linkage of their median log expression.
    use_rep
        Key in ``obsm``. By default that of the candidates, else ``X_sam``, else ``X_pca``.
    n_genes
        The tree on genes uses this many, those of largest median absolute deviation. By default 1,000.
    test
        limma's ``"trend"`` (the default) or ``"plain"`` test on logarithms, or ``"voom"`` on counts.
    estimator
        The share of genes with an ``"adjusted"`` p-value of at most 0.05 (the default), or the share of non-null
        genes as estimated by ``"storey"`` or ``"pounds_cheng"``.
    min_logfc
        The absolute log2 fold change that a gene also needs for the ``"adjusted"`` share. By default 0.
    covariates
        Keys in ``obs`` or ``obsm`` to adjust the tests for.
    layer
        The matrix to test. By default the source of the embedding.
    units
        What that matrix holds.
    mask_var
        The genes to use; by default all.
    key
        The run to continue. By default the one under ``key_added`` if there is one, else ``"rsec"``.
    key_added
        Replaces ``rsec`` in every key written. By default ``key``.

    Returns
    -------
    A copy if ``copy=True``, else ``None``.

    ``obs['rsec']``
        Categorical merged clusters, largest first.
    ``obs['rsec_uncertain']``
        The cells that no stable cluster holds.
    ``obs['rsec_confidence']``
        If there are stored clusterings, how far they support each cell's label.
    ``uns['rsec']['merge']``
        ``'nodes'``: the clusters on the ``left`` and ``right`` of each node, its adjusted p-value
        ``pvals_adj``, its ``connectivity``, whether it ``merged``, and any ``confounder``. Also the ``'linkage'`` of
        the ``'clusters'``, and the settings.
    ``uns['dendrogram_rsec']``
        The tree over the merged clusters, for :func:`markers` and Scanpy's plots.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.batches(240, n_groups=3, unwanted=0)
    >>> adata.obs["halves"] = [f"{group}{i % 2}" for i, group in enumerate(adata.obs["bio"])]
    >>> sam.tl.rsec_merge(adata, "halves", cutoff=0.05)
    >>> adata.obs["rsec"].nunique()
    3
    >>> sam.tl.rsec_merge(adata, cutoff=0)
    >>> adata.obs["rsec"].nunique()
    6
    """
    key_added = key if key_added is None else key_added
    out = storage.create_outputs(adata, key_added, copy)
    cut_options = CutOptions(cutoff, level, assign, read_batches(adata, batch_key))
    key = storage.resolve_key(adata, key, key_added)
    run = storage.read_run(adata, key)
    stored_fit = run.record.get(storage.MERGE) if groupby is None else None
    groupby = stored_fit["groupby"] if stored_fit else groupby
    if groupby is None and run.consensus is None:
        raise ValueError(
            f"adata.obs[{storage.get_unmerged_key(key)!r}] is missing. Run `sam.tl.rsec_consensus(adata)` first, "
            "or name a column of clusters with groupby=..."
        )
    if groupby == (key_added or storage.KEY):
        _require_consensus(adata, groupby, run)
        groupby = None
    clusters = read_clusters(adata, groupby or storage.get_unmerged_key(key))
    groupby = None if groupby == storage.get_unmerged_key(key) else groupby
    user_options = MergeOptions(tree, use_rep, n_genes, test, estimator, min_logfc, covariates, layer, units, mask_var)
    with limit_threads(n_jobs):
        options = user_options.inherit_from(stored_fit["options"], adata) if stored_fit else user_options
        geometry, source = read_geometry(adata, run, options.use_rep)
        if stored_fit and user_options.is_default and _is_reusable(adata, stored_fit, clusters, cut_options):
            fit = stored_fit
        else:
            inherit = get_source(adata, "obs", groupby) if groupby and use_rep is None else None
            inputs, source = read_test_inputs(adata, options, inherit or source)
            fit = fit_tree(adata, run, clusters, groupby, inputs, geometry, options, allow_sampling=cutoff == "auto")
            run = replace(run, source=source)
        run = cut_tree(run, fit, clusters.codes, geometry, cut_options, key_added or storage.KEY)
    return storage.write_run(adata, out, key_added, run)


def _is_reusable(adata: AnnData, fit: dict[str, Any], clusters: _anndata.Labels, options: CutOptions) -> bool:
    """Whether a stored tree fits the cells and genes, and has what the cut needs.

    Trees of version 0.2.0 have no p-values, but hold their default cut if that was the last one.
    """
    is_stored_cut = fit["cutoff"] == "auto" and options.level == "types"
    if options.cutoff == "auto":
        has_statistics = "pvals_adj" in fit["nodes"] or is_stored_cut
    else:  # the fraction of differential genes depends on the number of cells, so it needs all
        has_statistics = not fit.get("sampled", False)
    return fit["digest"] == compute_fit_digest(adata, clusters) and has_statistics


def _require_consensus(adata: AnnData, column: str, run: storage.Run) -> None:
    """The result may replace the column that it merges only if that is the consensus, of which a copy is kept."""
    if run.consensus is None or not np.array_equal(read_clusters(adata, column).codes, run.consensus.codes):
        raise ValueError(
            f"The result would overwrite adata.obs[{column!r}], the clusters to merge. Pass another key_added, "
            "or leave out groupby to redo the last merging."
        )
