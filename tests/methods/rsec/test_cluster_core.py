"""The building blocks against plain versions."""

import numpy as np
import pytest
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import cdist, squareform
from sklearn.metrics import adjusted_rand_score as ari
from sklearn.metrics import silhouette_samples

from scanpy_sam._methods.rsec.solver.consensus import compute_confidence, compute_consensus
from scanpy_sam._methods.rsec.solver.tight import compute_coclustering, cut_tight_clusters
from scanpy_sam._numerics.dendrogram import build_dendrogram, build_ward_dendrogram
from scanpy_sam._numerics.kmeans import find_nearest_centers, fit_kmeans
from scanpy_sam._numerics.pam import find_medoids, fit_pam
from scanpy_sam._numerics.silhouette import compute_silhouette, compute_silhouette_from_points


@pytest.mark.parametrize("seed", range(6))
def test_no_swap_improves_on_pam(seed):
    rng = np.random.default_rng(seed)
    points = rng.integers(4, size=(30, 2)) if seed % 2 else rng.normal(size=(30, 3))
    points[0] *= 10 ** (2 * seed)  # an outlier, beside which float32 cannot tell the other choices apart
    distances, cells = cdist(points, points), np.r_[0, rng.integers(30, size=30)]
    medoids = find_medoids(distances, cells[None], seed + 1)[0]
    cost = distances[medoids][:, cells].min(axis=0).sum()
    for slot in range(len(medoids)):
        for cell in cells:
            assert distances[[*np.delete(medoids, slot), cell]][:, cells].min(axis=0).sum() >= cost * (1 - 1e-11)


def test_identical_cells_still_give_k_clusters():
    result = fit_pam(np.zeros((6, 6)), 3)
    assert sorted(set(result.labels)) == [0, 1, 2]
    assert not compute_silhouette(np.zeros((6, 6)), result.labels).any()


def test_kmeans_finds_many_separate_groups():
    rng = np.random.default_rng(0)
    truth = np.arange(600) % 20
    points = 10 * rng.normal(size=(20, 8))[truth] + 0.1 * rng.normal(size=(600, 8))
    assert ari(truth, find_nearest_centers(points, fit_kmeans(points, 20, rng))) == 1


def test_silhouettes():
    rng = np.random.default_rng(0)
    labels = np.r_[rng.choice([-1, 0, 2, 5], 599), 7]
    points = rng.normal(size=(600, 4)) + labels[:, None]
    expected = np.full(600, np.nan)
    expected[labels >= 0] = silhouette_samples(points[labels >= 0], labels[labels >= 0])
    np.testing.assert_allclose(compute_silhouette(cdist(points, points), labels), expected, atol=1e-8)
    np.testing.assert_allclose(compute_silhouette_from_points(points, labels), expected, atol=1e-8)
    assert np.nanmean(np.abs(compute_silhouette_from_points(points, labels, max_per_cluster=100) - expected)) < 0.02


def test_coclustering_counts_only_clusterings_that_assign_both():
    labels = np.random.default_rng(0).integers(-1, 2, (40, 3))
    both = (labels[:, None] >= 0) & (labels >= 0)
    expected = (both & (labels[:, None] == labels)).sum(axis=2) / np.maximum(both.sum(axis=2), 1)
    np.fill_diagonal(expected, 1)
    np.testing.assert_allclose(compute_coclustering(labels), expected, rtol=1e-6)


def test_maximum_cut_is_complete_linkage():
    distances = np.random.default_rng(0).random(60 * 59 // 2)
    expected = fcluster(linkage(distances, "complete"), 0.6, "distance")
    assert ari(cut_tight_clusters(1 - squareform(distances), 0.6, "maximum"), expected) == 1


@pytest.mark.parametrize("cut", ["average", "maximum", "tight"])
def test_sampled_consensus_agrees_with_the_exact_one(cut):
    rng = np.random.default_rng(0)
    truth = np.r_[np.arange(1480) % 4, np.full(20, 4)]
    votes = np.where(rng.random((1500, 16)) < 0.06, rng.integers(-1, 5, (1500, 16)), truth[:, None])
    options = {"proportion": 0.6, "min_size": 5, "max_unassigned": 0.5, "cut": cut, "rng": rng}
    exact, sampled = (compute_consensus(votes, max_cells=limit, **options) for limit in (1500, 200))
    assert ari(exact, sampled) > 0.95
    assert np.mean(sampled[-20:] == 4) > 0.8


def test_confidence_accepts_finer_and_coarser_clusterings():
    labels = np.array([0, 0, 0, 0, 1, 1, 1, -1])
    votes = np.array([[0, 0, 1, 1, 2, 2, 2, 2], [0] * 8, [0, 0, 0, 1, 1, 1, 1, 1], [-1, 0, 0, 0, 1, 1, 1, 1]]).T
    np.testing.assert_allclose(compute_confidence(votes, labels), [0.75, 1, 1, 0.75, 1, 1, 1, 0])


def test_ward_tree_is_that_of_the_cells():
    rng = np.random.default_rng(0)
    centres, sizes = rng.normal(size=(9, 3)), rng.integers(1, 9, 9)
    expected = linkage(np.repeat(centres, sizes, axis=0), "ward")[-8:, 2] ** 2 / 2
    np.testing.assert_allclose(build_ward_dendrogram(centres, sizes).heights[::-1], expected)


def test_tree_structure():
    tree = build_dendrogram(np.array([[0], [1], [10], [12], [40]]))
    assert tree.sides == [([4], [0, 1, 2, 3]), ([0, 1], [2, 3]), ([2], [3]), ([0], [1])]
    assert tree.parents.tolist() == [-1, 0, 1, 1]
    assert tree.contrasts[0].tolist() == [-0.25, -0.25, -0.25, -0.25, 1]
    assert tree.collapse_leaves(np.array([1, 1, 0, 0, 2])).sides == [([2], [0, 1]), ([0], [1])]
