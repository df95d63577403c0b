import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata import AnnData
from helpers import FORMATS, STORAGE, assert_same, convert_storage, read_reference, simulate_cell_types, write_and_read
from scipy import stats

import scanpy_sam as sam
from scanpy_sam._methods.qc.solver import expression_pcs
from scanpy_sam._numerics.svd import compute_truncated_svd


@pytest.fixture
def adata():
    counts = read_reference("counts/counts.csv.gz", index_col=0)
    return AnnData(counts.astype(np.float32), obs=read_reference("counts/qc.csv.gz", index_col=0))


def test_components_equal_r(adata):
    sam.pp.qc_pca(adata)
    ours, expected = adata.obsm["X_qc_pca"], read_reference("qc/qc_pcs.csv.gz", index_col=0).to_numpy()
    np.testing.assert_allclose(ours * np.sign((ours * expected).sum(axis=0)), expected, rtol=1e-6, atol=1e-9)
    np.testing.assert_allclose(adata.uns["qc_pca_fit"]["variance_ratio"], expected.var(axis=0, ddof=1) / 8, rtol=1e-6)


@pytest.mark.parametrize("method", ["pearson", "spearman"])
def test_association_equals_numpy(adata, method):
    sam.pp.qc_pca(adata, method=method, n_comps=2)
    totals = adata.X.sum(axis=1, dtype=float, keepdims=True)
    u, s, _ = np.linalg.svd(stats.zscore(np.log1p(adata.X / totals * np.median(totals)), ddof=1), full_matrices=False)
    expression = adata.obsm["qc_pca_expression"]
    np.testing.assert_allclose(np.abs(expression), np.abs(u * s)[:, :5], atol=1e-6)
    expected = pd.DataFrame(np.c_[adata.obs, adata.obsm["X_qc_pca"], expression]).corr(method).iloc[:10, 10:]
    record = adata.uns["qc_pca_fit"]
    np.testing.assert_allclose(np.r_[record["correlation"], record["pc_correlation"]], expected, atol=1e-9)


def test_loadings_from_a_sample_serve_all_cells(adata, monkeypatch):
    full = sam.pp.qc_pca(adata, copy=True).obsm["qc_pca_expression"]
    monkeypatch.setattr(expression_pcs, "_MAX_SAMPLE_SIZE", 80)
    sam.pp.qc_pca(adata)
    fitted = full @ np.linalg.lstsq(full, adata.obsm["qc_pca_expression"][:, 0])[0]
    assert np.corrcoef(fitted, adata.obsm["qc_pca_expression"][:, 0])[0, 1] > 0.98


def test_scanpy_measures_and_embedding():
    adata = simulate_cell_types()
    sc.pp.calculate_qc_metrics(adata, qc_vars=["marker"], percent_top=None, inplace=True)
    sc.pp.log1p(adata)
    sc.pp.pca(adata, n_comps=4)
    sam.pp.qc_pca(adata, use_rep="X_pca", key_added="after")
    table = adata.uns["after_fit"]["correlation"]
    assert set(table.index) == {"log1p_total_counts", "log1p_n_genes_by_counts", "pct_counts_marker"}
    assert table.loc["log1p_total_counts"].abs().max() > 0.9
    np.testing.assert_array_equal(adata.obsm["after_expression"], adata.obsm["X_pca"])


def test_constant_and_redundant_measures_add_nothing(adata):
    adata.obs["constant"], adata.obs["rest"] = 0.1, 100 - adata.obs["RALIGN"]
    sam.pp.qc_pca(adata, ["RALIGN", "constant", "rest", "NREADS"])
    assert adata.obsm["X_qc_pca"].shape == (120, 2)
    assert not adata.uns["qc_pca_fit"]["correlation"].loc["constant"].any()
    with pytest.raises(ValueError, match="differs between cells"):
        sam.pp.qc_pca(adata, "constant")


def test_missing_values_are_refused(adata):
    adata.obs.loc["c001", "RALIGN"] = np.inf
    before = adata.copy()
    with pytest.raises(ValueError, match=r"RALIGN.*1 of 120 cells"):
        sam.pp.qc_pca(adata)
    assert_same(adata, before)


def test_storage_does_not_matter(adata):
    expected = sam.pp.qc_pca(adata, copy=True)
    for kind in STORAGE:
        assert_same(sam.pp.qc_pca(convert_storage(adata, kind), copy=True), expected, atol=1e-7)


@pytest.mark.parametrize("file_format", FORMATS)
def test_results_survive_saving(adata, tmp_path, file_format):
    sam.pp.qc_pca(adata)
    assert_same(write_and_read(adata, tmp_path, file_format), adata)


@pytest.mark.parametrize("noise", [0, 1])
def test_rough_components_of_a_large_matrix_equal_numpy(noise):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(700, 3)) * [1, 0.3, 0.1] @ rng.normal(size=(3, 600)) + noise * rng.normal(size=(700, 600))
    actual, (_, s, vt) = compute_truncated_svd(values.astype(np.float32), 5, rough=True), np.linalg.svd(values)
    np.testing.assert_allclose(actual.s[:3], s[:3], rtol=1e-4)
    np.testing.assert_allclose(np.abs(vt[:3] @ actual.v[:, :3]), np.eye(3), atol=1e-2)
    np.testing.assert_allclose(actual.s[3:], s[3:5], rtol=0.05, atol=1e-3)
