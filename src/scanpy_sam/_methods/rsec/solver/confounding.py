"""Whether the splits of a tree follow a categorical annotation, such as the sample or the batch."""

from __future__ import annotations

import numpy as np
from scipy.special import chdtrc

from ...._numerics.dendrogram import Dendrogram
from ...._numerics.partitions import count_overlaps

#: A split follows an annotation if the compositions of its sides overlap by less than this fraction.
MAX_OVERLAP = 0.2
_LEVEL = 0.001


def compute_composition_overlaps(tree: Dendrogram, labels: np.ndarray, annotation: np.ndarray) -> np.ndarray:
    """For each node, the overlap of its sides' compositions: from 0 if they share no category to 1 if they are equal.

    It is 1 if a chi-squared test finds no difference, as for a few cells among many categories.
    """
    counts = np.zeros((tree.n_clusters, annotation.max(initial=-1) + 1))
    table = count_overlaps(labels, annotation)
    counts[: len(table)] = table
    overlaps = np.ones(tree.n_clusters - 1)
    for node, sides in enumerate(tree.sides):
        observed = np.array([counts[side].sum(axis=0) for side in sides])
        observed, sizes = observed[:, observed.any(axis=0)], observed.sum(axis=1, keepdims=True)
        if sizes.all() and observed.shape[1] > 1:
            expected = sizes * observed.sum(axis=0) / sizes.sum()
            if chdtrc(observed.shape[1] - 1, ((observed - expected) ** 2 / expected).sum()) < _LEVEL:
                overlaps[node] = (observed / sizes).min(axis=0).sum()
    return overlaps
