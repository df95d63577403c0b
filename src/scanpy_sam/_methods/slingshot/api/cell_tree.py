"""Slingshot's first step on the cell graph, from the user's options to the record of the tree."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from .... import _anndata
from ...._anndata import Embedding, Labels
from ...._anndata.embedding import find_embedding_key
from ...._numerics.arithmetic import divide_or_zero
from ...sam.storage import SamKeys
from .. import storage
from ..solver.distances import compute_cluster_distances, split_by_cluster
from ..solver.fates import Fates, compute_lineage_weights
from ..solver.graph import Constraints
from ..solver.landmarks import CellTree, Root, find_cell_tree
from ..solver.merge import MergedLineages
from ..solver.segments import cut_segments, order_clusters
from . import priors
from .cluster_tree import build_table, build_tree_record, find_starts_and_ends

if TYPE_CHECKING:
    from anndata import AnnData

    from ...._anndata import Outputs
    from ..solver.tree import Paths
    from .options import TreeOptions

MIN_CELLS = 30
_DEFAULT_DIMENSIONS = 30


@dataclass(frozen=True)
class CellResults:
    """What the cell-level tree stores for each cell."""

    probabilities: np.ndarray
    times: np.ndarray
    is_outlier: np.ndarray


def find_cell_lineages(
    adata: AnnData, key: str, clusters: Labels | None, options: TreeOptions
) -> tuple[dict[str, Any], Labels, Embedding, CellResults]:
    """The record of the tree; its clusters or segments; the rescaled coordinates; and the results for each cell."""
    generator = _anndata.create_generator(options.rng)
    embedding, scales, is_ordered = _read_scaled_embedding(adata, options.use_rep, options.n_pcs)
    codes = np.zeros(adata.n_obs, np.int64) if clusters is None else clusters.codes
    if (n_cells := np.count_nonzero(codes >= 0)) < MIN_CELLS:
        raise ValueError(f"Lineages from the cell graph need at least {MIN_CELLS} cells; got {n_cells}.")
    starts, ends = ([], []) if clusters is None else find_starts_and_ends(clusters, options.start, options.end)
    stages = priors.read_stages(adata, options.time_key)
    end_scores, end_names = priors.read_end_scores(adata, options.end_cells, options.end_genes, embedding)
    if options.root_cell is not None:
        root = Root(cell=priors.find_cell(adata, options.root_cell, "root_cell"))
    elif options.root_genes is not None:
        root = Root(scores=priors.score_genes(adata, [options.root_genes], "root_genes", embedding)[0])
    else:
        root = Root(mask=codes == starts[0] if starts else stages == 0)
    constraints = Constraints(pd.Index(ends, dtype=np.int64).get_indexer(pd.Index(codes)), stages)
    tree = find_cell_tree(embedding.values, codes >= 0, root, constraints, end_scores, generator, is_ordered=is_ordered)
    _report_tree(tree, key)

    weights = compute_lineage_weights(tree.fates.probabilities, tree.fates.fractions)
    if clusters is None:
        order = np.argsort(-tree.fates.times[tree.fates.tips], kind="stable")
        fates = tree.fates.reorder_fates(order)
        codes, paths = cut_segments(fates, weights[:, order], tree.is_outlier)
        clusters = Labels(storage.get_segment_key(key), codes, list(map(str, range(codes.max() + 1))))
    else:
        paths = _find_cluster_paths(tree, weights, codes, embedding.values, starts, ends)
        order = np.array(sorted(range(len(paths)), key=lambda index: (-len(paths[index]), paths[index])))
        fates, paths = tree.fates.reorder_fates(order), [paths[index] for index in order]
    # The last entry is for the fates that the user did not give, whose index is -1.
    user_names = [*[None] * len(ends), *end_names, None]
    names = [user_names[end] or str(number) for number, end in enumerate(fates.ends, 1)]
    if len(set(names)) < len(names):
        raise ValueError(f"end_cells and end_genes must give distinct lineage names that are not numbers; got {names}.")

    record = _build_record(adata, clusters, embedding.values, fates, paths, names)
    record["params"] = {"flavor": "cells", "groupby": clusters.key, "use_rep": embedding.key, "n_pcs": len(scales)}
    record |= {"scales": scales, "centers": record["centers"] / scales, "root_cell": str(adata.obs_names[tree.root])}
    return record, clusters, embedding, CellResults(fates.probabilities, fates.times, tree.is_outlier)


def _read_sam_record(adata: AnnData, key: str) -> dict[str, Any]:
    """The record of the SAM fit that wrote ``obsm[key]``, under any ``key_added`` or as Scanpy's PCA; else empty."""
    if not _anndata.is_written_by(adata, "obsm", key, "sam"):
        return {}
    return adata.uns.get(SamKeys.from_key(key.removeprefix("X_")).fit) or adata.uns.get(SamKeys.from_key(None).fit, {})


def _read_scaled_embedding(
    adata: AnnData, use_rep: str | None, n_pcs: int | None
) -> tuple[Embedding, np.ndarray, bool]:
    """The rescaled coordinates, the factor on each column, and whether the columns are principal components.

    A component is scaled to the square root of its eigenvalue minus that of noise, which undoes SAM's equalization.
    """
    key = find_embedding_key(adata, use_rep)
    sam_record = _read_sam_record(adata, key)
    is_ordered = use_rep is None or "variance" in sam_record or "pca" in key.lower()
    if not is_ordered:
        embedding = _anndata.read_embedding(adata, key, n_pcs)
        return embedding, np.ones(embedding.values.shape[1]), False
    width = int(np.prod(adata.obsm[key].shape[1:]))
    embedding = _anndata.read_embedding(adata, key, min(_DEFAULT_DIMENSIONS, width) if n_pcs is None else n_pcs)
    if len(sam_record.get("variance", ())) == width and "embedding_std" in sam_record:
        variances, stds = np.asarray(sam_record["variance"]), np.asarray(sam_record["embedding_std"])
    else:
        stds = _anndata.read_embedding(adata, key).values.std(axis=0)
        variances = np.asarray(sam_record["variance"]) if len(sam_record.get("variance", ())) == width else stds**2
    # The last of many components is noise. A component keeps a tenth of its variance, so no factor is 0.
    signal = np.maximum(variances - variances[-1] * (width > _DEFAULT_DIMENSIONS), 0.1 * variances)
    scales = divide_or_zero(np.sqrt(signal), stds)[: embedding.values.shape[1]]
    scales = np.where(scales > 0, scales / (scales[0] or 1), 1)
    np.multiply(embedding.values, scales, out=embedding.values)
    return embedding, scales, True


def _report_tree(tree: CellTree, key: str) -> None:
    if tree.is_outlier.any():
        _anndata.logger.warning(
            "%d cells are outliers or foreign populations. They are flagged in adata.obs[%r], and are on no lineage. "
            "To keep a population as a fate, name it in end_cells or end_genes.",
            tree.is_outlier.sum(),
            storage.get_outlier_key(key),
        )
    if not tree.has_trajectory:
        _anndata.warn_user(
            "The cells form one population without a trajectory. The single lineage has support 0, and its "
            "pseudotime only measures distance from the root."
        )


def _find_cluster_paths(
    tree: CellTree, weights: np.ndarray, codes: np.ndarray, values: np.ndarray, starts: list[int], ends: list[int]
) -> Paths:
    cells = np.flatnonzero((codes >= 0) & ~tree.is_outlier)
    if not starts:
        starts = [int(codes[cells[np.square(values[cells] - values[tree.root]).sum(axis=1).argmin()]])]
    end_clusters = [ends[end] if 0 <= end < len(ends) else -1 for end in tree.fates.ends]
    return order_clusters(codes[cells], tree.fates.times[cells], weights[cells], starts[0], end_clusters)


def _build_record(
    adata: AnnData, clusters: Labels, values: np.ndarray, fates: Fates, paths: Paths, names: list[str]
) -> dict[str, Any]:
    groups = split_by_cluster(values, clusters.codes, len(clusters.names))
    [distances] = compute_cluster_distances(groups, "euclidean", [values.shape[1]])
    # A cluster that no lineage passes through is attached to the nearest one that is on a lineage.
    listed, hosts = np.unique(np.concatenate(paths)), np.arange(len(groups))
    unlisted = np.setdiff1d(hosts, listed)
    hosts[unlisted] = listed[distances[np.ix_(unlisted, listed)].argmin(axis=1)]
    merged = MergedLineages(paths, hosts, distances[np.arange(len(groups)), hosts])
    record = build_tree_record(adata, clusters, groups, names, merged, distances)
    tips = np.asarray(adata.obs_names[fates.tips], object)
    record["support"] = build_table(lineage=record["names"], support=fates.support, terminal_cell=tips)
    return record | {"fate_fractions": fates.fractions}


def add_cell_results(out: Outputs, key: str, clusters: Labels, results: CellResults) -> None:
    """Stage the per-cell slots of the tree."""
    if clusters.key == storage.get_segment_key(key):
        out.obs[clusters.key] = pd.Categorical.from_codes(clusters.codes, pd.Index(clusters.names))
    out.obs[storage.get_geodesic_key(key)] = results.times
    out.obs[storage.get_outlier_key(key)] = results.is_outlier
    out.obsm[storage.get_probabilities_key(key)] = np.ascontiguousarray(results.probabilities)


def read_cell_results(adata: AnnData, key: str) -> CellResults:
    """The slots of :func:`add_cell_results`."""
    call = "sam.tl.slingshot_lineages"
    return CellResults(
        np.array(_anndata.get_required_result(adata, "obsm", storage.get_probabilities_key(key), call)),
        np.array(_anndata.get_required_result(adata, "obs", storage.get_geodesic_key(key), call)),
        np.array(_anndata.get_required_result(adata, "obs", storage.get_outlier_key(key), call)),
    )
