import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import assert_same, load_shared_data, simulate_cell_types, to_dense, write_and_read

import scanpy_sam as sam
from scanpy_sam._methods.projection.solver import transfer_labels


def log_normalize(adata, target_sum=None, base=None):
    adata = adata.copy()
    sc.pp.normalize_total(adata, target_sum=target_sum)
    sc.pp.log1p(adata, base=base)
    return adata


@pytest.mark.parametrize("options", [{}, {"flavor": "paper", "scaling": "cells", "mask_var": np.arange(600) < 400}])
@pytest.mark.parametrize("prepare", [lambda a: a.copy(), lambda a: log_normalize(a, 1e4, 2)])
def test_reference_cells_map_to_their_coordinates(tmp_path, options, prepare):
    reference = write_and_read(sam.tl.sam(prepare(simulate_cell_types()), copy=True, **options), tmp_path, "h5ad")
    raw = simulate_cell_types()[:40, ::-1].copy()
    raw.var_names = [f" {name.upper()}" for name in raw.var_names]
    expected = reference.obsm["X_sam"][:40]
    for query in (raw, log_normalize(raw), log_normalize(raw, 1e6, 10)):
        sam.tl.project(query, reference)
        np.testing.assert_allclose(query.obsm["X_sam"], expected, atol=2e-3 * np.abs(expected).max())


def test_missing_genes_count_as_the_reference_mean():
    reference = sam.tl.sam(log_normalize(simulate_cell_types()), copy=True)
    query = log_normalize(simulate_cell_types())[:30, 10:].copy()
    filled = to_dense(reference.X)[:30]
    filled[:, :10] = to_dense(reference.X)[:, :10].mean(axis=0)
    expected = (filled - to_dense(reference.X).mean(axis=0)) @ reference.varm["sam_loadings"]
    sam.tl.project(query, reference)
    np.testing.assert_allclose(query.obsm["X_sam"], expected + reference.uns["sam"]["origin"], atol=1e-3)
    assert list(query.uns["projection"]["missing_genes"]) == list(reference.var_names[:10])


def test_labels_transfer_without_overwriting_user_columns():
    adata = simulate_cell_types(400)
    reference, query = sam.tl.sam(adata[:300], copy=True), adata[300:].copy()
    reference.obs.loc[reference.obs_names[:100], "type"] = np.nan
    for _ in range(2):
        sam.tl.project(query, reference, labels="type")
    assert_same(query.obs["type"], adata.obs["type"][300:])
    assert (query.obs["type_projected"].astype(str) == query.obs["type"].astype(str)).mean() > 0.97
    assert query.obs["type_projected_confidence"].mean() > 0.9
    bare = ad.AnnData(query.X, var=query.var)
    for _ in range(2):
        sam.tl.project(bare, reference, labels=["type"])
    assert list(bare.obs) == ["type", "type_confidence", "type_pvalue"]


def simulate_clusters(sizes, seed):
    """Return Gaussian clusters and their codes. The third is nearest to the first."""
    centers = 12 * np.eye(3, 10) + 1
    centers[2] = centers[0] + centers[2] / 2
    codes = np.repeat(np.arange(len(sizes)), sizes)
    return centers[codes] + np.random.default_rng(seed).normal(size=(len(codes), 10)), codes


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_novelty_pvalues_are_calibrated_and_detect_a_missing_type(metric):
    null_pvalues = []
    for seed in range(10):
        points, codes = simulate_clusters([800, 200], seed)
        queries, query_codes = simulate_clusters([800, 200, 50], 100 + seed)
        result = transfer_labels(points, codes, queries, 15, metric, np.random.default_rng(0))
        np.testing.assert_array_equal(result.codes, query_codes % 2)
        assert (result.pvalues[query_codes == 2] <= 0.01).mean() > 0.95
        null_pvalues.extend(result.pvalues[query_codes < 2])
    for rate in (0.01, 0.05, 0.2):
        assert rate / 5 < (np.array(null_pvalues) <= rate).mean() < 1.3 * rate


@pytest.mark.parametrize("n_queries", [4, 20, 60])
def test_novelty_pvalues_are_calibrated_for_small_queries(n_queries):
    pvalues = []
    for seed in range(30):
        points, codes = simulate_clusters([150, 150], seed)
        queries = simulate_clusters([n_queries // 2] * 2, 100 + seed)[0]
        pvalues.extend(transfer_labels(points, codes, queries, 15, "euclidean", np.random.default_rng(0)).pvalues)
    assert (np.array(pvalues) <= 0.05).mean() < 0.1


def test_a_single_outlier_is_detected():
    points, codes = simulate_clusters([500, 500], 0)
    assert (
        transfer_labels(
            points, codes, simulate_clusters([100, 100, 1], 1)[0], 15, "euclidean", np.random.default_rng(0)
        ).pvalues[-1]
        < 0.01
    )


def test_duplicate_reference_cells_do_not_change_the_result():
    (points, codes), queries = simulate_clusters([30, 30], 0), simulate_clusters([30, 30], 1)[0]
    result = transfer_labels(
        np.repeat(points, 20, axis=0), np.repeat(codes, 20), queries, 15, "euclidean", np.random.default_rng(0)
    )
    assert_same(vars(result), vars(transfer_labels(points, codes, queries, 15, "euclidean", np.random.default_rng(0))))


@pytest.mark.parametrize("unknown_rate", [0, 0.1])
def test_unknown_rate_bounds_the_fraction_of_unknown_labels(unknown_rate):
    adata = simulate_cell_types(1200)
    query = ad.AnnData(adata.X[600:], var=adata.var)
    sam.tl.project(query, sam.tl.sam(adata[:600], copy=True), labels="type", unknown_rate=unknown_rate)
    is_unknown = query.obs["type"] == "unknown"
    assert is_unknown.mean() <= 1.3 * unknown_rate
    assert is_unknown.equals(query.obs["type_pvalue"] <= unknown_rate)
    assert is_unknown.equals(query.obs["type_confidence"] == 0)


def test_a_real_type_that_the_reference_lacks_is_unknown():
    adata = load_shared_data("pbmc_facs")
    is_new, is_query = adata.obs["label"].str.contains("Monocyte"), np.arange(adata.n_obs) % 3 == 0
    reference = sam.tl.sam(adata[~is_new & ~is_query], copy=True)
    query = sam.tl.project(adata[is_query], reference, labels="coarse", copy=True)
    fractions = (query.obs["coarse_projected"] == "unknown").groupby(is_new[is_query]).mean()
    assert fractions[True] > 0.8
    assert fractions[False] < 0.02
    assert not sam.tl.project(adata[is_new], reference, copy=True).uns["projection"]["aligned"]


def test_cells_are_mapped_into_the_umap_islands_of_their_types():
    adata, rng = simulate_cell_types(400), np.random.default_rng(0)
    islands = 50.0 * np.eye(3, 2)[pd.factorize(adata.obs["type"])[0]]
    reference, query = sam.tl.sam(adata[:300], copy=True), adata[300:].copy()
    reference.obsm["X_umap"] = islands[:300] + rng.normal(size=(300, 2))
    reference.obsm["X_umap"][::20] += 500
    for _ in range(2):
        sam.tl.project(query, reference)
    assert sorted(query.obsm) == ["X_sam", "X_umap"]
    assert np.abs(query.obsm["X_umap"] - islands[300:]).max() < 3
    query.obsm["X_umap"] = np.zeros((100, 2))
    sam.tl.project(query, reference)
    assert not query.obsm["X_umap"].any()
    assert np.abs(query.obsm["X_umap_projected"] - islands[300:]).max() < 3


def test_query_batches_are_aligned_separately_by_default():
    adata, rng = simulate_cell_types(900), np.random.default_rng(0)
    reference, query = sam.tl.sam(adata[:300], copy=True), adata[300:].copy()
    query.obs["batch"] = np.arange(600) // 300
    query.X = rng.poisson(to_dense(query.X) * rng.lognormal(0, 1, (2, 600))[query.obs["batch"]]).astype(np.float32)
    gaps = []
    for options in ({"align": False}, {"batch_key": "batch"}):
        sam.tl.project(query, reference, **options)
        gaps.append(np.linalg.norm(np.subtract(*query.obsm["X_sam"].reshape(2, 300, -1).mean(axis=1))))
    assert query.uns["projection"]["aligned"]
    assert gaps[1] < gaps[0] / 4


def test_a_new_batch_is_aligned(fitted):
    query, rng = simulate_cell_types(), np.random.default_rng(0)
    query.X = rng.poisson(to_dense(query.X) * rng.lognormal(0, 1, 600)).astype(np.float32)
    gaps = []
    for align in (False, True):
        sam.tl.project(query, fitted, align=align)
        gaps.append(np.linalg.norm((query.obsm["X_sam"] - fitted.obsm["X_sam"]).mean(axis=0)))
    assert gaps[1] < gaps[0] / 2


def test_pseudotimes_transfer():
    adata = sam.datasets.branching(600, 400)
    query = adata[:100].copy()
    sam.tl.sam(adata)
    sam.tl.slingshot(adata, "cluster", start=adata.uns["true_root"])
    sam.tl.project(query, adata, pseudotime=True)
    assert np.corrcoef(query.obs["slingshot_pseudotime"], adata.obs["slingshot_pseudotime"][:100])[0, 1] > 0.99


def test_a_query_is_read_from_the_corrected_layer_of_the_reference():
    adata = simulate_cell_types()
    adata.obs["batch"] = np.arange(adata.n_obs) // 150
    sam.pp.adjust(adata, batch_key="batch", key_added="adjusted")
    reference = sam.tl.sam(adata, layer="adjusted", copy=True)
    sam.tl.project(adata, reference)
    expected = reference.obsm["X_sam"]
    np.testing.assert_allclose(adata.obsm["X_sam"], expected, atol=2e-3 * np.abs(expected).max())


def test_invalid_input_raises(fitted):
    query = simulate_cell_types()
    with pytest.raises(ValueError, match=r"Run `sam\.tl\.sam"):
        sam.tl.project(query, simulate_cell_types())
    with pytest.raises(ValueError, match="stale"):
        sam.tl.project(query, fitted[:, :300])
    scaled = log_normalize(query)
    scaled.X = to_dense(scaled.X) - 0.5
    with pytest.raises(ValueError, match="scaled"):
        sam.tl.project(scaled, fitted)
    with pytest.raises(ValueError, match="itself projected"):
        sam.tl.project(query, sam.tl.project(fitted.copy(), fitted, copy=True))
    query.var_names = "ENSG" + query.var_names
    with pytest.raises(ValueError, match=r"100% of their weight.*same kind of gene names"):
        sam.tl.project(query, fitted)
    assert not query.obsm
