"""A tree over clusters, and the contrast between the two sides of each of its nodes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Dendrogram:
    """A binary tree over clusters ``0 … n_clusters - 1``.

    ``linkage`` is SciPy's matrix, whose last row is the root. Everything else lists the nodes from the root down,
    highest first, so node ``i`` is row ``-1 - i``. Left and right are as in R's ``hclust``.
    """

    linkage: np.ndarray

    @property
    def n_clusters(self) -> int:
        """The number of leaves."""
        return len(self.linkage) + 1

    @property
    def heights(self) -> np.ndarray:
        """Each node's height, in squared units."""
        return self.linkage[::-1, 2]

    @property
    def sides(self) -> list[tuple[list[int], list[int]]]:
        """For each node, the sorted clusters on its left and on its right."""
        below = self._list_leaves_below()
        return [(sorted(below[int(left)]), sorted(below[int(right)])) for left, right in self.linkage[::-1, :2]]

    @property
    def leaves(self) -> list[int]:
        """The clusters from left to right."""
        return self._list_leaves_below()[-1]

    @property
    def contrasts(self) -> np.ndarray:
        """Nodes × clusters: the unweighted mean of the left clusters minus that of the right ones."""
        contrasts = np.zeros((len(self.linkage), self.n_clusters))
        for row, (left, right) in zip(contrasts, self.sides, strict=True):
            row[left], row[right] = 1 / len(left), -1 / len(right)
        return contrasts

    @property
    def parents(self) -> np.ndarray:
        """Each node's parent; -1 for the root."""
        parents = np.full(2 * self.n_clusters - 1, -1)
        parents[self.linkage[::-1, :2].astype(int)] = np.arange(len(self.linkage))[:, None]
        return parents[self.n_clusters :][::-1]

    def compute_subtree_minima(self, values: np.ndarray) -> np.ndarray:
        """Return for each node the minimum of ``values`` over the node and its descendants."""
        minima, parents = np.array(values, np.float64), self.parents
        for node in range(len(minima) - 1, 0, -1):
            minima[parents[node]] = min(minima[parents[node]], minima[node])
        return minima

    def group_leaves(self, is_split: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return each leaf's group once the nodes outside ``is_split`` merge, numbered by decreasing total size."""
        groups = np.arange(len(sizes))
        for (left, right), is_node_split in zip(self.sides[::-1], is_split[::-1], strict=True):
            if not is_node_split:
                groups[left + right] = groups[left[0]]
        return np.argsort(np.argsort(-np.bincount(groups, sizes), kind="stable"))[groups]

    def collapse_leaves(self, groups: np.ndarray) -> Dendrogram:
        """The tree over ``groups``, which number the leaves so that each is a whole branch; -1 prunes a leaf."""
        count = int(groups.max()) + 1
        nodes, leaves = list(groups), [1] * count
        rows: list[tuple[float, ...]] = []
        for first, second, height, _ in self.linkage:
            left, right = nodes[int(first)], nodes[int(second)]
            is_split = left != right and min(left, right) >= 0
            nodes.append(count + len(rows) if is_split else max(left, right))
            if is_split:
                leaves.append(leaves[left] + leaves[right])
                rows.append((min(left, right), max(left, right), height, leaves[-1]))
        return Dendrogram(np.array(rows, np.float64).reshape(-1, 4))

    def _list_leaves_below(self) -> list[list[int]]:
        below = [[cluster] for cluster in range(self.n_clusters)]
        for left, right in self.linkage[:, :2]:
            below.append(below[int(left)] + below[int(right)])
        return below


def build_dendrogram(centres: np.ndarray) -> Dendrogram:
    """Complete linkage on squared Euclidean distances between the rows of ``centres`` (clusters × genes)."""
    from scipy.cluster.hierarchy import linkage
    from scipy.spatial.distance import pdist

    if len(centres) < 2:
        return Dendrogram(np.empty((0, 4)))
    return Dendrogram(linkage(pdist(np.asarray(centres, np.float64), "sqeuclidean"), "complete"))


def compute_median_centers(values: np.ndarray, labels: np.ndarray, n_genes: int | None = 1000) -> np.ndarray:
    """R's centres: each cluster's medians over the ``n_genes`` genes of largest median absolute deviation.

    ``values`` is dense log expression, cells × genes. ``labels`` holds every code from 0 up; -1 is left out.
    """
    genes, labels = np.ascontiguousarray(values[labels >= 0].T), labels[labels >= 0]
    if n_genes is not None and n_genes < len(genes):
        deviation, is_mostly_nonzero = np.zeros(len(genes)), 2 * np.count_nonzero(genes, axis=1) >= len(labels)
        deviation[is_mostly_nonzero] = _compute_medians(
            np.abs(genes[is_mostly_nonzero] - _compute_medians(genes[is_mostly_nonzero])[:, None])
        )
        tie_break = np.where(deviation > 0, 0, genes.var(axis=1))  # most sparse genes have no deviation at all
        genes = genes[np.lexsort((-tie_break, -deviation))[:n_genes]]
    return np.array(
        [_compute_medians(genes.compress(labels == cluster, axis=1)) for cluster in range(labels.max() + 1)]
    )


def _compute_medians(rows: np.ndarray) -> np.ndarray:
    """Several times faster than ``np.median``, since NumPy vectorises a sort."""
    ordered, n = np.sort(rows), rows.shape[1]
    return (ordered[:, (n - 1) // 2] + ordered[:, n // 2]) / 2


def build_ward_dendrogram(centres: np.ndarray, sizes: np.ndarray) -> Dendrogram:
    """Ward's tree over clusters with these means and sizes; a node's height is the sum of squares that it adds.

    Small clusters, whose means are noisy, join their neighbours first instead of standing apart near the root.
    """
    from scipy.spatial.distance import cdist

    count, sizes = len(centres), sizes.astype(np.float64)
    costs = cdist(centres, centres, "sqeuclidean") / (1 / sizes + 1 / sizes[:, None])
    np.fill_diagonal(costs, np.inf)
    nodes, leaves, linkage = np.arange(count), np.ones(count), np.empty((max(count - 1, 0), 4))
    for step in range(count - 1):
        i, j = divmod(int(costs.argmin()), count)
        linkage[step] = *sorted(nodes[[i, j]]), costs[i, j], leaves[i] + leaves[j]
        joined = (sizes + sizes[i]) * costs[i] + (sizes + sizes[j]) * costs[j] - sizes * costs[i, j]
        costs[i] = costs[:, i] = joined / (sizes + sizes[i] + sizes[j])
        costs[j] = costs[:, j] = np.inf
        nodes[i], leaves[i], sizes[i] = count + step, leaves[i] + leaves[j], sizes[i] + sizes[j]
    return Dendrogram(linkage)
