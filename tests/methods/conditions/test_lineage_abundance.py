"""Progression and fate choice, with samples as replicates."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import stats

import scanpy_sam as sam

OPTIONS = {"condition_key": "condition", "sample_key": "mouse", "pseudotime": "time", "weights": "weights"}


def simulate_fork(seed, *, progression=0.0, fate=0.0, n_samples=8, subject_sd=0.0):
    """Cells before pseudotime 0.4 are on both lineages. With `subject_sd`, each mouse has both conditions."""
    rng = np.random.default_rng(seed)
    sample = np.repeat(np.arange(n_samples), rng.integers(60, 300, n_samples))
    is_treated = sample % 2
    effects = rng.normal(0, 0.15, (2, n_samples))[:, sample] + rng.normal(0, subject_sd, (2, n_samples))[:, sample // 2]
    time = rng.beta(np.exp(effects[0] + progression * is_treated), 1)
    is_second = rng.logistic(size=len(sample)) < effects[1] + fate * is_treated
    obs = pd.DataFrame({"time": time, "condition": is_treated, "mouse": sample // 2 if subject_sd else sample})
    weights = np.column_stack([~is_second, is_second]) | (time[:, None] < 0.4)
    return AnnData(obs=obs.rename(index=str), obsm={"weights": weights})


def get_table(adata, **options):
    sam.tl.lineage_abundance(adata, **OPTIONS | options)
    return sam.get.lineage_abundance(adata)


@pytest.mark.parametrize("subject_sd", [0, 0.5])
@pytest.mark.parametrize(("changed", "unchanged"), [("progression", "fate"), ("fate", "progression")])
def test_each_effect_is_detected_by_its_own_test_only(changed, unchanged, subject_sd):
    tables = [get_table(simulate_fork(seed, **{changed: 1.2}, subject_sd=subject_sd)) for seed in range(40)]
    table = pd.concat(tables).query("group == '2'").set_index("test")
    assert (table.loc[changed, "pvals"] < 0.05).mean() > 0.8
    assert (table.loc[changed, "difference"] > 0).all()
    assert stats.kstest(table.loc[unchanged, "pvals"], "uniform").pvalue > 0.01


@pytest.mark.parametrize("is_paired", [False, True])
def test_fate_in_samples_of_equal_size_is_a_t_test(is_paired):
    rng = np.random.default_rng(0)
    sample = np.repeat(np.arange(10), 100)
    is_second = rng.random(1000) < rng.uniform(0.3, 0.7, 10)[sample]
    obs = {"time": rng.random(1000), "lineage": is_second, "condition": sample % 2, "mouse": sample // (1 + is_paired)}
    table = get_table(AnnData(obs=pd.DataFrame(obs).rename(index=str)), weights=None, lineage_key="lineage")
    control, treated = is_second.reshape(5, 2, 100).mean(axis=2).T
    expected = (stats.ttest_rel if is_paired else stats.ttest_ind)(treated, control).pvalue
    np.testing.assert_allclose(table.iloc[-1][["difference", "pvals"]].tolist(), [np.mean(treated - control), expected])


def test_a_covariate_explains_a_difference():
    adata = simulate_fork(0, n_samples=24)
    adata.obs["is_old"] = (adata.obs["condition"] == 1) ^ (adata.obs["mouse"] < 4)
    adata.obs["time"] = adata.obs["time"] ** np.where(adata.obs["is_old"], 0.3, 1)
    options = {"weights": None, "reference": 1}
    unadjusted = get_table(adata, **options).iloc[0]
    assert unadjusted["pvals"] < 0.01
    assert abs(get_table(adata, covariates="is_old", **options)["difference"].item()) < -unadjusted["difference"] / 3


def test_untestable_comparisons_are_reported():
    adata = simulate_fork(0)
    adata.obs.loc[adata.obs["mouse"] == 0, "condition"] = 2
    with pytest.warns(UserWarning, match="Too few samples to test 'progression of 1 in 2'"):
        table = get_table(adata)
    assert table["pvals"].isna().tolist() == (table["condition"] == "2").tolist()
    with pytest.raises(ValueError, match="at least 2 samples"):
        get_table(adata, sample_key="condition")


def test_densities_integrate_to_one_and_show_the_shift():
    adata = simulate_fork(0, progression=1.2)
    get_table(adata)
    panels = sam.pl.lineage_density(adata, show=False)
    control, treated = (line.get_xydata() for line in panels[0].lines if line.get_linewidth() > 1)
    assert len(panels[0].lines) == 8 + 2
    assert control[:, 1].sum() * np.diff(control[:2, 0]) == pytest.approx(1)
    assert treated[:, 0] @ treated[:, 1] > 1.3 * control[:, 0] @ control[:, 1]
    assert sum(len(points.get_offsets()) for points in panels[-1].collections[::2]) == 2 * 8
    plt.close("all")
