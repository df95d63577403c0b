import anndata as ad
import numpy as np
import pytest
import scanpy as sc
from helpers import FORMATS, assert_same, load_shared_data, simulate_cell_types, write_and_read
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score

import scanpy_sam as sam
from scanpy_sam._methods.hdbknn.solver.density import build_spanning_tree


def wrap_points(points):
    return ad.AnnData(np.zeros((len(points), 1)), obsm={"X_pca": points})


def simulate_blobs(sizes, n_dims=10, seed=0):
    rng = np.random.default_rng(seed)
    truth = np.repeat(np.arange(len(sizes)), sizes)
    return rng.normal(0, 6, (len(sizes), n_dims))[truth] + rng.normal(size=(len(truth), n_dims)), truth


def test_tree_is_that_of_the_full_matrix():
    points, _ = simulate_blobs([130] * 5)
    distances = cdist(points, points)
    core = np.sort(distances)[:, 5]
    expected = minimum_spanning_tree(np.maximum(distances, np.maximum.outer(core, core)))
    np.testing.assert_allclose(np.sort(build_spanning_tree(points, 5).data), np.sort(expected.data), rtol=1e-5)


def test_plain_settings_are_hdbscan_and_a_vote():
    from hdbscan import HDBSCAN

    points = np.vstack([simulate_blobs([60, 50, 40], 3)[0], np.random.default_rng(1).uniform(-25, 25, (30, 3))])
    plain = HDBSCAN(10, algorithm="generic").fit_predict(points)
    obs = sam.tl.hdbknn(wrap_points(points), smooth=False, n_neighbors=1, copy=True).obs
    assert 10 < (plain < 0).sum() < 40
    np.testing.assert_array_equal(obs["hdbknn_outlier"], plain < 0)
    assert adjusted_rand_score(plain[plain >= 0][cdist(points, points[plain >= 0]).argmin(axis=1)], obs["hdbknn"]) == 1


@pytest.mark.parametrize(
    ("sizes", "n_dims"),
    [([6, 6], 10), ([300, 100, 15], 30), ([3000, 2000, 40], 30), ([3000, 40], 30), ([800, 700], 2), ([30] * 40, 10)],
)
def test_planted_groups_by_size(sizes, n_dims):
    points, truth = simulate_blobs(sizes, n_dims, seed=2)
    obs = sam.tl.hdbknn(wrap_points(points), copy=True).obs
    assert adjusted_rand_score(truth, obs["hdbknn"]) > 0.99
    assert obs["hdbknn"].value_counts(sort=False).is_monotonic_decreasing


@pytest.mark.parametrize("seed", range(3))
def test_far_cells_do_not_hide_the_gaps_in_the_rest(seed):
    rng = np.random.default_rng(seed)
    truth = np.repeat([0, 1, 2, 3], [300, 300, 300, 30])
    points = rng.normal(size=(len(truth), 10)) + np.array([5, 5, 5, 300])[truth, None] * np.eye(10)[truth]
    assert adjusted_rand_score(truth, sam.tl.hdbknn(wrap_points(points), copy=True).obs["hdbknn"]) > 0.95


@pytest.mark.parametrize("n_dims", [2, 5])
def test_a_dominant_cloud_stays_whole(n_dims):
    points, truth = simulate_blobs([1400, 100], n_dims, seed=4)
    points[truth == 1] += 30
    assert adjusted_rand_score(truth, sam.tl.hdbknn(wrap_points(points), copy=True).obs["hdbknn"]) == 1


def test_the_documented_interface_of_hdbscan_is_enough(monkeypatch):
    points, _ = simulate_blobs([300, 100, 50, 20], 4)
    expected = sam.tl.hdbknn(wrap_points(points), copy=True)
    monkeypatch.delattr("hdbscan.hdbscan_")
    assert_same(sam.tl.hdbknn(wrap_points(points), copy=True), expected)


def test_duplicate_cells():
    points, truth = simulate_blobs([40, 40, 40])
    points[:15], points[40:80] = points[0], points[40]
    assert adjusted_rand_score(truth, sam.tl.hdbknn(wrap_points(points), copy=True).obs["hdbknn"]) == 1


@pytest.mark.parametrize(
    "points", [np.ones((50, 3)), np.ones((1, 3)), np.random.default_rng(0).normal(size=(3000, 50))]
)
def test_only_outliers_make_one_cluster(points):
    with pytest.warns(UserWarning, match="one cluster"):
        obs = sam.tl.hdbknn(wrap_points(points), copy=True).obs
    assert (obs["hdbknn"] == "0").all()
    assert obs["hdbknn_outlier"].all()


@pytest.mark.parametrize("file_format", FORMATS)
def test_after_sam(tmp_path, file_format):
    adata = simulate_cell_types()
    sam.tl.sam(adata)
    sam.tl.hdbknn(adata, key_added="groups")
    assert adjusted_rand_score(adata.obs["type"], adata.obs["groups"]) == 1
    assert adata.uns["groups"]["params"]["metric"] == "cosine"
    assert_same(sam.tl.hdbknn(adata, key_added="groups", n_jobs=1, copy=True), adata)
    assert_same(write_and_read(adata, tmp_path, file_format), adata)
    sc.tl.dendrogram(adata, "groups", use_rep="X_sam")


@pytest.mark.parametrize(("name", "min_ari"), [("darmanis", 0.85), ("pollen", 0.9), ("paul15", 0.3)])
def test_real_labels(name, min_ari):
    adata = load_shared_data(name)
    sam.tl.sam(adata)
    sam.tl.hdbknn(adata)
    assert adjusted_rand_score(adata.obs["label"], adata.obs["hdbknn"]) >= min_ari


def test_bad_input():
    with pytest.raises(ValueError, match=r"sam\.tl\.sam"):
        sam.tl.hdbknn(simulate_cell_types())
    with pytest.raises(ValueError, match="min_cluster_size"):
        sam.tl.hdbknn(wrap_points(np.eye(20)), min_cluster_size=1)
