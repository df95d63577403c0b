"""Null genes are rejected at the nominal rate, and planted ones are found."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from helpers import load_shared_data

import scanpy_sam as sam

TESTS = ("association", "start_end", "end", "pattern", "early", "condition")


def simulate_cells(n_cells, rng, lengths=(10, 10)):
    lineage = rng.integers(len(lengths), size=n_cells)
    columns = {
        "time": rng.random(n_cells) * np.array(lengths)[lineage],
        "lineage": lineage + 1,
        "condition": rng.choice(["control", "treated"], n_cells),
        "size": rng.lognormal(0, 0.3, n_cells),
    }
    return pd.DataFrame(columns, index=np.arange(n_cells).astype(str))


def simulate_counts(obs, effects, rng, level=(0.3, 1.5)):
    n_genes = effects.shape[1]
    mean = np.exp(rng.normal(*level, n_genes) + effects) * obs["size"].to_numpy()[:, None]
    theta = rng.lognormal(1.2, 0.8, n_genes)
    return AnnData(rng.poisson(mean * rng.gamma(theta, 1 / theta, mean.shape)).astype(np.float32), obs=obs)


def simulate_peaks(time, n_genes, rng, last=8):
    return rng.uniform(-2, 2, n_genes) * np.exp(
        -(((np.asarray(time)[:, None] - rng.uniform(2, last, n_genes)) / 2) ** 2)
    )


def fit_family(adata, family, **options):
    """Centered logarithms have no counts behind them, so their tests are Gaussian too."""
    if family == "gaussian":
        logarithms = np.log1p(adata.X / adata.obs[["size"]].to_numpy())
        adata.X, options["units"] = logarithms - logarithms.mean(axis=0), "log"
    sam.tl.fit_gam(adata, "time", lineage_key="lineage", family=family, **options)


def run_test(adata, test, **options):
    sam.tl.lineage_genes(adata, test, **options)
    return sam.get.lineage_genes(adata).set_index("names").loc[adata.var_names]


def assert_calibrated(adata, test, null=slice(None)):
    table = run_test(adata, test)[null]
    pvals = table["pvals"][table["status"] == "fitted"]
    assert 0.03 <= (pvals < 0.05).mean() <= 0.07, test
    assert (pvals < 0.001).mean() < 0.005, test


@pytest.mark.parametrize("family", ["nb", "gaussian"])
def test_flat_genes(family):
    rng = np.random.default_rng(0)
    adata = simulate_counts(simulate_cells(600, rng, (10, 7)), np.zeros((600, 1500)), rng)
    fit_family(adata, family)
    for test in TESTS[:-1]:
        assert_calibrated(adata, test)


@pytest.mark.parametrize("family", ["nb", "gaussian"])
def test_trends_that_lineages_and_conditions_share(family):
    rng = np.random.default_rng(1)
    obs = simulate_cells(800, rng)
    adata = simulate_counts(obs, simulate_peaks(obs["time"], 1200, rng), rng)
    fit_family(adata, family, condition_key="condition", replicates="cells")
    for test in TESTS[2:]:
        assert_calibrated(adata, test)


def test_genes_that_rise_do_not_make_the_rest_fall():
    rng = np.random.default_rng(2)
    obs, null = simulate_cells(600, rng), np.arange(1600) % 5 < 3
    adata = simulate_counts(obs, np.outer(obs["time"] / 10, rng.uniform(0.5, 2, 1600) * ~null), rng)
    sam.tl.fit_gam(adata, "time", mask_var=null)
    assert_calibrated(adata[:, null].copy(), "association")
    sam.tl.fit_gam(adata, "time", genes=adata.var_names[null][:200], size_factors="total")
    sam.tl.lineage_genes(adata)
    assert (sam.get.lineage_genes(adata)["pvals"] < 0.05).mean() > 0.5


def test_changes_before_the_branch_are_no_difference_between_unequal_lineages():
    rng = np.random.default_rng(3)
    obs = simulate_cells(800, rng, (16, 10))
    time = obs["time"].to_numpy()
    adata = simulate_counts(obs, simulate_peaks(time * 1.5, 1000, rng, last=4), rng)
    shared = (obs["lineage"].to_numpy()[:, None] == [1, 2]) | (time[:, None] < 6)
    sam.tl.fit_gam(adata, "time", weights=shared)
    assert_calibrated(adata, "pattern")


def test_a_covariate_absorbs_a_batch_that_follows_time():
    rng = np.random.default_rng(4)
    obs = simulate_cells(500, rng)
    obs["batch"] = np.where(rng.random(500) < 0.1 + 0.08 * obs["time"], "late", "early")
    adata = simulate_counts(obs, np.outer(obs["batch"] == "late", rng.normal(0, 1, 1000)), rng)
    sam.tl.fit_gam(adata, "time", covariates="batch", size_factors="size")
    assert_calibrated(adata, "association")
    assert_calibrated(adata, "start_end")


def test_real_counts_in_random_order():
    adata, rng = load_shared_data("fletcher_1000"), np.random.default_rng(0)
    adata.obs = simulate_cells(adata.n_obs, rng).set_axis(adata.obs_names)
    sam.tl.fit_gam(adata, "time", lineage_key="lineage")
    for test in TESTS[:-1]:
        assert 0.02 < (run_test(adata, test)["pvals"] < 0.05).mean() < 0.08


def test_bands_cover_the_truth():
    rng = np.random.default_rng(5)
    obs, slopes = simulate_cells(500, rng), rng.normal(0, 1, 300)
    adata = simulate_counts(obs, np.outer(np.sin(obs["time"] / 2), slopes), rng, level=(1, 0))
    sam.tl.fit_gam(adata, "time", size_factors="size")
    trends = sam.get.gene_trends(adata, n_points=20)
    truth = np.exp(1 + np.sin(trends["pseudotime"] / 2) * np.repeat(slopes, 20))
    assert 0.91 < truth.between(trends["lower"], trends["upper"]).mean() < 0.98


def test_each_test_detects_its_alternative_with_the_right_sign():
    rng = np.random.default_rng(6)
    obs = simulate_cells(2000, rng)
    time, first = obs["time"].to_numpy(), obs["lineage"].to_numpy() == 1
    effects = np.zeros((2000, 60))
    effects[:, 0] = -0.3 * time
    effects[:, 1] = 2 * np.exp(-((time - 5) ** 2) / 4)
    effects[:, 2] = np.where(first | (time < 5), 0, -30)  # switched off altogether
    effects[:, 3] = first * 1.5 * np.exp(-((time - 3) ** 2) / 2)
    effects[:, 4] = ~first * (obs["condition"] == "treated") * 0.15 * time
    adata = simulate_counts(obs, effects, rng, level=(2, 0))
    sam.tl.fit_gam(adata, "time", lineage_key="lineage", genes=["0", "1", "2", "3"])
    adata = adata[:, :5].copy()
    tables = {test: run_test(adata[:, :4].copy(), test) for test in TESTS[:-1]}
    hits = {test: np.flatnonzero(table["pvals"] < 1e-5).tolist() for test, table in tables.items()}
    assert hits == {"association": [0, 1, 2, 3], "start_end": [0, 2], "end": [2], "pattern": [2, 3], "early": [3]}
    assert tables["start_end"].loc["0", "logfoldchanges"] == pytest.approx(-3 / np.log(2), abs=0.5)
    assert tables["association"].loc["0", "logfoldchanges"] < -3
    assert tables["end"].loc["2", "logfoldchanges"] > 5
    assert tables["end"].loc["2", "scores"] > 10
    assert tables["early"].loc["3", "logfoldchanges"] > 1

    sam.tl.fit_gam(
        adata, "time", lineage_key="lineage", condition_key="condition", replicates="cells", size_factors="size"
    )
    sam.tl.lineage_genes(adata, "condition", separately=True)
    table = sam.get.lineage_genes(adata, pval_cutoff=1e-4)
    assert table[["group", "names"]].to_numpy().tolist() == [["all", "4"], ["2", "4"]]
    assert table["comparison"][0] == "2 (treated) vs 2 (control)"
    assert table["logfoldchanges"][0] == pytest.approx(1.5 / np.log(2), abs=0.6)


def test_the_strongest_genes_do_not_tie():
    rng = np.random.default_rng(7)
    obs = simulate_cells(4000, rng)
    adata = AnnData(rng.poisson(np.exp(3 + np.outer(obs["time"], [0.1, 0.3, 0.2]))), obs=obs)
    sam.tl.fit_gam(adata, "time", size_factors=np.ones(4000))
    table = run_test(adata, "association")
    assert (table["scores"] > 320).all()
    assert table["scores"].rank().tolist() == [1, 3, 2]


def test_warped_pseudotimes_are_aligned():
    rng = np.random.default_rng(8)
    obs, differs = simulate_cells(1500, rng), np.arange(600) % 3 == 0
    time, first = obs["time"].to_numpy(), obs["lineage"].to_numpy() == 1
    lineage_effects = np.outer(first * time / 10, rng.normal(0, 1.5, 600) * differs)
    adata = simulate_counts(obs, simulate_peaks(time, 600, rng) + lineage_effects, rng, level=(1.5, 1))
    sam.tl.fit_gam(adata, "time", lineage_key="lineage", size_factors="size")
    true = run_test(adata, "pattern")["pvals"] < 0.05
    assert "aligned" not in adata.uns["gam"]["tests"]["gam_pattern"]

    adata.obs["fast"] = time + 0.6 * np.sin(np.pi * time / 10)
    sam.tl.fit_gam(adata, ["fast", "time"], lineage_key="lineage", size_factors="size")
    assert (run_test(adata, "pattern", align=False)["pvals"][~differs] < 0.05).mean() > 0.4
    assert (run_test(adata, "early")["pvals"][~differs] < 0.05).mean() < 0.08
    table = run_test(adata, "pattern")
    assert (table["pvals"][~differs] < 0.05).mean() < 0.08
    assert (table["pvals"][differs] < 0.05).mean() > true[differs].mean() - 0.03
    sam.tl.fit_gam(adata, ["fast", "time"], lineage_key="lineage", size_factors="size", genes="7")
    sam.tl.lineage_genes(adata, "pattern")
    assert sam.get.lineage_genes(adata)["scores"].item() == pytest.approx(table["scores"]["7"], abs=1e-5)


def test_alignment_keeps_lineages_that_share_no_trend_apart():
    rng = np.random.default_rng(9)
    obs = simulate_cells(600, rng)
    adata = simulate_counts(
        obs, np.outer(obs["time"] / 10 + (obs["lineage"] - 1), rng.choice([-1.5, 1.5], 100)), rng, (2, 0)
    )
    sam.tl.fit_gam(adata, "time", lineage_key="lineage", size_factors="size")
    assert (run_test(adata, "pattern", align=True)["pvals"] < 1e-6).all()


def test_a_common_delay_is_detected_without_alignment():
    rng = np.random.default_rng(10)
    obs = simulate_cells(600, rng)
    obs["first"], obs["second"] = (obs["time"].where(obs["lineage"] == code) for code in (1, 2))
    delayed = obs["time"] - 0.8 * (obs["lineage"] == 2)
    adata = simulate_counts(obs, np.outer(np.tanh(delayed - 5), rng.choice([-1, 1], 40)), rng, (2, 0))
    sam.tl.fit_gam(adata, ["first", "second"], size_factors="size")
    assert (run_test(adata, "pattern")["pvals"] < 0.05).mean() > 0.8
    assert (run_test(adata, "pattern", align=True)["pvals"] < 0.05).mean() < 0.3


@pytest.mark.parametrize(("level", "lengths"), [(-1, (1, 1)), (4, (1, 1)), (3, (1, 0.6))])
def test_steep_shared_trends_with_sparse_tips(level, lengths):
    pvalues = {"pattern": [], "end": []}
    for seed in range(3):
        rng = np.random.default_rng(seed)
        obs, progress = simulate_cells(500, rng), rng.beta(1, 3, (500, 1))
        obs["time"] = progress[:, 0] * np.array(lengths)[obs["lineage"] - 1]
        effects = rng.choice([-4, 0, 4], 400) / (1 + np.exp(-15 * (progress - rng.uniform(0.2, 0.8, 400))))
        adata = simulate_counts(obs, effects, rng, level=(level, 1))
        sam.tl.fit_gam(adata, "time", lineage_key="lineage")
        for test, values in pvalues.items():
            values.extend(run_test(adata, test)["pvals"])
    for test, values in pvalues.items():
        assert 0.03 <= np.mean(np.less(values, 0.05)) <= 0.07, test


@pytest.mark.parametrize("base", [np.e, 2])
def test_a_depth_gradient_in_logarithms_is_no_trend(base):
    rng = np.random.default_rng(11)
    obs = simulate_cells(400, rng)
    obs["size"] *= np.exp(-0.08 * obs["time"] * obs["lineage"])
    effects = np.outer(obs["time"] / 10, np.arange(700) == 0)
    adata = simulate_counts(obs, effects, rng, level=(1, 0.7))
    adata.X = np.log1p(1e4 * adata.X / adata.X.sum(axis=1, keepdims=True)) / np.float32(np.log(base))
    sam.tl.fit_gam(adata, "time", lineage_key="lineage")
    assert adata.uns["gam"]["params"]["family"] == "gaussian"
    for test in ("association", "pattern"):
        assert_calibrated(adata, test)
    assert run_test(adata, "start_end")["logfoldchanges"].iloc[0] == pytest.approx(1 / np.log(2), abs=0.6)


def test_constant_genes_stay_constant_when_most_genes_change():
    rng = np.random.default_rng(12)
    obs, is_constant = simulate_cells(400, rng), np.arange(1000) % 5 < 2
    steps = 1 / (1 + np.exp(rng.uniform(2, 8, 1000) - obs[["time"]].to_numpy()))
    adata = simulate_counts(obs, steps * rng.choice([-2, 3, 4], 1000) * ~is_constant, rng)
    sam.tl.fit_gam(adata, "time", mask_var=is_constant)
    assert_calibrated(adata[:, is_constant].copy(), "association")


def test_fold_changes_are_bounded_and_relative_to_the_start():
    rng = np.random.default_rng(13)
    obs = simulate_cells(1000, rng)
    time = obs["time"].to_numpy()
    peak = 2 * np.exp(-((time - 5) ** 2) / 4)
    shapes = [peak + 0.02 * time, peak - 0.02 * time, -peak + 0.02 * time, -peak - 0.02 * time]
    switches = [np.where(time < 5, -30, 4), np.where(time < 5, 4, -30), np.where(time < 5, -30, -3)]
    adata = simulate_counts(obs, np.column_stack(shapes + switches), rng, level=(3, 0))
    sam.tl.fit_gam(adata, "time", size_factors="size")
    fold_changes = run_test(adata, "association")["logfoldchanges"].to_numpy()
    np.testing.assert_allclose(fold_changes[:4], np.array([2.1, 1.9, -1.9, -2.1]) / np.log(2), atol=0.6)
    np.testing.assert_allclose(fold_changes[4:6], np.log2([1000, 1 / 1000]))
    assert 4 < fold_changes[6] < 9


def test_lineages_share_one_trend_until_they_part():
    rng = np.random.default_rng(14)
    obs = simulate_cells(800, rng)
    time, lineage = obs["time"].to_numpy(), obs["lineage"].to_numpy()
    adata = simulate_counts(obs, np.outer(np.maximum(time - 4, 0) * (lineage == 1), [0.4] * 20), rng, level=(1, 0))
    options = {"weights": (lineage[:, None] == [1, 2]) | (time[:, None] < 4), "size_factors": "size"}
    gaps, errors = {}, {}
    for is_shared in (True, False):
        sam.tl.fit_gam(adata, "time", shared_trunk=is_shared, **options)
        trends = sam.get.gene_trends(adata, n_points=200)
        times, means = (trends[column].to_numpy().reshape(20, 2, -1) for column in ("pseudotime", "mean"))
        trunk = np.log([[np.interp([0.5, 2, 3.5], times[0, i], gene[i]) for i in (0, 1)] for gene in means])
        gaps[is_shared], errors[is_shared] = np.abs(np.diff(trunk, axis=1)).max(), np.abs(trunk - 1).mean()
        np.testing.assert_allclose(np.log(means[:, :, -1]).mean(axis=0), [3.4, 1], atol=0.15)
    assert gaps[True] < 1e-3 < 0.1 < gaps[False]
    assert errors[True] < errors[False]
