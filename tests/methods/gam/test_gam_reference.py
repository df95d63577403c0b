"""Agreement with mgcv and tradeSeq, and with plain calculations."""

import numpy as np
import pytest
import statsmodels.api as sm
from anndata import AnnData
from helpers import read_reference
from scipy import stats

import scanpy_sam as sam
from scanpy_sam._methods.gam import storage
from scanpy_sam._methods.gam.solver import blocks, design
from scanpy_sam._methods.gam.solver.tails import compute_log_tail_probability
from scanpy_sam._numerics import splines


def read_table(name):
    return read_reference(f"gam/{name}", index_col=0)


@pytest.fixture(scope="module")
def counts():
    adata = AnnData(read_table("counts.csv.gz").astype(np.float32), obs=read_table("cells.csv.gz"))
    adata.obs["size"] = np.exp(adata.obs["offset"])
    return adata


@pytest.fixture(scope="module")
def fitted(counts):
    return sam.tl.fit_gam(counts, "pseudotime", lineage_key="lineage", size_factors="size", copy=True)


def reshape_by_gene(trends, column):
    return trends[column].to_numpy().reshape(trends["names"].nunique(), -1).T


@pytest.mark.parametrize(
    ("run", "smoothing", "n_knots", "min_fraction"),
    [("REML", "reml", 10, 1), ("GCV", "gcv", 10, 0.85), ("fixed_GCV", "none", 6, 1)],
)
def test_gaussian_fits_agree_with_mgcv(counts, run, smoothing, n_knots, min_fraction):
    adata = counts[counts.obs["lineage"] == 1].copy()
    adata.X = np.log1p(adata.X.astype(np.float64))
    sam.tl.fit_gam(adata, "pseudotime", n_knots=n_knots, smoothing=smoothing, units="log")
    summary, expected = read_table(f"mgcv_cr_{run}.csv"), read_table(f"mgcv_cr_{run}_fitted.csv.gz")
    same = (
        np.abs(reshape_by_gene(sam.get.gene_trends(adata, n_points=50), "mean") - expected.to_numpy()).max(axis=0)
        < 2e-3
    )
    assert same.mean() >= min_fraction
    np.testing.assert_allclose(adata.var["gam_edf"][same] - 1, summary["edf"][same], atol=0.02)
    np.testing.assert_allclose(adata.var["gam_dispersion"][same], summary["scale"][same], rtol=1e-3)
    if smoothing == "gcv":  # where the criterion has two minima, mgcv may stop at the higher one
        score = adata.var["gam_dispersion"] * adata.n_obs / (adata.n_obs - adata.var["gam_edf"])
        assert (score <= summary["criterion"] * (1 + 1e-5)).all()


def test_count_fits_agree_with_tradeseq(fitted):
    summary = read_table("tradeseq_fit.csv")
    knots = [0.00367, 1.825924, 3.539522, 5.479656, 7.97188, 9.90948]
    np.testing.assert_allclose(fitted.uns["gam"]["curves"]["knots"], knots, rtol=1e-6)
    np.testing.assert_allclose(1 / fitted.var["gam_dispersion"], summary["theta"], rtol=0.01)
    np.testing.assert_allclose(fitted.var["gam_edf"], summary["edf"], atol=0.2)
    trends = sam.get.gene_trends(fitted, n_points=25)
    eta = np.log(reshape_by_gene(trends, "mean"))
    error = (np.log(reshape_by_gene(trends, "upper")) - eta) / stats.norm.ppf(0.975)
    gap = np.abs(eta - read_table("tradeseq_eta.csv.gz").to_numpy()[:, 1:])
    assert gap.mean() < 1e-3
    assert gap.max() < 0.05
    np.testing.assert_allclose(error, read_table("tradeseq_eta_se.csv.gz").to_numpy()[:, 1:], rtol=0.04)


def test_stored_covariance_gives_tradeseqs_wald_statistics(fitted):
    fit, genes = storage.read_fit(fitted), np.arange(fitted.n_vars)
    ends = splines.evaluate_basis(fit.curves.span[:, 1], fit.curves.knots)
    difference = np.einsum("ck,gck,c->g", ends, fit.get_values(genes), [1, -1])
    variance = np.einsum("ck,gckl,cl->g", ends, fit.get_covariance(genes), ends)
    np.testing.assert_allclose(
        difference**2 / variance, read_table("wald_exact.csv")["diffEnd_wald"], rtol=0.06, atol=0.02
    )


@pytest.mark.parametrize(
    ("test", "name", "column", "min_correlation"),
    [
        ("association", "wald_exact", "association_p", 0.95),
        ("start_end", "tradeseq_startVsEndTest", "pvalue", 0.98),
        ("end", "tradeseq_diffEndTest", "pvalue", 0.98),
        ("pattern", "tradeseq_patternTest", "pvalue", 0.85),
        ("early", "tradeseq_earlyDETest", "pvalue", 0.8),
    ],
)
def test_genes_rank_as_in_tradeseq(fitted, test, name, column, min_correlation):
    window = fitted.uns["gam"]["curves"]["knots"][[1, 3]] if test == "early" else None
    # By default, "end" compares the lineages at a common end; tradeSeq compares them at their last cells.
    align = False if test == "end" else None
    adata = sam.tl.lineage_genes(fitted, test, window=window, align=align, copy=True)
    result = sam.get.lineage_genes(adata).set_index("names")
    expected = read_table(f"{name}.csv")[column].dropna()
    assert stats.spearmanr(result["pvals"][expected.index], expected).statistic > min_correlation


def test_fold_changes_are_tradeseqs_in_base_2(fitted):
    adata = sam.tl.lineage_genes(fitted, "end", copy=True)
    sam.tl.lineage_genes(adata, "start_end", separately=True)
    for test, group, expected in [
        ("end", "all", read_table("tradeseq_diffEndTest.csv")["logFC1_2"]),
        ("start_end", "2", read_table("tradeseq_startVsEndTest.csv")["logFClineage2"]),
    ]:
        actual = sam.get.lineage_genes(adata, test, group=group).set_index("names")["logfoldchanges"]
        np.testing.assert_allclose(actual[expected.index] * np.log(2), expected, atol=0.05)


def test_tmm_gives_tradeseqs_offsets(counts):
    adata = sam.tl.fit_gam(counts, "pseudotime", genes="g01", size_factors="tmm", copy=True)
    assert np.ptp(np.log(adata.obsm["gam_cells"][:, 2]) - read_table("tradeseq_default_offset.csv")["offset"]) < 1e-5


def test_covariates_enter_as_in_a_plain_glm(counts):
    adata, rng = counts[:, 5:8].copy(), np.random.default_rng(0)
    adata.obs["batch"], adata.obs["age"] = rng.choice(list("abc"), adata.n_obs), rng.normal(50, 9, adata.n_obs)
    sam.tl.fit_gam(adata, "pseudotime", covariates=["batch", "age"], size_factors="size", smoothing="none")
    extra = np.column_stack([adata.obs["batch"] == "b", adata.obs["batch"] == "c", adata.obs["age"]]).astype(float)
    basis = splines.evaluate_basis(adata.obs["pseudotime"], adata.uns["gam"]["curves"]["knots"])
    for gene in range(adata.n_vars):
        family = sm.families.NegativeBinomial(alpha=adata.var["gam_dispersion"].iloc[gene])
        x = np.hstack([basis, extra - extra.mean(axis=0)])
        model = sm.GLM(adata.X[:, gene], x, family, offset=adata.obs["offset"].to_numpy()).fit()
        np.testing.assert_allclose(adata.varm["gam_coefficients"][gene], model.params[:6], atol=2e-3)
        np.testing.assert_allclose(
            np.diag(storage.read_fit(adata).get_covariance([gene])[0, 0]), model.bse[:6] ** 2, rtol=0.01
        )


@pytest.mark.parametrize("family", ["nb", "gaussian"])
def test_pools_of_cells_give_the_results_of_single_cells(family, monkeypatch):
    adata = sam.datasets.branching(5000, 30)
    adata.obs["batch"] = np.resize(["a", "b"], adata.n_obs)
    if family == "gaussian":  # without counts behind them, so that the tests are Gaussian too
        adata.X = adata.X.log1p().sqrt()

    def fit_and_test():
        actual = sam.tl.fit_gam(
            adata, "true_time", weights="true_weights", covariates="batch", family=family, copy=True
        )
        for test in ("end", "pattern"):
            sam.tl.lineage_genes(actual, test)
        return actual

    with monkeypatch.context() as patch:
        patch.setattr(blocks, "ENTRIES_PER_BLOCK", 2**14)  # several blocks, in several passes
        patch.setattr(blocks, "_ENTRIES_PER_PASS", 2**15)
        pooled = fit_and_test()
    monkeypatch.setattr(design, "_MIN_CELLS_FOR_POOLING", np.inf)
    single, fit = fit_and_test(), storage.read_fit(pooled)
    errors = np.sqrt(np.einsum("gckk->gck", fit.get_covariance(np.arange(30)))).reshape(30, -1)
    assert 0 < (np.abs(pooled.varm["gam_coefficients"] - single.varm["gam_coefficients"]) / errors).mean() < 0.05
    np.testing.assert_allclose(pooled.var["gam_dispersion"], single.var["gam_dispersion"], rtol=0.02)
    for test in ("gam_end", "gam_pattern"):
        np.testing.assert_allclose(pooled.varm[test][:, 0], single.varm[test][:, 0], rtol=0.03, atol=0.15)


def test_tail_probabilities():
    rng, weights, x = np.random.default_rng(0), np.array([1, 0.9, 0.5, 0.1, 0.02]), np.array([0.5, 2.52, 6, 12, 18])
    draws = rng.chisquare(1, (400_000, 5)) @ weights / (rng.chisquare(50, 400_000) / 50)
    actual = np.exp(compute_log_tail_probability(x, np.tile(weights, (5, 1)), np.full(5, 50.0)))
    np.testing.assert_allclose(actual, (draws[:, None] > x).mean(axis=0), rtol=0.12)
    x = np.geomspace(1e-3, 1e7, 400)
    equal = compute_log_tail_probability(x, np.ones((400, 3)), np.full(400, 2000.0))
    assert (np.diff(equal) < 0).all()
    np.testing.assert_allclose(equal[:200], stats.f.logsf(x[:200] / 3, 3, 2000), atol=1e-12)
