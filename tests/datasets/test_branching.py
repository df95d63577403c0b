"""The simulated tree."""

import numpy as np
import pytest
from helpers import assert_same
from scipy.stats import f_oneway

import scanpy_sam as sam


def test_truth_matches_the_counts():
    adata = sam.datasets.branching(2000, 200)
    counts = adata.X.toarray()
    shares = counts / counts.sum(axis=1, keepdims=True)
    by_cluster = f_oneway(*(shares[rows] for rows in adata.obs.groupby("cluster", observed=True).indices.values()))
    np.testing.assert_array_equal(by_cluster.pvalue < 1e-5, adata.var["true_changing"])
    late = [shares[(adata.obs["true_time"] > 0.8) & (adata.obs["true_lineage"] == name)] for name in "12"]
    assert np.mean((f_oneway(*late).pvalue < 1e-3) == adata.var["true_differs"]) > 0.95
    assert adata.obsm["true_weights"][np.arange(2000), adata.obs["true_lineage"].cat.codes].all()


def test_seeds_and_refusals():
    assert_same(sam.datasets.branching(50, 20, rng=1), sam.datasets.branching(50, 20, rng=1))
    assert (sam.datasets.branching(50, 20, rng=1).X != sam.datasets.branching(50, 20, rng=2).X).nnz
    with pytest.raises(ValueError, match="n_lineages"):
        sam.datasets.branching(n_lineages=0)
