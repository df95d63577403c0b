"""Nothing is found where there is nothing, and what is planted is found."""

import numpy as np
import pytest
import scanpy as sc
import scipy.sparse as sp
from anndata import AnnData
from helpers import load_shared_data
from scipy.stats import false_discovery_control

import scanpy_sam as sam

CONTRASTS = ["one_vs_all", "pairs", "dendrogram", "F"]


def sample_negative_binomial(rng, mean):
    return sp.csr_matrix(rng.poisson(mean * rng.gamma(4, 1 / 4, mean.shape)), dtype=np.float32)


def run_markers(adata, **options):
    sam.tl.markers(adata, "group", **options)
    return sam.get.markers(adata)


def assert_calibrated(result, low=0.035, high=0.065):
    assert low < (result["pvals"] < 0.05).mean() < high
    assert (result["pvals_adj"] < 0.05).sum() <= 2


@pytest.mark.parametrize("method", [None, "plain", "trend", "voom"])
@pytest.mark.parametrize("contrast", ["one_vs_all", "pairs", "F"])
def test_deep_null_counts(method, contrast):
    rng = np.random.default_rng(1)
    mean = rng.lognormal(0, 0.3, (120, 1)) * rng.lognormal(3, 1, 3000)
    adata = AnnData(sample_negative_binomial(rng, mean), obs={"group": np.repeat(list("abcd"), [15, 25, 30, 50])})
    assert_calibrated(run_markers(adata, method=method, contrast=contrast))


@pytest.mark.parametrize("contrast", CONTRASTS)
def test_sparse_null_counts_with_a_small_group(contrast):
    rng = np.random.default_rng(2)
    mean = rng.lognormal(0, 0.3, (1000, 1)) * rng.lognormal(-3.5, 2, 2000)
    adata = AnnData(sample_negative_binomial(rng, mean), obs={"group": np.repeat(list("abcd"), [8, 142, 250, 600])})
    assert_calibrated(run_markers(adata, contrast=contrast), low=0.025)
    assert (run_markers(adata, contrast=contrast, check_rare=False)["pvals_adj"] < 0.05).sum() > 2


@pytest.mark.parametrize("log_mean", [-2.5, -0.5])
def test_voom_does_not_take_shallow_cells_for_high_expression(log_mean):
    rng = np.random.default_rng(8)
    group = np.arange(900) % 3
    mean = (rng.lognormal(0, 0.3, 900) * np.where(group, 1, 2))[:, None] * rng.lognormal(log_mean, 1.5, 800)
    mean[group == 1, :10] = 3 * (mean[group == 1, :10] + 0.1) - 0.1
    adata = AnnData(sample_negative_binomial(rng, mean), obs={"group": group})
    result = run_markers(adata, method="voom")
    planted = result["names"].astype(int) < 10
    assert_calibrated(result[~planted], low=0)
    assert set(sam.get.markers(adata, 1, n_genes=10)["names"]) == set(adata.var_names[:10])
    assert (run_markers(adata, method="voom", check_rare=False)["pvals_adj"] < 0.05).mean() > 0.3


@pytest.mark.parametrize("contrast", ["one_vs_all", "F"])
@pytest.mark.parametrize("logged", [False, True])
def test_deep_cells_are_not_taken_for_high_expression(logged, contrast):
    rng = np.random.default_rng(9)
    group = np.arange(1200) % 3
    mean = (rng.lognormal(0, 0.3, 1200) * np.array([1, 2, 0.7])[group])[:, None] * rng.lognormal(-0.5, 1.5, 800)
    mean[:, :10] = mean.mean(axis=1, keepdims=True) * np.where(group[:, None] == np.arange(10) % 3, 0.9, 0.3)
    adata = AnnData(sample_negative_binomial(rng, mean), obs={"group": group})
    if logged:
        sc.pp.normalize_total(adata, target_sum=1e4)
        sc.pp.log1p(adata)
    result, limma = (run_markers(adata, contrast=contrast, check_rare=check) for check in (True, False))
    assert_calibrated(result[result["names"].astype(int) >= 10], low=0.03, high=0.075)
    assert (limma["pvals_adj"] < 0.05).mean() > 0.1
    assert set(result.nlargest(10, "scores")["names"]) == set(adata.var_names[:10])


def test_markers_of_a_rare_group_are_significant():
    rng = np.random.default_rng(3)
    mean = np.tile(rng.lognormal(-2, 1.5, 600), (1500, 1))
    mean[:, :10] = 0.002
    mean[:15, :10] = 3
    adata = AnnData(sample_negative_binomial(rng, mean), obs={"group": np.repeat(list("abc"), [15, 485, 1000])})
    best = run_markers(adata).head(10)
    assert set(best["names"]) == set(adata.var_names[:10])
    assert best["pvals_adj"].max() < 1e-6


@pytest.mark.parametrize("name", ["pbmc_facs", "baron_mouse"])
def test_shuffled_labels_of_real_cells(name):
    adata = load_shared_data(name)
    adata.obs["group"] = np.random.default_rng(0).permutation(adata.obs["label"].to_numpy())
    assert_calibrated(run_markers(adata))


@pytest.mark.parametrize("method", [None, "trend"])
def test_pseudobulk_is_calibrated_where_cells_are_not(method):
    rng = np.random.default_rng(4)
    donor = np.repeat(np.arange(8), 40)
    mean = rng.lognormal(0.5, 1, 1500) * rng.lognormal(0, 0.3, (8, 1500))
    mean[:4, :10] *= 6
    adata = AnnData(sample_negative_binomial(rng, mean[donor]), obs={"group": donor < 4, "donor": donor})
    result = run_markers(adata, sample_key="donor", groups=True, method=method)
    planted = result["names"].astype(int) < 10
    assert (result["pvals_adj"][planted] < 0.05).sum() >= 9
    assert_calibrated(result[~planted], low=0.03, high=0.07)
    assert (run_markers(adata)["pvals"] < 0.05).mean() > 0.25


def test_pseudobulk_does_not_take_a_small_library_for_high_expression():
    rng = np.random.default_rng(5)
    group, donor = np.tile(np.repeat(list("abc"), [10, 300, 300]), 6), np.repeat(np.arange(6), 610)
    mean = rng.lognormal(-2, 1.3, 800) * rng.lognormal(0, 0.2, (6, 800))
    adata = AnnData(sample_negative_binomial(rng, mean[donor]), obs={"group": group, "donor": donor})
    assert_calibrated(run_markers(adata, sample_key="donor"), low=0.03, high=0.07)
    assert (run_markers(adata, sample_key="donor", check_rare=False)["pvals"] < 0.05).mean() > 0.1


def test_a_covariate_removes_the_effect_of_an_unbalanced_batch():
    rng = np.random.default_rng(6)
    batch = np.arange(200) % 2
    group = np.where(rng.random(200) < 0.8, batch, 1 - batch)
    values = rng.normal(size=(200, 2000)) + np.outer(batch, rng.normal(size=2000))
    adata = AnnData(values, obs={"group": group, "batch": np.array(["x", "y"])[batch]})
    assert_calibrated(run_markers(adata, covariates="batch", units="log"))
    assert (run_markers(adata, units="log")["pvals"] < 0.05).mean() > 0.4


def test_dropout_weights_undo_uneven_dropout():
    rng = np.random.default_rng(7)
    group = np.arange(160) % 2
    dropped = rng.random((160, 2000)) < np.where(group, 0.6, 0.2)[:, None]
    adata = AnnData(np.where(dropped, 0, rng.normal(5, 1, dropped.shape)), obs={"group": group})
    adata.layers["zinbwave_weights"] = np.where(dropped, 1e-9, 1)
    assert_calibrated(run_markers(adata, weights_layer="zinbwave_weights"))
    counted_in_full = run_markers(adata, weights_layer="zinbwave_weights", weight_type="precision")
    assert (counted_in_full["pvals"] < 0.05).mean() > 0.1


@pytest.mark.parametrize("sample_key", [None, "sample"])
@pytest.mark.parametrize("kind", ["counts", "logarithms", "fractional", "corrected"])
def test_a_fifth_of_the_depth_keeps_the_error_rate_and_the_power(kind, sample_key):
    rng, sample = np.random.default_rng(11), np.arange(600) % 10
    means = np.tile(np.r_[np.ones(40), rng.lognormal(0, 1.2, 1160)], (600, 1))
    means[sample < 5, :20] *= 2
    means[sample >= 5, 20:40] *= 2
    depths = np.where(sample < 5, 0.2, 1) * rng.lognormal(0, 0.3, 600)
    adata = AnnData(sample_negative_binomial(rng, means * depths[:, None]), obs={"group": sample < 5, "sample": sample})
    if kind == "fractional":
        adata.X.data *= rng.uniform(0.7, 1, adata.X.nnz)
    elif kind != "counts":
        sc.pp.normalize_total(adata, target_sum=1e4)
        sc.pp.log1p(adata)
    if kind == "corrected":
        adata.X = adata.X.toarray() + rng.normal(0, 0.05, (2, 1200))[np.arange(600) // 10 % 2]
    units = "counts" if kind in {"counts", "fractional"} else "log"
    result = run_markers(adata, reference=False, sample_key=sample_key, units=units)
    is_planted = result["names"].astype(int) < 40
    null = result[~is_planted & (result["scores"] != 0)]
    assert 0.03 < (null["pvals"] < 0.05).mean() < 0.07
    assert abs(null["logfoldchanges"].median()) < 0.05
    assert (result["pvals_adj"][is_planted] < 0.05).sum() >= 35
    assert result["logfoldchanges"][is_planted].abs().median() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("sample_key", [None, "sample"])
def test_a_pair_is_calibrated_on_genes_that_differ_only_in_the_rest(sample_key):
    rng, group = np.random.default_rng(12), np.repeat(list("abc"), [60, 600, 300])
    means = np.tile(rng.lognormal(0, 0.7, 1200), (960, 1))
    means[group == "c", :400] *= 0.01
    means[group != "c", 400:800] *= 0.003
    adata = AnnData(sample_negative_binomial(rng, means), obs={"group": group, "sample": np.arange(960) % 6})
    result = run_markers(adata, contrast="pairs", groups=["a", "b"], sample_key=sample_key)
    assert_calibrated(result[result["names"].astype(int) < 400], low=0.025, high=0.075)
    assert_calibrated(result[result["names"].astype(int).between(400, 799)], low=-1)


@pytest.mark.parametrize("contrast", ["one_vs_all", "dendrogram"])
def test_a_group_of_one_cell_does_not_disturb_the_others(contrast):
    rng, group = np.random.default_rng(13), np.arange(300) % 2
    means = rng.lognormal(-0.5, 1, 400) * np.where(np.outer(group, np.arange(400) < 40), 3, 1)
    adata = AnnData(sample_negative_binomial(rng, means), obs={"group": group})
    expected = run_markers(adata, groups=1).set_index("names")["scores"]
    adata.obs["group"] = np.r_[2, group[1:]]
    result = run_markers(adata, contrast=contrast)
    scores = result.pivot(index="names", columns="group", values="scores").loc[expected.index[:30]]
    assert (scores.abs().div(expected[:30], axis=0) - 1).abs().max().min() < 0.1


def test_a_hundred_donors_are_paired():
    rng, donor, group = np.random.default_rng(14), np.arange(200) // 2, np.arange(200) % 2
    means = 50 * rng.lognormal(0, 0.7, (100, 400))[donor] * np.where(np.outer(group, np.arange(400) < 20), 1.5, 1)
    adata = AnnData(sample_negative_binomial(rng, means), obs={"group": group, "donor": donor})
    result = run_markers(adata, reference=0, sample_key="donor", min_cells=1)
    assert (result["pvals_adj"][result["names"].astype(int) < 20] < 0.05).all()


def test_groups_of_one_cell_do_not_raise_the_adjusted_pvalues_of_the_others():
    rng, group = np.random.default_rng(14), np.arange(400) % 2
    means = rng.lognormal(-0.5, 1, 400) * np.where(np.outer(group, np.arange(400) < 100), 1.4, 1)
    adata = AnnData(sample_negative_binomial(rng, means), obs={"group": np.r_[2:8, group[6:]]})
    result = run_markers(adata)
    for _, family in result.groupby(result["group"].isin(["0", "1"])):
        np.testing.assert_allclose(family["pvals_adj"], false_discovery_control(family["pvals"]))
