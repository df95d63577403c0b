"""Marker genes by moderated tests."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from .... import _anndata
from ...._anndata import Outputs, get_source, public_function
from ...._numerics.dendrogram import Dendrogram
from ...._numerics.linear_model import Method, build_one_vs_all_contrasts, build_pairwise_contrasts
from ...._parallel import limit_threads
from .. import storage
from ..solver.fit import MarkerFit
from ..solver.ranking import Adjust, Ranking, compute_scanpy_fold_changes, rank_genes
from .inputs import WeightType, fit_markers, read_expression, read_observations, select_model
from .tree import get_group_tree

if TYPE_CHECKING:
    from anndata import AnnData

Contrast = Literal["one_vs_all", "pairs", "dendrogram", "F"]


@public_function
def markers(
    adata: AnnData,
    groupby: str,
    *,
    contrast: Contrast = "one_vs_all",
    groups: Any = None,
    reference: Any = None,
    method: Method | None = None,
    covariates: str | Sequence[str] | None = None,
    weights_layer: str | None = None,
    weight_type: WeightType = "auto",
    sample_key: str | None = None,
    min_cells: int = 10,
    layer: str | None = None,
    units: _anndata.Units = "auto",
    use_raw: bool | None = None,
    mask_var: Any = None,
    adjust: Adjust = "global",
    check_rare: bool = True,
    n_genes: int | None = None,
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Find the genes that differ between groups, with moderated tests that allow for sparsity and sequencing depth.

    The matrix may be in memory, backed or a Dask array. P-values are exploratory when the groups were found in the
    same data, as clusters are. See :doc:`/methods/markers`.

    Parameters
    ----------
    adata
        Counts or logarithms.
    groupby
        The column of ``obs`` that holds the groups. Cells without a label are left out.
    contrast
        ``"one_vs_all"``: each group against all other cells. ``"pairs"``: every pair.
        ``"dendrogram"``: the two sides of each node of the groups' tree. ``"F"``: any difference between groups.
    groups
        Report only these groups, or only the pairs among them. The model is still fitted to all.
    reference
        With ``"one_vs_all"``, compare each group with this one instead of the rest.
    method
        By default, a test that is calibrated for low counts and unequal depths. The others are
        limma's. ``"trend"``: the prior variance follows mean expression; the default with
        ``weights_layer``. ``"plain"``: it is constant. ``"voom"``: counts get precision weights.
    covariates
        Columns of ``obs``, numbers or labels, or keys of ``obsm``, to adjust for.
    weights_layer
        A layer of observation weights, such as ``'zinbwave_weights'``.
    weight_type
        ``"precision"``: inverse variances, as in limma. ``"probability"``: the chance that an entry is an observation
        and not a dropout, so that degrees of freedom are sums of weights. ``"auto"`` recognises ZINB weights as these.
    sample_key
        The column of ``obs`` that names biological replicates. The cells of each sample and group are then pooled
        into one observation (pseudobulk), and groups that share samples are compared within them.
    min_cells
        With ``sample_key``, pools of fewer cells are left out, unless their group has no larger one. In the default
        test, contrasts with fewer cells on one side are a separate family in the global adjustment.
    layer, units
        The matrix and its units. By default, the one from which this package made ``groupby``, or ``X``.
    use_raw
        Read ``adata.raw``. By default it is read only if ``X`` is scaled, or lacks the counts that are needed.
    mask_var
        The genes to test: names, a mask, or a Boolean column of ``var``. By default all.
    adjust
        Benjamini–Hochberg over all contrasts together (``"global"``), within each (``"per_contrast"``), or over the
        genes that first pass the F test at 5% (``"after_f"``).
    check_rare
        ``False`` gives limma's values for every gene, by ``"trend"`` unless ``method`` or ``sample_key`` is given.
        They are far too significant for genes with few counts, and between groups of different depth.
    n_genes
        Store only this many of each contrast's best genes. P-values are still adjusted over all.
    key_added
        Store the table, and Scanpy's layout of it, in ``uns[key_added]``, and a new tree in
        ``uns['dendrogram_' + key_added]``.

    Returns
    -------
    ``None``, or the copy, with:

    ``uns['markers']``
        ``params``, and the ``table`` that :func:`~scanpy_sam.get.markers` reads. Genes that are not expressed enough
        to test have score 0, fold change 0 and p-value 1.
    ``uns['rank_genes_groups']``
        For ``"one_vs_all"``, the same tests for ``sc.get.rank_genes_groups_df`` and ``sc.pl.rank_genes_groups_*``,
        with fold changes on Scanpy's scale.
    ``uns['dendrogram_' + groupby]``
        For ``"one_vs_all"`` and ``"dendrogram"``, the groups' tree, unless RSEC or Scanpy has already stored one.
    ``obs['markers_groups']``
        For ``"one_vs_all"``, if the labels are numbers or have unused categories or stray spaces: the same groups
        as text, which Scanpy's plots then read.

    Examples
    --------
    >>> import numpy as np, scanpy_sam as sam
    >>> from anndata import AnnData
    >>> adata = AnnData(np.random.default_rng(0).poisson(5, (60, 40)), obs={"type": list("ABC") * 20})
    >>> adata.X[::3, 7] *= 3
    >>> sam.tl.markers(adata, "type")
    >>> sam.get.markers(adata, "A", n_genes=1)["names"].tolist()
    ['7']
    """
    out = Outputs(adata, "markers", key_added, copy=copy)
    _anndata.check_option("contrast", contrast, get_args(Contrast))
    _anndata.check_option("method", method, (None, *get_args(Method)))
    _anndata.check_option("adjust", adjust, get_args(Adjust))
    if n_genes is not None:
        _anndata.check_min_integer("n_genes", n_genes, 1)
    labels = _anndata.read_labels(adata, groupby)
    selected, baseline = _choose_groups(labels, contrast, groups, reference)
    n_contrasts = {"F": 1, "pairs": len(selected) * (len(selected) - 1) // 2}.get(contrast, len(selected))
    _anndata.require_memory(
        (80 * n_contrasts + 100 * len(labels.names)) * (adata.n_vars + len(labels.names)),
        f"Testing {n_contrasts:,} contrasts between the {len(labels.names):,} groups of adata.obs[{groupby!r}]",
        "Choose fewer with groups=..., or use contrast='dendrogram'.",
    )
    observations = read_observations(adata, labels, covariates, sample_key, min_cells)
    is_pooled = sample_key is not None
    method = select_model(method, is_pooled=is_pooled, is_weighted=weights_layer is not None, check_rare=check_rare)
    need: Any = "pseudobulk" if is_pooled else "counts" if method == "voom" else "log"

    with limit_threads(n_jobs):
        data, expression = read_expression(adata, groupby, layer, units, use_raw, need=need, all_genes=mask_var is None)
        mask = _anndata.read_gene_mask(data, mask_var)
        fit = fit_markers(data, expression, observations, mask, method, weights_layer, weight_type, check_rare)
        needs_tree = contrast in {"one_vs_all", "dendrogram"}
        tree, tree_entry = get_group_tree(adata, labels, expression, fit.squares) if needs_tree else (None, {})
        coefficients = fit.weight_contrasts(_build_contrasts(len(labels.names), contrast, selected, baseline, tree))
        ranking = rank_genes(
            fit,
            None if contrast == "F" else coefficients,
            adjust=adjust,
            by_magnitude=contrast != "one_vs_all",
            n_genes=n_genes or data.n_vars,
            min_cells=min_cells if method is None else 0,
        )

    params = {
        "groupby": groupby,
        "reference": "rest" if baseline is None else labels.names[baseline],
        "has_reference": baseline is not None,
        "labels_key": groupby,
        "method": storage.METHOD,
        "use_raw": bool(expression.source.raw),
        "layer": expression.source.layer,
        "corr_method": "benjamini-hochberg",
        "contrast": contrast,
        "model": method or ("pseudobulk" if is_pooled else "score"),
        "covariates": np.array([] if covariates is None else covariates, object, ndmin=1),
        "weights_layer": weights_layer,
        "sample_key": sample_key,
        "min_cells": min_cells,
        "adjust": adjust,
        "check_rare": bool(check_rare),
        "prior_df": fit.prior_df,
        "note": storage.EXPLORATORY,
    }
    table = _build_table(fit, ranking, data.var_names[mask], labels, contrast, coefficients, tree)
    scanpy_fold_changes = compute_scanpy_fold_changes(fit, coefficients, ranking) if contrast == "one_vs_all" else None
    storage.stage_results(out, adata, table, scanpy_fold_changes, params, tree_entry, labels, key_added)
    if get_source(adata, "obs", groupby) or groupby.startswith(("leiden", "louvain")):
        _anndata.logger.warning("The groups in %r were found in these data, so the p-values are exploratory.", groupby)
    return out.write(expression.source)


def _choose_groups(labels: _anndata.Labels, contrast: str, groups: Any, reference: Any) -> tuple[list[int], int | None]:
    if len(labels.names) < 2:
        raise ValueError(f"adata.obs[{labels.key!r}] has one group, {labels.names[0]!r}; markers need at least two.")
    groups = None if isinstance(groups, str) and groups == "all" and groups not in labels.names else groups
    reference = None if isinstance(reference, str) and reference == "rest" and "rest" not in labels.names else reference
    if reference is not None and contrast != "one_vs_all":
        raise ValueError(f"reference needs contrast='one_vs_all'; got contrast={contrast!r}.")
    if groups is not None and contrast in {"F", "dendrogram"}:
        raise ValueError(f"contrast={contrast!r} compares all groups. Subset adata instead of passing groups.")
    baseline = None if reference is None else labels.find(reference, "reference")
    named = range(len(labels.names)) if groups is None else labels.find_all(groups, "groups")
    selected = [code for code in named if code != baseline]
    if len(selected) < 1 + (contrast == "pairs"):
        raise ValueError(f"groups={groups!r} leaves nothing to compare. Name more groups, or pass None for all.")
    return selected, baseline


def _build_contrasts(
    n_groups: int, contrast: str, selected: list[int], baseline: int | None, tree: Dendrogram | None
) -> np.ndarray:
    if contrast == "dendrogram" and tree:
        return tree.contrasts
    if contrast == "F":
        return np.zeros((1, n_groups))
    if contrast == "pairs":
        return build_pairwise_contrasts(len(selected)) @ np.eye(n_groups)[selected]
    return (
        build_one_vs_all_contrasts(n_groups)[selected]
        if baseline is None
        else np.eye(n_groups)[selected] - np.eye(n_groups)[baseline]
    )


def _build_table(
    fit: MarkerFit,
    ranking: Ranking,
    genes: Any,
    labels: _anndata.Labels,
    contrast: str,
    coefficients: np.ndarray,
    tree: Dendrogram | None,
) -> storage.MarkerTable:
    return storage.MarkerTable(
        gene_names=np.array(genes.astype(str), object),
        group_names=np.array(labels.names, object),
        group_sizes=fit.sizes,
        group_order=np.array(tree.leaves) if tree else np.arange(len(labels.names)),
        means=fit.expand_to_all_genes(fit.means, 0, np.float32),
        detected=fit.detected.astype(np.int32),
        contrast_names=storage.format_table_names(contrast, coefficients, labels.names),
        contrasts=coefficients,
        **vars(ranking),
    )
