"""A tree over clusters, with the statistics of the genes and of the embedding at each node."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ...._matrix import Matrix, compute_gene_moments, compute_log_and_linear_moments, load_dense, load_rows
from ...._numerics.dendrogram import Dendrogram, build_dendrogram, compute_median_centers
from ...._numerics.linear_model import Method, Model, fit_groups
from ...._numerics.multiple_testing import adjust_benjamini_hochberg
from ...._numerics.partitions import compute_cluster_means
from ...._numerics.separation import run_split_tests
from ...._numerics.silhouette import sample_members_evenly
from .hierarchy import build_hierarchy, score_tree
from .profiles import build_profiles
from .space import Geometry

Estimator = Literal["adjusted", "storey", "pounds_cheng"]

_FDR = 0.05
_MAX_DENSE_ENTRIES, _N_CANDIDATE_GENES = 2e7, 3000
#: Above twice this many cells, the default cut compares genes on a sample of about this size.
N_SAMPLED_CELLS = 10_000
_MIN_SAMPLED_PER_CLUSTER = 30


@dataclass(frozen=True)
class GeneTestInputs:
    """The expression data, and the options of limma's test at each node."""

    log2: Matrix
    counts: Matrix | None
    """For ``test="voom"``."""
    library_sizes: np.ndarray
    log_depths: np.ndarray
    genes: np.ndarray
    covariates: np.ndarray | None
    test: Method
    estimator: Estimator
    min_logfc: float


@dataclass(frozen=True)
class NodeStatistics:
    """A tree over the ``centers``, and one value for each node, root first. Without an embedding, most are NaN."""

    tree: Dendrogram
    centers: np.ndarray
    de_fractions: np.ndarray
    separations: np.ndarray
    pvals: np.ndarray
    pvals_adj: np.ndarray
    connectivities: np.ndarray
    marker_counts: np.ndarray
    follows_depth: np.ndarray


def sample_cells(labels: np.ndarray, inputs: GeneTestInputs) -> tuple[np.ndarray, GeneTestInputs]:
    """Return the labels and inputs of a proportional sample of each cluster, in memory and ordered by cluster."""
    members, fraction = sample_members_evenly(labels, None), N_SAMPLED_CELLS / len(labels)
    counts = [min(len(cells), max(round(fraction * len(cells)), _MIN_SAMPLED_PER_CLUSTER)) for cells in members]
    rows = np.concatenate([cells[np.arange(n) * len(cells) // n] for cells, n in zip(members, counts, strict=True)])
    sorted_rows = np.sort(rows)
    is_in_memory = inputs.log2.storage == "memory"
    block = inputs.log2.read_rows(sorted_rows) if is_in_memory else load_rows(inputs.log2, sorted_rows)
    return labels[rows], replace(
        inputs,
        log2=Matrix.from_array(block.as_matrix()[np.searchsorted(sorted_rows, rows)]),
        library_sizes=inputs.library_sizes[rows],
        log_depths=inputs.log_depths[rows],
        covariates=None if inputs.covariates is None else inputs.covariates[rows],
    )


def compute_node_statistics(
    labels: np.ndarray,
    assigned_labels: np.ndarray,
    inputs: GeneTestInputs,
    geometry: Geometry | None,
    n_genes: int | None,
) -> NodeStatistics:
    """Build and test the tree: R's on ``n_genes`` genes, or if that is ``None`` the hierarchy of the neighbor graph.

    Genes are compared on ``labels``. The embedding is tested on ``assigned_labels``, which also labels the cells
    between the clusters of a consensus: leaving those out would create gaps.
    """
    if labels.max() < 1:
        return NodeStatistics(Dendrogram(np.empty((0, 4))), np.zeros((labels.max() + 1, 1)), *np.empty((7, 0)))
    log_moments, linear_moments = compute_log_and_linear_moments(inputs.log2, 2, labels)
    model = fit_groups(
        inputs.log2 if inputs.counts is None else inputs.counts,
        labels,
        method=inputs.test,
        covariates=inputs.covariates,
        genes=inputs.genes,
        library_sizes=inputs.library_sizes,
        moments=log_moments if inputs.counts is None else None,
    )
    if n_genes is not None:
        centers = _compute_gene_centers(inputs.log2, labels, inputs.genes, n_genes)
        tree = build_dendrogram(centers)
    if geometry is None:
        return NodeStatistics(
            tree, centers, _compute_de_fractions(model, tree, inputs), *np.full((6, len(centers) - 1), np.nan)
        )
    is_assigned = assigned_labels >= 0
    graph = geometry.graph if is_assigned.all() else geometry.graph[is_assigned][:, is_assigned]
    means = compute_cluster_means(geometry.points, assigned_labels)
    profiles = build_profiles(linear_moments, inputs.genes, labels, inputs.log_depths)
    if n_genes is None:
        centers, hierarchy = means, build_hierarchy(graph, assigned_labels[is_assigned], means, profiles)
    else:
        hierarchy = score_tree(tree, graph, assigned_labels[is_assigned], means, profiles)
    de_fractions = _compute_de_fractions(model, hierarchy.tree, inputs)
    tests = run_split_tests(
        geometry.coordinates,
        assigned_labels,
        hierarchy.tree,
        is_testable=(de_fractions > 0) & ~hierarchy.is_depth_only,
        is_isolated=hierarchy.is_isolated,
    )
    return NodeStatistics(
        hierarchy.tree,
        centers,
        de_fractions,
        tests.separations,
        tests.pvals,
        tests.pvals_adj,
        hierarchy.connectivities,
        hierarchy.marker_counts,
        hierarchy.follows_depth,
    )


def _compute_gene_centers(logs: Matrix, labels: np.ndarray, genes: np.ndarray, n_genes: int) -> np.ndarray:
    """R's cluster medians, in at most two passes. Large data use the most variable genes in a sample of cells."""
    if np.count_nonzero(labels >= 0) * len(genes) > _MAX_DENSE_ENTRIES:
        squares = compute_gene_moments(logs, np.minimum(labels, 0)).squares[0, genes]
        genes = genes[np.sort(np.argsort(-squares, kind="stable")[: max(_N_CANDIDATE_GENES, n_genes)])]
    max_per_cluster = None
    if np.count_nonzero(labels >= 0) * len(genes) > _MAX_DENSE_ENTRIES:
        max_per_cluster = int(_MAX_DENSE_ENTRIES // (len(genes) * (labels.max() + 1))) + 1
    cells = np.concatenate(sample_members_evenly(labels, max_per_cluster))
    return compute_median_centers(load_dense(logs, cells, genes), labels[cells], n_genes)


def _compute_de_fractions(model: Model, tree: Dendrogram, inputs: GeneTestInputs) -> np.ndarray:
    """For each node, the fraction of genes that differ between its sides."""
    tests = model.run_t_tests(tree.contrasts)
    if inputs.estimator == "adjusted":
        is_significant = adjust_benjamini_hochberg(tests.pvals) <= _FDR
        return np.mean(is_significant & (np.abs(tests.effects) >= inputs.min_logfc), axis=1)
    null_fractions = 2 * np.mean(tests.pvals > 0.5 if inputs.estimator == "storey" else tests.pvals, axis=1)
    return np.maximum(1 - null_fractions, 0)
