"""Scanpy carries on from our results, also after saving them."""

import sys
import warnings

import numpy as np
import pytest
import scanpy as sc
from helpers import FORMATS, assert_same, simulate_cell_types, write_and_read
from sklearn.metrics import adjusted_rand_score, silhouette_score
from sklearn.neighbors import KNeighborsTransformer

import scanpy_sam as sam


@pytest.fixture(autouse=True)
def _scanpy_deprecations():
    """These tests use the argument names that all supported releases know; 1.13 deprecates some."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        yield


@pytest.mark.parametrize("key", [None, "x"])
@pytest.mark.parametrize("file_format", [None, *FORMATS])
def test_scanpy_carries_on(tmp_path, file_format, key):
    adata = simulate_cell_types(150, fold=2.5)
    sam.tl.sam(adata, key_added=key)
    if file_format:
        before, adata = adata, write_and_read(adata, tmp_path, file_format)
        assert_same(adata, before)
    graph = {"neighbors_key": key} if key else {}
    sc.tl.leiden(adata, flavor="igraph", n_iterations=2, resolution=0.3, **graph)
    assert adjusted_rand_score(adata.obs["type"], adata.obs["leiden"]) > 0.9
    sc.tl.umap(adata, **graph)
    assert silhouette_score(adata.obsm["X_umap"], adata.obs["type"]) > 0.4
    sc.tl.paga(adata, groups="leiden", **graph)
    assert adata.uns["paga"]["connectivities"].shape == (3, 3)
    adata.uns["iroot"] = 0
    sc.tl.diffmap(adata, **graph)
    sc.tl.dpt(adata, **graph)
    assert adata.obs.groupby("type", observed=True)["dpt_pseudotime"].median().idxmin() == adata.obs["type"].iloc[0]
    sc.tl.draw_graph(adata, layout="fr", **graph)
    assert np.isfinite(adata.obsm["X_draw_graph_fr"]).all()
    assert ("X_pca" in adata.obsm) == (key is None)
    ax = sc.pl.embedding(adata, key or "sam", color="leiden", show=False)
    assert len(ax.collections[0].get_offsets()) == 150


def test_the_graph_is_the_one_that_scanpy_would_build(fitted):
    other = fitted.copy()
    sc.pp.neighbors(other, use_rep="X_sam", metric="cosine", n_neighbors=20)
    assert_same(dict(fitted.obsp), dict(other.obsp), atol=1e-3)


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="pynndescent, slow to compile, is held back only on 3.11")
def test_scanpys_own_approximate_search_works_with_our_dependencies():
    adata = simulate_cell_types(9000, 70)
    adata.obsm["X_pca"] = np.random.default_rng(0).normal(size=(9000, 5))
    sc.pp.neighbors(adata)
    assert adata.obsp["distances"].nnz >= 9000 * 14


def simulate_logs(n_cells):
    adata = simulate_cell_types(n_cells)
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    return adata


def test_scanpy_uses_the_embedding_as_its_pca():
    adata = sam.tl.sam(simulate_logs(150), copy=True)
    ratios = adata.uns["pca"]["variance_ratio"]
    assert (np.diff(ratios) <= 0).all()
    assert 0 < ratios.sum() < 1
    np.testing.assert_array_equal(sc.pl.pca(adata, show=False).collections[0].get_offsets(), adata.obsm["X_sam"][:, :2])
    sc.pl.pca_variance_ratio(adata, show=False)
    sc.pl.pca_loadings(adata, show=False)
    sc.tl.dendrogram(adata, "type")
    expected = adata.obsp["distances"].copy()
    sc.pp.neighbors(adata, n_neighbors=20, metric="cosine")
    assert_same(adata.obsp["distances"], expected, atol=1e-4)
    np.testing.assert_array_equal(adata.obsm["X_pca"], adata.obsm["X_sam"])


def test_ingest_is_given_loadings_only_if_they_apply_to_x(fitted):
    """sc.tl.ingest, whose search takes a minute to compile, applies the PCs to X unless the graph names a use_rep."""
    adata = sam.tl.sam(simulate_logs(150), copy=True)
    params = adata.uns["neighbors"]["params"]
    assert (params["n_pcs"], params.get("use_rep"), adata.uns["pca"]["params"]["use_highly_variable"]) == (
        50,
        None,
        False,
    )
    logs = adata.X.toarray()
    projected = (logs - logs.mean(axis=0)) @ adata.varm["PCs"]
    np.testing.assert_allclose(projected[:, :-1], adata.obsm["X_pca"][:, :-1], atol=1e-3)
    assert fitted.uns["neighbors"]["params"]["use_rep"] == "X_sam"


def test_only_our_own_pca_is_replaced():
    adata = sam.tl.sam(simulate_logs(150), copy=True)
    sam.tl.sam(adata, n_comps=10)
    assert adata.obsm["X_pca"].shape[1] == adata.varm["PCs"].shape[1] == 10
    sc.pp.pca(adata, n_comps=10)
    before = adata.copy()
    sam.tl.sam(adata)
    for slot, key in (("obsm", "X_pca"), ("varm", "PCs"), ("uns", "pca")):
        assert_same(getattr(adata, slot)[key], getattr(before, slot)[key])
    assert adata.uns["neighbors"]["params"]["use_rep"] == "X_sam"


@pytest.mark.parametrize("transformer", ["sklearn", KNeighborsTransformer(n_neighbors=20, metric="cosine")])
def test_an_exact_transformer_gives_the_default_graph(fitted, transformer):
    adata = sam.tl.sam(simulate_cell_types(), transformer=transformer, copy=True)
    assert_same(dict(adata.obsp), dict(fitted.obsp), atol=1e-4)


def test_a_transformer_has_its_own_number_of_neighbors():
    adata = sam.tl.sam(simulate_cell_types(), transformer=KNeighborsTransformer(n_neighbors=8), copy=True)
    assert adata.uns["neighbors"]["params"]["n_neighbors"] == 8
    assert (np.diff(adata.obsp["distances"].indptr) == 7).all()
