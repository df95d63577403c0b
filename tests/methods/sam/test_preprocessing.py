import warnings

import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import assert_same, convert_storage, simulate_cell_types, to_dense

import scanpy_sam as sam


@pytest.fixture
def logged():
    adata = simulate_cell_types()
    adata.obs["batch"] = pd.Categorical(np.arange(300) % 2)
    adata.layers["counts"] = adata.X.copy()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    return adata


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"flavor": "seurat_v3", "layer": "counts", "span": 0.5},
        {"flavor": "cell_ranger", "batch_key": "batch"},
        {"min_mean": 0.0125, "max_mean": 3, "min_disp": 0.5},
        {"use": "layers.counts", "batch": "batch"},
        {"flavor": "paper"},
    ],
)
def test_the_drop_in_finds_the_markers_and_scanpy_carries_on(logged, options):
    sam.pp.highly_variable_genes(logged, n_top_genes=70, **options)
    chosen = logged.var["highly_variable"]
    assert chosen.sum() == 70
    assert chosen[logged.var["marker"]].mean() > 0.95
    assert sorted(logged.var["highly_variable_rank"].dropna()) == list(range(70))
    assert not logged.obsp
    sc.pl.highly_variable_genes(logged, show=False)
    sc.pp.pca(logged, n_comps=5)
    assert not logged.varm["PCs"][~chosen].any()


def test_columns_are_scanpys(logged):
    options = {"n_top_genes": 80, "batch_key": "batch"}
    ours, theirs = logged.copy(), logged.copy()
    sam.pp.highly_variable_genes(ours, **options)

    sc.pp.highly_variable_genes(theirs, **options)
    assert set(theirs.var) <= set(ours.var)
    assert ours.var["highly_variable_intersection"][ours.var["marker"]].mean() > 0.8
    sam.pp.highly_variable_genes(ours)
    sc.pp.highly_variable_genes(logged)
    assert "highly_variable_nbatches" not in ours.var
    assert ours.var["highly_variable"].all()
    np.testing.assert_allclose(ours.var[["means", "dispersions"]], logged.var[["means", "dispersions"]], atol=1e-4)


def test_subset_and_inplace(logged, caplog):
    before = logged.copy()
    table = sam.pp.highly_variable_genes(logged, n_top_genes=50, inplace=False, min_disp=0.5)
    assert "Not used: min_disp=0.5" in caplog.text
    assert len(sam.pp.highly_variable_genes(logged, n_top_genes=50, inplace=False, subset=True)) == 50
    assert_same(logged, before)
    sam.pp.highly_variable_genes(logged, n_top_genes=50, subset=True)
    assert list(logged.var_names) == list(table.index[table["highly_variable"]])


@pytest.mark.parametrize("kind", ["csr", "dense"])
def test_recipe(kind):
    adata = convert_storage(simulate_cell_types(), kind)
    counts = to_dense(adata.X).astype(float)
    expected = np.log2(1 + counts / counts.sum(axis=1, keepdims=True) * 2000)
    expected[expected < 1.5] = 0
    sam.pp.recipe_sam(adata)
    sam.pp.recipe_sam(adata, target_sum=2000, min_expression=1.5)
    np.testing.assert_allclose(to_dense(adata.X), expected, rtol=1e-5)
    np.testing.assert_array_equal(to_dense(adata.layers["counts"]), counts)
    share = (expected > 0).mean(axis=0)
    np.testing.assert_array_equal(adata.var["sam_mask"], (share >= 0.01) & (share <= 0.99))
    assert adata.uns["log1p"] == {"base": 2}


def test_a_second_recipe_keeps_an_x_that_the_user_has_changed(logged):
    adata = sam.pp.recipe_sam(simulate_cell_types(), copy=True)
    adata.X = logged.X.copy()
    sam.pp.recipe_sam(adata)
    assert_same(adata.layers["input"], logged.X)
    assert_same(adata.layers["counts"], logged.layers["counts"])


def test_a_batch_of_one_cell_casts_no_votes(logged):
    logged.obs["batch"] = ["alone", *"ab" * 149, "a"]
    table = sam.pp.highly_variable_genes(logged, n_top_genes=80, batch_key="batch", inplace=False)
    assert table["highly_variable_nbatches"].max() == 2


def test_recipe_overwrites_no_layer(logged):
    logs = logged.X.copy()
    logged.layers["input"] = logged.layers["counts"].copy()
    sam.pp.recipe_sam(logged, min_expression=0)
    assert_same(logged.layers["input"], logged.layers["counts"])
    assert_same(logged.layers["input_2"], logs)
    assert_same(logged.X, logs / np.log(2), rtol=1e-5)


@pytest.mark.parametrize("batch_key", [None, "batch"])
@pytest.mark.parametrize("flavor", ["seurat", "cell_ranger", "seurat_v3", "pearson_residuals"])
def test_each_flavor_has_scanpys_statistics(logged, flavor, batch_key):
    options = {"flavor": flavor, "n_top_genes": 80, "batch_key": batch_key}
    select_genes, columns = sc.pp.highly_variable_genes, ["means", "dispersions", "dispersions_norm"]
    if flavor == "seurat_v3":
        pytest.importorskip("skmisc")
        options["layer"], columns = "counts", ["means", "variances", "variances_norm"]
    elif flavor == "pearson_residuals":
        select_genes = sc.experimental.pp.highly_variable_genes
        options["layer"], columns = "counts", ["means", "variances", "residual_variances"]
    expected = logged.copy()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        select_genes(expected, **options)
    sam.pp.highly_variable_genes(logged, **options)
    assert set(expected.var) <= set(logged.var)
    assert logged.uns["hvg"]["flavor"] == flavor
    # Scanpy's LOESS interpolates between other points than ours.
    rtol = 0.03 if flavor == "seurat_v3" else 1e-3
    np.testing.assert_allclose(logged.var[columns], expected.var[columns], rtol=rtol, atol=1e-3)


def test_unexpressed_genes_are_never_selected():
    adata = simulate_cell_types()
    adata.X = to_dense(adata.X) * (np.arange(600) % 3 > 0)
    sam.pp.highly_variable_genes(adata, n_top_genes=500)
    np.testing.assert_array_equal(adata.var["highly_variable"], adata.X.any(axis=0))
