"""The condition test with samples as replicates."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from helpers import load_shared_data

import scanpy_sam as sam

N_PLANTED = 40


def simulate_study(n_samples=8, *, is_paired=False, shift=0, relative_depth=1, n_genes=600, seed=0):
    """Samples differ in size, level and slope. In odd samples the first genes rise 4.5-fold along pseudotime."""
    rng = np.random.default_rng(seed)
    sample = np.repeat(np.arange(n_samples), rng.integers(30, 150, n_samples))
    is_treated = sample % 2
    time = rng.beta(1 + shift * is_treated, 1 + shift * (1 - is_treated))[:, None]
    level, slope = (rng.normal(0, 0.15, (2, n_samples, n_genes)) * rng.lognormal(0, 0.4, n_genes))[:, sample]
    log_means = rng.normal(0.5, 1, n_genes) + level + time * slope + np.sin(3 * time) * rng.normal(0, 0.3, n_genes)
    if is_paired:
        log_means += rng.normal(0, 1, (n_samples // 2, n_genes))[sample // 2]
    log_means[:, :N_PLANTED] += 1.5 * time * is_treated[:, None]
    means = np.exp(log_means) * relative_depth ** is_treated[:, None]
    obs = {
        "time": time[:, 0],
        "condition": np.where(is_treated, "treated", "untreated"),
        "donor": sample // 2 if is_paired else sample,
    }
    return AnnData(rng.poisson(rng.gamma(5, means / 5)), obs=pd.DataFrame(obs).rename(index=str))


def run_condition_test(adata, **options):
    options = {"condition_key": "condition", "sample_key": "donor", "reference": "untreated"} | options
    sam.tl.fit_gam(adata, "time", **options)
    sam.tl.lineage_genes(adata, "condition")
    return sam.get.lineage_genes(adata).set_index("names").loc[adata.var_names]


def assert_calibrated_and_powerful(table):
    assert 0.03 <= (table["pvals"][N_PLANTED:] < 0.05).mean() <= 0.07
    assert (table["pvals"][:N_PLANTED] < 0.05).mean() > 0.8
    assert (table["logfoldchanges"][:N_PLANTED] > 0).all()


@pytest.mark.parametrize(
    "design", [{}, {"is_paired": True}, {"shift": 1}, {"relative_depth": 0.2, "n_samples": 16}], ids=str
)
def test_samples_are_the_replicates(design):
    assert_calibrated_and_powerful(run_condition_test(simulate_study(n_genes=1000, **design)))


def test_corrected_logarithms():
    adata = simulate_study(n_genes=1000)
    adata.X = np.log1p(adata.X) - np.log1p(adata.X).mean(axis=0)
    assert_calibrated_and_powerful(run_condition_test(adata, units="log"))


def test_a_sample_covariate_is_adjusted_for():
    adata, rng = simulate_study(12), np.random.default_rng(1)
    adata.obs["is_female"] = adata.obs["donor"].isin([0, 1, 3, 5, 7, 9])
    adata.X = rng.binomial(adata.X, np.where(adata.obs[["is_female"]].to_numpy() == (rng.random(600) < 0.5), 0.3, 1))
    assert_calibrated_and_powerful(run_condition_test(adata, covariates="is_female"))


def test_bands_include_the_variance_between_samples():
    adata, widths = simulate_study(n_genes=100), []
    for options in ({"sample_key": "donor"}, {"replicates": "cells"}):
        sam.tl.fit_gam(adata, "time", condition_key="condition", **options)
        trends = sam.get.gene_trends(adata, adata.var_names[N_PLANTED:], n_points=3)
        widths.append(np.log(trends["upper"] / trends["lower"]).to_numpy().reshape(-1, 2, 3)[:, :, 1])
        means = np.log(trends["mean"]).to_numpy().reshape(-1, 2, 3)[:, :, 1]
        coverage = np.mean(np.abs(means[:, 0] - means[:, 1]) < np.linalg.norm(widths[-1], axis=1) / 2)
        assert coverage > 0.88 if "sample_key" in options else coverage < 0.85
    assert (widths[0] >= widths[1]).all()


def test_a_lineage_without_replicates_is_skipped():
    adata = simulate_study(n_genes=60)
    is_rare = adata.obs["donor"].isin([0, 1]) & (np.arange(adata.n_obs) % 2 == 0)
    adata.obs["lineage"] = np.where(is_rare, "rare", "common")
    with pytest.warns(UserWarning, match="cannot be compared on the lineages 'rare'"):
        table = run_condition_test(adata, lineage_key="lineage")
    assert set(table["comparison"]) == {"common (treated) vs common (untreated)"}
    with pytest.raises(ValueError, match="cannot be compared on the lineages 'rare'"):
        sam.tl.lineage_genes(adata, "condition", lineages="rare")


def test_three_conditions():
    adata = simulate_study(12, n_genes=1000)
    adata.obs.loc[adata.obs["donor"].isin([0, 2, 4]), "condition"] = "vehicle"
    table = run_condition_test(adata)
    assert 0.03 <= (table["pvals"][N_PLANTED:] < 0.05).mean() <= 0.07
    assert (table["pvals"][:N_PLANTED] < 0.05).mean() > 0.8


def test_conditions_have_their_own_colors_on_each_lineage():
    adata = simulate_study(n_genes=60)
    adata.obs["lineage"] = np.arange(adata.n_obs) % 2
    adata.uns["condition_colors"] = ["#112233", "#445566"]
    run_condition_test(adata, lineage_key="lineage")
    panels = sam.pl.gene_trends(adata, "0", show=False)
    assert [[line.get_color() for line in panel.lines] for panel in panels] == [["#445566", "#112233"]] * 2
    assert panels[0].get_ylim() == panels[1].get_ylim()


def test_random_splits_of_real_donors_do_not_differ():
    adata, rng = load_shared_data("kang_pbmc"), np.random.default_rng(1)
    adata = adata[(adata.obs["label"] == "B") & (adata.obs["condition"] == "ctrl")].copy()
    adata = adata[:, np.ravel((adata.X > 0).mean(axis=0)) > 0.1].copy()
    adata.obs["time"] = rng.random(adata.n_obs)
    adata.obs["arm"] = adata.obs["donor"].isin(rng.permutation(adata.obs["donor"].unique().tolist())[:4])
    assert (run_condition_test(adata, condition_key="arm", reference=None)["pvals_adj"] < 0.05).sum() <= 2


def test_fold_changes_of_three_conditions_are_relative_to_the_reference():
    adata = simulate_study(12, n_genes=200)
    adata.obs["condition"] = adata.obs["condition"].mask(adata.obs["donor"] % 4 == 0, "vehicle")
    table = run_condition_test(adata)
    assert table["comparison"].str.endswith("(untreated)").all()
    assert (table["logfoldchanges"][:N_PLANTED] > 0).all()
