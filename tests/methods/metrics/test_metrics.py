import anndata as ad
import networkx as nx
import numpy as np
import pytest
import scanpy as sc
import scipy.sparse as sp
from helpers import assert_same, convert_storage, simulate_cell_types
from sklearn.metrics import adjusted_rand_score

import scanpy_sam as sam
from scanpy_sam._methods.metrics.solver.sensitivity import compute_row_error


@pytest.fixture(scope="module")
def fitted():
    adata = simulate_cell_types()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sam.tl.sam(adata)
    sam.tl.sam(adata, key_added="wide", n_neighbors=30)
    return adata


def create_random_graph(seed, n=60):
    rng = np.random.default_rng(seed)
    edges = rng.random((n, n)) < rng.uniform(0, 0.3, (n, 1))
    np.fill_diagonal(edges, False)
    return edges


@pytest.mark.parametrize("seed", range(3))
def test_nacc_follows_the_formula_and_networkx(seed):
    edges = create_random_graph(seed)
    expected = np.mean([edges[np.ix_(row, row)].sum() / max(row.sum() * (row.sum() - 1), 1) for row in edges])
    assert sam.metrics.nacc(sp.csc_array(edges * 0.3 + np.eye(60))) == pytest.approx(expected)
    assert sam.metrics.nacc(edges | edges.T) == pytest.approx(nx.average_clustering(nx.Graph(edges | edges.T)))


@pytest.mark.parametrize("seed", range(3))
def test_modularity_against_networkx(seed):
    edges = create_random_graph(seed, 200)
    graph, labels = nx.Graph(edges | edges.T), np.arange(200) % 3
    expected = nx.community.modularity(graph, [np.flatnonzero(labels == c) for c in range(3)])
    assert sam.metrics.modularity(edges, labels) == pytest.approx(expected)
    louvain = nx.community.modularity(graph, nx.community.louvain_communities(graph, seed=0))
    assert louvain - 0.005 < sam.metrics.modularity(edges) < louvain + 0.03


def test_graphs_and_labels_are_read_by_key(fitted):
    assert sam.metrics.nacc(fitted, neighbors_key="wide") == sam.metrics.nacc(fitted.obsp["wide_distances"])
    assert sam.metrics.modularity(fitted, "type") == pytest.approx(2 / 3, abs=0.01)
    assert sam.metrics.modularity(fitted) >= sam.metrics.modularity(fitted, fitted.obs["type"])
    assert sam.metrics.modularity(np.ones((4, 4)), ["a", "a", None, None]) == pytest.approx(1 / 6 - 3 / 8)
    assert sam.metrics.adjacency_error(fitted, second_key="wide") == sam.metrics.adjacency_error(
        fitted, fitted.obsp["wide_distances"]
    )


def test_adjacency_error_is_the_fraction_of_changed_edges():
    def create_ring(*steps):
        return sum(np.roll(np.eye(10), step, axis=1) for step in steps)

    assert sam.metrics.adjacency_error(create_ring(1, 2, 3, 4), sp.csr_matrix(create_ring(1, 2, 3, 5)) * 7) == 0.25


@pytest.mark.parametrize("kind", ["dense", "csr", "csc"])
def test_spatial_dispersion_against_numpy(fitted, kind):
    neighborhoods = (fitted.obsp["distances"].toarray() > 0) + np.eye(300)
    means = neighborhoods @ fitted.X.toarray() / 20
    expected = np.linalg.norm(np.sort(means.var(axis=0) / means.mean(axis=0))[-100:])
    assert sam.metrics.spatial_dispersion(convert_storage(fitted, kind)) == pytest.approx(expected, rel=1e-4)
    assert sam.metrics.spatial_dispersion(simulate_cell_types(), neighborhoods) == pytest.approx(expected, rel=1e-4)


def test_row_error_equals_that_of_the_full_matrices():
    first, noise = np.random.default_rng(0).normal(0.3, 1, (2, 50, 6))
    second = first + noise
    rows = zip(1 - first @ first.T, 1 - second @ second.T, strict=True)
    assert compute_row_error(first, second) == pytest.approx(np.mean([1 - np.corrcoef(a, b)[0, 1] for a, b in rows]))


def test_sensitivity_rises_with_corruption():
    adata = simulate_cell_types(150, 400, n_markers=60)
    values = [sam.metrics.sensitivity(sam.datasets.corrupt(adata, f), n_repeats=4) for f in (0, 0.5, 1)]
    assert 0 < 2 * values[0] < values[1] < values[2] < 1
    dense = sam.metrics.sensitivity(convert_storage(adata, "dense"), n_repeats=4, n_jobs=1)
    assert dense == pytest.approx(values[0], abs=1e-4)
    assert sam.metrics.sensitivity(adata, n_repeats=4, max_cells=100) == pytest.approx(values[0], abs=0.05)


@pytest.mark.filterwarnings("ignore:The data show no structure", "ignore:SAM did not converge")
def test_stability_separates_structure_from_noise():
    adata = simulate_cell_types(150, 300)
    real = sam.metrics.stability(adata, n_starts=2, flavor="paper")
    noise = sam.metrics.stability(sam.datasets.noise(150, 300), n_starts=2, flavor="paper")
    assert (3 * real < noise).all()
    assert_same(adata, simulate_cell_types(150, 300))


def test_backed_data(fitted, tmp_path):
    fitted.copy().write_h5ad(tmp_path / "a.h5ad")
    backed = ad.read_h5ad(tmp_path / "a.h5ad", backed="r")
    for metric in (
        sam.metrics.spatial_dispersion,
        lambda a: sam.metrics.sensitivity(a, n_repeats=2),
        lambda a: sam.metrics.stability(a, n_starts=2)["weight_rmse"],
    ):
        assert metric(backed) == pytest.approx(metric(fitted), rel=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_terms_add_up_to_the_adjusted_rand_index(seed):
    rng = np.random.default_rng(seed)
    truth = rng.integers(4, size=200)
    clusters = np.where(truth == 0, 9, np.where(rng.random(200) < 0.5, truth, rng.integers(6, size=200)))
    table = sam.metrics.ari_by_label(truth, clusters)
    assert table["ari"].sum() == pytest.approx(adjusted_rand_score(truth, clusters))
    assert table["reference"].sum() == pytest.approx(1)
    assert table["score"].idxmax() == "0"


def test_ari_with_missing_and_degenerate_labels(fitted):
    table = sam.metrics.ari_by_label(["T/NK"] * 3 + ["B"] * 3 + [None], [1, 1, 1, 2, np.nan, np.nan, 1])
    assert table["ari"].sum() == pytest.approx(adjusted_rand_score([0, 0, 0, 1, 1, 1], [1, 1, 1, 2, 3, 4]))
    assert sam.metrics.ari_by_label(["a"] * 5, [0] * 5)["ari"].tolist() == [1]
    np.testing.assert_allclose(sam.metrics.ari_by_label(fitted, "type", "type")["score"], 1)


def test_bad_input(fitted):
    for call, message in [
        (lambda: sam.metrics.nacc(simulate_cell_types()), "no neighbour graph"),
        (lambda: sam.metrics.modularity(np.eye(4)), "no edges"),
        (lambda: sam.metrics.modularity(fitted, [1, 2]), "2 values, and there are 300"),
        (lambda: sam.metrics.adjacency_error(fitted), "Two graphs"),
        (lambda: sam.metrics.adjacency_error(fitted, fitted[::-1]), "obs_names"),
        (lambda: sam.metrics.spatial_dispersion(fitted, np.ones((3, 3))), "same cells"),
        (lambda: sam.metrics.sensitivity(fitted, n_genes=600), "Lower n_genes"),
        (lambda: sam.metrics.stability(fitted, init="dispersion"), "Leave out 'init'"),
        (lambda: sam.metrics.ari_by_label(fitted, "type"), "clusters must hold"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
