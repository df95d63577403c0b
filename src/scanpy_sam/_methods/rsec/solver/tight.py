"""Co-clustering, and the cuts that find tight clusters in it. Unassigned cells have the label -1."""

from __future__ import annotations

from typing import Literal

import numpy as np

from ...._numerics.partitions import rank_labels_by_size
from ...._parallel import compile_kernel, map_slices

Cut = Literal["maximum", "average", "tight"]

# Fractions such as 7/10 must meet a bound such as 1 - 0.3, whichever way both were rounded.
_TOLERANCE = 1e-7


def compute_coclustering(clusterings: np.ndarray) -> np.ndarray:
    """For each pair of cells, the fraction of the clusterings assigning both that join them; 0 if there is none.

    ``clusterings`` is cells × clusterings. The result is float32, with ones on the diagonal.
    """
    labels = np.ascontiguousarray(clusterings.T, np.int32)
    similarities = np.zeros((len(clusterings),) * 2, np.float32)
    assigned = (clusterings >= 0).astype(np.float32)
    complete = assigned.all()

    def fill_rows(rows: slice) -> None:
        _count_joined(labels, rows.start, similarities[rows])
        similarities[rows] /= len(labels) if complete else np.maximum(assigned[rows] @ assigned.T, 1)

    map_slices(fill_rows, len(similarities), 1024)
    np.fill_diagonal(similarities, 1)
    return similarities


def compute_profile_similarity(similarities: np.ndarray) -> np.ndarray:
    """The cosine between cells' rows of co-clustering: near 1 for two cells with the same co-members.

    A population that every subsample splits somewhere else has low co-clustering throughout, yet equal rows.
    """
    rows = similarities / np.linalg.norm(similarities, axis=1, keepdims=True)
    return rows @ rows.T


def cut_tight_clusters(
    similarities: np.ndarray, alpha: float, cut: Cut, min_size: int = 1, *, weights: np.ndarray | None = None
) -> np.ndarray:
    """Clusters whose co-clustering is at least ``1 - alpha``, numbered by decreasing size.

    ``"maximum"`` asks this of every pair and ``"average"`` of every member's mean, in the highest such nodes of a
    complete-linkage tree. ``"tight"`` grows clusters from cells that are always together (Tseng and Wong 2005).
    ``weights`` are the numbers of cells that the rows stand for in a mean.
    """
    similarities = np.ascontiguousarray(similarities, np.float32)
    bound = 1 - alpha - _TOLERANCE
    if cut == "tight":
        return rank_labels_by_size(_expand_cores(similarities, bound), min_size)
    weights = np.ones(len(similarities)) if weights is None else weights.astype(np.float64)
    return rank_labels_by_size(_cut_tree(similarities, similarities.copy(), weights, bound, cut == "average"), min_size)


def _expand_cores(similarities: np.ndarray, bound: float) -> np.ndarray:
    always, close = similarities >= 1 - _TOLERANCE, similarities >= np.float64(bound)
    labels, partners = np.full(len(similarities), -1), always.sum(axis=1)
    while partners.max(initial=0) > 1:
        core = always[partners.argmax()] & (labels < 0)
        members = np.flatnonzero((close[core].all(axis=0) | core) & (labels < 0))
        is_violation = ~close[np.ix_(members, members)]
        violations, kept = is_violation.sum(axis=1), np.ones(len(members), bool)
        while violations.max() > 0:
            worst = violations.argmax()
            violations -= is_violation[worst]
            violations[worst], kept[worst] = 0, False
        labels[members[kept]] = labels.max() + 1
        partners -= always[members[kept]].sum(axis=0)
        partners[members[kept]] = 0
    return labels


@compile_kernel
def _count_joined(labels: np.ndarray, start: int, out: np.ndarray) -> None:
    for i in range(len(out)):
        row = out[i]
        for b in range(len(labels)):
            clustering, label = labels[b], labels[b, start + i]
            if label >= 0:
                for j in range(len(row)):
                    row[j] += np.float32(clustering[j] == label)


@compile_kernel
def _cut_tree(
    similarities: np.ndarray, links: np.ndarray, weights: np.ndarray, bound: float, average: bool
) -> np.ndarray:
    """Join the closest clusters, the first pair on a tie as R's ``hclust`` does, and keep the last nodes that pass.

    A cluster is indexed by its first cell; ``links[i, j]`` for ``i < j`` is the lowest similarity between clusters.
    """
    n = len(similarities)
    labels, last, following = np.arange(n), np.arange(n), np.zeros(n, np.int64)
    partner, closeness = np.zeros(n, np.int64), np.zeros(n, np.float32)
    within, mass, sizes, active = weights.copy(), weights.copy(), np.ones(n), np.arange(n)
    first = second = 0
    for count in range(n, 1, -1):
        best, highest = 0, np.float32(-1)
        for p in range(count - 1):
            i = active[p]
            if count == n or i == first or partner[i] == second or partner[i] == first:
                row, top, choice = links[i], np.float32(-1), 0
                for q in range(p + 1, count):
                    if row[active[q]] > top:
                        top, choice = row[active[q]], active[q]
                partner[i], closeness[i] = choice, top
            if closeness[i] > highest:
                best, highest = i, closeness[i]
        if not average and highest < bound:
            break
        first, second = best, partner[best]
        kept = 0
        for p in range(count):
            i = active[p]
            if i != second:
                active[kept] = i
                kept += 1
                other = links[min(i, second), max(i, second)]
                links[min(i, first), max(i, first)] = min(links[min(i, first), max(i, first)], other)
        j = second
        for _ in range(int(sizes[second]) if average else 0):
            i = first
            for _ in range(int(sizes[first])):
                within[i] += weights[j] * similarities[j, i]
                within[j] += weights[i] * similarities[j, i]
                i = following[i]
            j = following[j]
        following[last[first]], last[first] = second, last[second]
        sizes[first] += sizes[second]
        mass[first] += mass[second]
        passes, i = True, first
        for _ in range(int(sizes[first]) if average else 0):
            passes &= within[i] >= bound * mass[first]
            i = following[i]
        i = first
        for _ in range(int(sizes[first]) if passes else 0):
            labels[i] = first
            i = following[i]
    return labels
