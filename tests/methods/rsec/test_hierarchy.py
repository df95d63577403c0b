"""RSEC's default: its levels, its p-values, batches, and labels for every cell."""

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from helpers import FORMATS, assert_same, simulate_cell_types, write_and_read
from sklearn.metrics import adjusted_rand_score

import scanpy_sam as sam
from scanpy_sam._anndata.dendrogram import follow_renamed_clusters


def wrap_points(points, **obs):
    """Counts whose log means are linear in ``points``, which are the embedding."""
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(points.shape[1], 200)) / np.sqrt(points.var(axis=0).sum())
    counts = rng.poisson(3 * np.exp(0.6 * (points - points.mean(axis=0)) @ loadings))
    return ad.AnnData(sp.csr_matrix(counts, dtype=np.float32), obs=obs or None, obsm={"X_pca": points})


@pytest.fixture(scope="module")
def fitted():
    adata = simulate_cell_types(240, 300, n_types=4, fold=6)
    sam.tl.sam(adata)
    sam.tl.rsec(adata)
    return adata


def test_levels_are_nested_and_cut_without_the_matrix():
    rng = np.random.default_rng(0)
    subtypes = np.repeat(np.arange(4), 200)
    points = rng.normal(size=(800, 10))
    points[:, 0] += 30 * (subtypes // 2)
    points[:, 1] += 3.5 * (subtypes % 2)
    adata = wrap_points(points)
    sam.tl.rsec(adata)
    adata.X = None
    labels = [
        sam.tl.rsec_merge(adata, level=level, copy=True).obs["rsec"]
        for level in (1, "broad", "types", 3, "subtypes", 50)
    ]
    assert [column.nunique() for column in labels if column is not labels[2]] == [1, 2, 3, 4, 4]
    assert adjusted_rand_score(labels[1], subtypes // 2) == 1
    assert adjusted_rand_score(labels[4], subtypes) > 0.8
    for coarse, fine in ((1, 2), (2, 4), (3, 4)):
        assert (labels[coarse].groupby(labels[fine], observed=True).nunique() == 1).all()


def test_kept_splits_are_significant(fitted):
    nodes = fitted.uns["rsec"]["merge"]["nodes"]
    assert adjusted_rand_score(fitted.obs["type"], fitted.obs["rsec"]) == 1
    assert (nodes["pvals_adj"] <= 0.05).tolist() == (~nodes["merged"]).tolist()
    assert nodes["pvals_adj"].between(0, 1).all()


@pytest.mark.parametrize(("n_cells", "scales"), [(200, [8]), (1500, [5]), (1500, [6, 4, 3]), (800, [])])
def test_one_population_with_continuous_programmes_is_one_cluster(n_cells, scales):
    points = np.random.default_rng(n_cells).normal(size=(n_cells, 20)) * np.r_[scales, np.ones(20 - len(scales))]
    adata = wrap_points(points)
    sam.tl.rsec(adata, level="subtypes", metric="cosine")
    assert adata.obs["rsec"].nunique() == 1
    with pytest.warns(UserWarning, match="one cluster"):
        sam.tl.hdbknn(adata, metric="cosine", emphasis=1.5)
    assert adata.obs["hdbknn"].nunique() == 1


def test_three_hundred_small_types():
    rng = np.random.default_rng(0)
    types = np.arange(6000) % 300
    adata = wrap_points(2 * rng.normal(size=(300, 30))[types] + rng.normal(size=(6000, 30)))
    sam.tl.rsec(adata)
    assert adjusted_rand_score(types, adata.obs["rsec"]) == 1


def test_a_split_that_follows_a_batch_is_reported(fitted):
    adata = fitted.copy()
    adata.obs["sample"] = np.random.default_rng(0).choice(list("abc"), adata.n_obs)
    adata.obs["lane"] = np.where(adata.obs["type"] == "0", "x", "y")
    sam.tl.rsec_merge(adata)
    assert not adata.uns["rsec"]["merge"]["nodes"]["confounder"].any()
    with pytest.warns(UserWarning, match=r"follow adata.obs\['lane'\]"):
        sam.tl.rsec_merge(adata, batch_key=["sample", "lane"])
    adata.obs["donor_id"] = adata.obs["lane"]
    with pytest.warns(UserWarning, match="donor_id"):
        sam.tl.rsec_merge(adata)
    nodes = adata.uns["rsec"]["merge"]["nodes"]
    assert nodes.loc[nodes["confounder"] != "", "confounder"].tolist() == ["donor_id"]
    assert adata.obs["rsec"].equals(fitted.obs["rsec"])


def test_every_cell_is_labelled_and_uncertain_ones_are_marked(fitted):
    adata = fitted.copy()
    adata.obs["partial"] = adata.obs["type"].where(np.arange(adata.n_obs) >= 6)
    sam.tl.rsec_merge(adata, "partial")
    assert adjusted_rand_score(adata.obs["type"], adata.obs["rsec"]) == 1
    assert np.flatnonzero(adata.obs["rsec_uncertain"]).tolist() == list(range(6))
    sam.tl.rsec_merge(adata, assign=False)
    assert (
        adata.obs["rsec"].isna().tolist()
        == adata.obs["rsec_uncertain"].tolist()
        == adata.obs["partial"].isna().tolist()
    )


@pytest.mark.parametrize("file_format", FORMATS)
def test_the_tree_follows_renamed_clusters_and_refuses_regrouped_ones(fitted, file_format, tmp_path):
    adata = write_and_read(fitted, tmp_path, file_format)
    assert_same(adata, fitted)
    before = [label.get_text() for label in sam.pl.merge_tree(adata, show=False).get_yticklabels()]
    names = {"0": "T", "1": "B", "2": "0", "3": "NK"}
    adata.obs["rsec"] = pd.Categorical(adata.obs["rsec"].map(names).astype(str))
    after = [label.get_text() for label in sam.pl.merge_tree(adata, show=False).get_yticklabels()]
    assert after == [label[:-1] + names[label[-1]] for label in before]
    sam.tl.markers(adata, "rsec", contrast="dendrogram")
    entry = follow_renamed_clusters(adata, adata.uns["dendrogram_rsec"], "rsec")
    stored_leaves = fitted.uns["dendrogram_rsec"]["categories_ordered"]
    assert list(entry["categories_ordered"]) == [names[leaf] for leaf in stored_leaves]
    adata.obs["rsec"] = pd.Categorical(np.arange(adata.n_obs) // 7 % 4).rename_categories(str)
    with pytest.raises(ValueError, match="stale"):
        sam.pl.merge_tree(adata, show=False)
    plt.close("all")


def test_the_route_for_many_cells_finds_the_same_types(fitted, monkeypatch):
    monkeypatch.setattr("scanpy_sam._methods.rsec.solver.candidates._MAX_UNGROUPED_CELLS", 100)
    for module in ("solver.nodes", "api.tree"):
        monkeypatch.setattr(f"scanpy_sam._methods.rsec.{module}.N_SAMPLED_CELLS", 100)
    adata = sam.tl.rsec(fitted, copy=True)
    assert adata.uns["rsec"]["merge"]["sampled"]
    assert adjusted_rand_score(adata.obs["type"], adata.obs["rsec"]) == 1
    expected = sam.tl.rsec(fitted, cutoff=0.05, copy=True).uns["rsec"]["merge"]["nodes"]["share"]
    sam.tl.rsec_merge(adata, cutoff=0.05)
    np.testing.assert_array_equal(adata.uns["rsec"]["merge"]["nodes"]["share"], expected)
