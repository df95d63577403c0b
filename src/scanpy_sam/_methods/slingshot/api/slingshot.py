"""Lineages and pseudotime."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
import pandas as pd

from .... import _anndata
from ...._anndata import public_function
from ...._parallel import limit_threads
from .. import storage
from ..solver.curves import Settings
from . import inputs
from .cell_tree import MIN_CELLS, CellResults, add_cell_results, find_cell_lineages, read_cell_results
from .cluster_tree import find_cluster_lineages
from .curves import add_curves, validate_settings
from .options import TreeOptions, resolve_flavor

if TYPE_CHECKING:
    from anndata import AnnData

    from ...._anndata import Embedding, Labels, Outputs

Label: TypeAlias = str | int
EndCells: TypeAlias = str | int | Sequence[str | int] | Mapping[str, str | int]
EndGenes: TypeAlias = str | Sequence[str | Sequence[str]] | Mapping[str, str | Sequence[str]]
Distance: TypeAlias = (
    Literal["scaled", "diagonal", "euclidean"] | Callable[[np.ndarray, np.ndarray], float] | pd.DataFrame | np.ndarray
)


@public_function
def slingshot(
    adata: AnnData,
    groupby: str | None = None,
    *,
    root_cell: str | int | None = None,
    root_genes: str | Sequence[str] | None = None,
    time_key: str | None = None,
    end_cells: EndCells | None = None,
    end_genes: EndGenes | None = None,
    use_rep: str | None = None,
    n_pcs: int | None = None,
    start: Label | Sequence[Label] | None = None,
    end: Label | Sequence[Label] | None = None,
    flavor: Literal["cells", "clusters", "r"] | None = None,
    omega: float | bool | None = None,
    distance: Distance = "scaled",
    lineages: Sequence[Sequence[Label]] | Mapping[Any, Sequence[Label]] | None = None,
    merge: float | bool = False,
    n_bootstraps: int = 0,
    bootstrap_n_pcs: Sequence[int] | None = None,
    shrink: float = 1.0,
    stretch: float = 2.0,
    extend: Literal["line", "none", "pc1"] = "line",
    reweight: bool = True,
    reassign: bool = True,
    uncurl: bool = True,
    df: float = 5.0,
    tol: float = 1e-3,
    max_iter: int = 15,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Find branching lineages, and each cell's pseudotime and fate probabilities (after Street et al. 2018).

    Runs :func:`slingshot_lineages` and then :func:`slingshot_curves`. Give the root as ``root_cell``, ``root_genes``,
    ``time_key`` or ``start``. Clusters are optional.

    Parameters
    ----------
    adata
        Annotated data with an embedding.
    groupby
        An ``obs`` column of clusters, in which ``start``, ``end`` and the lineages are named. Cells with a missing
        value or ``-1`` are excluded from the fit, and are projected on its curves.
    root_cell
        The name or position of an early cell.
    root_genes
        Markers of the earliest cells.
    time_key
        An ``obs`` column of sampling times. It constrains the tree, and gives the root if nothing else does.
    end_cells, end_genes
        Known terminal states, as one cell or one list of markers for each. A mapping also names their lineages.
    use_rep, n_pcs
        The embedding, by default ``X_sam``, else ``X_pca``; and the number of its columns.
    start, end
        The root cluster, and clusters that must be terminal.
    flavor
        By default the tree comes from the cell graph. ``'r'`` gives the result of the R package.
    omega, distance, lineages, merge, n_bootstraps, bootstrap_n_pcs
        Options of the spanning tree of clusters, which they select; see :func:`slingshot_lineages`.
    shrink, stretch, extend, reweight, reassign, uncurl, df, tol, max_iter
        Options of the curves; see :func:`slingshot_curves`.
    key_added
        Replaces ``slingshot`` in every key.

    Returns
    -------
    ``None``, or the copy. Sets

    ``obs['slingshot_pseudotime_1']``, …
        Distance along each lineage, in the embedding's units; NaN off the lineage.
    ``obs['slingshot_pseudotime']``
        Their weighted mean, finite for every cell.
    ``obs['slingshot_lineage']``
        The name of each cell's nearest lineage.
    ``obsm['slingshot_weights']``
        Cells × lineages, from 0 to 1. Each cell's largest weight is 1, but 0 where ``obs['slingshot_outlier']``.
    ``obsm['slingshot_fate_probabilities']``
        Cells × lineages; each row sums to 1.
    ``uns['slingshot']``
        The tree, the curves, and each lineage's ``'support'``.

    and the other slots of :func:`slingshot_lineages`.

    Examples
    --------
    >>> import scanpy as sc, scanpy_sam as sam
    >>> adata = sam.datasets.branching(300, 200)
    >>> sc.pp.normalize_total(adata)
    >>> sc.pp.log1p(adata)
    >>> sc.pp.pca(adata, n_comps=10)
    >>> sam.tl.slingshot(adata, root_cell=adata.obs["true_time"].idxmin())
    >>> adata.obsm["slingshot_fate_probabilities"].shape
    (300, 2)
    >>> bool(adata.obs["slingshot_pseudotime"].corr(adata.obs["true_time"]) > 0.9)
    True
    """
    out = storage.create_outputs(adata, key_added, copy=copy)
    settings = validate_settings(Settings(shrink, stretch, extend, reweight, reassign, uncurl, df, tol, max_iter))
    options = TreeOptions(
        groupby,
        root_cell,
        root_genes,
        time_key,
        end_cells,
        end_genes,
        use_rep,
        n_pcs,
        inputs.as_list(start),
        inputs.as_list(end),
        flavor,
        omega,
        distance,
        lineages,
        merge,
        n_bootstraps,
        bootstrap_n_pcs,
        rng,
    )
    key = key_added or storage.KEY
    with limit_threads(n_jobs):
        record, clusters, embedding, cell_results = _add_tree(adata, out, key, options)
        add_curves(out, key, record, clusters, embedding.values, cell_results, settings)
    return out.write(embedding.source)


@public_function
def slingshot_lineages(
    adata: AnnData,
    groupby: str | None = None,
    *,
    root_cell: str | int | None = None,
    root_genes: str | Sequence[str] | None = None,
    time_key: str | None = None,
    end_cells: EndCells | None = None,
    end_genes: EndGenes | None = None,
    use_rep: str | None = None,
    n_pcs: int | None = None,
    start: Label | Sequence[Label] | None = None,
    end: Label | Sequence[Label] | None = None,
    flavor: Literal["cells", "clusters", "r"] | None = None,
    omega: float | bool | None = None,
    distance: Distance = "scaled",
    lineages: Sequence[Sequence[Label]] | Mapping[Any, Sequence[Label]] | None = None,
    merge: float | bool = False,
    n_bootstraps: int = 0,
    bootstrap_n_pcs: Sequence[int] | None = None,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Find the terminal states, and the lineages that lead to them from the root.

    Parameters
    ----------
    adata
        Annotated data with an embedding.
    groupby
        An ``obs`` column of clusters. Cells with a missing value or ``-1`` are left out. Without it, lineages are
        described by segments of the tree.
    root_cell
        The name or position of an early cell.
    root_genes
        Markers of the earliest cells, read from the matrix behind the embedding.
    time_key
        An ``obs`` column of sampling times, numeric or ordered categorical. Edges then skip no time point, and gaps
        are crossed forwards in time. Without another root, lineages start among the earliest cells.
    end_cells, end_genes
        Known terminal states, as one cell or one list of markers for each. A mapping also names their lineages.
        Others may be found too.
    use_rep, n_pcs
        The embedding, by default ``X_sam``, else ``X_pca``; and the number of its columns. The cell graph uses up to
        30 principal components, and all columns of other embeddings. The spanning tree of clusters uses 5 columns of
        the default embedding, and all of a named one.
    start
        The root cluster, or one for each tree that ``omega`` leaves.
    end
        Clusters that must be terminal. Others may be terminal too.
    flavor
        ``'cells'`` finds the tree on the cell graph, and ``'clusters'`` as the minimum spanning tree of ``groupby``.
        ``'r'`` is the latter with R's curves and automatic root. The default is ``'cells'``, unless one of the next
        six options is set.
    omega
        Cut edges longer than this. It is an absolute length in the units of ``distance``, as in today's R package,
        and not a fraction of the largest distance. ``True`` is 1.5 times the median edge.
    distance
        Between clusters: ``'scaled'`` by the sum of their covariances; ``'diagonal'``, by their variances only;
        ``'euclidean'``; a function of two clusters' cells × dimensions arrays; or a table indexed by label.
    lineages
        The lineages outright, in place of the tree: lists of clusters from root to end, or a mapping from names to
        such lists. Cells of other clusters count as unlabelled.
    merge
        Merge a lineage into another if all its own clusters lie within this many standard deviations of it.
        ``True`` is 3. Lineages that finish in ``end`` stay.
    n_bootstraps
        How often to redraw the cells of each cluster, to measure the support for each edge and lineage.
    bootstrap_n_pcs
        The numbers of columns to try besides ``n_pcs``. By default, up to two fewer and two more.
    key_added
        Replaces ``slingshot`` in every key.

    Returns
    -------
    ``None``, or the copy. Removes the curves and pseudotimes of an earlier run. The cell graph sets
    ``obsm['slingshot_fate_probabilities']``, ``obs['slingshot_outlier']``, ``obs['slingshot_geodesic']`` and, without
    ``groupby``, ``obs['slingshot_segment']``. :func:`~scanpy_sam.get.lineages` reads the lineages from
    ``uns['slingshot']``, whose tables are

    ``'edges'``
        ``source``, ``target`` and ``distance``; after a bootstrap, also the three kinds of support.
    ``'support'``
        For each lineage, the fraction of perturbed cell graphs that have it (``support``), and its
        ``terminal_cell``. After a bootstrap of clusters, the fraction of trees over resampled cells
        (``support_cells``), over numbers of dimensions (``support_dims``), and over both (``support``).
    ``'lineages_by_n_pcs'``
        The lineages in each number of dimensions that the bootstrap tried.
    ``'merged'``
        The clusters that ``merge`` took off the tree, if any, and those that they joined.

    Examples
    --------
    >>> import scanpy as sc, scanpy_sam as sam
    >>> adata = sam.datasets.branching(300, 200)
    >>> sc.pp.normalize_total(adata)
    >>> sc.pp.log1p(adata)
    >>> sc.pp.pca(adata, n_comps=10)
    >>> sam.tl.slingshot_lineages(adata, "cluster", start="0")
    >>> adata.uns["slingshot"]["support"].columns.tolist()
    ['lineage', 'support', 'terminal_cell']
    """
    out = storage.create_outputs(adata, key_added, copy=copy)
    options = TreeOptions(
        groupby,
        root_cell,
        root_genes,
        time_key,
        end_cells,
        end_genes,
        use_rep,
        n_pcs,
        inputs.as_list(start),
        inputs.as_list(end),
        flavor,
        omega,
        distance,
        lineages,
        merge,
        n_bootstraps,
        bootstrap_n_pcs,
        rng,
    )
    with limit_threads(n_jobs):
        embedding = _add_tree(adata, out, key_added or storage.KEY, options)[2]
    return out.write(embedding.source)


@public_function
def slingshot_curves(
    adata: AnnData,
    *,
    shrink: float = 1.0,
    stretch: float = 2.0,
    extend: Literal["line", "none", "pc1"] = "line",
    reweight: bool = True,
    reassign: bool = True,
    uncurl: bool = True,
    df: float = 5.0,
    tol: float = 1e-3,
    max_iter: int = 15,
    n_jobs: int | None = None,
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Fit simultaneous principal curves to the lineages of :func:`slingshot_lineages`, in the same embedding.

    Parameters
    ----------
    adata
        Annotated data with lineages.
    shrink
        How far curves are pulled together where they share cells, from 0 to 1.
    stretch
        How far a curve may extend beyond each end, in fifths of its length. With ``uncurl=False``, in lengths of its
        end segment in each iteration.
    extend
        How curves pass the outermost centres: along the same ``'line'``, along the end cluster's ``'pc1'``, or
        ``'none'``. Without cluster centres, on the cell graph, ``'pc1'`` is the same as ``'line'``.
    reweight
        Give shared cells fractional weights: by fate probability on the cell graph, else by distance from the curves.
    reassign
        On a tree of clusters, add cells that are close to a curve to its lineage, and drop those that are far from it.
    uncurl
        Anchor the curves to the order of the tree, so that they cannot reverse at a tip or loop at the root.
        ``False``, which ``flavor='r'`` implies, fits unconstrained principal curves as R does.
    df
        Degrees of freedom of the smoothing spline of the longest lineage. Raise it for lineages that wind.
    tol, max_iter
        With ``uncurl=False``, stop when the summed squared distance changes by the fraction ``tol``, or after
        ``max_iter`` iterations.
    key_added
        The ``key_added`` of :func:`slingshot_lineages`; replaces ``slingshot`` in every key.

    Returns
    -------
    ``None``, or the copy. Sets the slots that :func:`slingshot` lists.

    Examples
    --------
    >>> import scanpy as sc, scanpy_sam as sam
    >>> adata = sam.datasets.branching(300, 200)
    >>> sc.pp.normalize_total(adata)
    >>> sc.pp.log1p(adata)
    >>> sc.pp.pca(adata, n_comps=10)
    >>> sam.tl.slingshot_lineages(adata, "cluster", start="0")
    >>> sam.tl.slingshot_curves(adata)
    >>> adata.obsm["slingshot_weights"].shape
    (300, 2)
    """
    out, key = storage.create_outputs(adata, key_added, copy=copy), key_added or storage.KEY
    settings = validate_settings(Settings(shrink, stretch, extend, reweight, reassign, uncurl, df, tol, max_iter))
    record, clusters = inputs.read_current_record(adata, key)
    _anndata.get_required_result(adata, "obs", clusters.key, "sam.tl.slingshot_lineages")
    record["labels"] = _anndata.fingerprint_labels(adata, clusters)
    if empty := [name for name, size in zip(clusters.names, clusters.sizes, strict=True) if not size]:
        raise ValueError(
            f"The stored lineages are stale: no cells are left in {_anndata.format_first_values(empty)}. "
            "Run `sam.tl.slingshot_lineages` again."
        )
    embedding = _anndata.read_embedding(adata, record["params"]["use_rep"], int(record["params"]["n_pcs"]))
    cell_results = read_cell_results(adata, key) if record["params"].get("flavor") == "cells" else None
    if cell_results is not None:
        add_cell_results(out, key, clusters, cell_results)
    with limit_threads(n_jobs):
        add_curves(out, key, record, clusters, embedding.values * storage.get_scales(record), cell_results, settings)
    return out.write(embedding.source)


def _add_tree(
    adata: AnnData, out: Outputs, key: str, options: TreeOptions
) -> tuple[dict[str, Any], Labels, Embedding, CellResults | None]:
    """Find the tree of the selected flavor, stage it in ``out``, and return what the curves need."""
    flavor, clusters, cell_results = resolve_flavor(options), None, None
    if options.groupby is not None:
        clusters = inputs.read_clusters(adata, options.groupby)
        if options.flavor is None and clusters.sizes.sum() < MIN_CELLS and not options.list_cell_graph_options():
            flavor = "clusters"
    if clusters is None or flavor == "cells":
        record, clusters, embedding, cell_results = find_cell_lineages(adata, key, clusters, options)
        add_cell_results(out, key, clusters, cell_results)
    else:
        record, embedding = find_cluster_lineages(adata, clusters, flavor, options)
    out.uns[key] = record
    return record, clusters, embedding, cell_results
