import anndata as ad
import numpy as np
import pytest
import scanpy as sc
from helpers import STORAGE, assert_same, compute_purity, convert_storage, simulate_cell_types, to_dense

import scanpy_sam as sam


def assert_same_fit(left, right, atol=0.0):
    np.testing.assert_allclose(left.var["sam_weight"], right.var["sam_weight"], atol=atol, rtol=0)
    np.testing.assert_allclose(left.obsm["X_sam"], right.obsm["X_sam"], atol=10 * atol, rtol=0)


@pytest.mark.parametrize("kind", STORAGE)
def test_storage_does_not_matter(fitted, kind):
    assert_same_fit(sam.tl.sam(convert_storage(simulate_cell_types(), kind), copy=True), fitted)


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_integers_views_and_duplicate_names(fitted):
    parent = ad.concat([simulate_cell_types(), simulate_cell_types(seed=1)], index_unique="-")
    parent.X = to_dense(parent.X).astype(np.uint8)
    parent.var_names = ["same"] * parent.n_vars
    view = parent[:300]
    sam.tl.sam(view)
    assert_same_fit(view, fitted)
    assert not parent.obsm


@pytest.mark.parametrize("base", [None, 2])
def test_counts_give_what_their_logarithms_give(fitted, base):
    adata = simulate_cell_types()
    sc.pp.normalize_total(adata)
    assert_same_fit(sam.tl.sam(adata, copy=True), fitted, atol=1e-3)
    sc.pp.log1p(adata, base=base)
    assert_same_fit(sam.tl.sam(adata, copy=True), fitted, atol=1e-3)


def test_threads_do_not_matter_and_global_state_is_untouched():
    adata, state = simulate_cell_types(2500, 1500), np.random.get_state()[1].copy()  # noqa: NPY002
    assert_same(sam.tl.sam(adata, n_jobs=1, copy=True), sam.tl.sam(adata, n_jobs=3, copy=True))
    np.testing.assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002


def test_the_embedding_is_the_stored_linear_map(fitted):
    logs = simulate_cell_types()
    sc.pp.normalize_total(logs)
    centred = np.log1p(to_dense(logs.X)) - fitted.varm["sam_moments"][:, 0]
    expected = centred @ fitted.varm["sam_loadings"] + fitted.uns["sam"]["origin"]
    np.testing.assert_allclose(fitted.obsm["X_sam"], expected, atol=1e-3)
    assert (np.diff(fitted.obsm["X_sam"].var(axis=0)) <= 1e-6).all()


def test_masked_genes_get_no_weight_but_count_towards_depth(fitted):
    adata = simulate_cell_types()
    adata.var["highly_variable"] = np.arange(600) % 2 == 0
    assert_same_fit(sam.tl.sam(adata, copy=True), fitted)
    sam.tl.sam(adata, mask_var="highly_variable")
    assert not adata.var["sam_weight"].iloc[1::2].any()
    assert not adata.varm["sam_loadings"][1::2].any()
    np.testing.assert_allclose(adata.varm["sam_moments"][:, 0], fitted.varm["sam_moments"][:, 0])


def test_key_added_leaves_the_default_fit_alone(fitted):
    both = sam.tl.sam(fitted, key_added="x", n_neighbors=10, copy=True)
    assert_same_fit(both, fitted)
    assert_same(both.obsp["distances"], fitted.obsp["distances"])
    assert (np.diff(both.obsp["x_distances"].indptr) == 9).all()
    sc.pp.neighbors(both, use_rep="X_x", key_added="x")
    assert sam.get.gene_weights(both, key="x")["scores"].iloc[0] == 1


@pytest.mark.filterwarnings("ignore:The data show no", "ignore:SAM did not")
@pytest.mark.parametrize("flavor", ["adaptive", "paper"])
@pytest.mark.parametrize(("n_cells", "n_genes"), [(3, 100), (12, 100), (60, 1), (60, 5), (21, 100)])
def test_awkward_data_give_no_nan(flavor, n_cells, n_genes):
    counts = to_dense(simulate_cell_types(n_cells, 100).X)[:, :n_genes]
    counts = np.column_stack([counts, np.zeros(n_cells), np.full(n_cells, 2)])
    counts[0], counts[-1] = 0, counts[-2]
    adata = ad.AnnData(counts)
    adata.obs["batch"] = [*["a"] * (n_cells - 1), "T/NK"]
    for batch_key in (None, "batch"):
        sam.tl.sam(adata, flavor=flavor, batch_key=batch_key)
        for values in (adata.var.to_numpy(), adata.obsm["X_sam"], adata.obsp["connectivities"].data):
            assert np.isfinite(values).all()
        assert (np.diff(adata.obsp["distances"].indptr) == adata.uns["neighbors"]["params"]["n_neighbors"] - 1).all()


@pytest.mark.parametrize("metric", ["euclidean", "correlation"])
@pytest.mark.parametrize("scaling", ["genes", "cells"])
def test_other_metrics_and_scalings(metric, scaling):
    adata = sam.tl.sam(simulate_cell_types(), metric=metric, scaling=scaling, n_comps=10, copy=True)
    assert adata.obsm["X_sam"].shape[1] == 10
    assert compute_purity(adata, adata.obs["type"]).mean() > 0.95


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"flavor": "seurat"}, "flavor must be one of"),
        ({"n_neighbors": 1}, "n_neighbors"),
        ({"metric": "manhattan"}, "metric"),
        ({"layer": "nope"}, r"layers\['nope'\] is missing"),
        ({"batch_key": "nope"}, r"obs\['nope'\] is missing"),
        ({"mask_var": np.zeros(600, bool)}, "selects no genes"),
        ({"init": "nope"}, "init must be"),
        ({"init": np.eye(5)}, "graph of 5 cells"),
        ({"units": "tpm"}, "units"),
        ({"key_added": "a/b"}, "key_added"),
        ({"n_jobs": 0}, "n_jobs"),
    ],
)
def test_bad_arguments_change_nothing(fitted, options, message):
    before = fitted.copy()
    with pytest.raises(ValueError, match=message):
        sam.tl.sam(fitted, **options)
    assert_same(fitted, before)


def test_constant_data_are_refused():
    with pytest.raises(ValueError, match="No gene varies"):
        sam.tl.sam(ad.AnnData(np.ones((30, 20))))
