"""Agreement of clusters with reference labels."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from ...._anndata import public_function
from .labels import read_labels


def _count_pairs(sizes: np.ndarray) -> np.ndarray:
    return sizes * (sizes - 1.0) / 2


def _compute_ari_terms(truth: np.ndarray, clusters: np.ndarray, n_labels: int) -> np.ndarray:
    """Each label's term of the adjusted Rand index."""
    assigned = clusters >= 0
    entries, sizes = np.unique(clusters[assigned] * n_labels + truth[assigned], return_counts=True)
    joint_pairs = np.bincount(entries % n_labels, _count_pairs(sizes), n_labels)
    label_pairs = _count_pairs(np.bincount(truth, minlength=n_labels))
    cluster_pairs = _count_pairs(np.bincount(clusters[assigned])).sum()
    expected_pairs = label_pairs * cluster_pairs / max(len(truth) * (len(truth) - 1) / 2, 1)
    denominator = (label_pairs.sum() + cluster_pairs) / 2 - expected_pairs.sum()
    # The denominator is 0 if both partitions have one group, or only singletons; they are then identical.
    if denominator > 1e-9 * cluster_pairs:
        return (joint_pairs - expected_pairs) / denominator
    return np.full(n_labels, 1 / n_labels)


@public_function
def ari_by_label(data: Any, labels: Any, clusters: Any = None) -> pd.DataFrame:
    """Split the adjusted Rand index into one term for each reference label.

    Call it as ``ari_by_label(adata, labels, clusters)`` or, without an AnnData, ``ari_by_label(labels, clusters)``.
    Cells without a label are left out, and a cell without a cluster is a cluster of its own.

    Parameters
    ----------
    data
        An AnnData, or the reference labels.
    labels, clusters
        Each a column of ``obs``, or one value for each cell.

    Returns
    -------
    A table with a row for each label:

    ``n_cells``
        Its size.
    ``ari``
        Its term. The column adds up to the adjusted Rand index.
    ``reference``
        Its term if the clusters were the labels.
    ``score``
        ``ari / reference``: 1 for a perfect clustering, about 0 for a random one, and NaN for a label of one cell.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> table = sam.metrics.ari_by_label(list("aaaabbbb"), [0, 0, 0, 0, 1, 1, 2, 2])
    >>> table["ari"].round(2).to_dict()
    {'a': 0.65, 'b': 0.04}
    """
    if not hasattr(data, "obs"):
        if clusters is not None:
            raise ValueError("Pass an AnnData, labels and clusters; or labels and clusters alone.")
        data, labels, clusters = None, data, labels
    truth = read_labels(data, labels, "labels", getattr(data, "n_obs", None))
    predicted = read_labels(data, clusters, "clusters", len(truth.codes))
    is_labeled = truth.codes >= 0
    terms = _compute_ari_terms(truth.codes[is_labeled], predicted.codes[is_labeled], len(truth.names))
    reference = _compute_ari_terms(truth.codes[is_labeled], truth.codes[is_labeled], len(truth.names))
    score = np.divide(terms, reference, out=np.full(len(terms), np.nan), where=reference > 0)
    columns = {"n_cells": truth.sizes, "ari": terms, "reference": reference, "score": score}
    return pd.DataFrame(columns, index=pd.Index(truth.names, name=truth.key))
