import anndata as ad
import numpy as np
import pytest
import scanpy as sc
from scipy.spatial.distance import cdist
from scipy.stats import false_discovery_control

from scanpy_sam._numerics import neighbors
from scanpy_sam._numerics.multiple_testing import adjust_benjamini_hochberg
from scanpy_sam._numerics.svd import compute_truncated_svd
from scanpy_sam._parallel import limit_threads


@pytest.mark.parametrize("metric", neighbors.METRICS)
def test_neighbours_equal_brute_force(metric):
    points = np.random.default_rng(0).normal(size=(900, 8)) + (1e6 if metric == "euclidean" else 0)
    actual, expected = neighbors.find_neighbors(points, 10, metric), cdist(points, points, metric)
    np.testing.assert_array_equal(actual.indices, np.argsort(expected, axis=1)[:, :10])
    np.testing.assert_allclose(actual.distances, np.sort(expected, axis=1)[:, :10], atol=1e-7)


def test_duplicate_cells_come_first_in_their_own_lists():
    actual = neighbors.find_neighbors(np.repeat(np.eye(3), 8, axis=0), 5)
    np.testing.assert_array_equal(actual.indices[:, 0], np.arange(24))
    assert np.isfinite(neighbors.compute_connectivities(actual).data).all()


@pytest.mark.parametrize("n_clusters", [1, 30])
def test_large_searches_keep_their_recall(n_clusters):
    rng = np.random.default_rng(0)
    points = (
        rng.normal(size=(16_000, 12)) + 3 * rng.normal(size=(n_clusters, 12))[rng.integers(n_clusters, size=16_000)]
    )
    with limit_threads():
        actual = neighbors.find_neighbors(points, 15).indices[:300]
    expected = np.argsort(cdist(points[:300], points), axis=1)[:, :15]
    assert np.mean([np.isin(a, b).mean() for a, b in zip(expected, actual, strict=True)]) > 0.96


def test_graph_equals_scanpy():
    adata = ad.AnnData(np.random.default_rng(0).normal(size=(200, 6)).astype(np.float32))
    sc.pp.neighbors(adata, n_neighbors=15, metric="cosine")
    actual = neighbors.find_neighbors(adata.X, 15, "cosine")
    for ours, key in (
        (neighbors.compute_connectivities(actual), "connectivities"),
        (neighbors.build_distance_matrix(actual), "distances"),
    ):
        np.testing.assert_allclose(ours.toarray(), adata.obsp[key].toarray(), atol=1e-4)


def test_votes():
    winners, shares = neighbors.count_votes(np.array([[2, 1, 1, 2], [-1, -1, -1, 0], [-1, -1, -1, -1]]))
    assert (list(winners), list(shares)) == ([2, 0, -1], [0.5, 0.25, 0])


@pytest.mark.parametrize("shape", [(30, 200), (200, 30), (1100, 1050)])
def test_svd_equals_numpy(shape):
    a = np.random.default_rng(0).normal(size=shape) * 0.9 ** np.arange(shape[1])
    u, s, vt = np.linalg.svd(a, full_matrices=False)
    actual = compute_truncated_svd(a, 4)
    np.testing.assert_allclose(actual.scores @ actual.v.T, (u[:, :4] * s[:4]) @ vt[:4], atol=1e-8)


def test_false_discovery_rates_skip_nan():
    pvals = np.random.default_rng(0).random(50) ** 3
    adjusted = adjust_benjamini_hochberg(np.append(pvals, np.nan))
    np.testing.assert_allclose(adjusted, np.append(false_discovery_control(pvals), np.nan))


def test_a_rare_cluster_keeps_its_neighbors_in_a_large_search():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(16_000, 20)) + 3 * rng.normal(size=(30, 20))[rng.integers(30, size=16_000)]
    points = np.column_stack([points, np.zeros(16_000)])
    points[:20] = np.append(np.zeros(20), 30) + 2 * rng.normal(size=(20, 21))
    np.testing.assert_array_equal(np.sort(neighbors.find_neighbors(points, 20).indices[:20]), [np.arange(20)] * 20)
