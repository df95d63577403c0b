"""The test of a split, and the graph that clusters come from, against plain versions and planted answers."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import norm

from scanpy_sam._numerics.communities import build_shared_neighbor_graph, find_communities
from scanpy_sam._numerics.dendrogram import build_ward_dendrogram
from scanpy_sam._numerics.kmeans import find_nearest_centers, fit_kmeans
from scanpy_sam._numerics.partitions import compute_cluster_means
from scanpy_sam._numerics.separation import run_separation_test, run_split_tests


@pytest.mark.parametrize(
    ("shape", "edge", "expected"),
    [("gaussian", 0.5, 1), ("gaussian", 0.1, 1), ("uniform", 0.5, 1.21), ("gap", 0.5, 2.27)],
)
def test_scale_of_separation(shape, edge, expected):
    rng = np.random.default_rng(0)
    quantiles = rng.random(6000)
    axes = {
        "gaussian": norm.ppf(quantiles),
        "uniform": quantiles,
        "gap": rng.normal(size=6000) + 6 * (quantiles > edge),
    }
    points = np.column_stack([axes[shape], 0.1 * rng.normal(size=(6000, 3))])
    result = run_separation_test(points, np.flatnonzero(quantiles > edge), np.flatnonzero(quantiles <= edge))
    assert result.separation == pytest.approx(expected, rel=0.07)


@pytest.mark.parametrize(("n_cells", "n_lower"), [(20, 10), (200, 100), (300, 15)])
def test_pvalues_are_calibrated_for_a_sharp_cut_of_a_gaussian(n_cells, n_lower):
    samples = np.sort(np.random.default_rng(0).normal(size=(400, n_cells, 1)), axis=1)
    sides = np.split(np.arange(n_cells), [n_lower])
    pvals = np.array([run_separation_test(points, *sides).gaussian_pvalue for points in samples])
    assert 0.02 < np.mean(pvals < 0.05) < 0.09
    assert 0.35 < np.mean(pvals < 0.5) < 0.65


def run_kmeans_tests(points, k, rng):
    labels = find_nearest_centers(points, fit_kmeans(points, k, rng))
    tree = build_ward_dendrogram(compute_cluster_means(points, labels), np.bincount(labels))
    return tree, run_split_tests(points, labels, tree)


def test_family_wise_error_rate_on_clusters_of_one_population():
    rng = np.random.default_rng(0)
    scales = np.r_[6, 3, np.ones(8)]
    results = [run_kmeans_tests(rng.normal(size=(300, 10)) * scales, 6, rng)[1] for _ in range(100)]
    assert np.mean([result.pvals_adj.min() <= 0.05 for result in results]) <= 0.07


def test_a_mixture_of_many_types_is_split_although_its_root_looks_gaussian():
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(100), 20)
    points = 10 * rng.normal(size=(100, 8))[labels] + rng.normal(size=(2000, 8))
    tree = build_ward_dendrogram(compute_cluster_means(points, labels), np.bincount(labels))
    result = run_split_tests(points, labels, tree)
    assert result.separations[0] < 1.21
    assert (result.pvals_adj <= 0.05).all()
    assert (result.pvals_adj[1:] >= result.pvals_adj[tree.parents[1:]]).all()


def build_graph(seed):
    points = np.random.default_rng(seed).normal(size=(150, 4))
    neighbors = np.argsort(cdist(points, points), axis=1)[:, :8]
    return neighbors, build_shared_neighbor_graph(neighbors)


def test_edge_weights_are_jaccard_indices():
    neighbors, graph = build_graph(0)
    expected, sets = np.zeros(graph.shape), [set(row) for row in neighbors]
    for cell, row in enumerate(neighbors):
        for other in row[1:]:
            expected[cell, other] = expected[other, cell] = len(sets[cell] & sets[other]) / len(
                sets[cell] | sets[other]
            )
    np.testing.assert_allclose(graph.toarray(), expected)


@pytest.mark.parametrize("resolution", [0.5, 2])
def test_modularity_is_that_of_networkx(resolution):
    networkx = pytest.importorskip("networkx")
    graph = build_graph(1)[1]
    network, labels = (
        networkx.from_scipy_sparse_array(graph),
        find_communities(graph, resolution, np.random.default_rng(0)),
    )
    communities = [set(np.flatnonzero(labels == label)) for label in range(labels.max() + 1)]
    reference = networkx.community.louvain_communities(network, resolution=resolution, seed=0)
    actual, expected = (
        networkx.community.modularity(network, each, resolution=resolution) for each in (communities, reference)
    )
    assert actual > expected - 0.01
