"""One clustering from many, and how well the many support it. ``clusterings`` is cells × clusterings, -1 unassigned."""

from __future__ import annotations

import numpy as np
import pandas as pd
import scipy.sparse as sp

from ...._numerics.partitions import count_overlaps, rank_labels_by_size
from ...._parallel import map_slices
from .tight import Cut, compute_coclustering, cut_tight_clusters

_MAX_REDUNDANCY = 1 / 3


def compute_consensus(
    clusterings: np.ndarray,
    *,
    proportion: float,
    min_size: int,
    max_unassigned: float,
    cut: Cut,
    max_cells: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Clusters of cells that at least ``proportion`` of the clusterings join, numbered by decreasing size.

    Cells with the same label in every clustering share a row. If that leaves over ``max_cells`` rows, the
    commonest rows and a sample of the rest are clustered, and the others join the cluster that they meet most.
    """
    missing = (clusterings < 0).mean(axis=1)
    cells = np.flatnonzero((missing < max_unassigned) | (missing == 0))
    labels = np.full(len(clusterings), -1, np.int32)
    if not len(cells):
        return labels
    if cut == "tight" and proportion < 1 and len(cells) <= max_cells:
        labels[cells] = cut_tight_clusters(compute_coclustering(clusterings[cells]), 1 - proportion, cut)
        return rank_labels_by_size(labels, min_size)
    row_of = _number_distinct_rows(clusterings[cells])
    _, first, counts = np.unique(row_of, return_index=True, return_counts=True)
    if proportion == 1:
        labels[cells] = row_of
    else:
        labels[cells] = _cut_rows(clusterings[cells[first]], counts, proportion, cut, max_cells, rng)[row_of]
    return rank_labels_by_size(labels, min_size)


def drop_redundant_clusters(clusterings: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """Keep ``count`` of the clusters, which are numbered by size, and any other that is not redundant.

    On large data, the boundaries of the candidates intersect in hundreds of small clusters. Half of ``count`` are the
    largest clusters, and half those least often clustered with a larger one, such as rare populations.
    """
    if labels.max() < count:
        return labels
    tables, assigned = _tabulate_overlaps(clusterings, labels)
    joined = np.vstack(tables)
    together = joined.T @ joined / np.maximum(assigned.T @ assigned, 1)
    redundancy = np.tril(together, -1).max(axis=1)
    redundancy[: count // 2] = 0
    kept = redundancy < _MAX_REDUNDANCY
    kept[np.argsort(redundancy, kind="stable")[:count]] = True
    return rank_labels_by_size(np.where(kept[labels], labels, -1))


def _tabulate_overlaps(clusterings: np.ndarray, labels: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Each clustering's overlaps with the clusters of ``labels``, and how many of their cells it assigns."""
    tables = [count_overlaps(column, labels).astype(np.float32) for column in clusterings.T]
    return tables, np.array([table.sum(axis=0) for table in tables])


def find_closest_clusters(clusterings: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each cell, the cluster of ``labels`` with which its mean co-clustering is highest, and that mean."""
    n_clusters = labels.max() + 1
    tables, assigned = _tabulate_overlaps(clusterings, labels)
    offsets, joined = np.cumsum([0, *map(len, tables)]), np.vstack(tables)

    def score_rows(rows: slice) -> tuple[np.ndarray, np.ndarray]:
        part = clusterings[rows]
        cell, column = np.nonzero(part >= 0)
        coordinates = cell, part[cell, column] + offsets[column]
        members = sp.csr_matrix((np.ones(len(cell), np.float32), coordinates), shape=(len(part), len(joined)))
        means = members @ joined / np.maximum((part >= 0) @ assigned, 1)
        return means.argmax(axis=1), means.max(axis=1)

    best, means = map(np.concatenate, zip(*map_slices(score_rows, len(labels), 2**21 // n_clusters + 1), strict=True))
    return np.where(means > 0, best, -1), means


def compute_confidence(clusterings: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """How far the clusterings support each cell's label, from 0 to 1; 0 for an unassigned cell.

    In each clustering, the cell's co-members are compared with its co-members under ``labels``: the shared
    ones, as a fraction of the smaller set. A finer or a coarser clustering thus agrees in full, and one that leaves
    the cell out or alone does not agree at all.
    """
    total = np.zeros(len(labels))
    for column in clusterings.T:
        cells = np.flatnonzero((column >= 0) & (labels >= 0))
        table, candidate_labels, final_labels = count_overlaps(column, labels), column[cells], labels[cells]
        smaller = np.minimum(table.sum(axis=1)[candidate_labels], table.sum(axis=0)[final_labels])
        total[cells] += (table[candidate_labels, final_labels] - 1) / np.maximum(smaller - 1, 1)
    return total / clusterings.shape[1]


def _number_distinct_rows(clusterings: np.ndarray) -> np.ndarray:
    """Number the distinct rows in order of first appearance."""
    codes = np.zeros(len(clusterings), np.int64)
    for column in clusterings.T:
        codes = pd.factorize(codes * (int(column.max()) + 2) + column + 1)[0]
    return codes


def _cut_rows(
    rows: np.ndarray, counts: np.ndarray, proportion: float, cut: Cut, limit: int, rng: np.random.Generator
) -> np.ndarray:
    chosen = np.arange(len(rows))
    if len(rows) > limit:
        order = rng.exponential(1 / counts)
        order[np.argsort(-counts, kind="stable")[: min(limit // 2, np.count_nonzero(counts > 1))]] = 0
        chosen = np.sort(np.argsort(order)[:limit])
    # The tight cut starts from cells that are always together, so a repeated row must be there twice.
    clustered_rows = np.repeat(chosen, np.minimum(counts[chosen], 2)) if cut == "tight" else chosen
    labels = np.full(len(rows), -1, np.int32)
    labels[clustered_rows] = cut_tight_clusters(
        compute_coclustering(rows[clustered_rows]), 1 - proportion, cut, weights=counts[clustered_rows]
    )
    if len(rows) > limit and labels.max() >= 0:
        best, means = find_closest_clusters(rows, labels)
        joins = means >= proportion
        joins[chosen] = False
        labels[joins] = best[joins]
    return labels
